// Moves runs of whole packs between global and shared memory. On Hopper one thread hands a run to
// the copy engine. Elsewhere every thread of the block takes a share.
#pragma once

#include "cuda/common/elements.cuh"

namespace gradops::cuda {

// `address` counts bytes in the space of shared memory.
template <class T>
__device__ __forceinline__ T* in_shared(int address) {
  return static_cast<T*>(__cvta_shared_to_generic(static_cast<unsigned>(address)));
}
__device__ __forceinline__ int shared_address(const void* shared) {
  return static_cast<int>(__cvta_generic_to_shared(shared));
}

// Prefetches the whole packs among these bytes to L2. Call it from one thread.
__device__ __forceinline__ void prefetch_run([[maybe_unused]] const void* global,
                                             [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  const int lead = -reinterpret_cast<uintptr_t>(global) & 15, whole = (bytes - lead) & -16;
  if (whole > 0) {
    asm volatile(
        "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(global) + lead),
        "r"(whole));
  }
#endif
}

// The whole block constructs this object, passes a barrier, and later calls `wait` and `release`.
// Only the threads that `take_part` call the other methods.
template <int kThreads>
class BulkCopies {
#if __CUDA_ARCH__ >= 900
 public:
  // The last warp issues the copies, because the first warps tend to have other work.
  static constexpr int kMovers = kWarp;

  __device__ __forceinline__ BulkCopies() {
    if (!is_leader()) return;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier()) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ __forceinline__ void load(int shared, const void* global, int bytes) const {
    if (!is_leader() || bytes == 0) return;
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier()), "r"(bytes));
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared),
        "l"(global), "r"(bytes), "r"(barrier())
        : "memory");
  }

  // Waits for the bulk loads and for `copy_async`. Ends in a barrier, and returns whether `flag` is
  // set in any thread.
  __device__ __forceinline__ bool wait(bool flag = false) {
    if (is_leader()) {
      asm volatile(
          "{ .reg .pred done; mbarrier.arrive.shared::cta.b64 _, [%0];\n"
          "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
          "@!done bra again; }" ::"r"(barrier()),
          "r"(parity_)
          : "memory");
    }
    parity_ ^= 1;
    wait_for_copies();
    return __syncthreads_or(flag);
  }

  // A barrier between the threads' own use of shared memory and the next load or store.
  __device__ __forceinline__ void release() const {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
  }

  __device__ __forceinline__ void store(void* global, int shared, int bytes) const {
    if (!is_leader() || bytes == 0) return;
    asm volatile(
        "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(global),
        "r"(shared), "r"(bytes)
        : "memory");
  }

 private:
  static __device__ __forceinline__ bool is_leader() { return threadIdx.x == kThreads - 1; }
  static __device__ __forceinline__ int barrier() {
    __shared__ uint64_t word;
    return shared_address(&word);
  }

  int parity_ = 0;
#else
 public:
  static constexpr int kMovers = kThreads;

  __device__ __forceinline__ void load(int shared, const void* global, int bytes) const {
    for (int at = threadIdx.x * 16; at < bytes; at += kThreads * 16)
      copy_async<16>(in_shared<char>(shared + at), static_cast<const char*>(global) + at);
  }
  __device__ __forceinline__ bool wait(bool flag = false) const {
    wait_for_copies();
    return __syncthreads_or(flag);
  }
  __device__ __forceinline__ void release() const { __syncthreads(); }
  __device__ __forceinline__ void store(void* global, int shared, int bytes) const {
    for (int at = threadIdx.x; at * 16 < bytes; at += kThreads)
      static_cast<uint4*>(global)[at] = in_shared<uint4>(shared)[at];
  }
#endif

 public:
  // This thread's rank among those that take part; negative in the others.
  static __device__ __forceinline__ int rank() { return threadIdx.x - (kThreads - kMovers); }
};

}  // namespace gradops::cuda
