#include <algorithm>
#include <utility>
#include <vector>

#include "cuda/common/device.cuh"
#include "cuda/segment/segment_plan.h"

namespace gradops::cuda {
namespace {

bool is_flat(const SegmentView& view, const Operand& operand) {
  return cuda::is_flat(view.values, operand, view.values.result);
}

// One allocation, so that one memset clears it.
void allocate(SegmentPlan& plan, int64_t slot_bytes, Context& context) {
  Boundaries& boundaries = plan.boundaries;
  const int64_t tiles = boundaries.tiles;
  size_t used = 0;
  const auto take = [&](size_t bytes) { return std::exchange(used, used + round_up(bytes, 128)); };
  const size_t revisit_count = take(sizeof(unsigned));
  const size_t starts = take((tiles * boundaries.tile_entries / 32 + 3) * sizeof(uint32_t));
  const size_t crossings = take((tiles + 1) * sizeof(TileSpan));
  const size_t revisits = take(3 * tiles * sizeof(int)), gave_up = take(tiles * sizeof(unsigned));
  const size_t slots = take(slot_bytes);
  char* memory = static_cast<char*>(zeroed_scratch(used, context));
  plan.gave_up = reinterpret_cast<unsigned*>(memory + gave_up);
  plan.slots = memory + slots;
  boundaries.revisit_count = reinterpret_cast<unsigned*>(memory + revisit_count);
  boundaries.starts = reinterpret_cast<uint32_t*>(memory + starts);
  boundaries.crossings = reinterpret_cast<TileSpan*>(memory + crossings);
  boundaries.revisits = reinterpret_cast<int*>(memory + revisits);
}

}  // namespace

bool is_flat(const SliceView& view, const Operand& operand, const Operand& model) {
  const auto phase = [](const Operand& of) { return reinterpret_cast<uintptr_t>(of.data) % 16; };
  return operand.along == view.inner && (view.inner == 1 || operand.inner == 1) &&
         phase(operand) == phase(model) &&
         (view.outer == 1 || (operand.outer - model.outer) * size_of(view.input_type) % 16 == 0);
}

BandKind band_kind(const SegmentView& view) {
  const SliceView& values = view.values;
  const int64_t bytes = values.inner * size_of(values.input_type), words = bytes / 4;
  const bool contiguous = values.outer == 1 && view.order.data == nullptr &&
                          reinterpret_cast<uintptr_t>(values.result.data) % 16 == 0 &&
                          is_flat(view, values.result) && is_flat(view, values.a) &&
                          (values.b.data == nullptr || is_flat(view, values.b));
  if (!contiguous) return BandKind::kGeneral;
  if (values.inner == 1) return BandKind::kOneHead;
  // A band is an odd number of the warp's reads, so each read must be whole packs for it to be.
  const bool whole_packs =
      bytes % 4 == 0 && words <= kWarp && kWarp / power_of_two_above(words) * words % 4 == 0;
  return whole_packs ? BandKind::kAligned : BandKind::kGeneral;
}

SegmentPlan prepare_segments(const SegmentView& view, int chunk_entries, int chunk_heads,
                             int partial_bytes, Context& context) {
  const SliceView& values = view.values;
  SegmentPlan plan{values, view.order};
  plan.sheet_heads = smaller(values.inner, kWarp * chunk_heads);
  plan.sheets = ceil_div(values.inner, plan.sheet_heads);
  plan.lanes = power_of_two_above(plan.sheet_heads / chunk_heads);
  plan.lane_bits = bits_for(plan.lanes);
  plan.band_entries = kWarp / plan.lanes * chunk_entries;
  plan.band_elements = plan.band_entries * plan.sheet_heads;
  plan.full_bands = values.length / plan.band_entries;
  plan.last_band_elements = values.length % plan.band_entries * plan.sheet_heads;
  plan.result_flat = plan.sheets == 1 && is_flat(view, values.result);
  plan.a_flat = plan.result_flat && is_flat(view, values.a);
  plan.b_flat = plan.result_flat && is_flat(view, values.b);

  Boundaries& boundaries = plan.boundaries;
  boundaries.entries = values.length;
  boundaries.tile_entries = kSegmentWarps * plan.band_entries;
  const int64_t tiles = ceil_div(values.length, boundaries.tile_entries);
  // No group leaves a single tile. Problems and slot rows are numbered in 32 bits.
  const int64_t problems = values.outer * plan.sheets,
                slot_rows = tiles > 1 ? problems * tiles * kSlotKinds : 0;
  if (larger(problems, slot_rows) > UINT32_MAX) check(cudaErrorInvalidConfiguration);
  plan.problems = problems;
  boundaries.tiles = tiles;
  plan.most_polls = tuning.most_polls;
  // Tiles can wait for each other only if the device runs them all at once.
  constexpr int kMostWaitingTiles = 64;
  boundaries.most_waiting_tiles = smaller(kMostWaitingTiles, context.multiprocessors);
  allocate(plan, slot_rows * partial_bytes * plan.lanes * chunk_heads, context);
  mark_boundaries(view, boundaries, context);
  return plan;
}

void trace_segments(const SegmentPlan& plan, BandKind kind, Context& context) {
  const Boundaries& boundaries = plan.boundaries;
  unsigned revisits = 0;
  std::vector<unsigned> flags(boundaries.tiles);
  check(cudaMemcpyAsync(&revisits, boundaries.revisit_count, sizeof(unsigned),
                        cudaMemcpyDeviceToHost, context.stream));
  check(cudaMemcpyAsync(flags.data(), plan.gave_up, flags.size() * sizeof(unsigned),
                        cudaMemcpyDeviceToHost, context.stream));
  check(cudaStreamSynchronize(context.stream));
  // A tile that gives up is one revisit. The others are those of long groups.
  const int64_t gave_up = std::count(flags.begin(), flags.end(), 1U);
  segment_trace.facts = {
      {"tile_entries", boundaries.tile_entries},
      {"most_read_once", int64_t{boundaries.most_waiting_tiles} * boundaries.tile_entries},
      {"read_twice", revisits > gave_up},
      {"band_entries", plan.band_entries},
      {"chunk_entries", plan.band_entries / (kWarp / plan.lanes)},
      {"aligned", kind != BandKind::kGeneral},
      {"one_head", kind == BandKind::kOneHead},
      {"gave_up", gave_up}};
}

}  // namespace gradops::cuda
