// How blocks that share a slice pass partial results to each other while all keep their data on
// chip. Every block merges the same partials in the same order, so timing never changes a bit.
#pragma once

#include "cuda/team.cuh"

namespace gradops::cuda {

// Rows of `width` partials in zeroed global memory. A value is stored inverted and never as 0, so
// each word is its own ready flag and no fence is needed.
template <class F>
struct Slots {
  using V = typename F::Value;
  using Word = typename F::Math::Bits;
  static constexpr int kWords = Partial<F>::kTracksPeak ? 2 : 1;

  Word* words;
  int width;

  static constexpr size_t bytes(int64_t rows, int width) {
    return rows * width * kWords * sizeof(Word);
  }

  __device__ __forceinline__ Word* at(int64_t row, int column) const {
    return words + row * (width * kWords) + column;
  }

  __device__ __forceinline__ void publish(int64_t row, int column, Partial<F> partial) const {
    Word* slot = at(row, column);
    store_relaxed(slot, encode(partial.sum));
    if constexpr (kWords == 2) store_relaxed(slot + width, encode(partial.reference));
  }

  // Fills in `partial`; false if it has not been published yet.
  __device__ __forceinline__ bool poll(int64_t row, int column, Partial<F>& partial) const {
    const Word* slot = at(row, column);
    const Word sum = load_relaxed(slot);
    partial.sum = F::Math::from_bits(~sum);
    if constexpr (kWords == 2) {
      const Word peak = load_relaxed(slot + width);
      partial.reference = F::Math::from_bits(~peak);
      return (sum != 0) & (peak != 0);
    }
    return sum != 0;
  }

 private:
  // All ones is a NaN, and is stored as another NaN.
  static __device__ __forceinline__ Word encode(V value) {
    const Word word = ~F::Math::bits(value);
    return word == 0 ? 1 : word;
  }
};

// Replaces `totals` by the merge of slot rows row_of(0), ..., row_of(parts - 1), waiting for each.
// Total i takes column `column + i * team.stride`. kBatch rows are fetched at a time.
template <int kBatch, class F, int N, class RowOf>
__device__ __forceinline__ void gather(Partial<F> (&totals)[N], const Slots<F>& slots, int parts,
                                       RowOf row_of, int column, const Team& team,
                                       typename F::Value* scratch) {
#pragma unroll
  for (Partial<F>& total : totals) total = Partial<F>::empty(total.reference);
  for (int first = team.rank; first < parts; first += kBatch * team.size) {
    Partial<F> found[kBatch][N];
    while (true) {
      bool ready = true;
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const int part = first + k * team.size;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          found[k][i] = Partial<F>::empty();
          if (part < parts)
            ready &= slots.poll(row_of(part), column + i * team.stride, found[k][i]);
        }
      }
      if (ready) break;
      __nanosleep(40);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
#pragma unroll
      for (int i = 0; i < N; ++i) totals[i].merge(found[k][i]);
    }
  }
  team_merge(totals, team, scratch);
}

// Hands out work items in ascending order to the blocks of a cooperative launch. A block publishes
// before it waits and draws only after waiting, so every drawn item gets published. The launch
// therefore finishes if no item waits for one as far ahead as there are blocks.
class Tickets {
 public:
  __device__ __forceinline__ explicit Tickets(unsigned* counter) : counter_(counter) {}

  // Separate from `next`, so that the atomic's latency hides behind the block's stores.
  __device__ __forceinline__ void draw() {
    if (threadIdx.x == 0) drawn_ = atomicAdd(counter_, 1U);
  }

  // A barrier for the whole block. There must be another between two calls.
  __device__ __forceinline__ unsigned next(unsigned* shared) const {
    if (threadIdx.x == 0) *shared = gridDim.x + drawn_;
    __syncthreads();
    return *shared;
  }

 private:
  unsigned* counter_;
  unsigned drawn_ = 0;
};

}  // namespace gradops::cuda
