// Moves tiles between global and shared memory. Loads may be asynchronous: call wait_for_copies()
// and a barrier before reading what they wrote.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/plans.h"

namespace gradops::cuda {

// Calls `put(k, fetch(k))` for k below `count`, with kBatch fetches in flight at a time.
template <int kBatch, class Fetch, class Put>
__device__ __forceinline__ void copy_in_batches(int count, Fetch fetch, Put put) {
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    // Left uninitialised, its registers would count as live from the kernel's start.
    decltype(fetch(0)) fetched[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (first + k < count) fetched[k] = fetch(first + k);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (first + k < count) put(first + k, fetched[k]);
    }
  }
}

// Loads *from(k) to *to(k) for k below `count`. There is no asynchronous copy of 16 bits.
template <class T, class From, class To>
__device__ __forceinline__ void stage_elements(int count, From from, To to) {
  if constexpr (sizeof(T) == 2) {
    // As words, or the compiler packs each pair as it arrives and so waits for every load.
    copy_in_batches<16>(
        count, [&](int k) { return load_half_word(from(k)); },
        [&](int k, uint32_t x) { to(k)->bits = x; });
  } else {
    copy_in_batches<8>(count, from, [&](int k, const T* x) { copy_async<sizeof(T)>(to(k), x); });
  }
}

// The two functions below move the aligned pack around element `position` of a run of `length`;
// `global` and `shared` point to that element and have the same phase.
template <int N, class T>
__device__ __forceinline__ void stage_ragged_pack(T* shared, const T* global, int position,
                                                  int length, const void* low, const void* high) {
  const int phase = phase_of<N>(global);
  shared -= phase, global -= phase, position -= phase;
  if (position >= length) return;
  if (global >= low && global + N <= high) {
    copy_async<N * sizeof(T)>(shared, global);
    return;
  }
#pragma unroll 1
  for (int i = max(-position, 0); i < min(N, length - position); ++i) shared[i] = global[i];
}

template <int N, class T>
__device__ __forceinline__ void unstage_ragged_pack(const T* shared, T* global, int position,
                                                    int length) {
  const int phase = phase_of<N>(global);
  shared -= phase, global -= phase, position -= phase;
  if (position >= 0 && position + N <= length) {
    store_global_pack(global, load_pack<N>(shared));
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (static_cast<unsigned>(position + i) < static_cast<unsigned>(length)) global[i] = shared[i];
  }
}

// A tile's actual extents, which are smaller at the tensor's edges.
struct Extents {
  int inner, along, outer;

  __device__ __forceinline__ int of(Axis axis) const {
    return axis == kInner ? inner : axis == kAlong ? along : outer;
  }
  __device__ __forceinline__ int run_length(int run_axes) const {
    return inner * (run_axes >= 2 ? along : 1) * (run_axes == 3 ? outer : 1);
  }
  __device__ __forceinline__ Extents in_packs(int run_axes, int pack, bool ragged) const {
    return {packs_in_run(run_length(run_axes), pack, ragged), run_axes >= 2 ? 1 : along,
            run_axes == 3 ? 1 : outer};
  }
};

// The places that a thread visits in its walk's innermost loop.
template <class Global, class Shared>
struct Trail {
  Global* global;
  Shared* shared;
  int column;  // index along kInner
  int64_t global_step;
  int shared_step, column_step, count;

  __device__ __forceinline__ void advance() {
    global += global_step, shared += shared_step, column += column_step;
  }
};

template <class Global, class Shared, class Visitor>
__device__ __forceinline__ void for_each_trail(const Walk& walk, Extents extents, Global* global,
                                               Shared* shared, Visitor visit) {
  if (threadIdx.x >= walk.threads) return;
  const auto start = [](const Walk::Loop& loop) {
    const int above = loop.threads_below.divide(threadIdx.x);
    return above - loop.threads.divide(above) * loop.threads.value;
  };
  const Walk::Loop &first = walk.loops[0], &second = walk.loops[1], &third = walk.loops[2];
  const int i = start(first), step = first.threads.value;
  const int count = first.threads.divide(extents.of(first.axis) - i + step - 1);
#pragma unroll 1
  for (int k = start(third); k < extents.of(third.axis); k += third.threads.value) {
#pragma unroll 1
    for (int j = start(second); j < extents.of(second.axis); j += second.threads.value) {
      visit(Trail<Global, Shared>{
          global + (i * first.global_stride + j * second.global_stride + k * third.global_stride),
          shared + (i * first.shared_stride + j * second.shared_stride + k * third.shared_stride),
          Extents{i, j, k}.of(first.axis == kInner    ? kInner
                              : second.axis == kInner ? kAlong
                                                      : kOuter),
          step * first.global_stride, step * first.shared_stride, first.axis == kInner ? step : 0,
          count});
    }
  }
}

template <class T>
__device__ __forceinline__ void stage_scattered(const Walk& walk, Extents extents, const T* global,
                                                T* shared) {
  for_each_trail(walk, extents, global, shared, [](auto trail) {
    stage_elements<T>(
        trail.count, [&](int k) { return trail.global + k * trail.global_step; },
        [&](int k) { return trail.shared + k * trail.shared_step; });
  });
}

template <int N, bool kRagged, class T>
__device__ __forceinline__ void stage_tile(const Walk& walk, Extents extents, const T* global,
                                           T* shared) {
  if (walk.run_axes == 0) return stage_scattered(walk, extents, global, shared);
  const int length = extents.run_length(walk.run_axes);
  for_each_trail(walk, extents.in_packs(walk.run_axes, N, kRagged), global, shared,
                 [&](auto trail) {
#pragma unroll 1
                   for (int k = 0; k < trail.count; ++k, trail.advance()) {
                     if constexpr (kRagged) {
                       stage_ragged_pack<N>(trail.shared, trail.global, trail.column * N, length,
                                            walk.low, walk.high);
                     } else {
                       copy_async<N * sizeof(T)>(trail.shared, trail.global);
                     }
                   }
                 });
}

template <int N, class T>
__device__ __forceinline__ void unstage_tile(const Walk& walk, Extents extents, T* global,
                                             const T* shared) {
  const int length = extents.run_length(walk.run_axes);
  if (walk.run_axes > 0) extents = extents.in_packs(walk.run_axes, N, true);
  for_each_trail(walk, extents, global, shared, [&](auto trail) {
    if (walk.run_axes == 0) {
#pragma unroll 4
      for (int k = 0; k < trail.count; ++k, trail.advance()) *trail.global = *trail.shared;
    } else {
#pragma unroll 1
      for (int k = 0; k < trail.count; ++k, trail.advance()) {
        unstage_ragged_pack<N>(trail.shared, trail.global, trail.column * N, length);
      }
    }
  });
}

}  // namespace gradops::cuda
