// The losses, as differentiable calls.
#pragma once

#include <ATen/core/Reduction.h>

#include "ops/framework/derivative.h"

namespace gradops {

// `reduction` is an at::Reduction.
Tensor cross_entropy(const Tensor& input, const Tensor& target, const std::optional<Tensor>& weight,
                     int64_t ignore_index, int64_t reduction, double label_smoothing);
Tensor cross_entropy_grad(const Tensor& grad, const Tensor& input, const Tensor& target,
                          const std::optional<Tensor>& weight, int64_t ignore_index,
                          std::string_view reduction, double label_smoothing,
                          double logit_scale = 1, std::optional<double> softcap = {},
                          double z_loss = 0);

Tensor logsumexp(const Tensor& input, at::IntArrayRef dims, bool keepdim);
Tensor logsumexp_grad(const Tensor& grad, const Tensor& input, at::IntArrayRef dims, bool keepdim);

}  // namespace gradops
