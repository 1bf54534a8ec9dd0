// Moves consecutive entries between global memory and a window of shared memory. Only this file
// knows of strides and permutations.
#pragma once

#include "cuda/segment/tile_edges.cuh"

namespace gradops::cuda {

using TileCopies = BulkCopies<kTileThreads>;

// The entries of an operand that is not one contiguous run of memory.
struct ScatteredRows {
  char* data;  // at the sheet's first head
  int64_t along, unit_stride;
  IndexArray order;
  int64_t first, all;  // among the entries of every batch
  int count, unit;
  int window, pitch;  // in bytes of shared memory
};

// Not inlined, because it has several callers, and its time goes in waiting.
template <int kSize, bool kLoads>
__device__ __noinline__ void move_rows(ScatteredRows rows) {
  constexpr int kAtOnce = 4;
  const int units = place.heads * kSize >> (__ffs(rows.unit) - 1),
            across_bits = 32 - __clz(units - 1), step = kTileThreads >> across_bits;
  const int column = threadIdx.x & ((1 << across_bits) - 1);
  char* const global = pinned(rows.data + column * rows.unit_stride);
  bool valid = true;
#pragma unroll 1
  for (int row = threadIdx.x >> across_bits; column < units && row < rows.count;
       row += kAtOnce * step) {
    char* far[kAtOnce];
    int near[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const int own = row + k * step < rows.count ? row + k * step : row;
      const int64_t entry =
          rows.order.data != nullptr ? rows.order[rows.first + own] : rows.first + own;
      valid &= static_cast<uint64_t>(entry) < rows.all;
      far[k] = global + entry * rows.along;
      near[k] = rows.window + own * rows.pitch + column * rows.unit;
    }
    if (!valid) break;
    const auto move = [&](auto unit) {
      using Unit = decltype(unit);
      // There is no asynchronous copy of 16 bits.
      [[maybe_unused]] uint32_t halves[kAtOnce];
      if constexpr (kLoads && sizeof(Unit) == 2) {
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) halves[k] = load_half_word(far[k]);
      }
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (row + k * step >= rows.count) continue;
        if constexpr (!kLoads) {
          *reinterpret_cast<Unit*>(far[k]) = *in_shared<Unit>(near[k]);
        } else if constexpr (sizeof(Unit) == 2) {
          *in_shared<Unit>(near[k]) = halves[k];
        } else {
          copy_async<sizeof(Unit)>(in_shared<Unit>(near[k]), far[k]);
        }
      }
    };
    rows.unit == 16                ? move(uint4{})
    : kSize == 2 && rows.unit == 4 ? move(uint32_t{})
                                   : move(Access<kSize>{});
  }
  GRADOPS_DEVICE_ASSERT(valid, "order must be a permutation of the entries");
}

// Consecutive entries of each input, as dense rows. The result overwrites the first input's. The
// whole block must call every method.
template <class T, int kInputs>
class TileWindow {
  static constexpr int N = kPackSize<T>, kSize = sizeof(T);

 public:
  __device__ __forceinline__ TileWindow(const TilePlan& plan, int64_t begin, int count)
      : plan_(plan), begin_(place.first_entry + begin), count_(count) {
    const int phase = plan.result.unit == 0 ? phase_of<N>(run_at(place.result)) * kSize : 0;
    first = shared_address(shared_memory<char>()) + phase;
    forget(first);
    second_gap = (phase + count * plan.pitch * kSize + 15) & -16;
  }

  __device__ __forceinline__ int bytes() const { return kInputs * second_gap; }
  // The address of the free shared memory after the window.
  __device__ __forceinline__ int end() const { return (first & -16) + bytes(); }

  // Call `copies.wait` before reading.
  __device__ __forceinline__ void load(const TileCopies& copies) const {
#pragma unroll 1
    for (int input = 0; plan_.a.unit + plan_.b.unit != 0 && input < kInputs; ++input) {
      const TileOperand& operand = input == 0 ? plan_.a : plan_.b;
      if (operand.unit != 0)
        move_rows<kSize, true>(
            rows_of(operand, input == 0 ? place.a : place.b, first + input * second_gap));
    }
    if (TileCopies::rank() < 0) return;
    // A run is widened to whole packs with its neighbouring elements, where the tensor has any.
    const Run run = cut(begin_ >= N, begin_ + count_ + N <= plan_.all_entries);
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const TileOperand& operand = input == 0 ? plan_.a : plan_.b;
      if (operand.unit != 0 || operand.data == nullptr) continue;
      const T* const global = run_at(input == 0 ? place.a : place.b);
      const int window = first + input * second_gap;
      copies.load(window + run.begin * kSize, global + run.begin, (run.end - run.begin) * kSize);
      if (run.has_loose) in_shared<T>(window)[run.loose] = global[run.loose];
    }
  }

  __device__ __forceinline__ void store(const TileCopies& copies) const {
    copies.release();
    if (plan_.result.unit != 0)
      return move_rows<kSize, false>(rows_of(plan_.result, place.result, first));
    if (TileCopies::rank() < 0) return;
    const Run run = cut(false, false);
    T* const global = run_at(place.result);
    if (run.has_loose) global[run.loose] = in_shared<T>(first)[run.loose];
    copies.store(global + run.begin, first + run.begin * kSize, (run.end - run.begin) * kSize);
  }

  // Call this from one thread.
  __device__ __forceinline__ void prefetch() const {
    const int bytes = count_ * plan_.pitch * kSize;
    if (plan_.a.unit == 0 && plan_.a.data != nullptr) prefetch_run(run_at(place.a), bytes);
    if (kInputs == 2 && plan_.b.unit == 0) prefetch_run(run_at(place.b), bytes);
  }

  // The address of the first input in shared memory, and how much later the second lies.
  int first, second_gap;

 private:
  // In elements of the window: its whole packs, and one that is left over for this thread.
  struct Run {
    int begin, end, loose;
    bool has_loose;
  };
  __device__ __forceinline__ Run cut(bool widens_begin, bool widens_end) const {
    const int phase = first % 16 / kSize, size = count_ * plan_.pitch, rank = TileCopies::rank();
    const int begin = widens_begin ? -phase : -phase & (N - 1);
    const int end = max(((phase + size + (widens_end ? N - 1 : 0)) & -N) - phase, begin);
    const int loose = rank < begin ? rank : end + rank - max(begin, 0);
    return {begin, end, loose, loose < size};
  }

  __device__ __forceinline__ T* run_at(char* data) const {
    return pinned(reinterpret_cast<T*>(data) + begin_ * plan_.pitch);
  }
  __device__ __forceinline__ ScatteredRows rows_of(const TileOperand& operand, char* data,
                                                   int window) const {
    return {data,
            operand.along,
            operand.unit == kSize ? operand.inner : operand.unit,
            plan_.order,
            begin_,
            plan_.all_entries,
            count_,
            operand.unit,
            window,
            plan_.pitch * kSize};
  }

  const TilePlan& plan_;
  const int64_t begin_;
  const int count_;
};

}  // namespace gradops::cuda
