// The losses that are made of a row's scores, whether or not its logits are held.
#pragma once

#include <ATen/core/Reduction.h>

#include "ops/loss/token_scores.h"

namespace gradops {

// Checks a public function's arguments, and makes a Scoring of them.
Scoring scoring_for(const char* caller, const Tensor& target, const OptionalTensor& weight,
                    int64_t ignore_index, double logit_scale, std::optional<double> softcap,
                    double temperature = 1, double smoothing = 0);

// Cross-entropy with label smoothing and a z-loss, in terms of scores. All is differentiable.
struct EntropyTerms {
  int64_t reduction;
  double smoothing, z_loss;
  c10::SymInt classes;

  static EntropyTerms checked(const Checks& check, std::string_view reduction, double smoothing,
                              double z_loss, c10::SymInt classes);

  Tensor loss(const Tensors& scores) const;
  // The gradient of each row's loss, given that of the result.
  Tensor per_row(const Tensor& grad, const Tensors& scores) const;
  // The gradients of the scores, given that of each row's loss.
  Tensors upstream(const Tensor& per_row, const Tensors& scores) const;
};

// The log-probabilities and the entropies.
std::tuple<Tensor, Tensor> log_probs_in(const Tensors& scores);

Tensor scaled_cross_entropy_grad(const Tensor& grad, const Tensor& input, const Tensor& target,
                                 const OptionalTensor& weight, int64_t ignore_index,
                                 std::string_view reduction, double smoothing, double logit_scale,
                                 std::optional<double> softcap, double z_loss);

}  // namespace gradops
