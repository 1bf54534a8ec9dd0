// Merges the partials of a team's threads.
#pragma once

#include "core/slice/partial.h"
#include "cuda/common/team.cuh"

namespace gradops::cuda {

template <class F, int N>
__device__ __forceinline__ void team_merge(Partial<F> (&partials)[N], const Team& team,
                                           typename F::Value* scratch) {
  using V = typename F::Value;
  if (team.size == 1) return;
  V values[N];
  if constexpr (Partial<F>::kTracksMax) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = partials[i].reference;
    const auto larger_of = [](V a, V b) { return F::Math::max(a, b); };
    team_reduce(values, team, scratch, V{F::kLowestMax}, larger_of);
#pragma unroll
    for (int i = 0; i < N; ++i) partials[i].raise_max(values[i]);
    if constexpr (Partial<F>::kSecondMaximum) {
      values[0] = partials[0].sides[0];
      team_reduce(values, team, scratch, V{F::kLowestMax}, larger_of);
      partials[0].raise_second_max(values[0]);
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = partials[i].sum;
  team_sum(values, team, scratch);
#pragma unroll
  for (int i = 0; i < N; ++i) partials[i].sum = values[i];
  if constexpr (F::kSideSums > 0) {
    static_assert(N == 1);
#pragma unroll
    for (int i = Partial<F>::kSecondMaximum; i < F::kSideSums; ++i) {
      values[0] = partials[0].sides[i];
      team_sum(values, team, scratch);
      partials[0].sides[i] = values[0];
    }
  }
}

}  // namespace gradops::cuda
