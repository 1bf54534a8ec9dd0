// The differentiable steps between a sparse tensor and its strided values. All are O(nnz).
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/framework/checks.h"

namespace gradops {

// The values of `source`, of any layout, at the entries of `pattern`; 0 where it has none.
Tensor values_at(const Tensor& source, const Tensor& pattern);

// A sparse tensor of `values`, with the layout of `pattern` and copies of its index tensors.
Tensor sparse_like(const Tensor& values, const Tensor& pattern);

// Like `sparse_like`, for the gradient of the running node's first input. The result shares the
// indices of `pattern` if no user code can see that gradient.
Tensor gradient_like(const Tensor& values, const Tensor& pattern);

// A copy of the pattern of `sparse`, to save for a backward pass: autograd does not notice a write
// to the tensors that a sparse one was built from. The copy's values are placeholders.
Tensor pattern_of(const Tensor& sparse);

// The values that `sparse` stores. `pattern` is `pattern_of(sparse)`, or `sparse` itself if no
// graph is recorded.
Tensor values_over(const Tensor& sparse, const Tensor& pattern);

// `sparse`, coalesced and over a copy of its indices. Gradients flow back to `sparse`.
Tensor with_own_pattern(const Tensor& sparse);

// Checks that the argument is COO, CSR or CSC, and returns it without duplicates.
Tensor coalesced(const Checks& check, Argument sparse);

}  // namespace gradops
