// From checked tensors of any strides to a run of the slice engine.
#pragma once

#include <array>

#include "core/slice/registry.h"
#include "ops/framework/tensor_views.h"

namespace gradops {

// A tensor that the formula does not declare is undefined.
struct SliceTensors {
  Tensor a, b;
  Tensor result;  // newly allocated, or `a`; undefined if the formula only reduces
  // Each has size 1 along the slice, lacks that dim, or is 0-D. They are in the accumulation type,
  // except that the input of a Reference::kSliceInput formula may have the dtype of `a`. Outputs
  // are contiguous, or from allocate_slice_output.
  std::array<Tensor, kMostPerSlice> per_slice{};
  Tensor labels{};  // int64, and shaped like a per-slice operand
};

// A tensor for a per-slice output, in the accumulation type of `a` and the dim order of `result`.
Tensor allocate_slice_output(const Tensor& a, const Tensor& result, int64_t dim);

// The shape of a tensor with one value for each slice of `x`.
c10::SymDimVector per_slice_shape(const Tensor& x, int64_t dim);

// Computes `formula` along the non-negative `dim`. `labels.of` is filled in from `tensors.labels`.
void run_slices(Formula formula, const FormulaOptions& options, const SliceTensors& tensors,
                int64_t dim, const Labels& labels = {}, const Summary& summary = {});

}  // namespace gradops
