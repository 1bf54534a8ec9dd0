// A tensor as the matrix of contiguous rows that the kernels of a transformer's blocks read.
#pragma once

#include <ATen/core/Tensor.h>

namespace gradops {

// Copies only if the tensor's strides don't allow a view.
inline at::Tensor contiguous_rows(const at::Tensor& tensor, int64_t width) {
  const at::Tensor matrix = tensor.reshape({-1, width});
  return width == 1 || matrix.stride(1) == 1 ? matrix : matrix.contiguous();
}

// The stride of a single row must not spoil the alignment.
inline int64_t row_pitch(const at::Tensor& matrix) {
  return matrix.size(0) > 1 ? matrix.stride(0) : 0;
}

}  // namespace gradops
