// How a sparsity pattern and its operands are described to an engine. Strides count elements.
#pragma once

#include "core/common.h"

namespace gradops {

// A pattern grouped by rows or by columns. The arrays are contiguous, and are not trusted.
struct Lines {
  IndexArray offsets;   // [count + 1]
  IndexArray partners;  // [entries]: each entry's other coordinate; aggregation may leave it null
  IndexArray order;     // if not null, the lines' i-th entry has its values at order[i]
  int64_t count = 0, partner_count = 0, entries = 0;
};

// [batch, index, head, width], where `index` is a row, a column or an entry, and `width` is
// contiguous. A scalar for each head has width 1. An absent operand is null.
struct HeadOperand {
  void* data = nullptr;
  int64_t batch = 0, index = 0, head = 0;
  int64_t width = 0;
  bool wide = false;  // in the accumulation type, beside 16-bit operands
};

// A hash of the entry's position decides whether it is dropped, so every pass draws the same mask
// and none is stored.
struct Dropout {
  const int64_t* seeds = nullptr;  // one for each batch; null without dropout
  uint64_t drop_below = 0;         // drops if a 32-bit hash is below this
  double kept_gain = 1;

  // SplitMix64. `place` is position * heads + head.
  GRADOPS_INLINE bool drops(uint64_t seed, uint64_t place) const {
    uint64_t z = seed + (place + 1) * 0x9e3779b97f4a7c15U;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9U;
    z = (z ^ z >> 27) * 0x94d049bb133111ebU;
    return z >> 32 < drop_below;
  }
};

}  // namespace gradops
