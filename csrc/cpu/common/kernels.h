// The single-threaded SIMD kernels, which are compiled once for each instruction set. Threads,
// strides and index checks are the drivers' business, and are compiled once.
#pragma once

#include "core/pattern/scores.h"
#include "core/slice/views.h"

namespace gradops {
enum class Reduction : uint8_t;
}  // namespace gradops

namespace gradops::cpu {

// Strides in elements. Columns are contiguous; so are rows, if there is only one column.
struct BoxOperand {
  void* data = nullptr;
  int64_t slab = 0, row = 0;
};

constexpr int64_t kMostColumns = 1024;

// All in the accumulation type.
struct BoxLabels {
  static constexpr int kElsewhere = -1, kIgnored = -2;
  BoxOperand positions;  // the row of each slice's label, or kElsewhere or kIgnored
  BoxOperand weights;
  const void* class_weights = nullptr;  // by row, if elements need them
  double weight_sum = 0;
};

// Slices that run down `rows`, one for each (slab, column).
struct Box {
  BoxOperand a, b, result;
  BoxOperand per_slice[kMostPerSlice];  // in the accumulation type
  BoxLabels labels;
  int64_t slabs = 1, rows = 0, columns = 0;
  FormulaOptions options;
};

// A set of partials is [reference, sum, side sums...][columns] in the accumulation type.
struct FormulaKernels {
  void (*whole)(const Box& box);
  // The one slab's rows are cut at offsets[0] = 0, ..., offsets[groups] = rows.
  void (*grouped)(const Box& box, const int64_t* offsets, int64_t groups);
  // For slices cut into parts: reduce each, merge the sets into the first, then map each. A formula
  // that only reduces concludes instead, in the first part alone.
  void (*reduce)(const Box& box, void* partials);
  void (*merge)(void* partials, int64_t sets, int64_t columns);
  void (*map)(const Box& box, const void* totals);
};

// Elementwise, on a box of one column. The arrays have a number for each of its rows.
struct TableKernels {
  float lowest_max;
  void (*magnitudes)(const Box& box, float* magnitudes);  // null without a running maximum
  void (*terms)(const Box& box, const float* references, float* terms);
  void (*map)(const Box& box, const float* references, const float* sums);
};

// Rows of `width` contiguous numbers; two numbers are one element if `complex`.
struct MatrixBox {
  const void* matrix = nullptr;
  void* product = nullptr;
  int64_t height = 0, width = 0, pitch = 0, product_pitch = 0;
  const void* down = nullptr;    // one element for each row
  const void* across = nullptr;  // one for each column
  void* sums = nullptr;          // in the accumulation type
};

struct MatrixKernels {
  // product = outer(down, conj(across)) and sums = matrixᴴ down; either may be null.
  void (*sum_down)(const MatrixBox& box);
  // sums = conj(matrix) across
  void (*sum_across)(const MatrixBox& box);
  // result = the sum of `sets` arrays of `length` sums
  void (*finish)(const void* sums, int64_t sets, int64_t set_stride, int64_t length, void* result);
};

// In cpu/pattern/pieces.h.
struct PatternKernels;
struct MessagePasses;
// In cpu/block/block_kernels.h.
struct BlockKernels;

struct InstructionSet {
  const char* name;
  FormulaKernels (*for_slices)(Formula formula, Dtype type);
  FormulaKernels (*for_segments)(Formula formula, Dtype type);
  TableKernels (*for_table)(Formula formula, Dtype type);  // not for float64
  MatrixKernels (*for_matrices)(Dtype type, bool complex);
  PatternKernels (*for_patterns)(Dtype type, Score score);
  MessagePasses (*for_messages)(Dtype type, Reduction reduction);
  BlockKernels (*for_blocks)(Dtype type);
};

// NOLINTBEGIN(bugprone-dynamic-static-initializers)
namespace baseline {
extern const InstructionSet kKernels;
}
namespace avx2 {
extern const InstructionSet kKernels;
}
namespace avx512 {
extern const InstructionSet kKernels;
}
// NOLINTEND(bugprone-dynamic-static-initializers)

const InstructionSet& best_kernels();

}  // namespace gradops::cpu
