// The threads that share one head of one task of a LinePlan.
#pragma once

#include "core/pattern/plan.h"
#include "cuda/common/team.cuh"

namespace gradops::cuda {

#define GRADOPS_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

constexpr int kTaskThreads = 64;

// `base` plus `count` strides.
__device__ __forceinline__ char* advanced(char* base, uint64_t count, uint64_t stride) {
  return base + count * stride;
}

// What every kernel that follows a plan is given. A warp holds 2^head_bits neighbouring heads of as
// many tasks as fit. The grid runs over tasks, then such sets of heads, then batches.
struct TaskLaunch {
  Lines lines;
  LinePlan plan;
  int lane_bits = 0, head_bits = 0;
  int64_t walked_heads = 0;
  int64_t first_head = 0, first_batch = 0;
  char* partials = nullptr;
  unsigned* arrivals = nullptr;  // counters that start and end at zero

  __device__ __forceinline__ bool is_idle() const { return false; }
};

// `Launch` derives from TaskLaunch. A team has kLanes lanes, or if that is 0, 2^lane_bits. With
// kMayBeIdle, no team has a task if `launch.is_idle()`.
template <class Index, class Launch, int kLanes = 0, bool kMayBeIdle = false>
class TaskTeam {
 public:
  __device__ __forceinline__ TaskTeam(const Launch& launch, unsigned thread)
      : launch(launch),
        lanes(kLanes > 0 ? kLanes : 1 << launch.lane_bits),
        lane(thread & (lanes - 1)),
        batch(launch.first_batch + blockIdx.z) {
    const unsigned team = thread >> launch.lane_bits;
    head = static_cast<Index>(launch.first_head) + (blockIdx.y << launch.head_bits) +
           (team & ((1 << launch.head_bits) - 1));
    const LinePlan& plan = launch.plan;
    const int task_bits = launch.lane_bits + launch.head_bits;
    slot = Index{blockIdx.x} * (blockDim.x >> task_bits) + (thread >> task_bits);
    // The grid leaves out the room that is known to be empty.
    const auto pieces = static_cast<Index>(plan.counts.pieces);
    const Index front = pieces + static_cast<Index>(plan.counts.long_lines);
    const Index place =
        slot < pieces  ? slot
        : slot < front ? slot - pieces + static_cast<Index>(plan.room.pieces)
                       : slot - front + static_cast<Index>(plan.room.pieces + plan.room.long_lines);
    uint4 task{};
    if (!(kMayBeIdle && launch.is_idle()) && slot < front + static_cast<Index>(plan.lines) &&
        head < static_cast<Index>(launch.walked_heads))
      task = __ldg(reinterpret_cast<const uint4*>(plan.tasks() + place));
    begin = uint64_t{task.y} << 32 | task.x;
    line = uint64_t{task.w >> 16} << 32 | task.z;
    entries = static_cast<int>(task.w & 0xffff) - 1;
    exists = entries >= 0;
  }

  __device__ __forceinline__ bool is_piece() const {
    return slot < static_cast<Index>(launch.plan.counts.pieces);
  }
  __device__ __forceinline__ int first_lane() const { return lane_index() - lane; }
  __device__ __forceinline__ unsigned mask() const {
    return kFullWarp >> (kWarp - lanes) << first_lane();
  }

  const Launch& launch;
  const int lanes, lane;
  const uint64_t batch;
  Index head, slot, line, begin;
  int entries;
  bool exists;
};

}  // namespace gradops::cuda
