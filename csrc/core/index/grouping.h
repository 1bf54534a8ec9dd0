// Groups a pattern's entries by rows (side 0) and by columns (side 1), as a stable sort would.
#pragma once

#include "core/index/entries.h"

namespace gradops {

struct StridedIndices {
  IndexArray array;
  int64_t stride = 1;

  GRADOPS_INLINE int64_t operator[](int64_t i) const { return array[i * stride]; }
};

struct IndexResult {
  void* data = nullptr;
  bool wide = false;

  GRADOPS_INLINE int64_t operator[](int64_t i) const { return IndexArray{data, wide}[i]; }
  GRADOPS_INLINE void set(int64_t i, int64_t value) const { store_index(data, wide, i, value); }
};

// The bits of GroupingView::findings.
constexpr uint32_t kFoundMalformed = 1;
GRADOPS_INLINE constexpr uint32_t found_reordered(int side) { return 2U << side; }

// The given indices are not trusted: whatever they hold, no method reads outside them.
struct GroupingView {
  struct Side {
    StridedIndices given;
    int64_t extent = 0;
    IndexResult offsets, partners, order;
  };

  Side sides[2];
  // Whether side 0 is given as offsets. It then gets no order.
  bool compressed = false;
  // Whether each side has one more line, to which the given entries (i, i) move, whatever i is.
  bool has_spare_line = false;
  // After the given entries come (0, 0), (1, 1) and so on, up to `count` in all.
  int64_t given_count = 0, count = 0;
  // Starts at zero. If it is null, which only CUDA allows, a malformed index trips an assertion.
  uint32_t* findings = nullptr;

  GRADOPS_INLINE int64_t lines(int side) const { return sides[side].extent + has_spare_line; }
  GRADOPS_INLINE bool is_compressed(int side) const { return compressed && side == 0; }
  GRADOPS_INLINE int64_t given_length(int side) const {
    return is_compressed(side) ? sides[0].extent + 1 : given_count;
  }

  GRADOPS_INLINE bool is_spare(int64_t entry) const {
    return has_spare_line && sides[0].given[entry] == sides[1].given[entry];
  }

  GRADOPS_INLINE bool is_valid(int side, int64_t i) const {
    const Side& own = sides[side];
    const int64_t index = own.given[i];
    if (!is_compressed(side)) return (index >= 0 && index < own.extent) || is_spare(i);
    const bool rises = i == 0 ? index == 0 : index >= 0 && index >= own.given[i - 1];
    return rises && (i == own.extent ? index == count : index <= count);
  }

  // The row or the column of an entry; 0 for an index out of range.
  GRADOPS_INLINE int64_t line_of(int side, int64_t entry) const {
    const Side& own = sides[side];
    if (entry >= given_count) return entry - given_count;
    if (is_compressed(side)) {
      return partition_point(0, own.extent - 1,
                             [&](int64_t line) { return own.given[line + 1] <= entry; });
    }
    const int64_t index = own.given[entry];
    if (is_spare(entry)) return own.extent;
    return index < 0 || index >= own.extent ? 0 : index;
  }
};

namespace cpu {
void run(const GroupingView& view);
}

namespace cuda {
class Context;
void run(const GroupingView& view, Context& context);
}  // namespace cuda

}  // namespace gradops
