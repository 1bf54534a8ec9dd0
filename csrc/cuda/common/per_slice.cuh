// The operands of a formula that have one value for each slice.
#pragma once

#include "core/slice/one_way_formulas.h"
#include "core/slice/views.h"
#include "cuda/common/merge.cuh"

namespace gradops::cuda {

// The input of a Reference::kSliceInput formula is in the accumulation type or in `input_type`.
template <class In>
__device__ __forceinline__ Acc<In> load_slice_input(const SliceView& view, int64_t offset) {
  const void* data = view.per_slice[0].data;
  if (view.slice_input_type == view.input_type) return widen(static_cast<const In*>(data)[offset]);
  return static_cast<const Acc<In>*>(data)[offset];
}

// A thread's share of a Summary.
template <class V>
struct SummaryShare {
  V of[2] = {};

  __device__ __forceinline__ void add(SummaryShare other) {
    of[0] += other.of[0], of[1] += other.of[1];
  }

  // The whole block must call this. `shares` has a pair for each warp of the grid.
  __device__ __forceinline__ void publish(void* shares) {
    if (shares == nullptr) return;
    team_sum(of, Team::of(kWarp, 1), static_cast<V*>(nullptr));
    const uint64_t warp = uint64_t{blockIdx.x} * (blockDim.x / kWarp) + warp_index();
    if (lane_index() < 2)
      static_cast<V*>(shares)[2 * warp + lane_index()] = lane_index() == 0 ? of[0] : of[1];
  }
};

// The label and per-slice inputs of one slice of a one-way formula. The constructor starts the
// loads, and waits for none.
template <class F>
class SliceFacts {
  using M = typename F::Math;
  using V = typename F::Value;

 public:
  // The slice lies at `offset` in the labels and in every per-slice operand, except that those with
  // a bit in `scalars` have one value for all. The operators see to that.
  __device__ __forceinline__ SliceFacts(const SliceView& view, int64_t offset, unsigned scalars) {
    if constexpr (F::kLabelled) label_ = static_cast<const int64_t*>(view.labels.of.data)[offset];
    if constexpr (F::kReadPerSlice > 0) {
#pragma unroll
      for (int i = 0; i < F::kReadPerSlice; ++i) {
        // The first two inputs were saved by the forward formula, and are never null or scalars.
        const V* input = static_cast<const V*>(view.per_slice[i].data);
        inputs_[i] = i < 2              ? input[offset]
                     : input == nullptr ? 1
                                        : input[(scalars >> i & 1) != 0 ? 0 : offset];
      }
    }
  }

  // How far the label's element lies after element `begin`; kNear if it is further either way.
  __device__ __forceinline__ int label_from(const SliceView& view, int64_t begin) const {
    constexpr uint64_t kNear = 1 << 29;
    const uint64_t distance = static_cast<uint64_t>(label_) - (view.labels.first + begin);
    return static_cast<int>(distance + kNear < 2 * kNear ? distance : kNear);
  }

  // The weights of the classes from element `begin` on, or null if they are not needed.
  static __device__ __forceinline__ const V* weights_from(const SliceView& view, int64_t begin) {
    if (!F::kWeighsClasses || view.labels.weight_sum == nullptr) return nullptr;
    return static_cast<const V*>(view.labels.weights) + (view.labels.first + begin);
  }

  // The formula's second argument for the element whose class weight is `weights[at]`.
  static __device__ __forceinline__ auto element(bool is_label, const V* weights, int at) {
    if constexpr (F::kLabelled) {
      return Class<M>{is_label, F::kWeighsClasses && weights != nullptr ? weights[at] : V{1}};
    } else {
      return V{};
    }
  }

  __device__ __forceinline__ auto prepare(const SliceView& view) const {
    if constexpr (F::kMaps) {
      return F::prepare(inputs_, label(view), view.options);
    } else {
      return F::prepare(inputs_, view.options);
    }
  }

  // Returns the slice's share of a Summary.
  __device__ __forceinline__ SummaryShare<V> conclude(const SliceView& view,
                                                      const Partial<F>& total,
                                                      int64_t offset) const {
    constexpr int kWritten = F::kPerSlice - F::kReadPerSlice;
    V outputs[kWritten];
    F::conclude(total.reference, total.sum, total.side_sums(), label(view), view.options, outputs);
#pragma unroll
    for (int i = 0; i < kWritten; ++i) {
      V* output = static_cast<V*>(view.per_slice[F::kReadPerSlice + i].data);
      if (i < 2 || output != nullptr) output[offset] = outputs[i];
    }
    return {{outputs[kWritten - 2], outputs[kWritten - 1]}};
  }

 private:
  __device__ __forceinline__ Label<M> label(const SliceView& view) const {
    if constexpr (!F::kLabelled) return {};
    const Labels& labels = view.labels;
    const bool counts = label_ != labels.ignored, is_class = labels.is_class(label_);
    GRADOPS_DEVICE_ASSERT(is_class || !counts, "a target must be a class, or ignore_index");
    const auto *weights = static_cast<const V*>(labels.weights),
               *sum = static_cast<const V*>(labels.weight_sum);
    return {counts,
            !(counts && is_class) ? 0
            : weights != nullptr  ? weights[label_]
                                  : 1,
            sum != nullptr ? *sum : static_cast<V>(labels.classes)};
  }

  int64_t label_ = 0;
  V inputs_[kMostPerSlice] = {};
};

}  // namespace gradops::cuda
