// All the linear maps of a layer as one matrix product, with a block of columns for each of `Maps`.
//
// This operator and `_packed_attention` only save host time, so they have no rule for tracing,
// `vmap` or forward mode. Their backward pass may still be traced, batched or differentiated.
#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/mm.h>

#include "ops/dense/column_sums.h"
#include "ops/framework/operators.h"
#include "ops/framework/plain_backward.h"
#include "ops/layer/maps.h"

namespace gradops {
namespace {

enum ProjectionPosition : uint8_t {
  kX,
  kWeights,
  kAtts = kWeights + kMostMaps,
  kBiases = kAtts + kMostAtts,
  kScoresOnly = kBiases + kMostMaps,
  kSpareColumns,
  kCasts,
  kReturnsFirst,
  kProjectionArguments
};

Maps maps_in(Values arguments) {
  return {arguments.slice(kWeights, kMostMaps), arguments.slice(kAtts, kMostAtts),
          arguments[kScoresOnly].toBool()};
}

// Returns the stacked weights too if the gradient of `x` would have to stack them again.
void project(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const WithoutAutocast exact_dtypes;
  const Values arguments = torch::jit::last(*stack, kProjectionArguments);
  const Values given_biases = arguments.slice(kBiases, kMostMaps);
  const Tensor& x = arguments[kX].toTensor();
  const Maps maps = maps_in(arguments);
  maps.check(x, given_biases);
  TORCH_CHECK(arguments[kCasts].toBool() || x.scalar_type() == maps.dtype(),
              "the layer's linear maps take ", maps.dtype(), ", but got a tensor of ",
              x.scalar_type());
  const int64_t rows = x.size(0), width = maps.stacked_rows();
  const bool spare = arguments[kSpareColumns].toBool();
  // GAT's score columns would misalign the heads of later rows, so the rows are padded.
  const bool pads = maps.has_scores() && maps.count() > 0;
  const int64_t pitch = pads ? round_up(width, width > 256 ? 32 : 8) : width;
  const Tensor packed = at::empty_strided({rows + spare, width}, {pitch, 1}, x.options());
  auto [weights, biases] =
      maps.stack(given_biases, x.scalar_type(), spare ? plain_rows(packed, rows, 1) : Tensor());
  Tensor product = plain_rows(packed, 0, rows);
  if (biases.defined()) {
    at::addmm_out(product, biases, x, plain_transpose(weights));
  } else {
    at::mm_out(product, x, plain_transpose(weights));
  }
  if (weights.is_same(arguments[kWeights].toTensor()) || !x.requires_grad()) weights = Tensor();
  const Tensor first = arguments[kReturnsFirst].toBool()
                           ? plain_view(packed, {rows, maps.rows_of(0).expect_int()}, {pitch, 1})
                           : Tensor();
  torch::jit::drop(*stack, kProjectionArguments);
  torch::jit::push(*stack, packed, weights, first);
}

// Adds `of_first` to the first block of `grad`. That may be done in place, because only
// `_packed_attention` gets the whole result, so nobody else holds its gradient.
Tensor with_first_block(const Tensor& grad, const Tensor& of_first, bool is_plain) {
  if (!is_plain) {
    return grad.add(
        at::constant_pad_nd_symint(of_first, {0, grad.sym_size(1) - of_first.sym_size(1)}));
  }
  plain_view(grad, of_first.sizes(), grad.strides()).add_(of_first);
  return grad;
}

Tensors project_vjp(const Call& call, const Tensors& grads) {
  const Tensor& x = call.tensor(kX);  // which may be unread, and then has a leading dim of 0
  const Maps maps = maps_in(call.arguments);
  Tensor grad = strided_grad(grads[0]);
  // The stacked weights are a constant, and have no place among the gradients.
  const Tensor of_first = grads.size() > 1 ? grads[1] : Tensor();
  const PlainBackward is_plain({grad, of_first});
  if (of_first.defined()) grad = with_first_block(grad, of_first, bool{is_plain});
  const auto rows_of = [&](const Tensor& tensor, const c10::SymInt& first,
                           const c10::SymInt& count) {
    return is_plain ? plain_rows(tensor, first.expect_int(), count.expect_int())
                    : tensor.narrow_symint(0, first, count);
  };
  Tensors results(kScoresOnly);
  const auto unstack = [&](const Tensor& stacked, ProjectionPosition first) {
    c10::SymInt row = 0;
    for (size_t i = 0; i < maps.count(); row += maps.rows_of(i++)) {
      if (call.needs(first + i)) results[first + i] = rows_of(stacked, row, maps.rows_of(i));
    }
  };
  if (call[kSpareColumns].toBool()) grad = rows_of(grad, 0, x.sym_size(-2));
  if (call.needs(kX)) {
    const Tensor& saved = call.outputs[1];
    results[kX] =
        grad.mm(is_plain && saved.defined() ? saved : maps.composed_weights().to(x.scalar_type()));
  }
  if ((call.needed & (positions(kBiases) - positions(kWeights))) != 0) {
    const Tensor stacked = (is_plain ? plain_transpose(grad) : grad.t()).mm(x).to(maps.dtype());
    unstack(stacked, kWeights);
    if (maps.has_scores()) {
      const auto [weight, atts] = maps.unfold(stacked, bool{is_plain});
      results[kWeights] = weight;
      std::copy(atts.begin(), atts.end(), results.begin() + kAtts);
    }
  }
  if (call.needed >> kBiases != 0)
    unstack((is_plain ? column_sums(grad) : grad.sum(0)).to(maps.dtype()), kBiases);
  return results;
}

uint32_t unread_by_maps(Values arguments, uint32_t wanted) {
  const bool of_maps = (wanted & (positions(kBiases) - positions(kWeights))) != 0;
  uint32_t unread = of_maps ? 0 : positions(kX);
  if ((wanted & positions(kX)) != 0) return unread;
  // The scores are a product of the first map with the vectors `att`.
  const bool unfolds = of_maps && arguments[kAtts].isTensor();
  return unread | (positions(kAtts) - positions(unfolds ? kWeights + 1 : kWeights));
}

const Derivative kProjectionDerivative{"GradopsProjectBackward",
                                       kScoresOnly,
                                       positions(kBiases) - 1,
                                       positions(1),
                                       project_vjp,
                                       nullptr,
                                       nullptr,
                                       positions(1),
                                       unread_by_maps};

}  // namespace

// `spare` adds a row of zeros. With `casts`, the maps are rounded to the dtype of `x`. With
// `returns_first`, the last result is the first map's block, for a use beside the attention.
TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(
      library,
      "_project(Tensor x, Tensor weight0, Tensor? weight1, Tensor? weight2, Tensor? weight3, "
      "Tensor? att0, Tensor? att1, Tensor? bias0, Tensor? bias1, Tensor? bias2, Tensor? bias3, "
      "bool scores_only, bool spare, bool casts, bool returns_first) -> (Tensor, Tensor, Tensor)",
      Boxed<project>{}, kProjectionDerivative);
}

}  // namespace gradops
