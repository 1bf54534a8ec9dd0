#include "ops/sparse/sparse_parts.h"

#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <c10/util/accumulate.h>

#include "ops/framework/engines.h"
#include "ops/framework/tensor_views.h"

namespace gradops {
namespace {

bool same_view(const Tensor& a, const Tensor& b) {
  if (!a.defined()) return !b.defined();
  // torch.func's wrappers hide their memory.
  if (!a.has_storage() || !b.has_storage()) return false;
  return a.const_data_ptr() == b.const_data_ptr() && a.scalar_type() == b.scalar_type() &&
         a.sizes() == b.sizes() && a.strides() == b.strides();
}

}  // namespace

SparseParts::SparseParts(const Tensor& sparse)
    : layout(sparse.layout()), shape(sparse.sizes()), dense_dims(sparse.dense_dim()) {
  const BelowAutograd below_autograd;
  coalesced = compressed() || sparse.is_coalesced();
  TORCH_CHECK(shape.size() < kMaxSparseDims, "torch_gradops: a sparse tensor must have fewer than ",
              kMaxSparseDims, " dims, but has ", shape.size());
  const at::IntArrayRef sizes(shape), dense = sizes.slice(indexed_dims());
  values = compressed() ? sparse.values() : sparse._values();
  indices = !compressed()              ? sparse._indices()
            : layout == at::kSparseCsr ? sparse.col_indices()
                                       : sparse.row_indices();
  bool agree = values.dim() == batch_dims() + 1 + dense_dims &&
               values.sizes().slice(batch_dims() + 1) == dense;
  if (compressed()) {
    offsets = layout == at::kSparseCsr ? sparse.crow_indices() : sparse.ccol_indices();
    c10::DimVector expected(sizes.slice(0, batch_dims()));
    const int64_t lines = shape[line_dim()];
    expected.push_back(lines + 1);
    agree = agree && offsets.sizes() == at::IntArrayRef(expected) &&
            (lines > 0 || indices.numel() == 0);
    expected.back() = agree ? values.size(batch_dims()) : 0;
    agree = agree && indices.sizes() == at::IntArrayRef(expected) &&
            values.sizes().slice(0, expected.size()) == indices.sizes();
    for (const Tensor& array : {offsets, indices})
      agree &= array.scalar_type() == at::kInt || array.scalar_type() == at::kLong;
  } else {
    agree = agree && indices.sizes() == at::IntArrayRef{indexed_dims(), values.size(0)};
  }
  TORCH_CHECK(agree, "torch_gradops: a ", layout, " tensor of shape ", sizes,
              " is malformed: its indices have shape ", indices.sizes(), " and its values ",
              values.sizes(),
              compressed() && offsets.dim() <= batch_dims()
                  ? ". Its offsets must have a row for each batch; if they are flat, reshape them, "
                    "and the indices and values too"
                  : "",
              ". If it is a sum of batched or hybrid CSR tensors, which PyTorch garbles, add their "
              "values instead");
}

bool SparseParts::shares_pattern_with(const SparseParts& other) const {
  return layout == other.layout && (coalesced || other.coalesced) &&
         same_view(indices, other.indices) && same_view(offsets, other.offsets);
}

Entries SparseParts::entries() {
  TORCH_CHECK_NOT_IMPLEMENTED(
      indices.has_storage(),
      "torch_gradops: under torch.func, a sparse softmax must run along the last sparse dim and "
      "get a sparse gradient; use segment_softmax on strided values");
  Entries made{compressed() ? Storage::kCompressed : Storage::kCoordinates};
  made.dims = static_cast<int>(indexed_dims());
  std::copy_n(shape.begin(), made.dims, made.extent);
  contiguous_indices_ = indices.contiguous();
  made.indices = index_array(contiguous_indices_);
  made.count = compressed() ? indices.numel() : indices.size(1);
  if (!compressed()) return made;
  contiguous_offsets_ = offsets.contiguous();
  made.offsets = index_array(contiguous_offsets_);
  made.plain_dim = static_cast<int>(plain_dim());
  made.line_dim = static_cast<int>(line_dim());
  made.batches = offsets.numel() / offsets.size(-1);
  made.per_batch = indices.size(-1);
  return made;
}

Tensor SparseParts::with_values(const Tensor& new_values) const {
  const BelowAutograd below_autograd;
  const at::TensorOptions options = new_values.options().layout(layout);
  if (compressed())
    return at::_sparse_compressed_tensor_unsafe(offsets, indices, new_values.alias(), shape,
                                                options);
  return at::_sparse_coo_tensor_with_dims_and_tensors(indexed_dims(), dense_dims, shape, indices,
                                                      new_values, options, coalesced);
}

SparseParts SparseParts::with_own_indices() const {
  const BelowAutograd below_autograd;
  SparseParts own = *this;
  own.indices = indices.clone(at::MemoryFormat::Contiguous);
  if (compressed()) own.offsets = offsets.clone(at::MemoryFormat::Contiguous);
  return own;
}

Tensor SparseParts::keys(const Weights& weights) {
  KeyView view{entries(), weights, INT64_MAX, true};
  Tensor result = at::empty({view.entries.count}, indices.options().dtype(at::kLong));
  view.keys = result.data_ptr();
  if (view.entries.count > 0) run_on(result.device(), view);
  return result;
}

SparseParts SparseParts::as_coo(int64_t sparse_dims) {
  const BelowAutograd below_autograd;
  const at::IntArrayRef sizes(shape);
  const int64_t old_dims = indexed_dims(),
                count = c10::multiply_integers(values.sizes().slice(0, batch_dims() + 1));
  const int64_t copies = c10::multiply_integers(sizes.slice(old_dims, sparse_dims - old_dims));
  const Weights strides = row_major_keys(sizes, sparse_dims).weights;
  const Tensor flat = keys(strides)
                          .unsqueeze(1)
                          .add(at::arange(copies, indices.options().dtype(at::kLong)))
                          .flatten();
  std::vector<Tensor> coordinates;
  for (int64_t d = 0; d < sparse_dims; ++d) {
    coordinates.push_back(flat.div(strides.of[d], "trunc").remainder(larger(sizes[d], 1)));
  }
  c10::DimVector values_shape(sizes.slice(sparse_dims));
  values_shape.insert(values_shape.begin(), count * copies);

  SparseParts coo = *this;
  coo.layout = at::kSparse;
  coo.dense_dims = static_cast<int64_t>(shape.size()) - sparse_dims;
  // Even CSR may have unsorted rows.
  coo.coalesced = !compressed() && coalesced;
  coo.offsets = Tensor();
  coo.indices = at::stack(coordinates);
  coo.values = values.reshape(values_shape);
  return coo;
}

KeyView row_major_keys(at::IntArrayRef shape, int64_t dims, int64_t without) {
  // torch refuses shapes whose number of elements overflows, so `bound` can't overflow.
  KeyView view;
  view.bound = 1;
  for (int64_t d = dims - 1; d >= 0; --d) {
    if (d == without) continue;
    view.weights.of[d] = view.bound;
    view.bound *= larger(shape[d], 1);
  }
  return view;
}

}  // namespace gradops
