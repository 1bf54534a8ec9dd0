// How attention and aggregation on the GPU cut the lines of a pattern into tasks of similar length.
#pragma once

#include "core/pattern/operands.h"

namespace gradops {

// Consecutive entries of one line.
struct alignas(16) Task {
  uint64_t begin;
  uint32_t line_low;
  uint16_t entries_and_one;  // the number of entries plus 1; 0 if there is no task
  uint16_t line_high;
};

// Which of its line's pieces a task is.
struct alignas(8) PiecePlace {
  uint32_t index, count;
};

struct PlanCounts {
  uint64_t pieces, long_lines;
};

// Tasks run in this order: the pieces of heavy lines, then the other long lines, so that neither
// holds up the end; then the short lines, near their own order, which keeps a graph's locality.
struct LinePlan {
  int piece_entries = 0;  // a line with more is heavy, and is cut into equal pieces
  int short_entries = 0;  // a line with more is long
  PlanCounts room{};      // the most that any pattern of this size can have
  PlanCounts counts{};    // at least the true counts; the rest of the room holds no task
  int64_t lines = 0;
  char* memory = nullptr;  // on the device
  // Whether work on the current stream may use the plan's counters, which saves clearing its own.
  bool lends_counters = false;

  static constexpr int kCountersPerPiece = 16;

  GRADOPS_INLINE PlanCounts* found() const { return reinterpret_cast<PlanCounts*>(memory); }
  // [room.pieces * kCountersPerPiece] zeros
  GRADOPS_INLINE unsigned* counters() const { return reinterpret_cast<unsigned*>(found() + 1); }
  // [room.pieces + room.long_lines + lines]
  GRADOPS_INLINE Task* tasks() const {
    return reinterpret_cast<Task*>(counters() + room.pieces * kCountersPerPiece);
  }
  GRADOPS_INLINE Task* line_tasks() const { return tasks() + room.pieces + room.long_lines; }
  // [room.pieces]
  GRADOPS_INLINE PiecePlace* places() const {
    return reinterpret_cast<PiecePlace*>(line_tasks() + lines);
  }
  size_t bytes() const {
    return sizeof(PlanCounts) + (room.pieces + room.long_lines + lines) * sizeof(Task) +
           room.pieces * (sizeof(PiecePlace) + kCountersPerPiece * sizeof(unsigned));
  }
};

// One side of a pattern. Only CUDA has a plan.
struct PlannedLines {
  Lines lines;
  LinePlan plan;
};

// Fills in `plan.memory`.
struct PlanView {
  Lines lines;
  LinePlan plan;
};

}  // namespace gradops
