// Stands in for cross-entropy and log-sum-exp. A call that PyTorch would refuse is left to PyTorch.
#include <ATen/autocast_mode.h>
#include <ATen/ops/cross_entropy_loss_native.h>
#include <ATen/ops/logsumexp_ops.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "ops/framework/operators.h"
#include "ops/loss/class_targets.h"
#include "ops/loss/losses.h"
#include "ops/patch/routes.h"

namespace gradops {
namespace {

// The backward passes work each slice's maximum and sum out again, because PyTorch keeps no such
// numbers.
const Derivative kEntropyStandInDerivative = with(
    Derivative{"GradopsCrossEntropyBackward", 1, positions(0, 1, 2), positions(),
               [](const Call& call, const Tensors& grads) -> Tensors {
                 constexpr const char* kReductions[] = {"none", "mean", "sum"};
                 return {cross_entropy_grad(strided_grad(grads[0]), call.tensor(0), call.tensor(1),
                                            call[2].toOptional<Tensor>(), call[3].toInt(),
                                            kReductions[call[4].toInt()], call[5].toDouble())};
               }},
    // Copies the logits: PyTorch does not save them, so a program may overwrite them.
    &Derivative::copied_arguments, positions(0));

const Derivative kLogSumExpStandInDerivative{
    "GradopsLogsumexpBackward", 1, positions(0), positions(),
    [](const Call& call, const Tensors& grads) -> Tensors {
      return {logsumexp_grad(strided_grad(grads[0]), call.tensor(0), call[1].toIntVector(),
                             call[2].toBool())};
    }};

const Operator<decltype(cross_entropy)> kEntropyStandIn("gradops::_cross_entropy_stand_in");
const Operator<decltype(logsumexp)> kLogSumExpStandIn("gradops::_logsumexp_stand_in");

bool takes_input(const Tensor& input) {
  return !is_watched() && !has_saved_tensor_hooks() && is_plain_strided(input) &&
         is_float(input.scalar_type()) && input.numel() > 0 &&
         !torch::autograd::isFwGradDefined(input);
}

// Our kernels allocate up to four numbers for each slice, where PyTorch copies the slice.
bool saves_memory(const Tensor& input, int64_t slice_length) {
  const auto number_bytes = static_cast<int64_t>(c10::elementSize(accumulation_dtype(input)));
  return slice_length * input.element_size() >= 4 * number_bytes;
}

bool takes_targets(const Tensor& input, const Tensor& target) {
  if (!is_plain_strided(target) || target.device() != input.device() ||
      target.dim() + 1 != input.dim())
    return false;
  c10::DimVector shape(input.sizes());
  shape.erase(shape.begin() + class_dim(input));
  return target.sizes() == at::IntArrayRef(shape) &&
         (target.scalar_type() == at::kLong ||
          (target.scalar_type() == at::kByte && input.dim() <= 2));
}

bool takes_weight(const Tensor& input, const Tensor& weight) {
  if (!is_plain_strided(weight) || is_tracked(weight) || weight.device() != input.device())
    return false;
  const bool is_cast = at::autocast::is_autocast_enabled(input.device().type()) &&
                       weight.scalar_type() == accumulation_dtype(input);
  return weight.dim() == 1 && weight.size(0) == input.size(class_dim(input)) &&
         (is_cast || weight.scalar_type() == input.scalar_type());
}

Tensor cross_entropy_route(const Tensor& input, const Tensor& target,
                           const std::optional<Tensor>& weight, int64_t reduction,
                           c10::SymInt ignore_index, double smoothing) {
  const bool is_weighted = weight && weight->defined();
  if (takes_input(input) && !is_too_small_to_gain(input) && takes_targets(input, target) &&
      saves_memory(input, input.size(class_dim(input))) &&
      (!is_weighted || takes_weight(input, *weight)) && smoothing >= 0 && smoothing <= 1 &&
      reduction >= 0 && reduction < at::Reduction::END) {
    return kEntropyStandIn(input, target, is_weighted ? weight : std::nullopt,
                           ignore_index.expect_int(), reduction, smoothing);
  }
  return at::native::cross_entropy_loss_symint(input, target, weight, reduction,
                                               std::move(ignore_index), smoothing);
}

// The number of elements along `dims`, or 0 unless they are distinct and join without a copy.
int64_t joined_length(const Tensor& input, at::IntArrayRef dims) {
  c10::DimVector sorted;
  for (const int64_t dim : dims) {
    if (dim < -input.dim() || dim >= input.dim()) return 0;
    sorted.push_back(dim < 0 ? dim + input.dim() : dim);
  }
  if (sorted.empty()) return 0;
  std::sort(sorted.begin(), sorted.end());
  int64_t length = input.size(sorted[0]);
  for (size_t i = 1; i < sorted.size(); ++i) {
    const int64_t outer = sorted[i - 1], inner = sorted[i];
    if (outer == inner || input.stride(outer) != input.stride(inner) * input.size(inner)) return 0;
    length *= input.size(inner);
  }
  return length;
}

Tensor logsumexp_route(c10::DispatchKeySet keys, const Tensor& input, at::IntArrayRef dims,
                       bool keepdim) {
  if (takes_input(input) && saves_memory(input, joined_length(input, dims)))
    return kLogSumExpStandIn(input, dims, keepdim);
  return stock_autograd<at::_ops::logsumexp>(keys, input, dims, keepdim);
}

}  // namespace

void route_cross_entropy(torch::Library& composite) {
  composite.impl("cross_entropy_loss", TORCH_FN(cross_entropy_route));
}

void route_logsumexp(torch::Library& autograd) {
  autograd.impl("logsumexp", TORCH_FN(logsumexp_route));
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         "_cross_entropy_stand_in(Tensor input, Tensor target, Tensor? weight, int ignore_index, "
         "int reduction, float label_smoothing) -> Tensor",
         cross_entropy, kEntropyStandInDerivative);
  define(library, "_logsumexp_stand_in(Tensor input, int[] dim, bool keepdim) -> Tensor", logsumexp,
         kLogSumExpStandInDerivative);
}

}  // namespace gradops
