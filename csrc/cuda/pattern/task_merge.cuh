// The pieces of a heavy line leave partial results, which are merged in a tree within the same
// launch. Whichever team finishes a node's last child merges them all, in their order, so nobody
// waits and timing changes no bit.
#pragma once

#include "cuda/pattern/task_team.cuh"

namespace gradops::cuda {

// Turns a task's sums into those of its whole line. False if another team will finish the line.
// `Sums` has kQuads * kQuad numbers in `of`, and `merge(other, given...)`.
template <class Team, class Sums, class... Given>
__device__ __forceinline__ bool complete_line(const Team& team, Sums& sums, const Given&... given) {
  constexpr uint32_t kChildren = 16;
  if (!team.exists || !team.is_piece()) return team.exists;
  const TaskLaunch& launch = team.launch;
  const PiecePlace place = launch.plan.places()[team.slot];
  const uint64_t first =
      (team.batch * launch.walked_heads + team.head) * launch.plan.counts.pieces +
      (team.slot - place.index);
  using Quad = Pack<typename Sums::A, Sums::kQuad>;
  uint4* const partials = reinterpret_cast<uint4*>(launch.partials) + team.lane;
  const auto quad = [&](uint64_t piece, int q) {
    return partials + ((first + piece) * Sums::kQuads + q) * team.lanes;
  };

  uint64_t piece = place.index;
#pragma unroll 1
  for (uint64_t step = 1; step < place.count; step *= kChildren) {
    const uint64_t node = piece & ~(step * kChildren - 1);
    const uint64_t end = smaller(node + step * kChildren, place.count);
    if (node + step >= end) continue;
    GRADOPS_EACH(q, Sums::kQuads) {
      Quad part;
      GRADOPS_EACH(i, Sums::kQuad) part.set(i, sums.of[q * Sums::kQuad + i]);
      __stcg(quad(piece, q), bit_cast<uint4>(part));
    }
    __threadfence();
    __syncwarp(team.mask());
    // A node counts arrivals in the slot of its second child, which is second in no other node.
    unsigned earlier = 0;
    if (team.lane == 0) earlier = atomicAdd(launch.arrivals + first + node + step, 1);
    earlier = __shfl_sync(team.mask(), earlier, team.first_lane());
    if (node + (earlier + 1) * step < end) return false;
    if (team.lane == 0) launch.arrivals[first + node + step] = 0;
    __threadfence();
    sums = Sums();
#pragma unroll 2
    for (uint64_t child = node; child < end; child += step) {
      Sums other;
      GRADOPS_EACH(q, Sums::kQuads) {
        const auto part = bit_cast<Quad>(__ldcg(quad(child, q)));
        GRADOPS_EACH(i, Sums::kQuad) other.of[q * Sums::kQuad + i] = part.get(i);
      }
      sums.merge(other, given...);
    }
    piece = node;
  }
  return true;
}

}  // namespace gradops::cuda
