// `mv`, `mm` and their gradients for a COO, CSR or CSC matrix, as spmm and sddmm with one head.
#pragma once

#include "ops/framework/checks.h"
#include "ops/framework/derivative.h"

namespace gradops {

// Checks that `mat`, of any layout, is 2-D and floating or complex.
void check_matrix(const Checks& check, Argument mat);

// The caller has checked the shapes and types.
Tensor sparse_mv(const Checks& check, Argument mat, const Tensor& vec);
Tensors sparse_mv_grad(const Checks& check, const Tensor& grad, const Tensor& mat,
                       const Tensor& vec, std::array<bool, 2> wanted);

}  // namespace gradops
