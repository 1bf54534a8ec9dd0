// The slice engine for formulas with operands and sums by column. A team takes row after row, so
// each thread keeps its columns, and with them their weights and their sums.
#pragma once

#include "core/slice/norm_formulas.h"
#include "cuda/common/team.cuh"

namespace gradops::cuda {

constexpr int kMostNormThreads = 512, kNormPacks = 2;

struct NormPlan {
  NormGradView view;  // the forward pass leaves its own members null
  int team_size;      // a power of two up to a warp, or else the block
  int64_t teams;
  int rows_ahead;  // of a team, that are fetched into L2
  // [sets, column_sums(), width], with a set for each team or, of small teams, for each warp
  void* sums;
  int64_t sets;
};

template <class T>
__device__ __forceinline__ Acc<T> column_value(ColumnOperand operand, int64_t column, Acc<T> absent,
                                               Acc<T> offset) {
  if (operand.data == nullptr) return absent;
  return offset + (operand.wide ? static_cast<const Acc<T>*>(operand.data)[column]
                                : widen(static_cast<const T*>(operand.data)[column]));
}

// A thread's columns, where its team's registers hold a whole row. `visit` gets the number of a
// pack.
template <class T>
class HeldColumns {
 public:
  using A = Acc<T>;
  static constexpr int N = kPackSize<T>;
  static constexpr bool kHoldsRows = true;

  __device__ __forceinline__ HeldColumns(const NormPlan& plan, const Team& team)
      : view_(plan.view), first_(team.rank * N), step_(team.size * N), width_(view_.width) {
    for_each([&](int k) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        weights_[k][i] = column_value<T>(view_.weight, column(k) + i, 1, view_.weight_offset);
        biases_[k][i] = column_value<T>(view_.bias, column(k) + i, 0, 0);
      }
    });
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) const {
#pragma unroll
    for (int k = 0; k < kNormPacks; ++k) {
      if (column(k) < width_) visit(k);
    }
  }
  __device__ __forceinline__ int column(int k) const { return first_ + k * step_; }
  __device__ __forceinline__ A weight(int k, int i) const { return weights_[k][i]; }
  __device__ __forceinline__ A bias(int k, int i) const { return biases_[k][i]; }

  class Row {
   public:
    __device__ __forceinline__ Row(const HeldColumns& columns, const T* row) {
      columns.for_each([&](int k) { packs_[k] = load_pack<N>(row + columns.column(k)); });
    }
    __device__ __forceinline__ A get(int k, int i) const { return packs_[k].get(i); }

   private:
    Pack<T, N> packs_[kNormPacks];
  };

  __device__ __forceinline__ void prefetch(const T* row) const {
    for_each([&](int k) { asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column(k))); });
  }

  __device__ __forceinline__ void add(const NormPlan&, int kind, int k, int i, A term) {
    sums_[kind][k][i] += term;
  }
  // The whole warp must call this.
  __device__ __forceinline__ void write_sums(const NormPlan& plan, int most_kinds) {
    const int kinds = view_.column_sums();
    const int64_t set = plan.team_size > kWarp
                            ? blockIdx.x
                            : int64_t{blockIdx.x} * (blockDim.x / kWarp) + warp_index();
#pragma unroll
    for (int kind = 0; kind < most_kinds; ++kind) {
      if (kind >= kinds) continue;
#pragma unroll 1
      for (int distance = plan.team_size; distance < kWarp; distance *= 2) {
#pragma unroll
        for (auto& pack : sums_[kind]) {
#pragma unroll
          for (A& sum : pack) sum += __shfl_xor_sync(kFullWarp, sum, distance);
        }
      }
      if (lane_index() >= plan.team_size) continue;
      A* const to = static_cast<A*>(plan.sums) + (set * kinds + kind) * width_;
      for_each([&](int k) {
#pragma unroll
        for (int i = 0; i < N; ++i) to[column(k) + i] = sums_[kind][k][i];
      });
    }
  }

 private:
  const NormGradView& view_;
  const int first_, step_, width_;
  A weights_[kNormPacks][N], biases_[kNormPacks][N], sums_[2][kNormPacks][N] = {};
};

// The same for a block and a row of any length and alignment, which is read again in each pass.
// The sums are kept in the block's set, which starts as zeros.
template <class T>
class StreamedColumns {
 public:
  using A = Acc<T>;
  static constexpr int N = 1;
  static constexpr bool kHoldsRows = false;

  __device__ __forceinline__ StreamedColumns(const NormPlan& plan, const Team&)
      : view_(plan.view) {}

  template <class Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) const {
#pragma unroll 4
    for (int64_t k = threadIdx.x; k < view_.width; k += blockDim.x) visit(k);
  }
  __device__ __forceinline__ int64_t column(int64_t k) const { return k; }
  __device__ __forceinline__ A weight(int64_t k, int) const {
    return column_value<T>(view_.weight, k, 1, view_.weight_offset);
  }
  __device__ __forceinline__ A bias(int64_t k, int) const {
    return column_value<T>(view_.bias, k, 0, 0);
  }

  class Row {
   public:
    __device__ __forceinline__ Row(const StreamedColumns&, const T* row) : row_(row) {}
    __device__ __forceinline__ A get(int64_t k, int) const { return widen(row_[k]); }

   private:
    const T* const row_;
  };

  __device__ __forceinline__ void prefetch(const T*) const {}
  __device__ __forceinline__ void add(const NormPlan& plan, int kind, int64_t k, int, A term) {
    const int kinds = view_.column_sums();
    if (kind < kinds)
      static_cast<A*>(plan.sums)[(int64_t{blockIdx.x} * kinds + kind) * view_.width + k] += term;
  }
  __device__ __forceinline__ void write_sums(const NormPlan&, int) {}

 private:
  const NormGradView& view_;
};

// Leaves the means over the row in every thread of the team.
template <class A, int kCount>
__device__ __forceinline__ void to_means(A (&sums)[kCount], const Team& team, A inverse_width) {
  __shared__ A by_warp[kCount][kMostNormThreads / kWarp];
  const auto add_lanes = [&](int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
#pragma unroll
      for (A& sum : sums) {
        if (distance < lanes) sum = add_rounded(sum, __shfl_xor_sync(kFullWarp, sum, distance));
      }
    }
  };
  add_lanes(team.size);
  if (team.size > kWarp) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (lane_index() == 0) by_warp[i][warp_index()] = sums[i];
    }
    __syncthreads();
    constexpr int kWarps = kMostNormThreads / kWarp;
    const int warp = lane_index() % kWarps;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = warp * kWarp < team.size ? by_warp[i][warp] : 0;
    __syncthreads();
    add_lanes(kWarps);
  }
#pragma unroll
  for (A& sum : sums) sum *= inverse_width;
}

template <class T, class Columns, bool kCentres, bool kIsGradient>
__global__ void __launch_bounds__(kMostNormThreads, kIsGradient || sizeof(T) == 8 ? 1 : 2)
    norm_rows_kernel(const __grid_constant__ NormPlan plan) {
  using A = Acc<T>;
  using Row = typename Columns::Row;
  constexpr int N = Columns::N;
  const NormGradView& view = plan.view;
  const bool is_small = Columns::kHoldsRows && plan.team_size <= kWarp;
  const Team team = is_small ? Team::of(plan.team_size, 1) : Team::whole_block();
  const int64_t block_first = int64_t{blockIdx.x} * (blockDim.x / team.size);
  const int own_team = threadIdx.x / team.size;
  Columns columns(plan, team);
  const auto for_each_element = [&](auto visit) {
    columns.for_each([&](auto k) {
#pragma unroll
      for (int i = 0; i < N; ++i) visit(k, i);
    });
  };
  const A inverse_width = A{1} / view.width, eps = view.eps;
  const T *const xs = static_cast<const T*>(view.x), *const grads =
                                                         static_cast<const T*>(view.grad);

#pragma unroll 1
  for (int64_t first = block_first; first < view.rows; first += plan.teams) {
    // A team past the last row repeats it for the sake of its warp's shuffles, and keeps nothing.
    const bool is_real = first + own_team < view.rows;
    const int64_t row = smaller(first + own_team, view.rows - 1);
    const Row x(columns, xs + row * view.x_pitch);
    const Row grad(columns, kIsGradient ? grads + row * view.grad_pitch : xs + row * view.x_pitch);
    if (const int64_t later = row + plan.rows_ahead * plan.teams;
        later > row && later < view.rows) {
      columns.prefetch(xs + later * view.x_pitch);
      if constexpr (kIsGradient) columns.prefetch(grads + later * view.grad_pitch);
    }
    A mean = 0;
    if constexpr (kCentres) {
      // Beside the first element, a large mean does not round the sum's terms away.
      const A origin = widen(xs[row * view.x_pitch]);
      A sums[1] = {};
      for_each_element([&](auto k, int i) { sums[0] += x.get(k, i) - origin; });
      to_means(sums, team, inverse_width);
      mean = origin + sums[0];
    }
    const auto centred = [&](auto k, int i) { return kCentres ? x.get(k, i) - mean : x.get(k, i); };
    const auto write = [&](auto element) {
      columns.for_each([&](auto k) {
        A values[N];
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = element(k, i);
        if (view.result != nullptr)
          store_pack(static_cast<T*>(view.result) + row * view.width + columns.column(k),
                     Pack<T, N>::from(values));
      });
    };

    A sums[kIsGradient ? 2 + kCentres : 1] = {};
    for_each_element([&](auto k, int i) {
      sums[0] += centred(k, i) * centred(k, i);
      if constexpr (kIsGradient) {
        const A pulled = grad.get(k, i) * columns.weight(k, i);
        sums[1] += pulled * centred(k, i);
        if constexpr (kCentres) sums[2] += pulled;
      }
    });
    to_means(sums, team, inverse_width);
    if (!is_real) continue;
    if constexpr (kIsGradient) {
      const NormalisedRowGrad<Math<T>> normalised(sums[0], eps, kCentres ? sums[1 + kCentres] : 0,
                                                  sums[1]);
      write([&](auto k, int i) {
        const A unit = normalised.unit(centred(k, i)), own = grad.get(k, i);
        columns.add(plan, 0, k, i, own * unit);
        if constexpr (kCentres) columns.add(plan, 1, k, i, own);
        return normalised.gradient(own * columns.weight(k, i), unit);
      });
    } else {
      const NormalisedRow<Math<T>> normalised(sums[0], eps);
      write([&](auto k, int i) {
        const A scaled = normalised.unit(centred(k, i)) * columns.weight(k, i);
        return kCentres ? scaled + columns.bias(k, i) : scaled;
      });
    }
  }
  if constexpr (kIsGradient) columns.write_sums(plan, 1 + kCentres);
}

constexpr int kFinishedColumns = 8, kFinishThreads = 512;

// A block adds up the sets of a few columns.
template <class T>
__global__ void __launch_bounds__(kFinishThreads)
    finish_columns_kernel(const __grid_constant__ NormPlan plan) {
  using A = Acc<T>;
  constexpr int kWalkers = kFinishThreads / kFinishedColumns;
  __shared__ A parts[kWalkers][kFinishedColumns];
  const NormGradView& view = plan.view;
  const int own = threadIdx.x % kFinishedColumns, walker = threadIdx.x / kFinishedColumns;
  const int64_t column = int64_t{blockIdx.x} * kFinishedColumns + own;
  const ColumnOperand& to = blockIdx.y == 0 ? view.weight_grad : view.bias_grad;
  const bool exists = column < view.width && to.data != nullptr;
  wait_for_previous_kernel();
  A sum = 0;
#pragma unroll 8
  for (int64_t set = walker; exists && set < plan.sets; set += kWalkers)
    sum += static_cast<const A*>(plan.sums)[(set * gridDim.y + blockIdx.y) * view.width + column];
  parts[walker][own] = sum;
  __syncthreads();
  if (walker != 0 || !exists) return;
  for (int other = 1; other < kWalkers; ++other) sum += parts[other][own];
  to.wide ? narrow(sum, static_cast<A*>(to.data)[column])
          : narrow(sum, static_cast<T*>(to.data)[column]);
}

}  // namespace gradops::cuda
