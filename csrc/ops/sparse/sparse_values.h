// The differentiable steps between a sparse tensor and its strided values. All are O(nnz).
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/framework/checks.h"

namespace gradops {

// The values of `source`, of any layout, at the entries of `pattern`; 0 where it has none.
Tensor values_at(const Tensor& source, const Tensor& pattern);

// A tensor with the layout of `pattern`, and copies of its index tensors.
Tensor sparse_like(const Tensor& values, const Tensor& pattern);

// The same, as the gradient of the running node's first input. It shares the indices of `pattern`
// if no user can get it.
Tensor gradient_like(const Tensor& values, const Tensor& pattern);

// The pattern of `sparse` for a backward pass, in a copy: autograd does not notice a write to the
// tensors that a sparse one was built from. Its values are not for use.
Tensor pattern_of(const Tensor& sparse);

// The values that `sparse` stores. `pattern` is `pattern_of(sparse)`, or `sparse` itself if no
// graph is recorded.
Tensor values_over(const Tensor& sparse, const Tensor& pattern);

// `sparse`, coalesced and over a copy of its indices. Gradients flow back to `sparse`.
Tensor with_own_pattern(const Tensor& sparse);

// Checks that the argument is COO, CSR or CSC, and returns it without duplicates.
Tensor coalesced(const Checks& check, Argument sparse);

}  // namespace gradops
