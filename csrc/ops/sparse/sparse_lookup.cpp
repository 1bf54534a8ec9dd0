#include "ops/sparse/sparse_lookup.h"

#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/empty.h>

#include "ops/framework/checks.h"
#include "ops/framework/engines.h"
#include "ops/framework/tensor_views.h"

namespace gradops {
namespace {

// `values` is [entries..., dense...], where the entry dims have merged into one of `entry_stride`.
void describe_values(MatchView& view, const Tensor& values, int64_t entry_dims,
                     int64_t entry_stride) {
  view.source_values = values.const_data_ptr();
  view.entry_stride = entry_stride;
  const auto add_dim = [&](int64_t extent, int64_t stride) {
    view.width *= extent;
    view.dense_extent[view.dense_dims] = extent;
    view.dense_strides.of[view.dense_dims++] = stride;
  };
  for (int64_t d = entry_dims; d < values.dim(); ++d) {
    if (values.size(d) > 1) add_dim(values.size(d), values.stride(d));
  }
  // Wider elements move as several words.
  view.element_size = static_cast<int>(smaller(values.element_size(), 8));
  const int64_t words = values.element_size() / view.element_size;
  if (words == 1) return;
  view.entry_stride *= words;
  for (int64_t& stride : view.dense_strides.of) stride *= words;
  add_dim(words, 1);
}

Tensor match(MatchView& view, SparseParts& target, const Tensor& source_values) {
  Tensor result = at::empty(target.values.sizes(), source_values.options());
  if (result.numel() == 0) return result;
  if (source_values.numel() == 0) return result.zero_();
  view.target = target.entries();
  view.result = result.data_ptr();
  run_on(result.device(), view);
  return result;
}

Tensor read_strided(const Tensor& source, SparseParts& target) {
  MatchView view;
  std::copy_n(source.strides().begin(), target.indexed_dims(), view.weights.of);
  describe_values(view, source, target.indexed_dims(), 1);
  return match(view, target, source);
}

Tensor read_sparse(SparseParts& source, SparseParts& target) {
  const int64_t dims = std::max(source.indexed_dims(), target.indexed_dims());
  if (source.indexed_dims() < dims) source = source.as_coo(dims);
  if (target.indexed_dims() < dims) {
    SparseParts expanded = target.as_coo(dims);
    return read_sparse(source, expanded).view(target.values.sizes());
  }
  if (!source.compressed() && !source.coalesced)
    source = SparseParts(searchable(source.with_values(source.values)));
  MatchView view;
  view.source = source.entries();
  view.comparable = source.layout == target.layout && target.coalesced &&
                    source.indices.sizes() == target.indices.sizes();
  view.weights =
      row_major_keys(source.shape, dims, source.compressed() ? source.plain_dim() : -1).weights;
  const Tensor values = source.values.flatten(0, source.batch_dims());
  describe_values(view, values, 1, values.stride(0));
  return match(view, target, values);
}

// For a tensor that goes to one of torch's conversions, which trust its indices.
void check_indices(SparseParts parts) {
  Checks("torch_gradops").blaming("the indices of a sparse tensor", [&] { parts.keys({}); });
}

// The CSR or CSC tensor with one entry for each block.
SparseParts block_pattern(const Tensor& blocks) {
  const bool by_rows = blocks.layout() == at::kSparseBsr;
  const Tensor offsets = by_rows ? blocks.crow_indices() : blocks.ccol_indices(),
               indices = by_rows ? blocks.col_indices() : blocks.row_indices();
  const int64_t batch_dims = offsets.dim() - 1;
  c10::DimVector shape(blocks.sizes().slice(0, batch_dims + 2));
  for (const int64_t d : {batch_dims, batch_dims + 1})
    shape[d] /= larger(blocks.values().size(d + 1), 1);
  return SparseParts(at::_sparse_compressed_tensor_unsafe(
      offsets, indices, indices, shape,
      indices.options().layout(by_rows ? at::kSparseCsr : at::kSparseCsc)));
}

}  // namespace

Tensor searchable(const Tensor& sparse) {
  const BelowAutograd below_autograd;
  if (sparse.layout() == at::kSparseBsr || sparse.layout() == at::kSparseBsc) {
    check_indices(block_pattern(sparse));
    return searchable(sparse.to_sparse());
  }
  if (!sparse.is_sparse() || sparse.is_coalesced()) return sparse;
  // torch sums duplicates one by one in their own type, which loses small terms.
  const at::ScalarType type = sparse.scalar_type();
  const at::ScalarType widest = sparse.is_floating_point() ? at::kDouble
                                : sparse.is_complex()      ? at::kComplexDouble
                                                           : type;
  const SparseParts given(sparse);
  check_indices(given);
  const SparseParts summed(given.with_values(given.values.to(widest)).coalesce());
  return summed.with_values(summed.values.to(type));
}

Tensor read_at_entries(const Tensor& source, const Tensor& pattern) {
  SparseParts target(pattern);
  if (source.layout() == at::kStrided) return read_strided(source, target);
  SparseParts parts(source.is_sparse() ? source : searchable(source));
  if (!parts.shares_pattern_with(target)) return read_sparse(parts, target);
  // A COO tensor hands out its own values tensor, which must not get the result's autograd history.
  return parts.compressed() ? parts.values : parts.values.alias();
}

}  // namespace gradops
