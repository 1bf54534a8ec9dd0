// Partial results in global memory, which one kernel writes and the next one reads.
#pragma once

#include "cuda/common/merge.cuh"

namespace gradops::cuda {

// Rows of `width` partials.
template <class F>
struct Slots {
  using V = typename F::Value;
  static constexpr int kValues = (Partial<F>::kTracksMax ? 2 : 1) + F::kSideSums;

  void* memory;
  int width;

  static constexpr size_t bytes(int64_t rows, int width) {
    return rows * width * kValues * sizeof(V);
  }

  __device__ __forceinline__ void publish(unsigned row, int column, Partial<F> partial) const {
    for_each_value(row, column, partial, [](V& stored, V own) { stored = own; });
  }
  __device__ __forceinline__ void read(unsigned row, int column, Partial<F>& partial) const {
    for_each_value(row, column, partial, [](V stored, V& own) { own = stored; });
  }

 private:
  template <class Visitor>
  __device__ __forceinline__ void for_each_value(unsigned row, int column, Partial<F>& partial,
                                                 Visitor visit) const {
    V* const slot =
        static_cast<V*>(memory) + uint64_t{row} * static_cast<unsigned>(width * kValues) + column;
    visit(slot[0], partial.sum);
    if constexpr (kValues >= 2) visit(slot[width], partial.reference);
    if constexpr (kValues > 2) {
      for (int i = 2; i < kValues; ++i) visit(slot[i * width], partial.sides[i - 2]);
    }
  }
};

// Merges a column of `count` rows, from `first_row` on, into the empty `total`.
template <class F>
__device__ __forceinline__ void gather(Partial<F> (&total)[1], const Slots<F>& slots,
                                       unsigned first_row, int count, int column, const Team& team,
                                       typename F::Value* scratch) {
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int first = team.rank; first < count; first += kAtOnce * team.size) {
    Partial<F> found[kAtOnce] = {};
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const int part = first + k * team.size;
      if (part < count) slots.read(first_row + part, column, found[k]);
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (first + k * team.size < count) total[0].merge(found[k]);
    }
  }
  team_merge(total, team, scratch);
}

}  // namespace gradops::cuda
