// A formula's name and options, for code that need not include the formulas themselves.
#pragma once

#include <cstdint>

namespace gradops {

enum class Formula : uint8_t;

struct FormulaOptions {
  double min_norm = 0;         // a smaller norm is replaced by this constant
  bool adds_min_norm = false;  // use sqrt(norm² + min_norm²) instead
  bool safe = false;           // a slice that is all -inf has probability 0
  bool averages = false;       // a sum is divided by its number of terms
  // Of a smoothed label: the probability that its own class keeps, and what every class gets.
  double label_share = 1, class_share = 0;
  // The factors of a row's log-sum-exp and of its entropy in a gradient.
  double log_sum_share = 0, entropy_share = 0;
  // A logit x is read as `scale * x`, or in a capped formula as `cap * tanh(scale * x)`.
  double scale = 1, cap = 0;
  double teacher_share = 0;  // of a mixture of two softmaxes
};

}  // namespace gradops
