// A thread takes two packs of a row, which hold whole pairs or channels that are only copied.
#include "core/block/rotary.h"
#include "cuda/common/team.cuh"

namespace gradops::cuda {
namespace {

constexpr int kRotaryThreads = 256;

// N consecutive elements, widened, in as many accesses of up to 16 bytes as they take.
template <int N, class S>
__device__ __forceinline__ void load_widened(const S* address, Acc<S>* to) {
  constexpr int kEach = N < kPackSize<S> ? N : kPackSize<S>;
#pragma unroll
  for (int first = 0; first < N; first += kEach) {
    const Pack<S, kEach> pack = load_pack<kEach>(address + first);
#pragma unroll
    for (int i = 0; i < kEach; ++i) to[first + i] = pack.get(i);
  }
}

template <class T, class Angle, int N>
__global__ void __launch_bounds__(kRotaryThreads)
    rotary_kernel(const __grid_constant__ RotaryView view) {
  using A = Acc<T>;
  const uint64_t thread = uint64_t{blockIdx.x} * kRotaryThreads + threadIdx.x,
                 per_row = ceil_div(view.width, 2 * N), row = thread / per_row;
  if (row >= view.rows()) return;
  const RotaryView::Place place = view.place_of(row);
  const T* const x = place.in<T>(view.x);
  T* const result = place.in<T>(view.result);
  int64_t first = (thread - row * per_row) * 2 * N, second = first + N;
  if (first >= view.turned) {
    store_pack(result + first, load_pack<N>(x + first));
    if (second < view.width) store_pack(result + second, load_pack<N>(x + second));
    return;
  }
  if (!view.interleaved) first /= 2, second = first + view.turned / 2;
  A own[2 * N], cos[2 * N], sin[2 * N], turned[2][N];
  const auto load = [&](const auto* from, A* to) {
    load_widened<N>(from + first, to);
    load_widened<N>(from + second, to + N);
  };
  load(x, own);
  load(place.in<Angle>(view.cos), cos);
  load(place.in<Angle>(view.sin), sin);
  const auto turn_pair = [&](int a, int b) {
    const ChannelPair<A> pair =
        turn<A>({own[a], own[b]}, {cos[a], cos[b]}, {sin[a], sin[b]}, view.adjoint);
    turned[a / N][a % N] = pair.first;
    turned[b / N][b % N] = pair.second;
  };
  if (view.interleaved) {
#pragma unroll
    for (int i = 0; i < N; ++i) turn_pair(2 * i, 2 * i + 1);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) turn_pair(i, N + i);
  }
  store_pack(result + first, Pack<T, N>::from(turned[0]));
  store_pack(result + second, Pack<T, N>::from(turned[1]));
}

template <class T, class Angle>
void launch_rotary(const RotaryView& view, Context& context) {
  constexpr int N = kPackSize<T>;
  bool is_packed = view.turned % (2 * N) == 0 && view.width % N == 0;
  for (const RotaryView::Rows& rows : {view.x, view.cos, view.sin, view.result}) {
    is_packed &= reinterpret_cast<uintptr_t>(rows.data) % 16 == 0;
    for (const int64_t stride : rows.strides) is_packed &= stride % N == 0;
  }
  const int64_t threads = view.rows() * ceil_div(view.width, is_packed ? 2 * N : 2);
  launch(is_packed ? rotary_kernel<T, Angle, N> : rotary_kernel<T, Angle, 1>,
         {ceil_div(threads, kRotaryThreads), kRotaryThreads}, context, view);
}

template <class T>
void run_rotary(const RotaryView& view, Context& context) {
  (view.has_wide_angles ? launch_rotary<T, Acc<T>> : launch_rotary<T, T>)(view, context);
}

}  // namespace

void run(const RotaryView& view, Context& context) {
  with_dtype(view.type, [&](auto element) { run_rotary<decltype(element)>(view, context); });
}

}  // namespace gradops::cuda
