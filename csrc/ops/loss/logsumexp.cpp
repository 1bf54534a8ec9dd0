// Log-sum-exp along dims of a dense tensor, and its gradient.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <cmath>

#include "ops/dense/slices.h"
#include "ops/framework/checks.h"
#include "ops/framework/operators.h"
#include "ops/loss/logsumexp_derivatives.h"
#include "ops/loss/losses.h"
#include "ops/loss/row_losses.h"

namespace gradops {
namespace {

// All three results keep `dim`. With `widens` the first is not rounded to 16 bits.
std::tuple<Tensor, Tensor, Tensor> logsumexp_kernel(const Tensor& input, int64_t dim, bool widens) {
  const Checks check("logsumexp");
  check.strided({"input", input});
  check.floating({"input", input});
  dim = check.dim(dim, {"input", input});
  const auto per_slice = [&] {
    return at::empty_symint(per_slice_shape(input, dim),
                            input.options().dtype(accumulation_dtype(input)));
  };
  const Tensor maximum = per_slice(), sum = per_slice(), result = per_slice();
  if (has_work(result) && !has_work(input)) {
    result.copy_(maximum.fill_(-INFINITY));
    sum.zero_();
  }
  run_slices(Formula::kLogSumExp, {}, {input, {}, {}, {maximum, sum, result}}, dim);
  const bool rounds = !widens && result.scalar_type() != input.scalar_type();
  return {rounds ? result.to(input.scalar_type()) : result, maximum, sum};
}

Tensor logsumexp_grad_kernel(const Tensor& grad, const Tensor& input, const Tensor& maximum,
                             const Tensor& sum, int64_t dim) {
  const Checks check("logsumexp_grad");
  check.strided({"input", input});
  check.floating({"input", input});
  dim = check.dim(dim, {"input", input});
  const c10::SymDimVector shape = per_slice_shape(input, dim);
  const PerRow each{check, {"input", input}, shape};
  const Tensor upstream = each.saved({"grad", grad});
  Tensor result = at::empty_like(input);
  run_slices(
      Formula::kLogSumExpGrad, {},
      {input, {}, result, {each.saved({"maximum", maximum}), each.saved({"sum", sum}), upstream}},
      dim);
  return result;
}

const Operator<decltype(logsumexp_kernel)> kLogSumExp("gradops::_logsumexp");
const Operator<decltype(logsumexp_grad_kernel)> kLogSumExpGrad("gradops::_logsumexp_grad");

struct Slices {
  int64_t dim;

  Slices(const Call& call, size_t first) : dim(call[first].toInt()) {}
  Tensor gradient(const Tensor& grad, const Tensor& input, const Tensor& maximum,
                  const Tensor& sum) const {
    return kLogSumExpGrad(grad, input, maximum, sum, dim);
  }
  Tensor total(const Tensor& x) const { return x.sum(dim, true); }
  Tensor sum(const Tensor& x) const { return total(x); }
};

// NOLINTBEGIN(bugprone-throwing-static-initialization)
const Derivative kLogSumExpDerivative =
    LogSumExpDerivatives<Slices>::of_result("GradopsLogsumexpBackward", 0);
const Derivative kLogSumExpGradDerivative =
    LogSumExpDerivatives<Slices>::of_gradient("GradopsLogsumexpGradBackward", 0);
// NOLINTEND(bugprone-throwing-static-initialization)

// Merges several dims into one, at the place of the first. This copies the input if its strides
// don't allow a view.
struct Joined {
  Joined(const Checks& check, const Tensor& given, at::IntArrayRef dims, bool keepdim) {
    check.strided({"input", given});
    TORCH_CHECK(!dims.empty(), check.op, ": dim must name at least one dim, but is empty");
    for (const int64_t dim : dims) sources.push_back(check.dim(dim, {"input", given}));
    std::sort(sources.begin(), sources.end());
    TORCH_CHECK(std::adjacent_find(sources.begin(), sources.end()) == sources.end(), check.op,
                ": dim is ", dims, ", which names a dim twice");
    dim = sources[0];
    for (int64_t d = 0; d < given.dim(); ++d) {
      const bool is_reduced = std::binary_search(sources.begin(), sources.end(), d);
      if (keepdim || !is_reduced) result_shape.push_back(is_reduced ? 1 : given.sym_size(d));
    }
    input = given;
    if (sources.size() == 1) return;
    for (size_t i = 0; i < sources.size(); ++i) places.push_back(dim + static_cast<int64_t>(i));
    moved = given.movedim(sources, places);
    input = moved.flatten(dim, places.back());
  }

  Tensor apart(const Tensor& x) const {
    return moved.defined() ? x.reshape_symint(moved.sym_sizes()).movedim(places, sources) : x;
  }

  c10::DimVector sources, places;
  c10::SymDimVector result_shape;
  int64_t dim;
  Tensor moved, input;
};

}  // namespace

Tensor logsumexp_grad(const Tensor& grad, const Tensor& input, at::IntArrayRef dims, bool keepdim) {
  const Checks check("logsumexp_grad");
  const Joined joined(check, input, dims, keepdim);
  check.floating({"input", input});
  check.strided({"grad", grad});
  check.shape({"grad", grad}, joined.result_shape);
  const auto [result, maximum, sum] = kLogSumExp(joined.input.detach(), joined.dim, true);
  return joined.apart(
      kLogSumExpGrad(grad.reshape_symint(sum.sym_sizes()), joined.input, maximum, sum, joined.dim));
}

Tensor logsumexp(const Tensor& input, at::IntArrayRef dims, bool keepdim) {
  const Joined joined(Checks("logsumexp"), input, dims, keepdim);
  const Tensor result = std::get<0>(kLogSumExp(joined.input, joined.dim, false));
  if (dims.size() != 1) return result.view_symint(joined.result_shape);
  // Not a reshape: from a shape alone, a DTensor could not tell which dim of size 1 is dropped.
  return keepdim ? result : result.squeeze(joined.dim);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, "_logsumexp(Tensor input, int dim, bool widens) -> (Tensor, Tensor, Tensor)",
         logsumexp_kernel, kLogSumExpDerivative);
  define(
      library,
      "_logsumexp_grad(Tensor grad, Tensor input, Tensor maximum, Tensor sum, int dim) -> Tensor",
      logsumexp_grad_kernel, kLogSumExpGradDerivative);
  define_composite(library, "_logsumexp_over(Tensor input, int[1] dim, bool keepdim) -> Tensor",
                   logsumexp);
  define_composite(
      library,
      "logsumexp_grad(Tensor grad, Tensor input, int[1] dim, bool keepdim=False) -> Tensor",
      logsumexp_grad);
}

}  // namespace gradops
