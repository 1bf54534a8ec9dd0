// Moves tiles between global and shared memory. Loads may be asynchronous: call wait_for_copies()
// and a barrier before reading what they wrote.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/plans.h"

namespace gradops::cuda {

// Loads *from(k) to *to(k) for k below `count`.
template <class T, class From, class To>
__device__ __forceinline__ void stage_elements(int count, From from, To to) {
  // Addresses, and 16-bit values (which have no asynchronous copy), are fetched a batch at a time.
  constexpr int kBatch = sizeof(T) == 2 ? 9 : 6;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    std::conditional_t<sizeof(T) == 2, T, const T*> fetched[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (first + k >= count) continue;
      if constexpr (sizeof(T) == 2) {
        fetched[k] = *from(first + k);
      } else {
        fetched[k] = from(first + k);
      }
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (first + k >= count) continue;
      if constexpr (sizeof(T) == 2) {
        *to(first + k) = fetched[k];
      } else {
        copy_async<sizeof(T)>(to(first + k), fetched[k]);
      }
    }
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
    store_pack(global, load_pack<N>(shared));
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (static_cast<unsigned>(position + i) < static_cast<unsigned>(length)) global[i] = shared[i];
  }
}

// Calls `move_pack(offset)` for the aligned packs of a run that starts at `global`, and
// `move_element(offset)` for what is left at its ends, spread over a block of kThreads.
template <int kThreads, int N, class T, class MovePack, class MoveElement>
__device__ __forceinline__ void for_each_in_run(const T* global, int length, MovePack move_pack,
                                                MoveElement move_element) {
  const int lead = min(-phase_of<N>(global) & (N - 1), length);
  const int body_end = length - ((length - lead) & (N - 1));
#pragma unroll 1
  for (int at = lead + thread_index() * N; at < body_end; at += kThreads * N) move_pack(at);
  const int loose = thread_index() < lead ? thread_index() : thread_index() - lead + body_end;
  if (loose < length) move_element(loose);
}

// For these two, `global` and `shared` have the same phase.
template <int kThreads, int N, class T>
__device__ __forceinline__ void stage_run(T* shared, const T* global, int length) {
  for_each_in_run<kThreads, N>(
      global, length, [&](int at) { copy_async<N * sizeof(T)>(shared + at, global + at); },
      [&](int at) { shared[at] = global[at]; });
}

template <int kThreads, int N, class T>
__device__ __forceinline__ void unstage_run(const T* shared, T* global, int length) {
  for_each_in_run<kThreads, N>(
      global, length, [&](int at) { store_pack(global + at, load_pack<N>(shared + at)); },
      [&](int at) { global[at] = shared[at]; });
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
  if (thread_index() >= walk.threads) return;
  const auto start = [](const Walk::Loop& loop) {
    const int above = loop.threads_below.divide(thread_index());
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
