// Derives a StripPlan in one launch, with a block for each strip.
#include <cub/block/block_scan.cuh>

#include "cuda/common/team.cuh"
#include "cuda/strip/strips.h"

namespace gradops::cuda {
namespace {

constexpr int kThreads = 256, kPerThread = 16;
// A strip's partners are marked in a table, one range of this many at a time.
constexpr int kRange = kThreads * kPerThread, kMostRanges = 8;
// A strip's list of partners has room for half the strip's entries, and for this many more.
constexpr int64_t kSpareRoom = 40;

// Even, so that two partners load as one.
GRADOPS_INLINE int64_t list_start(int64_t strip, int64_t first_entry) {
  return first_entry / 4 * 2 + strip * kSpareRoom;
}

__global__ void __launch_bounds__(kThreads)
    strip_plan_kernel(const __grid_constant__ StripPlanView view) {
  using Scan = cub::BlockScan<int, kThreads>;
  constexpr uint32_t kNone = ~0U;
  __shared__ typename Scan::TempStorage scan_memory;
  __shared__ uint32_t table[kRange], next_range;
  __shared__ int64_t offsets[kStripLines + 1];

  const Lines& lines = view.lines;
  const StripPlan& plan = view.plan;
  const int64_t strip = blockIdx.x;
  if (threadIdx.x <= kStripLines)
    offsets[threadIdx.x] = lines.offsets[smaller(strip * kStripLines + threadIdx.x, lines.count)];
  if (threadIdx.x == 0) next_range = kNone;
  __syncthreads();
  // A malformed pattern suits no strips. The other kernels then say what is wrong.
  bool suits = offsets[0] >= 0 && offsets[kStripLines] <= lines.entries;
  for (int line = 0; line < kStripLines; ++line) suits &= offsets[line] <= offsets[line + 1];
  const int64_t start = list_start(strip, offsets[0]);
  // One warp works through a strip, so no strip may hold much of the whole pattern.
  constexpr int64_t kSerialShare = 512;
  const int64_t most = smaller(list_start(strip + 1, offsets[kStripLines]) - start,
                               larger(lines.entries / kSerialShare, kSerialShare));
  suits = suits && offsets[kStripLines] - offsets[0] <= most * kStripLines;
  StripPartner* const list = plan.partners() + (suits ? start : 0);

  const auto for_each_entry = [&](auto visit) {
    for (int line = warp_index(); line < kStripLines; line += kThreads / kWarp) {
      for (int64_t entry = offsets[line] + lane_index(); entry < offsets[line + 1]; entry += kWarp)
        visit(line, lines.partners[entry]);
    }
  };
  const auto note_next_range = [&](uint32_t least) {
    least = warp_min(least);
    if (lane_index() == 0) atomicMin(&next_range, least);
  };
  if (suits) {
    uint32_t least = kNone;
    for_each_entry([&](int, int64_t partner) {
      suits &= partner >= 0 && partner < lines.partner_count;
      least = min(least, static_cast<uint32_t>(partner));
    });
    note_next_range(least);
  }

  int64_t count = 0;
  for (int range = 0; (suits = __syncthreads_and(suits)) && next_range != kNone; ++range) {
    const uint32_t first = next_range;
    for (int i = threadIdx.x; i < kRange; i += kThreads) table[i] = 0;
    __syncthreads();
    if (threadIdx.x == 0) next_range = kNone;
    __syncthreads();
    uint32_t beyond = kNone;
    for_each_entry([&](int line, int64_t partner) {
      if (partner >= int64_t{first} + kRange) {
        beyond = min(beyond, static_cast<uint32_t>(partner));
      } else if (partner >= first) {
        // A matrix has no place for a repeated pair.
        suits &= (atomicOr(table + (partner - first), 1U << line) >> line & 1) == 0;
      }
    });
    note_next_range(beyond);
    __syncthreads();
    const uint32_t* own = table + threadIdx.x * kPerThread;
    int marked = 0, before = 0, total = 0;
    for (int i = 0; i < kPerThread; ++i) marked += own[i] != 0;
    Scan(scan_memory).ExclusiveSum(marked, before, total);
    suits &= range < kMostRanges && round_up(count + total, kStripStep) <= most;
    for (int i = 0; suits && i < kPerThread; ++i) {
      if (own[i] != 0) list[count + before++] = {first + threadIdx.x * kPerThread + i, own[i]};
    }
    count += total;
  }

  const int64_t padded = suits ? round_up(count, kStripStep) : 0;
  if (count + threadIdx.x < padded) list[count + threadIdx.x] = {};
  if (threadIdx.x != 0) return;
  plan.spans()[strip] = {static_cast<uint32_t>(start), static_cast<uint32_t>(padded)};
  atomicAdd(reinterpret_cast<unsigned long long*>(plan.cells()),
            suits ? padded * kStripLines : plan.most_cells + 1);
}

}  // namespace

StripPlan empty_strip_plan(const Lines& lines) {
  // With fewer entries in all, for each line or for each cell, gathering each entry's own partner
  // is faster than strips.
  constexpr int64_t kLeastEntries = 1 << 15, kLeastLineEntries = 16, kMostCellsPerEntry = 6;
  const int64_t largest = larger(larger(lines.entries, lines.count), lines.partner_count);
  if (lines.entries < larger(kLeastEntries, lines.count * kLeastLineEntries) ||
      largest > tuning.pattern_most_narrow)
    return {};
  const int64_t strips = ceil_div(lines.count, kStripLines);
  return {Suits::kAskDevice, strips, list_start(strips, lines.entries),
          static_cast<uint64_t>(lines.entries * kMostCellsPerEntry)};
}

void run(const StripPlanView& view, Context& context) {
  const StripPlan& plan = view.plan;
  // Clears the padding after the count of cells too, because the host copies both.
  const size_t front = reinterpret_cast<char*>(plan.partners()) - plan.memory;
  check(cudaMemsetAsync(plan.memory, 0, front, context.stream));
  launch(strip_plan_kernel, {plan.strips, kThreads}, context, view);
}

}  // namespace gradops::cuda
