#include "cuda/solo/solo_plan.h"

namespace gradops::cuda {
namespace {

// Of keys, the most that there can be.
int64_t count_groups(const SegmentView& view) {
  if (view.by_offsets.offsets.data != nullptr) return view.by_offsets.groups;
  int64_t groups = 1;
  for (int d = 0; d < view.by_keys.dims; ++d)
    groups = smaller(groups * smaller(view.by_keys.extent[d], INT32_MAX), INT32_MAX);
  return groups;
}

// Every tile of a group reads all of it, and a block walks its tile's empty groups too.
bool suits_groups(const SegmentView& view, int64_t groups, int64_t lanes) {
  constexpr int64_t kMostMeanElements = 1 << 15, kGroupsPerEntry = 4, kFreeGroups = 1 << 12;
  // So loose a bound on keys says nothing of their groups, which may well be this few.
  constexpr int64_t kUnknownGroups = 8;
  const int64_t entries = view.values.length;
  const bool mostly_empty = groups > kGroupsPerEntry * entries + kFreeGroups;
  if (view.by_offsets.offsets.data != nullptr && (mostly_empty || view.by_offsets.batches > 1))
    return false;
  return entries * lanes <= (mostly_empty ? kUnknownGroups : groups) * kMostMeanElements;
}

}  // namespace

std::optional<SoloPlan> plan_solo_tiles(const SegmentView& view, const Context& context) {
  const SliceView& values = view.values;
  const int64_t lanes = power_of_two_above(smaller(values.inner, kWarp)),
                problems = values.outer * ceil_div(values.inner, kWarp),
                groups = count_groups(view);
  const int size = size_of(values.input_type), most_threads = most_solo_threads(size);
  const int64_t chunks = ceil_div(values.length, kSoloChunk) * lanes;
  const auto blocks_of = [&](int threads) { return problems * ceil_div(chunks, threads); };
  int threads = smaller(larger(tuning.solo_least_threads, kSoloProbes), most_threads);
  while (threads < most_threads && blocks_of(threads) > context.multiprocessors) threads *= 2;
  const int64_t room = int64_t{context.multiprocessors} * (most_threads / threads);
  if (blocks_of(threads) > room * tuning.solo_most_waves || !suits_groups(view, groups, lanes))
    return {};

  SoloPlan plan{view.by_offsets.offsets, view.order};
  plan.outer = values.outer;
  plan.entries = values.length;
  plan.groups = groups;
  plan.heads = values.inner;
  plan.lane_bits = bits_for(lanes);
  plan.threads = threads;
  plan.tile_entries = threads / lanes * kSoloChunk;
  plan.tiles = ceil_div(values.length, plan.tile_entries);
  plan.probe_step = ceil_div(groups, kSoloProbes);
  plan.checked_groups = ceil_div(groups, plan.tiles);
  plan.in_packs = values.inner == 1;
  plan.options = values.options;
  plan.keys = view.by_keys;
  for (const auto& [from, to] : {std::pair{&values.a, &plan.a}, std::pair{&values.b, &plan.b},
                                 std::pair{&values.result, &plan.result}}) {
    if (from->data == nullptr) continue;
    if (values.span(*from) > INT32_MAX) return {};
    // The stride of an extent of 1 may be anything, and is only multiplied by 0.
    *to = {from->data, static_cast<unsigned>(from->outer), static_cast<unsigned>(from->along),
           static_cast<unsigned>(from->inner)};
    plan.in_packs &= from->along == 1 && reinterpret_cast<uintptr_t>(from->data) % 16 == 0 &&
                     (values.outer == 1 || from->outer * size % 16 == 0);
  }
  return plan;
}

}  // namespace gradops::cuda
