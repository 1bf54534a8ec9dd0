// The three steps of attention over a pattern, as differentiable calls.
#pragma once

#include "ops/attention/pattern.h"
#include "ops/segment/segments.h"

namespace gradops {

Tensor sddmm(const Pattern& pattern, const Tensor& a, const Tensor& b);
Tensor spmm(const Pattern& pattern, const Tensor& weights, const Tensor& x);

// The pattern's rows as softmax groups over `scores`, which are [batch..., entries, heads].
Segments rows_of(const Pattern& pattern, const Tensor& scores, bool safe);

// What dropout multiplies each weight by, as [seed's dims..., entries, heads]. The fused kernels
// draw the same mask.
Tensor dropout_factors(const Pattern& pattern, const c10::SymInt& columns, const Tensor& seed,
                       const c10::SymInt& heads, double p, at::ScalarType dtype);

}  // namespace gradops
