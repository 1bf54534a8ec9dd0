// How the slice engine cuts a view into blocks. Plans know no formula and no C++ element type.
#pragma once

#include "core/slice/views.h"
#include "cuda/common/tuning.h"

namespace gradops::cuda {

enum class Pass : uint8_t {
  kWhole,    // nothing is split
  kCluster,  // the parts stay on chip, and read each other's partials from shared memory
  kReduce,   // first of two passes: publish partials
  kMap,      // second of two passes: read the totals
};

// Slices too long for one block. A panel (one row, or the neighbouring slices that a box spans) is
// cut along its length into parts, one for each block.
struct Split {
  Pass pass = Pass::kWhole;
  int parts = 1;
  int width = 1;             // slices in a panel, a power of two
  void* partials = nullptr;  // slots [panel][part]
  void* totals = nullptr;    // slots [panel]
  void* shares = nullptr;    // of a Summary, one for each warp
};

constexpr int kMostRowThreads = 1024;
// A one-way formula holds nothing for long, so small blocks take a long row in parts or in rounds.
constexpr int kOneWayRowThreads = 256;
// Packs that a thread of the row kernel holds, of all inputs together.
constexpr int kHeldPacks = 8;

struct RowPlan {
  SliceView view;
  int64_t rows = 0;
  int block_threads = 0;
  int team_size = 0;   // a power of two up to a warp, or the block size
  int part_packs = 0;  // packs in the part of a row that one team takes
  bool light = false;  // one pack for each thread
  // Rows may start or end between packs; then the team is at least as large as a pack.
  bool ragged = false;
  // The input's packs line up with the result's in every row.
  bool a_aligned = false, b_aligned = false;
  Split split;
  unsigned scalars = 0;  // see SliceFacts

  void keep_first_part() { split.parts = 1; }
};

constexpr int kColumnThreads = 128, kStripColumns = 4 * kWarp;
// A thread of the column kernel has registers for this many operands of each of its slices.
constexpr int kMostColumnOperands = 4;

// For the column kernel of one_way_columns.cuh, which splits no slice.
struct ColumnPlan {
  SliceView view;
  unsigned strips = 0;  // in a slab
  unsigned warps = 0;   // one for each strip; 0 if the view does not suit this kernel
  Split split;
  unsigned scalars = 0;  // see SliceFacts
};

constexpr int kBoxThreads = 128;

enum Axis : uint8_t { kInner, kAlong, kOuter };

// Division by multiplication, exact while numerator * divisor < 2³².
struct Divisor {
  int value = 1;
  uint64_t magic = uint64_t{1} << 32;

  Divisor() = default;
  explicit Divisor(int divisor) : value(divisor), magic((uint64_t{1} << 32) / divisor + 1) {}
  GRADOPS_INLINE int divide(int n) const {
    return static_cast<int>(static_cast<uint32_t>(n) * magic >> 32);
  }
};

// The most packs that a run of `length` elements touches.
GRADOPS_INLINE int packs_in_run(int length, int pack, bool ragged) {
  return (length + (ragged ? 2 * pack - 2 : 0)) / pack;
}

// How a block's threads move one operand's box between global and shared memory.
struct Walk {
  struct Loop {
    Axis axis = kInner;
    Divisor threads;        // side by side along this axis
    Divisor threads_below;  // along the axes that run faster in global memory
    int shared_stride = 0;
    int64_t global_stride = 0;
  };
  Loop loops[3];  // innermost first
  int threads = 0;
  // This many axes, from kInner on, form runs that move as packs. 0: elements move one by one.
  int run_axes = 0;
  bool one_run = false;  // the whole box is a single run
  // The operand's first element and its end; a pack between them may be read whole.
  const void* low = nullptr;
  const void* high = nullptr;
};

struct BoxPlan {
  SliceView view;
  int extent[3] = {};                      // of a full box, by Axis
  unsigned boxes[3] = {};                  // by Axis
  int along_stride = 0, outer_stride = 0;  // in shared memory
  // Threads compute on packs of slices and write them straight to global memory.
  bool packed = false;
  // Shared memory mirrors the result's misalignment, so that runs still move as packs.
  bool ragged = false;
  Divisor units;  // the packs or slices in a slab, each of which gets a team in turn
  int team_size = 1, team_stride = 1;
  Walk a, b, result, slice_input;
  // Byte offsets in shared memory; `a` is at 0.
  int b_at = 0, result_at = 0, slice_input_at = 0, scratch_at = 0, mailbox_at = 0;
  int shared_bytes = 0;
  int64_t panels = 0;
  Split split;
  unsigned scalars = 0;  // see SliceFacts

  void keep_first_part() { split.parts = 1, boxes[kAlong] = 1; }
};

bool suits_rows(const SliceView& view);
ColumnPlan plan_columns(const SliceView& view);
RowPlan plan_rows(const SliceView& view, int most_cluster_blocks);
BoxPlan plan_boxes(const SliceView& view, int most_cluster_blocks, int most_shared_bytes);

}  // namespace gradops::cuda
