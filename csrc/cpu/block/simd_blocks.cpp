// Compiled once for each instruction set, with GRADOPS_ISA as its name.
#ifndef GRADOPS_ISA
#define GRADOPS_ISA baseline
#endif

#include "cpu/slice/norm_rows.h"

namespace gradops::cpu::GRADOPS_ISA {
namespace {

template <class T, Activation kActivation>
void gate_run(const GateView& view, int64_t row, int64_t first, int64_t length) {
  using M = Math<Acc<T>>;
  constexpr int N = M::kLanes;
  const auto input = [&](const GateView::Input& from) {
    return static_cast<const T*>(from.data) + (row * from.pitch + first);
  };
  const T *gate = input(view.gate), *up = input(view.up);
  T* const result = static_cast<T*>(view.result) + (row * view.width + first);
  if (view.grad.data == nullptr) {
    return for_each_vector<N>(length, [&](int64_t at, auto count) {
      const Activated<M, kActivation> activated(load<N>(gate + at, count));
      store<N>(result + at, activated.value * load<N>(up + at, count), count);
    });
  }
  const T* const grad = input(view.grad);
  T* const up_result = static_cast<T*>(view.up_result) + (row * view.width + first);
  for_each_vector<N>(length, [&](int64_t at, auto count) {
    const Activated<M, kActivation> activated(load<N>(gate + at, count));
    const auto upstream = load<N>(grad + at, count);
    store<N>(result + at, upstream * load<N>(up + at, count) * activated.slope, count);
    store<N>(up_result + at, upstream * activated.value, count);
  });
}

template <class T>
void gate(const GateView& view, int64_t begin, int64_t end) {
  const auto run = with_activation(view.activation, [](auto kind) { return &gate_run<T, kind()>; });
  while (begin < end) {
    const int64_t first = begin % view.width, length = smaller(view.width - first, end - begin);
    run(view, begin / view.width, first, length);
    begin += length;
  }
}

// `Angle` is the type of `cos` and `sin`.
template <class T, class Angle>
void turn_rows(const RotaryView& view, int64_t begin, int64_t end) {
  using M = Math<Acc<T>>;
  using V = typename M::Value;
  constexpr int N = M::kLanes;
  const int64_t half = view.turned / 2;
  const auto is_first = (M::lanes() & 1) == 0;
  for (int64_t row = begin; row < end; ++row) {
    const RotaryView::Place place = view.place_of(row);
    const T* const x = place.in<T>(view.x);
    const Angle *cos = place.in<Angle>(view.cos), *sin = place.in<Angle>(view.sin);
    T* const result = place.in<T>(view.result);
    if (view.interleaved) {
      for_each_vector<N>(view.turned, [&](int64_t at, auto count) {
        // Both lanes of a pair compute the whole rotation, and each keeps its own half.
        const auto pairs = [&](const auto* from) {
          const V own = load<N>(from + at, count);
          return ChannelPair<V>{M::permute(own, [](size_t lane) { return lane & ~size_t{1}; }),
                                M::permute(own, [](size_t lane) { return lane | 1; })};
        };
        const ChannelPair<V> turned = turn(pairs(x), pairs(cos), pairs(sin), view.adjoint);
        store<N>(result + at, is_first ? turned.first : turned.second, count);
      });
    } else {
      for_each_vector<N>(half, [&](int64_t at, auto count) {
        const auto pairs = [&](const auto* from) {
          return ChannelPair<V>{load<N>(from + at, count), load<N>(from + half + at, count)};
        };
        const ChannelPair<V> turned = turn(pairs(x), pairs(cos), pairs(sin), view.adjoint);
        store<N>(result + at, turned.first, count);
        store<N>(result + half + at, turned.second, count);
      });
    }
    std::memcpy(result + view.turned, x + view.turned, (view.width - view.turned) * sizeof(T));
  }
}

template <class T>
void rotary(const RotaryView& view, int64_t begin, int64_t end) {
  (view.has_wide_angles ? turn_rows<T, Acc<T>> : turn_rows<T, T>)(view, begin, end);
}

}  // namespace

BlockKernels for_blocks(Dtype type) {
  return with_dtype(type, [](auto element) {
    using T = decltype(element);
    using Norms = NormRows<T>;
    return BlockKernels{Norms::widen_columns,  Norms::forward, Norms::backward,
                        Norms::finish_columns, gate<T>,        rotary<T>};
  });
}

}  // namespace gradops::cpu::GRADOPS_ISA
