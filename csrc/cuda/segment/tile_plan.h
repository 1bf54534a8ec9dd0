// How the segment engine cuts its work. Entries and groups both take shared memory, so they are
// laid on one line, where group g begins at offsets[g] + shift(g). The line is cut into equal
// tiles, one for each block, and a block takes the whole groups that begin in its tile.
//
// A group that ends more than `overhang` entries past its tile is spilled: the next tile's block
// takes it, a window of shared memory at a time. A long group is cut into pieces at the tiles'
// edges instead. Its pieces are first reduced, and once all are, each tile merges their partials
// and finishes its own part. If the group's blocks can all run at once, they wait for each other
// with their pieces in shared memory. Otherwise a later launch reads the pieces again.
#pragma once

#include "core/slice/registry.h"
#include "cuda/common/engines.h"

namespace gradops::cuda {

constexpr int kTileThreads = 128, kTileWarps = kTileThreads / kWarp;
// Blocks for each multiprocessor. With more, a lane's entries no longer fit its registers.
constexpr int kTileBlocks = 6;
// The shared memory that a group takes: where it begins, and its place in a queue.
constexpr int kBytesPerGroup = 2 * sizeof(uint16_t);
// One step of a search in the offsets has 2^kProbeBits probes.
constexpr int kProbeBits = 6;
constexpr int kGroupOperands = 3;
// The bits after the binary point in the plan's fixed-point numbers.
constexpr int kFractionBits = 8;

// Groups are sorted into classes by length. Class c is for up to 2^(c + kLeastHeldBits) entries, as
// far as a warp can hold them with 2^kMostHeldBits in each lane's registers. Two classes of longer
// groups follow: a warp loops over a group of the first, and the whole block over one of the
// second.
constexpr int kLeastHeldBits = 2, kMostHeldBits = 4, kWarpBits = 5;
constexpr int kClasses = kMostHeldBits + kWarpBits - kLeastHeldBits + 3;

// What a launch of the tiles' kernel does.
enum class TileStage : uint8_t {
  kAlone,      // everything, where no group can be long
  kAllAtOnce,  // everything: the blocks in long groups wait at a barrier for the whole grid
  kFirst,      // all that it can, with edges that an earlier kernel has found
  kFinishing,  // only finishing the pieces that the first launch has left
};

struct TileOperand {
  char* data = nullptr;
  int64_t outer = 0, along = 0, inner = 0;  // in bytes
  // The bytes of an entry that move as one, or 0 if consecutive entries are one run of memory with
  // the phase of the window.
  int unit = 0;
};

// What lies at a tile's first edge. Groups that are given by keys have no numbers.
struct alignas(16) TileEdge {
  int64_t group;     // the first group that begins at or after the edge
  int64_t begin;     // its first entry
  int64_t previous;  // the first entry of the group before
  bool is_valid;
  // "It" below is the group before `group`.
  bool is_first;       // this is the first edge that it reaches
  bool spills;         // it ends more than an overhang past the edge
  bool is_long;        // it is long, and has entries after the edge
  bool begins_piece;   // this tile's block reduces it, or a piece of it
  bool waits;          // if it is long, its blocks wait for each other
  uint8_t piece_bits;  // if it is long, one block reduces 2^piece_bits of its tiles
};

struct TilePlan {
  IndexArray offsets;               // null if the groups are given by keys
  int64_t entries = 0, groups = 0;  // of one batch
  int64_t all_entries = 0, heads = 0;
  // Each (outer, batch, sheet of heads) is a problem of its own, with `tiles` tiles.
  unsigned tiles = 0, problems = 0, batches = 0, sheets = 0;
  int pitch = 0;        // the heads in a sheet
  int across_bits = 0;  // a team has 2^across_bits lanes for one entry
  // In fixed point: a group's room on the line, and the mean entries and groups of a tile.
  unsigned group_room = 0, mean_entries = 0, mean_groups = 0;
  int top_probe_bits = 0;
  int tile_entries = 0, overhang = 0, window_entries = 0, shared_bytes = 0;
  int warp_class = 0, most_warp_entries = 0;
  int most_whole_entries = 0;    // a group with more entries is long, and is cut into pieces
  int most_waiting_entries = 0;  // of a long group whose blocks wait for each other
  int most_polls = 0;            // after which a block gives up waiting
  int piece_bits = 0;            // of the longer groups
  TileStage stage = TileStage::kAlone;
  TileEdge* edges = nullptr;       // [problems][tiles + 1]
  void* slots = nullptr;           // [problems][2 * tiles][lanes across]
  unsigned* reduced = nullptr;     // like `edges`: the count of pieces, at a group's first edge
  unsigned* unfinished = nullptr;  // a count, and then as many tiles in any order
  TileOperand a, b, result;
  IndexArray order;
  FormulaOptions options;
  Operand per_group[kGroupOperands];
  bool is_first_per_group_narrow = false;  // in the values' type, not the accumulation type
  KeyGroups keys;

  GRADOPS_INLINE bool finds_own_edges() const { return stage <= TileStage::kAllAtOnce; }
  GRADOPS_INLINE bool has_offsets() const { return offsets.data != nullptr; }
  GRADOPS_INLINE int64_t shift(int64_t group) const { return group * group_room >> kFractionBits; }
  // The entry of `group` that lies on the first edge of `tile`.
  GRADOPS_INLINE int64_t entry_at(int64_t tile, int64_t group) const {
    return tile * tile_entries - shift(group);
  }
};

// Pairs of 16-bit heads share a lane, which halves the accesses to shared memory. A formula that
// only reduces gains little by that, and a maximum loses a third of its speed.
constexpr int most_heads_per_lane(int element_bytes, bool maps) {
  return element_bytes == 2 && maps ? 2 : 1;
}

inline int heads_per_lane(const SliceView& view) {
  if (view.inner % 2 != 0) return 1;
  return most_heads_per_lane(size_of(view.input_type), traits_of(view.formula).maps);
}

// `kernel` runs the view's formula, whose partial has `partial_bytes`.
void launch_tiles(void (*kernel)(TilePlan), int partial_bytes, const SegmentView& view,
                  Context& context);

}  // namespace gradops::cuda
