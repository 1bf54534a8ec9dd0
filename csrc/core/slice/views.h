// What operators hand to engines: pointers, extents and strides (in elements). No extent is 0.
#pragma once

#include "core/common.h"
#include "core/slice/options.h"

namespace gradops {

// The most dims besides (outer, length, inner). They arise where strides don't let dims merge.
constexpr int kMaxBatchDims = 4;

struct Operand {
  void* data = nullptr;
  int64_t outer = 0, along = 0, inner = 0;
  int64_t batch[kMaxBatchDims] = {};
};

constexpr int kMostPerSlice = 6;

// Each slice's label is the class of one of its elements, or `ignored`. Any other is an error.
struct Labels {
  Operand of;  // int64
  int64_t ignored = 0;
  // A slice may hold only some of the classes, from `first` on.
  int64_t first = 0, classes = 0;
  // In the accumulation type. Null stands for weights of 1.
  const void* weights = nullptr;
  const void* weight_sum = nullptr;  // not null if a slice's elements need their weights too

  GRADOPS_INLINE bool is_class(int64_t label) const {
    return static_cast<uint64_t>(label) < static_cast<uint64_t>(classes);
  }
};

// The sums over all slices of a formula's last two outputs, a loss and its weight. They are in the
// accumulation type.
struct Summary {
  void* loss = nullptr;
  void* weight = nullptr;
  bool is_mean = false;

  // As in PyTorch, a mean without any weight is NaN even where smoothing leaves it a loss.
  template <class A>
  GRADOPS_INLINE A reduced(A losses, A weights) const {
    return !is_mean ? losses : (weights == 0 ? weights : losses) / weights;
  }
};

// Slices of `length` elements, one for each (batch..., outer, inner). `inner` is 1 when every
// operand runs fastest along the slice. `result` is dense, and overlaps nothing else or is `a`. For
// a formula that only reduces it is always `a`, which is then not written and may have any strides.
struct SliceView {
  Formula formula{};
  FormulaOptions options;
  Dtype input_type{}, result_type{};
  Dtype slice_input_type{};  // the accumulation type; a CUDA kSliceInput may have `input_type`
  int64_t outer = 1, length = 1, inner = 1;
  int batch_dims = 0;
  int64_t batch[kMaxBatchDims] = {};
  // An operand that the formula does not declare is null.
  Operand a, b, result;
  // One value for each slice, so `along` is 0. Outputs are in the accumulation type, and a null one
  // is skipped.
  Operand per_slice[kMostPerSlice];
  Labels labels;
  Summary summary;

  int64_t batches() const {
    int64_t count = 1;
    for (int d = 0; d < batch_dims; ++d) count *= batch[d];
    return count;
  }

  // Elements from the operand's first to past its last.
  int64_t span(const Operand& operand) const {
    int64_t last =
        (outer - 1) * operand.outer + (length - 1) * operand.along + (inner - 1) * operand.inner;
    for (int d = 0; d < batch_dims; ++d) last += (batch[d] - 1) * operand.batch[d];
    return last + 1;
  }

  GRADOPS_INLINE int64_t batch_offset(const Operand& operand, int64_t index) const {
    int64_t offset = 0;
    for (int d = 0; d < batch_dims; ++d) {
      offset += index % batch[d] * operand.batch[d];
      index /= batch[d];
    }
    return offset;
  }
};

// PyTorch's own limit on a tensor's rank.
constexpr int kMaxSparseDims = 64;

// Groups given by `batches` arrays of `groups + 1` offsets, each running from 0 to an equal share
// of the entries.
struct OffsetGroups {
  IndexArray offsets;
  int64_t batches = 1, groups = 0;
};

// Groups given by runs of equal keys. A key is a column of a [dims, entries] array whose columns
// are in lexicographic order; row d lies in [0, extent[d]).
struct KeyGroups {
  IndexArray keys;
  int dims = 0;
  int64_t dim_stride = 0;
  int64_t extent[kMaxSparseDims] = {};

  // Negative, zero or positive as entry i's key is below, equal to or above entry j's.
  GRADOPS_INLINE int compare(int64_t i, int64_t j) const {
    for (int d = 0; d < dims; ++d) {
      const int64_t left = keys[d * dim_stride + i], right = keys[d * dim_stride + j];
      if (left != right) return left < right ? -1 : 1;
    }
    return 0;
  }

  GRADOPS_INLINE bool in_range(int64_t i) const {
    bool inside = true;
    for (int d = 0; d < dims; ++d) {
      inside &= static_cast<uint64_t>(keys[d * dim_stride + i]) < static_cast<uint64_t>(extent[d]);
    }
    return inside;
  }
};

// Groups named by an index in any order.
struct IndexGroups {
  IndexArray index;
  int64_t groups = 0;
};

// Values [outer, length, inner] whose `length` entries are cut into groups. There are no batch
// dims, and input and result have one type. Per-slice operands are [outer, groups, inner], and need
// one batch of offsets.
struct SegmentView {
  SliceView values;
  OffsetGroups by_offsets;  // used if its offsets are not null
  IndexGroups by_index;     // used if its index is not null
  KeyGroups by_keys;
  IndexArray order;  // if not null, the groups' i-th entry is stored at order[i]
};

struct VectorOperand {
  void* data = nullptr;
  int64_t stride = 1;
};

// grad_mat (row-major) = outer(grad, conj(vec)) and grad_vec (dense) = matᴴ grad. A null result is
// skipped. A complex element is two of `type`, and counts as one in the strides. On CUDA a real
// `grad` may be null, and then stands for ones.
struct MatrixVectorView {
  Dtype type{};
  bool complex = false;
  int64_t rows = 0, columns = 0;
  const void* mat = nullptr;
  int64_t row_stride = 0, column_stride = 0;
  VectorOperand grad, vec;
  void* grad_mat = nullptr;
  void* grad_vec = nullptr;

  bool column_major() const { return row_stride == 1 && column_stride != 1; }
};

}  // namespace gradops
