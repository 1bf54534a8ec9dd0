// What the segment operators share: the checks of their arguments, and the view of their values.
#pragma once

#include <c10/util/accumulate.h>

#include "ops/framework/checks.h"
#include "ops/framework/tensor_views.h"

namespace gradops {

inline void check_values(const Checks& check, Argument values) {
  check.strided(values);
  check.floating(values);
  TORCH_CHECK(values.tensor.dim() > 0, check.op, ": ", values.name,
              " must have a dim of entries, but is 0-D");
}

inline void check_ptr(const Checks& check, const Tensor& ptr, Argument values) {
  check.index_vector({"ptr", ptr}, values);
  TORCH_CHECK(ptr.sym_size(0) > 0, check.op, ": ptr must hold at least the offset 0, but is empty");
}

inline void check_index(const Checks& check, const std::optional<Tensor>& index,
                        const std::optional<c10::SymInt>& num_nodes, Argument values, int64_t dim) {
  TORCH_CHECK_VALUE(index, check.op, ": one of index and ptr is needed, but both are None");
  check.index_vector({"index", *index}, values);
  check.shape({"index", *index}, values.tensor.sym_sizes().slice(dim, 1));
  TORCH_CHECK_VALUE(!num_nodes || num_nodes->sym_ge(0).expect_true(__FILE__, __LINE__), check.op,
                    ": num_nodes must not be negative, but is ", *num_nodes);
}

// The number of groups gives the result its shape, so this waits for the device. The arithmetic
// comes before `item`, because a trace needs the number that was read to be the size itself.
inline c10::SymInt count_groups(const Checks& check, const Tensor& index) {
  if (TORCH_GUARD_OR_FALSE(index.sym_numel().sym_eq(0))) return 0;
  c10::SymInt groups = index.max().to(at::kLong).clamp_min(0).add(1).item().toSymInt();
  TORCH_SYM_CHECK(groups.sym_gt(0), check.op, ": index is too large");
  return groups;
}

// Checks the offsets of a call without entries, which no engine will see.
inline void require_no_entries(const Tensor& offsets) {
  require_indices(offsets.eq(0).all(), "offsets", "must all be 0 where there are no entries");
}

// A SegmentView whose groups are yet to be set. It keeps alive what its operands point to.
class SegmentValues {
 public:
  SegmentValues(Formula formula, const FormulaOptions& options, const Tensor& a, const Tensor& b,
                const Tensor& result, int64_t dim)
      : view{{formula, options}}, dim_(dim) {
    const Tensor& model = a.defined() ? a : result;
    SliceView& values = view.values;
    values.input_type = values.result_type = dtype_of(model);
    values.slice_input_type = accumulation_type(values.input_type);
    values.outer = c10::multiply_integers(model.sizes().slice(0, dim));
    values.length = model.size(dim);
    values.inner = c10::multiply_integers(model.sizes().slice(dim + 1));
    values.a = operand(a);
    values.b = operand(b);
    values.result = operand(result);
  }

  // `tensor` is shaped like the values, except along their segmented dim.
  Operand operand(const Tensor& tensor) {
    if (!tensor.defined()) return {};
    const int64_t length = tensor.size(dim_), inner = view.values.inner;
    if (tensor.is_contiguous())
      return {input_data(held_.emplace_back(tensor)), length * inner, inner, 1};
    const Tensor& flat = held_.emplace_back(tensor.reshape({view.values.outer, length, inner}));
    return {input_data(flat), flat.stride(0), flat.stride(1), flat.stride(2)};
  }

  IndexArray indices(const Tensor& tensor) {
    return index_array(held_.emplace_back(tensor.contiguous()));
  }

  // The last dim holds one batch of offsets. An engine needs a group for its entries to be in.
  void group_by(const Tensor& offsets) {
    const int64_t bounds = offsets.size(-1);
    if (bounds == 1) throw cpu::MalformedIndices("must rise from 0 to the number of entries");
    view.by_offsets = {indices(offsets), offsets.numel() / bounds, bounds - 1};
  }

  SegmentView view;

 private:
  int64_t dim_;
  c10::SmallVector<Tensor, 8> held_;
};

}  // namespace gradops
