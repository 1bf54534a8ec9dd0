// The MatrixKernels of one element type. An element is kParts numbers: two if it is complex.
#pragma once

#include "cpu/common/access.h"
#include "cpu/common/kernels.h"

namespace gradops::cpu::GRADOPS_ISA {

template <class T, int kParts>
class MatrixVector {
  using A = Acc<T>;
  using M = Math<A>;
  using V = typename M::Value;
  static constexpr int N = M::kLanes;

 public:
  static void sum_down(const MatrixBox& box) {
    constexpr int kRowsAtOnce = 4;
    if (box.sums != nullptr) std::memset(box.sums, 0, box.width * sizeof(A));
    int64_t row = 0;
    for (; row + kRowsAtOnce <= box.height; row += kRowsAtOnce) sum_rows<kRowsAtOnce>(box, row);
    for (; row < box.height; ++row) sum_rows<1>(box, row);
  }

  static void sum_across(const MatrixBox& box) {
    const T* across = static_cast<const T*>(box.across);
    const int64_t ahead = box.pitch * ceil_div(kAhead<T>, box.width);
    for (int64_t row = 0; row < box.height; ++row) {
      const T* line = static_cast<const T*>(box.matrix) + row * box.pitch;
      V even{}, odd{};
      for_each_vector<N>(box.width, [&](int64_t at, auto count) {
        prefetch(line + at + ahead);
        even = std::exchange(
            odd, even + conjugate_times(load<N>(line + at, count), load<N>(across + at, count)));
      });
      const V sum = M::template fold<kParts>(even + odd, [](V a, V b) { return a + b; });
      store<N>(static_cast<A*>(box.sums) + row * kParts, sum, kParts);
    }
  }

  static void finish(const void* sums, int64_t sets, int64_t set_stride, int64_t length,
                     void* result) {
    for_each_vector<N>(length, [&](int64_t at, auto count) {
      const V sum = pairwise_sum(static_cast<const A*>(sums) + at, sets, set_stride, count);
      store<N>(static_cast<T*>(result) + at, sum, count);
    });
  }

 private:
  // conj(x) * y, element by element.
  static GRADOPS_INLINE V conjugate_times(V x, V y) {
    if constexpr (kParts == 1) {
      return x * y;
    } else {
      const V real = M::permute(x, [](size_t lane) { return lane & ~size_t{1}; });
      const V imaginary = M::permute(x, [](size_t lane) { return lane | 1; });
      const V turned = M::permute(y, [](size_t lane) { return lane ^ 1; }) * repeat(V{1, -1});
      return real * y + imaginary * turned;
    }
  }

  // Repeats the vector's first element in every place.
  static GRADOPS_INLINE V repeat(V x) {
    return M::permute(x, [](size_t lane) { return lane % kParts; });
  }

  template <int kRows>
  static GRADOPS_INLINE void sum_rows(MatrixBox box, int64_t top) {
    V down[kRows];
    for (int r = 0; r < kRows; ++r) {
      down[r] = repeat(load<N>(static_cast<const T*>(box.down) + (top + r) * kParts, kParts));
    }
    for_each_vector<N>(box.width, [&](int64_t at, auto count) {
      if (box.sums != nullptr) {
        const T* column = static_cast<const T*>(box.matrix) + top * box.pitch + at;
        V sum{};
        for (int r = 0; r < kRows; ++r)
          sum += conjugate_times(load<N>(column + r * box.pitch, count), down[r]);
        for (int r = 0; r < kRows; ++r) prefetch(column + (r + kRows) * box.pitch);
        A* sums = static_cast<A*>(box.sums) + at;
        store<N>(sums, load<N>(sums, count) + sum, count);
      }
      if (box.product != nullptr) {
        T* column = static_cast<T*>(box.product) + top * box.product_pitch + at;
        for (int r = 0; r < kRows; ++r)
          prefetch_for_writing(column + (r + kRows) * box.product_pitch);
        const V across = load<N>(static_cast<const T*>(box.across) + at, count);
        for (int r = 0; r < kRows; ++r)
          store<N>(column + r * box.product_pitch, conjugate_times(across, down[r]), count);
      }
    });
  }

  template <class Count>
  static V pairwise_sum(const A* first, int64_t sets, int64_t stride, Count count) {
    if (sets == 1) return load<N>(first, count);
    const int64_t half = sets / 2;
    return pairwise_sum(first, half, stride, count) +
           pairwise_sum(first + half * stride, sets - half, stride, count);
  }
};

}  // namespace gradops::cpu::GRADOPS_ISA
