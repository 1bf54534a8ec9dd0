// Everything that touches the CUDA runtime or PTX directly.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/engines.h"
#include "cuda/tuning.h"

// Unlike assert(), this stays in release builds.
#define GRADOPS_DEVICE_ASSERT(condition, message)                           \
  do {                                                                      \
    if (!(condition)) __assert_fail(message, __FILE__, __LINE__, __func__); \
  } while (false)

extern "C" __host__ __device__ void __assert_fail(const char*, const char*, unsigned int,
                                                  const char*) noexcept;

namespace gradops::cuda {

constexpr unsigned kFullWarp = 0xffffffffU;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch, anyone's, would report it again
  throw std::runtime_error(std::string("torch_gradops: CUDA error: ") + cudaGetErrorString(status));
}

inline void* zeroed_scratch(size_t bytes, Context& context) {
  void* memory = context.scratch(bytes);
  check(cudaMemsetAsync(memory, 0, bytes, context.stream));
  return memory;
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  // Blocks wait for each other, so only as many start as the device can hold at once.
  bool cooperative = false;
};

template <class Plan>
void launch(void (*kernel)(Plan), Grid grid, Context& context, Plan plan) {
  // The limit is per kernel, not per launch: one value for all keeps concurrent callers safe.
  constexpr int kDefaultSharedLimit = 48 * 1024, kRaisedSharedLimit = 99 * 1024;
  const auto* function = reinterpret_cast<const void*>(kernel);
  void* arguments[] = {&plan};
  if (grid.shared_bytes > kDefaultSharedLimit) {
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kRaisedSharedLimit));
  }
  if (!grid.cooperative) {
    if (grid.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration);
    check(cudaLaunchKernel(function, grid.blocks, grid.threads, arguments, grid.shared_bytes,
                           context.stream));
    return;
  }
  int per_multiprocessor = 1;
  if (grid.blocks > context.multiprocessors) {
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_multiprocessor, function, grid.threads,
                                                        grid.shared_bytes));
  }
  const int64_t blocks =
      smaller(grid.blocks, int64_t{per_multiprocessor} * context.multiprocessors);
  check(cudaLaunchCooperativeKernel(function, blocks, grid.threads, arguments, grid.shared_bytes,
                                    context.stream));
}

// threadIdx.x, but opaque: otherwise all that derives from it is hoisted out of a persistent
// kernel's loop, and spilled.
__device__ __forceinline__ int thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return reinterpret_cast<T*>(bytes);
}

// Copies global to shared memory without passing through registers.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(shared));
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(global),
                 "n"(kBytes));
  }
}

__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Words that other blocks write or read while this one runs.
__device__ __forceinline__ uint32_t load_relaxed(const uint32_t* address) {
  uint32_t word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address));
  return word;
}
__device__ __forceinline__ uint64_t load_relaxed(const uint64_t* address) {
  uint64_t word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address));
  return word;
}
__device__ __forceinline__ void store_relaxed(uint32_t* address, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(address), "r"(word));
}
__device__ __forceinline__ void store_relaxed(uint64_t* address, uint64_t word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(word));
}

// Never fused with a multiplication before it, so that a + b and b + a are the same bits.
__device__ __forceinline__ float add_rounded(float a, float b) { return __fadd_rn(a, b); }
__device__ __forceinline__ double add_rounded(double a, double b) { return __dadd_rn(a, b); }

__device__ __forceinline__ float approximate_exp(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.442695041F));
  return result;
}

__device__ __forceinline__ float approximate_inverse(float x) {
  float result;
  asm("rcp.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }
__device__ __forceinline__ void narrow(float x, Float16& to) {
  to.bits = __half_as_ushort(__float2half_rn(x));
}
__device__ __forceinline__ void narrow(float x, BFloat16& to) {
  to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x));
}

// Two 16-bit elements in one word, `low` first in memory.
__device__ __forceinline__ uint32_t narrow_pair(float low, float high, Float16) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
__device__ __forceinline__ uint32_t narrow_pair(float low, float high, BFloat16) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// Makes the compiler forget what it knows of `word`, so that it unpacks it again when needed
// instead of keeping the unpacked values in twice as many registers.
__device__ __forceinline__ void forget(uint32_t& word) { asm volatile("" : "+r"(word)); }

}  // namespace gradops::cuda
