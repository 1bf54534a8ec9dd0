// A thread takes one pack of each input.
#include "core/block/gate.h"
#include "cuda/common/team.cuh"

namespace gradops::cuda {
namespace {

constexpr int kGateThreads = 256;

template <class T, int N, Activation kActivation>
__global__ void __launch_bounds__(kGateThreads) gate_kernel(const __grid_constant__ GateView view) {
  const uint64_t at = (uint64_t{blockIdx.x} * kGateThreads + threadIdx.x) * N;
  if (at >= view.rows * view.width) return;
  const uint64_t row = view.rows > 1 ? at / view.width : 0, column = at - row * view.width;
  const auto load = [&](const GateView::Input& from) {
    return load_pack<N>(static_cast<const T*>(from.data) + (row * from.pitch + column));
  };
  const Pack<T, N> gate = load(view.gate), up = load(view.up);
  Acc<T> results[N], up_results[N];
  if (view.grad.data == nullptr) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      results[i] = Activated<Math<T>, kActivation>(gate.get(i)).value * up.get(i);
  } else {
    const Pack<T, N> grad = load(view.grad);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Activated<Math<T>, kActivation> activated(gate.get(i));
      results[i] = grad.get(i) * up.get(i) * activated.slope;
      up_results[i] = grad.get(i) * activated.value;
    }
    store_pack(static_cast<T*>(view.up_result) + at, Pack<T, N>::from(up_results));
  }
  store_pack(static_cast<T*>(view.result) + at, Pack<T, N>::from(results));
}

template <class T, int N>
void launch_gate(const GateView& view, Context& context) {
  const Grid grid{ceil_div(view.rows * view.width, kGateThreads * N), kGateThreads};
  switch (view.activation) {
    case Activation::kSilu:
      return launch(gate_kernel<T, N, Activation::kSilu>, grid, context, view);
    case Activation::kGelu:
      return launch(gate_kernel<T, N, Activation::kGelu>, grid, context, view);
    case Activation::kGeluTanh:
      return launch(gate_kernel<T, N, Activation::kGeluTanh>, grid, context, view);
  }
}

template <class T>
void run_gate(const GateView& view, Context& context) {
  constexpr int N = kPackSize<T>;
  int64_t phases = view.width;
  for (const GateView::Input& input : {view.gate, view.up, view.grad})
    phases |= phase_of<N>(static_cast<const T*>(input.data)) | input.pitch;
  phases % N == 0 ? launch_gate<T, N>(view, context) : launch_gate<T, 1>(view, context);
}

}  // namespace

void run(const GateView& view, Context& context) {
  with_dtype(view.type, [&](auto element) { run_gate<decltype(element)>(view, context); });
}

}  // namespace gradops::cuda
