// The norms of contiguous rows, which stay in the cache between their passes.
#pragma once

#include <array>

#include "cpu/block/block_kernels.h"
#include "cpu/common/access.h"

namespace gradops::cpu::GRADOPS_ISA {

template <class T>
class NormRows {
  using A = Acc<T>;
  using M = Math<A>;
  using V = typename M::Value;
  static constexpr int N = M::kLanes;

 public:
  static void widen_columns(const NormView& view, NormColumns columns) {
    for_each_vector<N>(view.width, [&](int64_t at, auto count) {
      const auto widened = [&](ColumnOperand operand, A absent, A offset) {
        if (operand.data == nullptr) return M::splat(absent);
        return offset + (operand.wide ? load<N>(static_cast<const A*>(operand.data) + at, count)
                                      : load<N>(static_cast<const T*>(operand.data) + at, count));
      };
      store<N>(static_cast<A*>(columns.weights) + at,
               widened(view.weight, 1, A(view.weight_offset)), count);
      store<N>(static_cast<A*>(columns.biases) + at, widened(view.bias, 0, 0), count);
    });
  }

  static void forward(const NormView& view, NormColumns columns, int64_t begin, int64_t end) {
    const A *weights = static_cast<A*>(columns.weights), *biases = static_cast<A*>(columns.biases);
    const int64_t width = view.width;
    for (int64_t row = begin; row < end; ++row) {
      const Centred centred(view, row);
      T* const result = static_cast<T*>(view.result) + row * width;
      const auto [mean_square] = means<1>(width, [&](int64_t at, auto count) {
        const V x = centred(at, count);
        return std::array{x * x};
      });
      const NormalisedRow<M> normalised(mean_square, A(view.eps));
      for_each_vector<N>(width, [&](int64_t at, auto count) {
        const V scaled = normalised.unit(centred(at, count)) * load<N>(weights + at, count);
        store<N>(result + at, view.centres ? scaled + load<N>(biases + at, count) : scaled, count);
      });
    }
  }

  static void backward(const NormGradView& view, NormColumns columns, int64_t begin, int64_t end,
                       void* column_sums) {
    const A* const weights = static_cast<A*>(columns.weights);
    A* const sums = static_cast<A*>(column_sums);
    const int64_t width = view.width;
    const int kinds = view.column_sums();
    for (int64_t row = begin; row < end; ++row) {
      const Centred centred(view, row);
      const T* const grad = static_cast<const T*>(view.grad) + row * view.grad_pitch;
      T* const result =
          view.result == nullptr ? nullptr : static_cast<T*>(view.result) + row * width;
      const auto found = means<3>(width, [&](int64_t at, auto count) {
        const V x = centred(at, count),
                pulled = load<N>(grad + at, count) * load<N>(weights + at, count);
        return std::array{x * x, pulled, pulled * x};
      });
      const NormalisedRowGrad<M> normalised(found[0], A(view.eps), view.centres ? found[1] : V{},
                                            found[2]);
      for_each_vector<N>(width, [&](int64_t at, auto count) {
        const V unit = normalised.unit(centred(at, count)), own = load<N>(grad + at, count);
        const auto add = [&](A* sum, V term) { store<N>(sum, load<N>(sum, count) + term, count); };
        if (result != nullptr)
          store<N>(result + at, normalised.gradient(own * load<N>(weights + at, count), unit),
                   count);
        if (kinds > 0) add(sums + at, own * unit);
        if (kinds > 1) add(sums + width + at, own);
      });
    }
  }

  static void finish_columns(const NormGradView& view, const void* column_sums, int64_t sets) {
    const int kinds = view.column_sums();
    for (int kind = 0; kind < kinds; ++kind) {
      const ColumnOperand& to = kind == 0 ? view.weight_grad : view.bias_grad;
      if (to.data == nullptr) continue;
      for_each_vector<N>(view.width, [&](int64_t at, auto count) {
        V sum{};
        for (int64_t set = 0; set < sets; ++set)
          sum += load<N>(
              static_cast<const A*>(column_sums) + (set * kinds + kind) * view.width + at, count);
        to.wide ? store<N>(static_cast<A*>(to.data) + at, sum, count)
                : store<N>(static_cast<T*>(to.data) + at, sum, count);
      });
    }
  }

 private:
  // The means of `terms(at, count)` over a row, in every lane.
  template <int kCount, class Terms>
  static GRADOPS_INLINE std::array<V, kCount> means(int64_t width, Terms terms) {
    // Adding up runs first keeps the small terms of a long row.
    constexpr int64_t kRun = 64 * N;
    std::array<V, kCount> totals{};
    for (int64_t first = 0; first < width; first += kRun) {
      std::array<V, kCount> sums{};
      for_each_vector<N>(smaller(width - first, kRun), [&](int64_t at, auto count) {
        const auto each = terms(first + at, count);
        for (int i = 0; i < kCount; ++i) sums[i] += each[i];
      });
      for (int i = 0; i < kCount; ++i) totals[i] += sums[i];
    }
    for (V& total : totals) total = M::fold(total, [](V a, V b) { return a + b; }) / A(width);
    return totals;
  }

  // Loads a row's elements less their mean, with zeros past its end.
  class Centred {
   public:
    GRADOPS_INLINE Centred(const NormView& view, int64_t row)
        : x_(static_cast<const T*>(view.x) + row * view.x_pitch) {
      if (!view.centres) return;
      // Sums differences from the first element, so a large mean does not round the terms away.
      const V first = M::splat(load<N>(x_, 1)[0]);
      mean_ = first;
      mean_ = first + means<1>(view.width, [&](int64_t at, auto count) {
                return std::array{(*this)(at, count)};
              })[0];
    }
    GRADOPS_INLINE V operator()(int64_t at, Whole) const { return load<N>(x_ + at) - mean_; }
    GRADOPS_INLINE V operator()(int64_t at, int count) const {
      return M::first_lanes(count) ? load<N>(x_ + at, count) - mean_ : V{};
    }

   private:
    const T* const x_;
    V mean_{};
  };
};

}  // namespace gradops::cpu::GRADOPS_ISA
