// The SIMD kernels of a transformer's blocks. Each takes the rows from `begin` up to `end`.
#pragma once

#include "core/block/gate.h"
#include "core/block/rotary.h"
#include "core/slice/norm_formulas.h"

namespace gradops::cpu {

// Columns are in the accumulation type, and the weights have their offset added.
struct NormColumns {
  void *weights, *biases;
};

struct BlockKernels {
  void (*widen_columns)(const NormView& view, NormColumns columns);
  void (*norm)(const NormView& view, NormColumns columns, int64_t begin, int64_t end);
  // Adds to `sums`, which is [column_sums(), width].
  void (*norm_grad)(const NormGradView& view, NormColumns columns, int64_t begin, int64_t end,
                    void* sums);
  void (*finish_columns)(const NormGradView& view, const void* sums, int64_t sets);
  // For `gate`, `begin` and `end` count elements, not rows.
  void (*gate)(const GateView& view, int64_t begin, int64_t end);
  void (*rotary)(const RotaryView& view, int64_t begin, int64_t end);
};

}  // namespace gradops::cpu
