// Derives a LinePlan in one launch. Where a task lands in the plan depends on timing, but no result
// depends on that.
#include <algorithm>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/common/team.cuh"

namespace gradops::cuda {
namespace {

// Short lines are sorted by length within runs of this many, so that a warp's tasks end together.
constexpr int kSortedLines = 256;
// Lengths closer than this count as equal, which keeps more neighbours together.
constexpr int kLengthStep = 4;
// Most kernels take two or three entries at a time.
constexpr int kPieceStep = 6;

__device__ __forceinline__ Task task_of(int64_t line, int64_t begin, int64_t entries) {
  return {static_cast<uint64_t>(begin), static_cast<uint32_t>(line),
          static_cast<uint16_t>(entries + 1), static_cast<uint16_t>(line >> 32)};
}

// The warp shares the work, because one line may have millions of pieces.
__device__ void write_pieces(const LinePlan& plan, int64_t line, int64_t begin, int64_t end,
                             int64_t size, uint64_t first_slot, uint64_t pieces) {
  for (unsigned heavy = __ballot_sync(kFullWarp, pieces > 0); heavy != 0; heavy &= heavy - 1) {
    const auto of_owner = [&](auto x) { return __shfl_sync(kFullWarp, x, __ffs(heavy) - 1); };
    const int64_t its_line = of_owner(line), its_begin = of_owner(begin), its_end = of_owner(end),
                  its_size = of_owner(size);
    const uint64_t slot = of_owner(first_slot), count = of_owner(pieces);
    for (uint32_t i = lane_index(); i < count; i += kWarp) {
      const int64_t from = its_begin + i * its_size;
      plan.tasks()[slot + i] = task_of(its_line, from, smaller(its_size, its_end - from));
      plan.places()[slot + i] = {i, static_cast<uint32_t>(count)};
    }
  }
}

__global__ void __launch_bounds__(kSortedLines) plan_kernel(const __grid_constant__ PlanView view) {
  using Scan = cub::BlockScan<uint64_t, kSortedLines>;
  using Sort = cub::BlockRadixSort<uint32_t, kSortedLines, 1, int>;
  __shared__ typename Scan::TempStorage scan_memory;
  __shared__ typename Sort::TempStorage sort_memory;
  __shared__ PlanCounts reserved;
  __shared__ Task short_tasks[kSortedLines];

  const auto& [lines, plan] = view;
  const int64_t line = int64_t{blockIdx.x} * kSortedLines + threadIdx.x;
  const bool is_line = line < lines.count;
  const int64_t begin = is_line ? lines.offsets[line] : 0;
  int64_t end = is_line ? lines.offsets[line + 1] : 0;
  bool valid = !is_line || offsets_are_valid(line, lines.count, begin, end, lines.entries);
  if (!valid) end = begin;
  const int64_t length = end - begin;
  const bool is_heavy = length > plan.piece_entries,
             is_long = !is_heavy && length > plan.short_entries;
  const int64_t size =
      is_heavy ? round_up(ceil_div(length, ceil_div(length, plan.piece_entries)), kPieceStep) : 1;
  const uint64_t pieces = is_heavy ? ceil_div(length, size) : 0;

  // One scan counts both: long lines in the low bits, and pieces above them.
  constexpr int kLongBits = 16;
  uint64_t before = 0, total = 0;
  Scan(scan_memory).ExclusiveSum(pieces << kLongBits | is_long, before, total);
  if (threadIdx.x == 0) {
    const auto reserve = [](uint64_t& counter, uint64_t count) {
      return atomicAdd(reinterpret_cast<unsigned long long*>(&counter), count);
    };
    reserved = {reserve(plan.found()->pieces, total >> kLongBits),
                reserve(plan.found()->long_lines, static_cast<uint16_t>(total))};
  }
  const bool is_short = is_line && !is_heavy && !is_long;
  short_tasks[threadIdx.x] = is_short ? task_of(line, begin, length) : Task{};
  __syncthreads();

  // Lines can outgrow the room only by overlapping.
  const uint64_t first_piece = reserved.pieces + (before >> kLongBits),
                 long_slot = reserved.long_lines + static_cast<uint16_t>(before);
  valid &= first_piece + pieces <= plan.room.pieces && long_slot + is_long <= plan.room.long_lines;
  write_pieces(plan, line, begin, end, size, first_piece, valid ? pieces : 0);
  if (valid && is_long) plan.tasks()[plan.room.pieces + long_slot] = task_of(line, begin, length);

  constexpr int kKeyBits = 4, kNoTask = (1 << kKeyBits) - 1;
  uint32_t key[1] = {static_cast<uint32_t>(
      is_short ? larger(kNoTask - 1 - ceil_div(length, kLengthStep), 0) : kNoTask)};
  int source[1] = {static_cast<int>(threadIdx.x)};
  Sort(sort_memory).Sort(key, source, 0, kKeyBits);
  if (is_line) plan.line_tasks()[line] = short_tasks[source[0]];
  GRADOPS_DEVICE_ASSERT(valid, "offsets must rise from 0 to the number of entries");
}

}  // namespace

LinePlan empty_plan(const Lines& lines) {
  // A piece is serial work, so a small pattern needs short pieces to fill the device. But each
  // piece costs a partial result: kUsualEntries was fastest on real graphs, and a large pattern
  // affords longer pieces.
  constexpr int64_t kLeastEntries = 36, kUsualEntries = 96, kMostEntries = 252;
  constexpr int64_t kLeastTasks = 2560, kAmpleTasks = 16384, kShortEntries = 32;
  const int64_t usual = std::clamp(lines.entries / kLeastTasks, kLeastEntries, kUsualEntries),
                wanted = tuning.attention_piece_entries > 0
                             ? tuning.attention_piece_entries
                             : std::clamp(lines.entries / kAmpleTasks, usual, kMostEntries);
  LinePlan plan;
  plan.piece_entries = round_up(wanted, kPieceStep);
  plan.short_entries = smaller(plan.piece_entries / 2, kShortEntries);
  plan.lines = lines.count;
  const auto most_longer_than = [&](int64_t length) {
    return smaller(lines.count, lines.entries / (length + 1));
  };
  const int64_t heavy = most_longer_than(plan.piece_entries);
  plan.room.pieces = heavy > 0 ? heavy + lines.entries / plan.piece_entries : 0;
  plan.room.long_lines = most_longer_than(plan.short_entries);
  plan.counts = plan.room;
  return plan;
}

void run(const PlanView& view, Context& context) {
  const LinePlan& plan = view.plan;
  const size_t front = reinterpret_cast<char*>(plan.line_tasks()) - plan.memory;
  check(cudaMemsetAsync(plan.memory, 0, front, context.stream));
  if (plan.lines > 0)
    launch(plan_kernel, {ceil_div(plan.lines, kSortedLines), kSortedLines}, context, view);
}

}  // namespace gradops::cuda
