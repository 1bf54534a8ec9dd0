// Runs a formula on one group that lies in a window of shared memory. A team's lanes are spread
// across the heads, W heads to a lane, and along the entries, which they take in turn.
#pragma once

#include "core/slice/one_way_formulas.h"
#include "cuda/common/merge.cuh"
#include "cuda/segment/tile_groups.cuh"
#include "cuda/segment/tile_window.cuh"

namespace gradops::cuda {

// One lane's entries of a group, in bytes of shared memory: from `at` up to `last`.
struct LaneEntries {
  int at, step;
  int last;  // the address of the whole group's last entry, at this lane's heads
  int second_gap;
};

// K of a lane's entries, in registers. Places past the group's end repeat its last entry, which
// changes no maximum and needs no predicate to load.
template <class F, class T, int W, int K, int kSure>
class HeldEntries {
  using V = typename F::Value;

 public:
  // A formula of one input gets `constant` as its second argument.
  __device__ __forceinline__ HeldEntries(const LaneEntries& lane, V constant,
                                         bool are_written = false)
      : lane_(lane), constant_(constant) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const int own = lane.at + k * lane.step;
      const int at = k < kSure      ? own
                     : !are_written ? min(own, lane.last)
                     : is_real(k)   ? own
                                    : lane.at;
      a_[k] = load_pack<W>(in_shared<T>(at));
      if constexpr (F::kInputs == 2) b_[k] = load_pack<W>(in_shared<T>(at + lane.second_gap));
    }
  }

  __device__ __forceinline__ void preview(Partial<F> (&partials)[W]) const {
    for_each([&](int k, int w) { partials[w].preview(a(k, w), b(k, w)); });
  }

  __device__ __forceinline__ void add(Partial<F> (&partials)[W]) {
    for_each([&](int k, int w) {
      terms_[k][w] = F::term(a(k, w), b(k, w), partials[w].reference);
      if (is_real(k)) partials[w].sum += terms_[k][w];
    });
    if constexpr (F::kInputs == 2) for_each([&](int k, int) { a_[k].repack(), b_[k].repack(); });
  }

  // With kHasTerms, `add` has run against the group's final reference.
  template <bool kHasTerms>
  __device__ __forceinline__ void map(const typename F::Factors (&factors)[W]) {
    if constexpr (W * F::kInputs > 1) forget(lane_.step);
#pragma unroll
    for (int k = 0; k < K; ++k) {
      V values[W];
#pragma unroll
      for (int w = 0; w < W; ++w) {
        if constexpr (kHasTerms && F::kMapScalesTerm) {
          values[w] = terms_[k][w] * factors[w].inverse_sum;
        } else {
          values[w] = F::map(a(k, w), b(k, w), factors[w]);
        }
      }
      if (is_real(k)) store_pack(in_shared<T>(lane_.at + k * lane_.step), Pack<T, W>::from(values));
    }
  }

 private:
  template <class Visitor>
  static __device__ __forceinline__ void for_each(Visitor visit) {
#pragma unroll
    for (int i = 0; i < K * W; ++i) visit(i / W, i % W);
  }
  __device__ __forceinline__ bool is_real(int k) const {
    return k < kSure || lane_.at + k * lane_.step <= lane_.last;
  }
  __device__ __forceinline__ V a(int k, int w) const { return a_[k].get(w); }
  __device__ __forceinline__ V b(int k, int w) const {
    return F::kInputs == 2 ? b_[k].get(w) : constant_;
  }

  LaneEntries lane_;
  const V constant_;
  Pack<T, W> a_[K], b_[K];
  V terms_[K][W];
};

// Every method that combines lanes must be called by the whole warp, and by the whole block if the
// team is larger.
template <class F, class T, int W>
class GroupTeam {
  using V = typename F::Value;
  using Factors = typename F::Factors;
  static constexpr int kSize = sizeof(T), kAtOnce = kSize == 8 ? 4 : 8;
  static constexpr bool kTracksMax = Partial<F>::kTracksMax;

 public:
  // The team has 2^team_bits lanes along the entries. Lanes past the last head repeat it.
  __device__ __forceinline__ GroupTeam(const TilePlan& plan, int team_bits)
      : plan_(plan),
        team_{1 << team_bits, 1 << plan.across_bits,
              static_cast<int>(threadIdx.x >> plan.across_bits) & ((1 << team_bits) - 1),
              static_cast<int>(threadIdx.x) & ((1 << plan.across_bits) - 1)},
        has_heads_(team_.leader * W < place.heads),
        head_(min(team_.leader * W, place.heads - W)),
        head_bytes_(head_ * kSize),
        rank_bytes_(team_.rank * plan.pitch * kSize),
        step_(team_.size * plan.pitch * kSize),
        span_(team_.size * team_.stride) {
    // Without `forget`, the compiler works these out again for each group.
    forget(head_bytes_), forget(rank_bytes_), forget(step_), forget(span_);
  }

  // A team that is not `real` repeats another of its warp, and writes nothing.
  __device__ __forceinline__ void begin(int64_t group, bool is_real = true) {
    group_ = group, writes_ = is_real && has_heads_;
#pragma unroll
    for (Partial<F>& partial : partials) partial = Partial<F>::empty();
  }

  // This lane's share of the window's `length` entries from `start` on.
  template <class Window>
  __device__ __forceinline__ LaneEntries entries(const Window& window, int start,
                                                 int length) const {
    const int pitch = plan_.pitch * kSize, first = window.first + head_bytes_ + start * pitch;
    return {first + rank_bytes_, step_, first + (length - 1) * pitch, window.second_gap};
  }

  // For a team within a warp, whose lanes have at most K entries each. Except in the class of the
  // shortest groups, each lane has at least K / 2.
  template <int K>
  __device__ __forceinline__ void take_held(LaneEntries lane, int length) {
    constexpr bool kIsShortest = K == 1 << kLeastHeldBits, kHasPartners = K == 1 << kMostHeldBits;
    if (kIsShortest && !F::kMaps && length == 0) return conclude(0);
    if constexpr (!F::kReduces) conclude(length);
    HeldEntries<F, T, W, K, kIsShortest ? 1 : K / 2> held(lane, constant());
    if constexpr (F::kReduces) {
      if constexpr (kTracksMax) held.preview(partials);
      if constexpr (kTracksMax && kHasPartners)
        combine(&Partial<F>::reference, [](V a, V b) { return F::Math::max(a, b); });
      held.add(partials);
      if constexpr (kHasPartners)
        combine(&Partial<F>::sum, [](V a, V b) { return add_rounded(a, b); });
      conclude(length);
    }
    if constexpr (F::kMaps) {
      // Other lanes may have read this lane's entries as padding, so the writes wait for them.
      __syncwarp();
      if (writes_) held.template map<true>(factors_);
    }
  }

  __device__ __forceinline__ void take_looped(const LaneEntries& lane, int length, V* scratch) {
    if constexpr (F::kReduces) {
      reduce(lane);
      merge(scratch);
    }
    conclude(length);
    if constexpr (F::kMaps) map(lane);
  }

  __device__ __forceinline__ void reduce(const LaneEntries& lane) {
    for_each_batch(lane, false, [&](auto& held) {
      Partial<F> parts[W];
#pragma unroll
      for (int w = 0; w < W; ++w) parts[w] = {partials[w].reference, 0};
      if constexpr (kTracksMax) held.preview(parts);
      held.add(parts);
#pragma unroll
      for (int w = 0; w < W; ++w) {
        if constexpr (kTracksMax) partials[w].raise_max(parts[w].reference);
        partials[w].sum += parts[w].sum;
      }
    });
  }

  // Unlike `Partial::merge`, this leaves the compiler no choice of which product to fuse with the
  // sum, so it gives the same bits wherever it is inlined.
  __device__ __forceinline__ void absorb(int w, Partial<F> other) {
    if constexpr (kTracksMax) partials[w].raise_to(other), other.raise_to(partials[w]);
    partials[w].sum = add_rounded(partials[w].sum, other.sum);
  }

  __device__ __forceinline__ void merge(V* scratch) { team_merge(partials, team_, scratch); }

  // Call this once the partials cover the whole group, which has `length` entries.
  __device__ __forceinline__ void conclude(int64_t length) {
#pragma unroll
    for (int w = 0; w < W; ++w) {
      if constexpr (F::kReduces && F::kMaps) {
        factors_[w] = partials[w].finish(plan_.options);
      } else if (writes_) {
        use_group_operands(w, length);
      }
    }
  }

  __device__ __forceinline__ void map(const LaneEntries& lane) {
    for_each_batch(lane, true, [&](auto& held) { held.template map<false>(factors_); });
  }

  __device__ __forceinline__ const Team& team() const { return team_; }

  Partial<F> partials[W];

 private:
  __device__ __forceinline__ V constant() const {
    return F::kInputs == 1 ? plan_.options.scale : 0;
  }

  template <class Op>
  __device__ __forceinline__ void combine(V Partial<F>::* member, Op op) {
#pragma unroll 1
    for (int distance = team_.stride; distance < span_; distance *= 2) {
#pragma unroll
      for (Partial<F>& partial : partials)
        partial.*member =
            op(partial.*member, __shfl_xor_sync(kFullWarp, partial.*member, distance));
    }
  }

  template <class Visitor>
  __device__ __forceinline__ void for_each_batch(LaneEntries lane, bool are_written,
                                                 Visitor visit) const {
#pragma unroll 1
    for (; writes_ && lane.at <= lane.last; lane.at += kAtOnce * lane.step) {
      HeldEntries<F, T, W, kAtOnce, 1> held(lane, constant(), are_written);
      visit(held);
    }
  }

  __device__ __forceinline__ void use_group_operands(int w, int64_t length) {
    const Label<typename F::Math> group{true, static_cast<V>(length)};
    // Calls `use` with each operand's element, unless the operand is null.
    const auto for_each_operand = [&](auto use) {
#pragma unroll
      for (int i = 0; i < F::kPerSlice; ++i) {
        const Operand& of = plan_.per_group[i];
        const int64_t at =
            place.outer * of.outer + group_ * of.along + (place.first_head + head_ + w) * of.inner;
        if (of.data == nullptr) continue;
        const bool is_narrow = kSize == 2 && i == 0 && plan_.is_first_per_group_narrow;
        is_narrow ? use(i, static_cast<T*>(of.data)[at]) : use(i, static_cast<V*>(of.data)[at]);
      }
    };
    V values[kGroupOperands] = {1, 1, 1};
    if constexpr (F::kMaps) {
      for_each_operand([&](int i, auto element) { values[i] = widen(element); });
      factors_[w] = F::prepare(values, group, plan_.options);
    } else if (team_.rank == 0) {
      const Partial<F> total = partials[w];
      F::conclude(total.reference, total.sum, nullptr, group, plan_.options, values);
      for_each_operand([&](int i, auto& element) { narrow(values[i], element); });
    }
  }

  const TilePlan& plan_;
  const Team team_;
  const bool has_heads_;
  const int head_;
  int head_bytes_, rank_bytes_, step_, span_;
  int64_t group_ = 0;
  bool writes_ = false;
  Factors factors_[W] = {};
};

}  // namespace gradops::cuda
