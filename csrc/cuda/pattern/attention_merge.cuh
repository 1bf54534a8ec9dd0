// What a task of attention leaves for the merge of its line's pieces.
#pragma once

#include "cuda/pattern/attention_team.cuh"
#include "cuda/pattern/task_merge.cuh"

namespace gradops::cuda {

// One lane's sums over a task. If kScaled, they are in units of exp(max).
template <class T, int kSums, bool kScaled>
struct TaskSums {
  using A = Acc<T>;
  static constexpr int kQuad = kPackSize<A>, kQuads = ceil_div(kSums + kScaled, kQuad);

  A of[kQuads * kQuad] = {};

  __device__ __forceinline__ TaskSums() {
    if constexpr (kScaled) max() = kMaxOfNothing<A>;
  }

  __device__ __forceinline__ A& max() { return of[kSums]; }

  __device__ __forceinline__ void raise_max(A to) {
    const A factor = Math<T>::exp_of_gap(max() - to);
    GRADOPS_EACH(i, kSums) of[i] *= factor;
    max() = to;
  }

  __device__ __forceinline__ void merge(TaskSums other) {
    A factor = 1;
    if constexpr (kScaled) {
      raise_max(Math<T>::max(max(), other.max()));
      factor = Math<T>::exp_of_gap(other.max() - max());
    }
    GRADOPS_EACH(i, kSums) of[i] = fma(other.of[i], factor, of[i]);
  }
};

}  // namespace gradops::cuda
