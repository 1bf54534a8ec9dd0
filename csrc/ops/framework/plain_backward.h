// Tells an ordinary backward pass from one that is traced, batched or differentiated, and saves the
// ordinary pass the cost of the dispatcher.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/as_strided_native.h>
#include <c10/core/GradMode.h>

#include "ops/framework/derivative.h"

namespace gradops {

// Converts to true if the backward pass may write through pointers and views, unseen by the
// dispatcher. In that case, calls skip autograd's dispatch keys while this object lives.
class PlainBackward {
 public:
  explicit PlainBackward(at::TensorList grads) {
    const auto is_plain = [](const Tensor& grad) {
      return !grad.defined() || (!at::isTensorSubclassLike(grad) && !is_tracked(grad));
    };
    if (!c10::GradMode::is_enabled() && std::all_of(grads.begin(), grads.end(), is_plain))
      guard_.emplace();
  }

  explicit operator bool() const { return guard_.has_value(); }

 private:
  std::optional<at::AutoDispatchBelowADInplaceOrView> guard_;
};

// A view of an ordinary tensor that autograd does not see, `offset` elements into it.
inline Tensor plain_view(const Tensor& base, at::IntArrayRef sizes, at::IntArrayRef strides,
                         int64_t offset = 0) {
  return at::native::as_strided_tensorimpl(base, sizes, strides, base.storage_offset() + offset);
}

inline Tensor plain_rows(const Tensor& matrix, int64_t first, int64_t count) {
  c10::DimVector sizes(matrix.sizes());
  sizes[0] = count;
  return plain_view(matrix, sizes, matrix.strides(), first * matrix.stride(0));
}

inline Tensor plain_transpose(const Tensor& matrix) {
  return plain_view(matrix, {matrix.size(1), matrix.size(0)}, {matrix.stride(1), matrix.stride(0)});
}

}  // namespace gradops
