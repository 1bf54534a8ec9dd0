// Stacks a layer's linear maps, and unfolds their gradient. Each kernel replaces half a dozen
// launches. The matrices are small, so a warp takes a row and nothing is tuned.
#include "core/layer/maps.h"
#include "cuda/common/team.cuh"

namespace gradops::cuda {
namespace {

constexpr int kWarps = 4;

template <class A>
__device__ void store_as(Dtype type, void* array, int64_t at, A value) {
  if (type == Dtype::kFloat16) {
    narrow(static_cast<float>(value), static_cast<Float16*>(array)[at]);
  } else if (type == Dtype::kBFloat16) {
    narrow(static_cast<float>(value), static_cast<BFloat16*>(array)[at]);
  } else if (type == Dtype::kFloat32) {
    static_cast<float*>(array)[at] = value;
  } else {
    static_cast<double*>(array)[at] = value;
  }
}

template <class T>
__device__ Acc<T> element(const void* array, int64_t at) {
  return widen(static_cast<const T*>(array)[at]);
}

// The grid runs over the rows, and then over runs of a warp's worth of columns.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp)
    stack_kernel(const __grid_constant__ StackView view) {
  using A = Acc<T>;
  const int64_t row = int64_t{blockIdx.x} * kWarps + warp_index();
  if (row >= view.stacked_rows) return;
  int map = 0;
  int64_t own_row = row;
  for (; map < kMostMaps && own_row >= view.rows[map]; ++map) own_row -= view.rows[map];

  const AttVectors& atts = view.atts;
  for (int64_t column = blockIdx.y * kWarp + lane_index(); column < view.inputs;
       column += gridDim.y * kWarp) {
    A value = 0;
    if (map < kMostMaps) {
      value = element<T>(view.weights[map], own_row * view.inputs + column);
    } else {
      const void* const att = atts.of[own_row / atts.heads];
      const int64_t first = own_row % atts.heads * atts.channels;
#pragma unroll 8
      for (int64_t feature = first; feature < first + atts.channels; ++feature) {
        value +=
            element<T>(att, feature) * element<T>(view.weights[0], feature * view.inputs + column);
      }
    }
    store_as(view.stacked_type, view.stacked_weights, row * view.inputs + column, value);
  }
  if (blockIdx.y != 0 || lane_index() != 0) return;
  if (view.spare_row != nullptr) store_as(view.stacked_type, view.spare_row, row, A{0});
  if (view.stacked_biases == nullptr) return;
  const bool has_bias = map < kMostMaps && view.biases[map] != nullptr;
  store_as(view.stacked_type, view.stacked_biases, row,
           has_bias ? element<T>(view.biases[map], own_row) : A{0});
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp)
    unfold_kernel(const __grid_constant__ UnfoldView view) {
  using A = Acc<T>;
  const AttVectors& atts = view.atts;
  const int64_t feature = int64_t{blockIdx.x} * kWarps + warp_index();
  const int64_t features = atts.heads * atts.channels, head = feature / atts.channels;
  if (feature >= features) return;
  A att_grads[kMostAtts] = {};
  for (int64_t column = lane_index(); column < view.inputs; column += kWarp) {
    const int64_t at = feature * view.inputs + column;
    const A weight = element<T>(view.weight, at);
    A weight_grad = view.adds ? element<T>(view.weight_grad, at) : 0;
#pragma unroll
    for (int k = 0; k < kMostAtts; ++k) {
      if (k >= atts.count) break;
      const A grad = element<T>(view.score_rows, (k * atts.heads + head) * view.inputs + column);
      weight_grad += grad * element<T>(atts.of[k], feature);
      att_grads[k] += grad * weight;
    }
    narrow(weight_grad, static_cast<T*>(view.weight_grad)[at]);
  }
#pragma unroll
  for (int k = 0; k < kMostAtts; ++k) {
    for (int lanes = kWarp / 2; lanes > 0; lanes /= 2)
      att_grads[k] += __shfl_xor_sync(kFullWarp, att_grads[k], lanes);
    if (k < atts.count && lane_index() == 0)
      narrow(att_grads[k], static_cast<T*>(view.att_grads)[k * features + feature]);
  }
}

}  // namespace

void run(const StackView& view, Context& context) {
  constexpr int64_t kMostRuns = 64;
  Grid grid{ceil_div(view.stacked_rows, kWarps), kWarps * kWarp};
  grid.blocks_y = smaller(ceil_div(view.inputs, kWarp), kMostRuns);
  with_dtype(view.given_type,
             [&](auto type) { launch(stack_kernel<decltype(type)>, grid, context, view); });
}

void run(const UnfoldView& view, Context& context) {
  const Grid grid{ceil_div(view.atts.heads * view.atts.channels, kWarps), kWarps * kWarp};
  with_dtype(view.type,
             [&](auto type) { launch(unfold_kernel<decltype(type)>, grid, context, view); });
}

}  // namespace gradops::cuda
