// Moves one head of a chunk of entries between global memory and a thread's registers.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/solo/solo_plan.h"

namespace gradops::cuda {

// A chunk as it is stored. Widening it at once would wait for its loads.
template <class T>
struct StoredChunk {
  static constexpr int N = kPackSize<T>;
  Pack<T, N> packs[kSoloChunk / N] = {};

  __device__ __forceinline__ Acc<T> get(int k) const { return packs[k / N].get(k % N); }
};

// Where a chunk's entries are. Those past the last entry read as zeros, and are not written.
template <class T, bool kLean>
class ChunkPlaces {
  static constexpr int N = kPackSize<T>;

 public:
  __device__ __forceinline__ ChunkPlaces(const SoloPlan& plan, int first, int head)
      : head_(head), count_(plan.entries - first) {
    in_packs_ = (kLean || plan.in_packs) && count_ >= kSoloChunk;
#pragma unroll
    for (int k = 0; k < kSoloChunk; ++k) at_[k] = first + k;
    if (!kLean && plan.order.data != nullptr) follow_order(plan);
  }

  __device__ __forceinline__ StoredChunk<T> load(const SoloOperand& operand) const {
    StoredChunk<T> chunk;
    if (__builtin_expect(in_packs_, 1)) {
#pragma unroll
      for (int k = 0; k < kSoloChunk; k += N)
        chunk.packs[k / N] = load_pack<N>(address(operand, 0) + k);
    } else {
#pragma unroll
      for (int k = 0; k < kSoloChunk; ++k)
        chunk.packs[k / N].set(k % N, k < count_ ? *address(operand, k) : T{});
    }
    return chunk;
  }

  __device__ __forceinline__ void store(const SoloOperand& operand,
                                        const Acc<T> (&results)[kSoloChunk]) const {
    if (__builtin_expect(in_packs_, 1)) {
#pragma unroll
      for (int k = 0; k < kSoloChunk; k += N) {
        Acc<T> part[N];
#pragma unroll
        for (int i = 0; i < N; ++i) part[i] = results[k + i];
        store_global_pack(address(operand, 0) + k, Pack<T, N>::from(part));
      }
    } else {
#pragma unroll
      for (int k = 0; k < kSoloChunk; ++k) {
        if (k < count_) narrow(results[k], *address(operand, k));
      }
    }
  }

 private:
  // Entries that the order leaves where they are, as that of a sorted index does, stay in packs.
  __device__ __forceinline__ void follow_order(const SoloPlan& plan) {
    const int wide = plan.order.wide ? 1 : 0;
    const auto* words = static_cast<const uint32_t*>(plan.order.data) + (at_[0] << wide);
    uint32_t to[kSoloChunk], high_words = 0, largest = 0;
#pragma unroll
    for (int k = 0; k < kSoloChunk; ++k) {
      to[k] = k < count_ ? words[k << wide] : 0;
      high_words |= k < count_ && wide != 0 ? words[2 * k + 1] : 0;
    }
#pragma unroll
    for (int k = 0; k < kSoloChunk; ++k) {
      in_packs_ &= to[k] == at_[k];
      largest = max(largest, to[k]);
      at_[k] = min(to[k], plan.entries - 1);
    }
    GRADOPS_DEVICE_ASSERT(high_words == 0 && largest < plan.entries, "index out of range");
  }

  __device__ __forceinline__ T* address(const SoloOperand& operand, int k) const {
    T* const data = static_cast<T*>(operand.data);
    if constexpr (kLean) return data + at_[0] + k;
    return data + (blockIdx.z * operand.outer + head_ * operand.inner + at_[k] * operand.along);
  }

  unsigned at_[kSoloChunk];
  int head_, count_;
  bool in_packs_;
};

}  // namespace gradops::cuda
