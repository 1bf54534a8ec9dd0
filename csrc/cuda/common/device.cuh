// Everything that touches the CUDA runtime or PTX directly.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/common/engines.h"
#include "cuda/common/tuning.h"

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
  cudaGetLastError();  // clears the error, or the next launch would report it again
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
  // May start before the kernel ahead of it ends; it must call wait_for_previous_kernel.
  bool overlaps = false;
  unsigned blocks_y = 1, blocks_z = 1;
};

inline void allow_shared_memory(const void* function, const Grid& grid, const Context& context) {
  constexpr int kDefaultLimit = 48 * 1024;
  if (grid.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration);
  if (grid.shared_bytes <= kDefaultLimit) return;
  if (grid.shared_bytes > static_cast<size_t>(context.most_shared_bytes()))
    check(cudaErrorLaunchOutOfResources);
  // The limit is per kernel, not per launch: one value for all keeps concurrent callers safe.
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             context.shared_bytes));
}

// False, with nothing queued, if the device has no room for such a cluster of this kernel.
template <class Plan>
bool launch_in_clusters(void (*kernel)(Plan), Grid grid, int cluster_blocks, Context& context,
                        Plan plan) {
  const auto* function = reinterpret_cast<const void*>(kernel);
  allow_shared_memory(function, grid, context);
  check(cudaFuncSetAttribute(function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), grid.shared_bytes,
                                  context.stream,    &cluster,           1};
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, function, &config) != cudaSuccess)
    cudaGetLastError();
  if (clusters == 0) return false;
  void* arguments[] = {&plan};
  check(cudaLaunchKernelExC(&config, function, arguments));
  return true;
}

// For a kernel with barriers across its grid. False, with nothing queued, if the device can't run
// all its blocks at once.
template <class Plan>
bool launch_all_at_once(void (*kernel)(Plan), Grid grid, Context& context, Plan plan) {
  const auto* function = reinterpret_cast<const void*>(kernel);
  void* arguments[] = {&plan};
  allow_shared_memory(function, grid, context);
  const cudaError_t status =
      cudaLaunchCooperativeKernel(function, dim3(grid.blocks), dim3(grid.threads), arguments,
                                  grid.shared_bytes, context.stream);
  if (status != cudaErrorCooperativeLaunchTooLarge) check(status);
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

template <class Plan>
void launch(void (*kernel)(Plan), Grid grid, Context& context, Plan plan) {
  const auto* function = reinterpret_cast<const void*>(kernel);
  void* arguments[] = {&plan};
  allow_shared_memory(function, grid, context);
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = grid.overlaps && context.overlaps_kernels() ? 1 : 0;
  const cudaLaunchConfig_t config{dim3(grid.blocks, grid.blocks_y, grid.blocks_z),
                                  dim3(grid.threads),
                                  grid.shared_bytes,
                                  context.stream,
                                  &overlap,
                                  attributes};
  check(cudaLaunchKernelExC(&config, function, arguments));
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return reinterpret_cast<T*>(bytes);
}

// Copies global to shared memory without passing through registers. __pipeline_memcpy_async
// takes slightly more instructions.
template <int kBytes>
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(shared));
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(global),
                 "n"(kBytes));
  }
#else
  using Bytes =
      std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t>>;
  static_assert(sizeof(Bytes) == kBytes);
  *static_cast<Bytes*>(shared) = *static_cast<const Bytes*>(global);
#endif
}

// Not __pipeline_wait_prior, which does not stop the compiler from moving reads above it.
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#else
  asm volatile("" ::: "memory");
#endif
}

// Copies may also be waited for in batches, which end in order.
__device__ __forceinline__ void end_batch_of_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
template <int kLater>
__device__ __forceinline__ void wait_for_all_batches_but() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kLater) : "memory");
#else
  asm volatile("" ::: "memory");
#endif
}

// Clusters came with Hopper. No plan has one where the code is built for anything older.
__device__ __forceinline__ void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
#if CUDART_VERSION >= 12080
  // The plain barrier also fences global memory, and so waits its turn behind every load in flight.
  // This fence covers shared memory alone. Only <cuda/ptx> wraps it, which is slow to compile.
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  __cluster_barrier_arrive_relaxed();
#else
  __cluster_barrier_arrive();
#endif
#endif
}
__device__ __forceinline__ void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  __cluster_barrier_wait();
#endif
}
template <class T>
__device__ __forceinline__ const T* in_cluster_block(const T* shared, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
  // With __cluster_map_shared_rank, the kernels that merge over a cluster spill registers.
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}

// Loads 16 bits into a 32-bit register. After a plain load the compiler converts the value at once,
// and so waits for each load of a batch in turn.
__device__ __forceinline__ uint32_t load_half_word(const void* global) {
  uint32_t word;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(word) : "l"(global));
  return word;
}

// The compiler splits a plain store up when a branch beside it stores the same elements singly.
// __stwb stays whole, but becomes a strong store.
__device__ __forceinline__ void store_whole(uint4* global, uint4 x) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(x.x), "r"(x.y),
               "r"(x.z), "r"(x.w));
}
template <class Narrower>
__device__ __forceinline__ void store_whole(Narrower* global, Narrower x) {
  *global = x;
}

// For words that other blocks write while this one runs. cuda::atomic_ref would access them through
// generic addresses instead of global ones.
__device__ __forceinline__ uint32_t load_relaxed(const uint32_t* address) {
  uint32_t word;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(address));
  return word;
}
__device__ __forceinline__ void store_relaxed(uint64_t* address, uint64_t word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(word));
}

// Never fused with a multiplication before it, so that a + b and b + a are the same bits.
__device__ __forceinline__ float add_rounded(float a, float b) { return __fadd_rn(a, b); }
__device__ __forceinline__ double add_rounded(double a, double b) { return __dadd_rn(a, b); }
// Never fused with an addition after it.
__device__ __forceinline__ float multiply_rounded(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double multiply_rounded(double a, double b) { return __dmul_rn(a, b); }

// The hardware's approximations alone. __expf and __fdividef add steps for subnormals, unless the
// whole file is built to flush those.
__device__ __forceinline__ float approximate_exp(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.442695041F));
  return result;
}

__device__ __forceinline__ float approximate_inverse(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Works even where x or its inverse is subnormal. __fdividef(1, x) is 0 for the largest x.
__device__ __forceinline__ float approximate_inverse_of_any(float x) {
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

#if __CUDA_ARCH__ >= 800
// Two 16-bit elements in one word, `low` first in memory. __floats2half2_rn and its like take
// slightly more instructions.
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
#else
template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high, T) {
  T first, second;
  narrow(low, first);
  narrow(high, second);
  return first.bits | uint32_t{second.bits} << 16;
}
#endif

// base + a * b in one instruction. In a loop, the compiler widens `b` first and multiplies in 64
// bits.
__device__ __forceinline__ char* advanced(char* base, uint32_t a, uint32_t b) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(a), "r"(b));
  __builtin_assume(__isGlobal(base));
  return base;
}

#if __CUDA_ARCH__ >= 800
constexpr bool kMultipliesMatrices = true;
#else
constexpr bool kMultipliesMatrices = false;
#endif

// sums += a b, for a warp's 16 × 16 and 16 × 8 matrices of T. The wmma API hides which lane holds
// which element.
template <class T>
__device__ __forceinline__ void multiply_matrices(float (&sums)[4], uint4 a, uint2 b) {
  static_assert(kMultipliesMatrices && sizeof(T) == 2, "the code for Turing needs another way");
#define GRADOPS_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, BFloat16>) {
    GRADOPS_MMA("bf16");
  } else {
    GRADOPS_MMA("f16");
  }
#undef GRADOPS_MMA
}

// An empty asm that hides the value of `word` from the optimiser. Values derived from it are then
// computed where they are needed, instead of early and into more registers than there are.
template <class Word>
__device__ __forceinline__ void forget(Word& word) {
  asm volatile("" : "+r"(word));
}

// Returns `global`, hidden from the optimiser so that it stays in registers. Otherwise the address
// is computed anew for every predicated access.
template <class T>
__device__ __forceinline__ T* pinned(T* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}
template <class T>
__device__ __forceinline__ T* pinned_shared(T* shared) {
  auto address = static_cast<unsigned>(__cvta_generic_to_shared(shared));
  forget(address);
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

}  // namespace gradops::cuda
