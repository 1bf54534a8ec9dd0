// Moves a warp's band between global and shared memory, where it lies as [entry][head].
#pragma once

#include "cuda/common/staging.cuh"
#include "cuda/common/team.cuh"
#include "cuda/segment/segment_plan.h"

namespace gradops::cuda {

struct SegmentItem {
  unsigned problem;
  int tile;
};

// The usual case, kept lean because the kernel is short of instruction slots: one problem, and
// every operand one contiguous run whose bands begin on pack boundaries.
template <class Shape>
class AlignedBand {
  using T = typename Shape::Element;
  static constexpr int N = kPackSize<T>;

 public:
  static constexpr int kBufferElements = Shape::kBandElements;
  static constexpr int phase = 0;

  __device__ __forceinline__ AlignedBand(const SegmentPlan& plan, SegmentItem item) : plan_(plan) {
    const unsigned band = item.tile * kSegmentWarps + warp_index();
    const unsigned size = Shape::kOneHead ? Shape::kBandElements : plan.band_elements;
    first_ = uint64_t{band} * size + lane_index() * N;
    const int length = band < plan.full_bands    ? size
                       : band == plan.full_bands ? plan.last_band_elements
                                                 : 0;
    left_ = length - lane_index() * N;
  }

  __device__ __forceinline__ int pitch() const { return Shape::kOneHead ? 1 : plan_.sheet_heads; }
  __device__ __forceinline__ int heads() const { return pitch(); }

  __device__ __forceinline__ void stage(const Operand& operand, T* buffer) const {
    const T* global = pinned(static_cast<const T*>(operand.data) + first_);
    T* shared = buffer + lane_index() * N;
    for_each_pack([&](int at) { copy_async<N * sizeof(T)>(shared + at, global + at); },
                  [&](int at) { shared[at] = global[at]; });
  }

  __device__ __forceinline__ void unstage(const T* buffer) const {
    T* global = pinned(static_cast<T*>(plan_.view.result.data) + first_);
    const T* shared = buffer + lane_index() * N;
    for_each_pack([&](int at) { store_global_pack(global + at, load_pack<N>(shared + at)); },
                  [&](int at) { global[at] = shared[at]; });
  }

 private:
  template <class MovePack, class MoveElement>
  __device__ __forceinline__ void for_each_pack(MovePack move_pack,
                                                MoveElement move_element) const {
#pragma unroll
    for (int at = 0; at < Shape::kBandElements; at += kWarp * N) {
      if (at + N <= left_) move_pack(at);
    }
    // The last band may end inside a pack.
    if (left_ % N == 0 || (left_ & (kWarp * N - 1)) >= N) return;
#pragma unroll 1
    for (int at = left_ & -N; at >= 0 && at < left_; ++at) move_element(at);
  }

  const SegmentPlan& plan_;
  uint64_t first_;  // this lane's first element
  int left_;        // from there to the band's end
};

// Any strides, any phase, any number of problems, and entries in a given order.
template <class Shape>
class GeneralBand {
  using T = typename Shape::Element;
  static constexpr int N = kPackSize<T>;

 public:
  static constexpr int kBufferElements = Shape::kBandElements + N;

  __device__ __forceinline__ GeneralBand(const SegmentPlan& plan, SegmentItem item) : plan_(plan) {
    first_entry_ = (int64_t{item.tile} * kSegmentWarps + warp_index()) * plan.band_entries;
    entries_ = smaller(plan.band_entries, plan.view.length - first_entry_);
    outer_ = plan.sheets == 1 ? item.problem : item.problem / plan.sheets;
    first_head_ = (item.problem - outer_ * plan.sheets) * plan.sheet_heads;
    phase = plan.result_flat ? phase_of<N>(run_of(plan.view.result)) : 0;
    in_place_ = plan.order.data == nullptr || (plan.result_flat && order_moves_nothing());
  }

  __device__ __forceinline__ int pitch() const { return plan_.sheet_heads; }
  __device__ __forceinline__ int heads() const {
    return smaller(plan_.sheet_heads, plan_.view.inner - first_head_);
  }

  __device__ __forceinline__ void stage(const Operand& operand, T* buffer) const {
    T* shared = buffer + phase;
    if (in_place_ && (&operand == &plan_.view.a ? plan_.a_flat : plan_.b_flat)) {
      const T* global = run_of(operand);
      for_each_in_run<N, kWarp>(
          lane_index(), phase, run_length(),
          [&](int at) { copy_async<N * sizeof(T)>(shared + at, global + at); },
          [&](int at) { shared[at] = global[at]; });
    } else {
      with_scattered(operand, [&](int count, auto global, auto offset) {
        stage_elements<T>(count, global, [&](int k) { return shared + offset(k); });
      });
    }
  }

  __device__ __forceinline__ void unstage(const T* buffer) const {
    const T* shared = buffer + phase;
    if (in_place_ && plan_.result_flat) {
      unstage_run<N, kWarp>(lane_index(), run_length(), run_of(plan_.view.result), shared);
    } else {
      with_scattered(plan_.view.result, [&](int count, auto global, auto offset) {
        copy_in_batches<8>(count, global, [&](int k, T* address) { *address = shared[offset(k)]; });
      });
    }
  }

  int phase;

 private:
  __device__ __forceinline__ T* run_of(const Operand& operand) const {
    return static_cast<T*>(operand.data) + (outer_ * operand.outer + first_entry_ * pitch());
  }

  // As when the order comes from an index that was sorted already.
  __device__ __forceinline__ bool order_moves_nothing() const {
    bool moves = false;
    copy_in_batches<4>(
        (entries_ - lane_index() + kWarp - 1) >> 5,
        [&](int k) { return plan_.order[first_entry_ + (k * kWarp + lane_index())]; },
        [&](int k, int64_t to) { moves |= to != first_entry_ + (k * kWarp + lane_index()); });
    return !__any_sync(kFullWarp, moves);
  }

  __device__ __forceinline__ int run_length() const { return max(entries_, 0) * pitch(); }

  // Without a run, the lanes go across the heads first and then down the entries.
  template <class Visitor>
  __device__ __forceinline__ void with_scattered(const Operand& operand, Visitor visit) const {
    int step = kWarp >> plan_.lane_bits;
    forget(step);
    const int first = lane_index() >> plan_.lane_bits, head = lane_index() & (plan_.lanes - 1);
    const int count = head < heads() ? (entries_ - first + step - 1) >> (5 - plan_.lane_bits) : 0;
    T* column = static_cast<T*>(operand.data) +
                (outer_ * operand.outer + int64_t{first_head_ + head} * operand.inner);
    bool valid = true;
    const auto global = [&](int k) {
      int64_t entry = first_entry_ + (first + k * step);
      if (plan_.order.data != nullptr) entry = plan_.order[entry];
      const bool inside = static_cast<uint64_t>(entry) < static_cast<uint64_t>(plan_.view.length);
      valid &= inside;
      return column + (inside ? entry : 0) * operand.along;
    };
    visit(count, global, [&](int k) { return (first + k * step) * pitch() + head; });
    GRADOPS_DEVICE_ASSERT(valid, "index out of range");
  }

  const SegmentPlan& plan_;
  int64_t first_entry_;
  int entries_;
  unsigned outer_, first_head_;
  bool in_place_;
};

template <class Shape>
using Band = std::conditional_t<Shape::kAligned, AlignedBand<Shape>, GeneralBand<Shape>>;

}  // namespace gradops::cuda
