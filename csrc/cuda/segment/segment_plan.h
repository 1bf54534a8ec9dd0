// How the segment engine cuts its values. Entries go into equal tiles whatever the groups' sizes,
// one for each block; a tile into bands, one for each warp; and a band into chunks, one
// for each thread and head.
#pragma once

#include "core/slice/trace.h"
#include "cuda/common/tuning.h"
#include "cuda/segment/boundaries.h"

namespace gradops::cuda {

constexpr int kSegmentWarps = 4, kSegmentThreads = kSegmentWarps * kWarp;

enum class BandKind : uint8_t {
  kOneHead,  // aligned and contiguous, with every stride known to the compiler
  kAligned,  // aligned and contiguous
  kGeneral,
};

// A thread fetches its chunk from shared memory in kReads reads. In an aligned band 16-bit elements
// pair up, along the entries or along the heads, so that a read is still 32 bits wide.
template <class T, BandKind kKind>
struct ChunkShape {
  using Element = T;
  static constexpr BandKind kBandKind = kKind;
  static constexpr bool kOneHead = kKind == BandKind::kOneHead,
                        kAligned = kKind != BandKind::kGeneral;
  static constexpr int kReadSize = kAligned && sizeof(T) == 2 ? 2 : 1;
  static constexpr int kReadEntries = kOneHead ? kReadSize : 1, kHeads = kOneHead ? 1 : kReadSize;
  // Odd, so that neighbouring threads read different banks.
  static constexpr int kReads = kReadSize == 2 || sizeof(T) == 8 || !kAligned ? 15 : 31;
  static constexpr int kEntries = kReads * kReadEntries;
  static constexpr int kBandElements = kWarp * kReads * kReadSize;
};

// The partial results that a tile may publish. A long group is one with too many tiles to wait.
enum SlotKind : uint8_t {
  kEntering,  // the tile's part of the group that comes in from the tile before
  kLeaving,   // its part of the group that begins in it and goes on
  kBundle,    // of a long group: the parts of the bundle of tiles that ends here
  kTotal,     // of a long group that begins here: all of it
  kSlotKinds,
};

struct SegmentPlan {
  SliceView view;
  IndexArray order;
  Boundaries boundaries;
  // Heads are cut into sheets, as many as one warp spans. Each (outer, sheet) is an independent
  // problem over the same groups.
  int sheet_heads = 0;
  unsigned sheets = 0, problems = 0;
  int lanes = 0, lane_bits = 0;  // threads for one entry, a power of two
  int band_entries = 0, band_elements = 0, last_band_elements = 0;
  unsigned full_bands = 0;
  // The operand's bands are contiguous runs with the result's phase, unless `order` moves them.
  bool a_flat = false, b_flat = false, result_flat = false;
  bool revisiting = false;  // the second launch
  int most_polls = 0;
  unsigned* gave_up = nullptr;  // [tiles]: set once the tile has asked for a revisit
  void* slots = nullptr;        // [problem][tile][SlotKind]
};

// Whether consecutive entries of `operand` are one run of memory, with the phase of `model`'s.
bool is_flat(const SliceView& view, const Operand& operand, const Operand& model);

BandKind band_kind(const SegmentView& view);

// Plans the tiles and queues the work that marks the groups in them.
SegmentPlan prepare_segments(const SegmentView& view, int chunk_entries, int chunk_heads,
                             int partial_bytes, Context& context);

// Waits for the queued kernels, and records what they did in `segment_trace`.
void trace_segments(const SegmentPlan& plan, BandKind kind, Context& context);

}  // namespace gradops::cuda
