// The segment engine for inputs that one wave of blocks can hold in registers. Their time goes to
// launches and waits, not to traffic, so a block does everything for its tile of entries alone: it
// looks up the groups, and reads the whole of any group that it shares with another tile.
#pragma once

#include <optional>

#include "cuda/common/engines.h"

namespace gradops::cuda {

// A thread holds this many consecutive entries of one head.
constexpr int kSoloChunk = 8;
// Every block has a thread for each probe of the offsets.
constexpr int kSoloProbes = 128;

constexpr int most_solo_threads(int element_bytes) {
  return (element_bytes == 8 ? 4096 : 8192) / kSoloChunk;
}

struct SoloOperand {
  void* data;
  unsigned outer, along, inner;
};

// The grid is [tiles, sheets of kWarp heads, outer].
struct SoloPlan {
  IndexArray offsets, order;
  int outer, entries, heads, groups;
  int lane_bits;  // of the threads for one entry
  int threads, tile_entries, tiles;
  int probe_step;      // in groups
  int checked_groups;  // by each tile
  bool in_packs;       // one head, and every operand contiguous and aligned
  SoloOperand a, b, result;
  FormulaOptions options;
  KeyGroups keys;  // if there are no offsets

  // The usual case has a kernel of its own, with half the instructions.
  bool is_lean() const {
    return in_packs && offsets.data != nullptr && order.data == nullptr && outer == 1;
  }
};

// Nothing if the view is better left to the tiles that cooperate.
std::optional<SoloPlan> plan_solo_tiles(const SegmentView& view, const Context& context);

}  // namespace gradops::cuda
