// The scores of each row of logits, from which a language model's losses are made. The classes are
// the last dim.
#pragma once

#include "ops/loss/class_targets.h"
#include "ops/loss/row_losses.h"

namespace gradops {

// What an operator that scores rows returns. The first three are differentiable, and 0 for an
// ignored row. The upstream gradients of those three are passed in the same order.
enum RowScore : uint8_t {
  kLabelScore,  // the target's log-probability, times its class's weight
  kLogSumScore,
  kSpreadScore,  // the entropy or, with smoothing, the weighted sum of all log-probabilities
  kRowMaximum,
  kRowExcess,
  kRowWeight,  // of the target's class
  kRowScores,
  kLearnedScores = kRowMaximum
};

// How rows are scored. The operators take these right after their differentiable arguments.
struct Scoring {
  static constexpr const char* kSchema =
      "Tensor target, Tensor? weight, int ignore_index, float scale, float cap, bool smooths, str "
      "caller";
  static constexpr size_t kSlots = 7;

  Tensor target, weight;
  int64_t ignore_index;
  double scale, cap;  // as in FormulaOptions; a cap of 0 is none
  bool smooths;
  std::string caller;  // the function that an error names

  static Scoring in(Values slots);
  // An operator's arguments: the differentiable ones in `first`, this scoring's, and then `rest`.
  Stack between(Stack first, Values rest = {}) const;

  Checks checks() const { return Checks(caller.c_str()); }
  // `rows` has a target for each slice along its last dim.
  void check(Argument rows, const c10::SymInt& classes) const;

  // `scores` are contiguous, and shaped like the targets.
  void write_scores(const Tensor& logits, const Tensors& scores) const;

  // Differentiable, and not rounded to 16 bits.
  Tensor composed_gradient(const Tensor& logits, const Tensors& scores, const Tensors& grads) const;
};

// The arguments that a fused gradient operator takes after those of `Scoring`.
struct ScoresUpstream {
  static constexpr const char* kSchema =
      "Tensor maximum, Tensor excess, Tensor spread, Tensor? grad_label, Tensor? grad_log_sum, "
      "Tensor? grad_spread, int first_class, SymInt? classes";

  std::array<Tensor, kMostPerSlice> per_row;  // the six tensors of kSchema
  int64_t first_class;                        // of the logits at hand
  c10::SymInt classes;

  static Stack slots_for(const Tensors& scores, const Tensors& grads);
  // Checks the scoring too. The logits at hand have `held` classes.
  static ScoresUpstream checked(Values slots, const Scoring& scoring, Argument rows,
                                const c10::SymInt& held);

  // `result` may be `logits`.
  void write_gradient(const Scoring& scoring, const Tensor& logits, const Tensor& result) const;
};

// The derivative of an operator that scores rows, and has `inputs` differentiable arguments.
Derivative scores_derivative(const char* name, int inputs, decltype(Derivative::vjp) vjp,
                             decltype(Derivative::jvp) jvp) noexcept;

// These are differentiable.
Tensors token_scores(const Tensor& logits, const Scoring& scoring);
Tensor token_scores_gradient(const Tensor& logits, const Scoring& scoring, const Tensors& scores,
                             const Tensors& grads);

}  // namespace gradops
