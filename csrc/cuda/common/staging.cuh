// Moves boxes between global and shared memory. Loads may be asynchronous: call wait_for_copies()
// and a barrier before reading what they wrote.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/slice/plans.h"

namespace gradops::cuda {

// Calls `put(k, fetch(k))` for k below `count`, with kBatch fetches in flight at a time.
template <int kBatch, class Fetch, class Put>
__device__ __forceinline__ void copy_in_batches(int count, Fetch fetch, Put put) {
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    // Without the initialiser, the array's registers would count as live from the kernel's start.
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
    constexpr int kBatch = 16;
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      // As words and without a condition, or the compiler waits for each load in turn.
      uint32_t words[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) words[k] = load_half_word(from(min(first + k, count - 1)));
      __syncwarp(__activemask());
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (first + k < count) to(first + k)->bits = words[k];
      }
    }
  } else {
    copy_in_batches<8>(count, from, [&](int k, const T* x) { copy_async<sizeof(T)>(to(k), x); });
  }
}

// Divides a run that begins `phase` elements past a pack boundary among kThreads threads. Calls
// `move_pack` for the aligned packs, and `move_element` for what is left at the ends.
template <int N, int kThreads, class MovePack, class MoveElement>
__device__ __forceinline__ void for_each_in_run(int rank, int phase, int length, MovePack move_pack,
                                                MoveElement move_element) {
  const int lead = min(-phase & (N - 1), length), body_end = length - ((length - lead) & (N - 1));
#pragma unroll 1
  for (int at = lead + rank * N; at < body_end; at += kThreads * N) move_pack(at);
  const int loose = rank < lead ? rank : rank - lead + body_end;
  if (loose < length) move_element(loose);
}

template <int N, int kThreads, class T>
__device__ __forceinline__ void unstage_run(int rank, int length, T* global, const T* shared) {
  for_each_in_run<N, kThreads>(
      rank, phase_of<N>(global), length,
      [&](int at) { store_global_pack(global + at, load_pack<N>(shared + at)); },
      [&](int at) { global[at] = shared[at]; });
}

// Loads the aligned pack around element `position` of a run of `length`; `global` and `shared`
// point to that element and have the same phase.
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

// Stores as much of the aligned pack at `position` as lies in a run of `length`.
template <int N, class T>
__device__ __forceinline__ void unstage_pack(const T* shared, T* global, int position, int length) {
  if (position >= 0 && position + N <= length) {
    store_global_pack(global, load_pack<N>(shared));
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (static_cast<unsigned>(position + i) < static_cast<unsigned>(length)) global[i] = shared[i];
  }
}

// A box's actual extents, which are smaller at the tensor's edges.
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

// The `count` evenly spaced addresses that a thread visits in the innermost loop of a Walk.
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

  // Moves back to the pack boundary. False, with nothing moved, if the addresses differ in phase.
  template <int N>
  __device__ __forceinline__ bool align(int& position) {
    if (column_step != 0 || global_step % N != 0) return false;
    const int phase = phase_of<N>(global);
    global -= phase, shared -= phase, position = column * N - phase;
    return true;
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
    // In bytes and unsigned, which makes an address two instructions.
    const uint64_t step = trail.global_step * sizeof(T);
    const auto* first = reinterpret_cast<const char*>(trail.global);
    stage_elements<T>(
        trail.count, [&](unsigned k) { return reinterpret_cast<const T*>(first + k * step); },
        [&](int k) { return trail.shared + k * trail.shared_step; });
  });
}

template <int N, bool kRagged, class T>
__device__ __forceinline__ void stage_box(const Walk& walk, Extents extents, const T* global,
                                          T* shared) {
  if (walk.run_axes == 0) return stage_scattered(walk, extents, global, shared);
  const int length = extents.run_length(walk.run_axes);
  const auto readable = [&](const T* first, const T* last) {
    return !kRagged || (first - N >= walk.low && last + N <= walk.high);
  };
  if (walk.one_run && readable(global, global + length)) {
    const int phase = kRagged ? phase_of<N>(global) : 0;
#pragma unroll 2
    for (int at = threadIdx.x * N - phase; at < length; at += kBoxThreads * N)
      copy_async<N * sizeof(T)>(shared + at, global + at);
    return;
  }
  const Extents packs = extents.in_packs(walk.run_axes, N, kRagged);
  for_each_trail(walk, packs, global, shared, [&](auto trail) {
    int position = 0;
    if (!kRagged || (readable(trail.global, trail.global + trail.count * trail.global_step) &&
                     trail.template align<N>(position))) {
#pragma unroll 1
      for (int k = position < length ? trail.count : 0; k > 0; --k, trail.advance())
        copy_async<N * sizeof(T)>(trail.shared, trail.global);
    } else {
#pragma unroll 1
      for (int k = 0; k < trail.count; ++k, trail.advance()) {
        stage_ragged_pack<N>(trail.shared, trail.global, trail.column * N, length, walk.low,
                             walk.high);
      }
    }
  });
}

template <int N, class T>
__device__ __forceinline__ void unstage_box(const Walk& walk, Extents extents, T* global,
                                            const T* shared) {
  const int length = extents.run_length(walk.run_axes);
  if (walk.one_run) return unstage_run<N, kBoxThreads>(threadIdx.x, length, global, shared);
  if (walk.run_axes > 0) extents = extents.in_packs(walk.run_axes, N, true);
  for_each_trail(walk, extents, global, shared, [&](auto trail) {
    int position = 0;
    if (walk.run_axes == 0) {
#pragma unroll 4
      for (int k = 0; k < trail.count; ++k, trail.advance()) *trail.global = *trail.shared;
    } else if (trail.template align<N>(position)) {
#pragma unroll 1
      for (int k = 0; k < trail.count; ++k, trail.advance())
        unstage_pack<N>(trail.shared, trail.global, position, length);
    } else {
#pragma unroll 1
      for (int k = 0; k < trail.count; ++k, trail.advance()) {
        const int phase = phase_of<N>(trail.global);
        unstage_pack<N>(trail.shared - phase, trail.global - phase, trail.column * N - phase,
                        length);
      }
    }
  });
}

}  // namespace gradops::cuda
