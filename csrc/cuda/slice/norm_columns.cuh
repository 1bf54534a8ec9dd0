// How a thread of a norm kernel reads its columns of each row: held in registers, or streamed.
#pragma once

#include "core/slice/norm_formulas.h"
#include "cuda/common/team.cuh"

namespace gradops::cuda {

constexpr int kMostNormThreads = 512, kNormPacks = 2;
// How many of a team's rows are on their way to shared memory while it works on the current row.
constexpr int kRowsAhead = 2;
// At the start of shared memory, for the sums that a team's warps exchange.
constexpr int kExchangeBytes = 2 * kMostNormThreads / kWarp * 4 * sizeof(double);

struct NormPlan {
  NormGradView view;  // the forward pass leaves the gradient's members null
  int team_size;      // a power of two below a warp, or else whole warps
  // Every team takes `rounds` rows, and the first `longer_teams` take one more.
  int rounds;
  int64_t longer_teams;
  int64_t x_step, grad_step, result_step;  // from one row of a team to its next
  void* sums;                              // [blocks, column_sums(), width]
  int64_t blocks;
};

// The rows of one team. A team that has run out of rows stays on one, so that it still takes part
// in its neighbours' shuffles and barriers.
template <class T>
struct RowCursor {
  const T *x, *grad;
  int left;

  __device__ __forceinline__ void advance(const NormPlan& plan) {
    if (--left > 0) x += plan.x_step, grad += plan.grad_step;
    x = pinned(x);
  }
};

// For rows of whole packs that a team's registers hold. `visit` gets the number of a pack. A pack
// past the row's end repeats the first one, which keeps branches out of the loop.
template <class T, bool kIsGradient>
class HeldColumns {
 public:
  using A = Acc<T>;
  static constexpr int N = kPackSize<T>;
  static constexpr bool kHoldsRows = true;
  static constexpr int kSharedBytesPerThread = kRowsAhead * (1 + kIsGradient) * kNormPacks * 16;

  __device__ __forceinline__ HeldColumns(const NormPlan& plan, int rank, RowCursor<T> rows)
      : plan_(plan), unread_(rows) {
    // A thread reads only what it has copied itself, so the copies need no barrier.
    ring_ = pinned_shared(reinterpret_cast<T*>(shared_memory<char>() + kExchangeBytes) +
                          warp_index() * kRowsAhead * kStage + lane_index() * N);
    for_each([&](int k) {
      const int column = (rank + k * plan.team_size) * N;
      columns_[k] = column < plan.view.width ? column : kPastTheEnd;
      forget(columns_[k]);
    });
#pragma unroll
    for (int ahead = 0; ahead < kRowsAhead; ++ahead) fetch_later_row();
    load_operand(plan.view.weight, weights_, 1, plan.view.weight_offset);
    load_operand(plan.view.bias, biases_, 0, 0);
  }

  template <class Visitor>
  static __device__ __forceinline__ void for_each(Visitor visit) {
#pragma unroll
    for (int k = 0; k < kNormPacks; ++k) visit(k);
  }
  __device__ __forceinline__ bool has(int k) const { return columns_[k] != kPastTheEnd; }
  __device__ __forceinline__ unsigned column(int k) const { return columns_[k] % kPastTheEnd; }
  __device__ __forceinline__ A weight(int k, int i) const { return weights_[k][i]; }
  __device__ __forceinline__ A bias(int k, int i) const { return biases_[k][i]; }
  __device__ __forceinline__ A x(int k, int i) const { return xs_[k].get(i); }
  __device__ __forceinline__ A grad(int k, int i) const { return grads_[k].get(i); }

  // Returns the row's first element.
  __device__ __forceinline__ A begin_row() {
    wait_for_all_batches_but<kRowsAhead - 1>();
    for_each([&](int k) {
      xs_[k] = load_pack<N>(slot(0, k));
      if constexpr (kIsGradient) grads_[k] = load_pack<N>(slot(1, k));
    });
    return origins_[0].get(0);
  }

  // Call this only after the current row has been used, because it overwrites that row's slot.
  __device__ __forceinline__ void fetch_later_row() {
#pragma unroll
    for (int i = 0; i + 1 < kRowsAhead; ++i) origins_[i] = origins_[i + 1];
    if (unread_.left > 0) {
      origins_[kRowsAhead - 1] = load_pack<kOrigin>(pinned(unread_.x));
      for_each([&](int k) {
        copy_async<16>(slot(0, k), unread_.x + column(k));
        if constexpr (kIsGradient) copy_async<16>(slot(1, k), pinned(unread_.grad) + column(k));
      });
    }
    end_batch_of_copies();
    unread_.advance(plan_);
    stage_ = stage_ == (kRowsAhead - 1) * kStage ? 0 : stage_ + kStage;
  }

  __device__ __forceinline__ void add(int kind, int k, int i, A term) { sums_[kind][k][i] += term; }

  // The whole block must call this. Its teams' sums meet in the memory that held the rows.
  template <int kMostKinds>
  __device__ __forceinline__ void write_sums(int team, int teams) const {
    constexpr int kEach = kPackSize<A>;
    static_assert(kMostKinds * kNormPacks * N * sizeof(A) <= kSharedBytesPerThread);
    const int width = plan_.view.width, size = plan_.view.column_sums() * width;
    A* const by_team = reinterpret_cast<A*>(shared_memory<char>() + kExchangeBytes);
    A* const by_block = static_cast<A*>(plan_.sums) + int64_t{blockIdx.x} * size;
    A* const own = teams == 1 ? by_block : by_team + team * size;
    __syncthreads();
#pragma unroll
    for (int kind = 0; kind < kMostKinds; ++kind) {
      for_each([&](int k) {
        if (!has(k) || kind * width >= size) return;
#pragma unroll
        for (int first = 0; first < N; first += kEach) {
          Pack<A, kEach> part;
#pragma unroll
          for (int i = 0; i < kEach; ++i) part.set(i, sums_[kind][k][first + i]);
          store_pack(own + kind * width + column(k) + first, part);
        }
      });
    }
    if (teams == 1) return;
    __syncthreads();
    for (int at = threadIdx.x; at < size; at += blockDim.x) {
      A sum = 0;
#pragma unroll 4
      for (int each = 0; each < teams; ++each) sum += by_team[each * size + at];
      by_block[at] = sum;
    }
  }

 private:
  static constexpr unsigned kPastTheEnd = 1U << 31;
  static constexpr int kOrigin = sizeof(T) == 2 ? 2 : 1;  // elements that fill a register
  static constexpr int kStage = (1 + kIsGradient) * kNormPacks * kWarp * N;

  __device__ __forceinline__ T* slot(int input, int k) const {
    return ring_ + stage_ + (input * kNormPacks + k) * kWarp * N;
  }

  __device__ __forceinline__ void load_operand(ColumnOperand operand, A (&values)[kNormPacks][N],
                                               A absent, A offset) const {
    const auto load_as = [&](auto element) {
      const auto* const stored = static_cast<const decltype(element)*>(operand.data);
      constexpr int kEach = 16 / sizeof(element);
      for_each([&](int k) {
#pragma unroll
        for (int first = 0; first < N; first += kEach) {
          const auto pack = load_pack<kEach>(stored + column(k) + first);
#pragma unroll
          for (int i = 0; i < kEach; ++i) values[k][first + i] = pack.get(i) + offset;
        }
      });
    };
    if (operand.data != nullptr) return operand.wide ? load_as(A{}) : load_as(T{});
#pragma unroll
    for (int i = 0; i < kNormPacks * N; ++i) values[i / N][i % N] = absent;
  }

  const NormPlan& plan_;
  RowCursor<T> unread_;
  T* ring_;
  int stage_ = 0;
  unsigned columns_[kNormPacks];
  Pack<T, kOrigin> origins_[kRowsAhead] = {};
  Pack<T, N> xs_[kNormPacks], grads_[kNormPacks];
  A weights_[kNormPacks][N], biases_[kNormPacks][N], sums_[2][kNormPacks][N] = {};
};

// Like HeldColumns, but a whole block takes a row of any length and alignment, and reads it again
// in each pass. The sums are kept in global memory, which starts as zeros.
template <class T, bool kIsGradient>
class StreamedColumns {
 public:
  using A = Acc<T>;
  static constexpr int N = 1;
  static constexpr bool kHoldsRows = false;
  static constexpr int kSharedBytesPerThread = 0;

  __device__ __forceinline__ StreamedColumns(const NormPlan& plan, int /*rank*/, RowCursor<T> rows)
      : plan_(plan), view_(plan.view), unread_(rows) {}

  template <class Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) const {
#pragma unroll 4
    for (int64_t k = threadIdx.x; k < view_.width; k += blockDim.x) visit(k);
  }
  __device__ __forceinline__ bool has(int64_t) const { return true; }
  __device__ __forceinline__ int64_t column(int64_t k) const { return k; }
  __device__ __forceinline__ A weight(int64_t k, int) const {
    return view_.weight.data == nullptr ? 1 : at(view_.weight, k) + A(view_.weight_offset);
  }
  __device__ __forceinline__ A bias(int64_t k, int) const {
    return view_.bias.data == nullptr ? 0 : at(view_.bias, k);
  }
  __device__ __forceinline__ A x(int64_t k, int) const { return widen(row_.x[k]); }
  __device__ __forceinline__ A grad(int64_t k, int) const { return widen(row_.grad[k]); }

  __device__ __forceinline__ A begin_row() {
    row_ = unread_;
    return x(0, 0);
  }
  __device__ __forceinline__ void fetch_later_row() { unread_.advance(plan_); }

  __device__ __forceinline__ void add(int kind, int64_t k, int, A term) {
    const int kinds = view_.column_sums();
    if (kind < kinds)
      static_cast<A*>(plan_.sums)[(int64_t{blockIdx.x} * kinds + kind) * view_.width + k] += term;
  }
  template <int kMostKinds>
  __device__ __forceinline__ void write_sums(int, int) const {}

 private:
  static __device__ __forceinline__ A at(ColumnOperand operand, int64_t k) {
    return operand.wide ? static_cast<const A*>(operand.data)[k]
                        : widen(static_cast<const T*>(operand.data)[k]);
  }

  const NormPlan& plan_;
  const NormGradView& view_;
  RowCursor<T> unread_, row_;
};

}  // namespace gradops::cuda
