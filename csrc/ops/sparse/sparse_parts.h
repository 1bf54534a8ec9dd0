// COO, CSR and CSC tensors taken apart and put together. Autograd sees none of this.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>

#include "core/index/entries.h"

namespace gradops {

using at::Tensor;
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

class SparseParts {
 public:
  // Checks that the parts' shapes agree, which torch does not always do.
  explicit SparseParts(const Tensor& sparse);

  bool compressed() const { return layout != at::kSparse; }
  // The number of batch and sparse dims.
  int64_t indexed_dims() const { return static_cast<int64_t>(shape.size()) - dense_dims; }
  int64_t batch_dims() const { return compressed() ? indexed_dims() - 2 : 0; }
  // For compressed layouts: the dim that `indices` run along, and that of `offsets`.
  int64_t plain_dim() const { return indexed_dims() - (layout == at::kSparseCsr ? 1 : 2); }
  int64_t line_dim() const { return indexed_dims() - (layout == at::kSparseCsr ? 2 : 1); }

  // True only if the patterns are known to be equal without reading an index.
  bool shares_pattern_with(const SparseParts& other) const;

  // Valid while this object lives.
  Entries entries();

  Tensor with_values(const Tensor& new_values) const;
  // With copies of the index tensors.
  SparseParts with_own_indices() const;

  // The weighted sum of each entry's coordinates.
  Tensor keys(const Weights& weights);

  // The same entries, in the same order, in COO layout with `sparse_dims` >= indexed_dims().
  SparseParts as_coo(int64_t sparse_dims);

  at::Layout layout;
  c10::DimVector shape;
  int64_t dense_dims;
  bool coalesced;
  Tensor offsets, indices, values;

 private:
  Tensor contiguous_offsets_, contiguous_indices_;
};

// Row-major weights over the first `dims` extents, skipping dim `without`.
KeyView row_major_keys(at::IntArrayRef shape, int64_t dims, int64_t without = -1);

}  // namespace gradops
