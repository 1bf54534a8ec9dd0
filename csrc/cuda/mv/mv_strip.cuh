// How the mv_grad kernels walk a matrix: a block takes a strip of columns and a range of rows.
#pragma once

#include "cuda/common/team.cuh"

namespace gradops::cuda {

constexpr int kStripThreads = 256;

// The matrix as it lies in memory. Offsets and `width` count numbers, not complex elements.
struct StripPlan {
  const void* matrix;
  void* product;  // null in a pass that sums
  int64_t height, width, pitch, column_stride;
  VectorOperand down, across;  // one factor for each row, and for each column
  bool follows_sums;           // a product that may start while the sums are finished
  int lanes;                   // threads along a row
  // Strips begin on multiples of `alignment` numbers. Rows `classes` apart are misaligned alike,
  // so a block takes one class and its threads keep their columns.
  int alignment, classes;
  unsigned strips;
  int64_t range_rows;
  int64_t parts;  // of each sum
  void* sums;     // [parts][length] in the accumulation type, or the result itself if `parts` is 1
};

// The arithmetic of one element, which is kParts numbers: two if it is complex.
template <class A, int kParts>
struct Element {
  A parts[kParts];

  template <class T>
  static __device__ __forceinline__ Element load(const VectorOperand& vector, int64_t i) {
    const T* address = static_cast<const T*>(vector.data) + i * vector.stride * kParts;
    Element element;
#pragma unroll
    for (int p = 0; p < kParts; ++p) element.parts[p] = widen(address[p]);
    return element;
  }

  // Number `i` of conj(pack) * this.
  template <class Packed>
  __device__ __forceinline__ A times_conjugate(const Packed& pack, int i) const {
    if constexpr (kParts == 1) {
      return pack.get(i) * parts[0];
    } else {
      const A real = pack.get(i & ~1), imaginary = pack.get(i | 1);
      return i % 2 == 0 ? real * parts[0] + imaginary * parts[1]
                        : real * parts[1] - imaginary * parts[0];
    }
  }
};

// A thread's place in the plan: kPacks packs of N numbers in each of its rows.
template <class T, int N, int kParts, int kPacks>
struct Strip {
  const StripPlan& plan;
  Team team;  // down the rows
  unsigned strip, range;
  int64_t first_row, end_row, first_column;
  int row_step;
  uint32_t inside_bits = 0;  // by pack and number

  __device__ __forceinline__ explicit Strip(const StripPlan& plan)
      : plan(plan),
        team(Team::of(kStripThreads / plan.lanes, plan.lanes)),
        strip(blockIdx.x % plan.strips),
        range(blockIdx.x / plan.strips) {
    const int64_t top = (range >> (__ffs(plan.classes) - 1)) * plan.range_rows,
                  row_class = range & (plan.classes - 1);
    first_row = top + row_class + team.rank * plan.classes;
    end_row = smaller(top + plan.range_rows, plan.height);
    row_step = team.size * plan.classes;
    const T* row = plan.product != nullptr
                       ? static_cast<const T*>(plan.product) + row_class * plan.width
                       : static_cast<const T*>(plan.matrix) + row_class * plan.pitch;
    first_column = (int64_t{strip} * kPacks * plan.lanes + team.leader) * N -
                   (phase_of<2 * N>(row) & (plan.alignment - 1));
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      const int before = larger(-column(k), 0), end = smaller(larger(plan.width - column(k), 0), N);
      inside_bits |= ((1U << end) - 1 >> before << before) << (k * N);
    }
  }

  __device__ __forceinline__ int64_t column(int k) const {
    return first_column + k * plan.lanes * N;
  }
  __device__ __forceinline__ bool inside(int k, int i) const {
    return (inside_bits >> (k * N + i) & 1) != 0;
  }
  __device__ __forceinline__ bool whole(int k) const {
    return (~inside_bits >> (k * N) & ((1U << N) - 1)) == 0;
  }

  // Numbers outside the row read as 0.
  __device__ __forceinline__ Pack<T, N> load(const T* row, int64_t stride, int k,
                                             bool aligned) const {
    const T* first = row + column(k) * stride;
    if (aligned && whole(k)) return load_pack<N>(first);
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i)
      pack.set(i, inside(k, i) ? first[(i - i % kParts) * stride + i % kParts] : T{});
    return pack;
  }

  __device__ __forceinline__ Pack<T, N> load_across(int k) const {
    const T* vector = static_cast<const T*>(plan.across.data);
    return load(vector, plan.across.stride, k,
                plan.across.stride == 1 && phase_of<N>(vector + column(k)) == 0);
  }

  template <int kRows>
  __device__ __forceinline__ void load_rows(int64_t row, Pack<T, N> (&packs)[kRows][kPacks]) const {
    const T* matrix = static_cast<const T*>(plan.matrix);
    const int64_t stride = N == kParts ? plan.column_stride : 1;
    // Whole packs have a loop of their own, so that their loads never wait behind single numbers.
    const bool all_whole = whole(0) && whole(kPacks - 1);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!all_whole || row + r * row_step >= end_row) continue;
#pragma unroll
      for (int k = 0; k < kPacks; ++k)
        packs[r][k] = load_pack<N>(matrix + (row + r * row_step) * plan.pitch + column(k) * stride);
    }
    if (all_whole || inside_bits == 0) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (row + r * row_step >= end_row) continue;
#pragma unroll
      for (int k = 0; k < kPacks; ++k)
        packs[r][k] = load(matrix + (row + r * row_step) * plan.pitch, stride, k, true);
    }
  }

  __device__ __forceinline__ void store_product(int64_t row, const Acc<T> (&values)[N]) const {
    T* address = static_cast<T*>(plan.product) + row * plan.width + first_column;
    if (whole(0)) return store_global_pack(address, Pack<T, N>::from(values));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (inside(0, i)) narrow(values[i], address[i]);
    }
  }

  __device__ __forceinline__ void store_sum(int64_t part, int64_t length, int64_t at,
                                            Acc<T> sum) const {
    if (plan.parts == 1) {
      narrow(sum, static_cast<T*>(plan.sums)[at]);
    } else {
      static_cast<Acc<T>*>(plan.sums)[part * length + at] = sum;
    }
  }
};

}  // namespace gradops::cuda
