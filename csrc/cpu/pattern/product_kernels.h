// sddmm and spmm over one piece, and the factors of dropout.
#pragma once

#include "cpu/pattern/features.h"

namespace gradops::cpu::GRADOPS_ISA {

template <class T>
class ProductKernels {
  using A = Acc<T>;
  using Block = HeadBlock<A>;
  // For the loops that take one pair at a time. Wider vectors would mostly be partial.
  static constexpr int N = smaller(kVectorBytes, 32) / sizeof(A);
  using M = Math<A, N>;
  using V = typename M::Value;

 public:
  static void sddmm(const SddmmView& view, const Piece& piece) {
    const int64_t width = view.other.width, prefetched = smaller(width, kSmallWidth);
    for (int64_t head = 0; head < view.shape.heads;) {
      const Block block(piece, head, view.shape.heads, 1);
      head += block.heads;
      const Source<T> own = block.template source<T>(view.own, By::kLine),
                      other = block.template source<T>(view.other, By::kPartner),
                      dots = block.template source<T>(view.dots, By::kEntry);
      const auto one_by_one = [&](auto dot) {
        for (int h = 0; h < block.heads; ++h) {
          for (int entry = 0; entry < block.entries; ++entry) {
            const T* later = other.at(entry + kEntriesAhead) + h * other.head;
            for (int64_t at = 0; at < prefetched; at += kCacheLine<T>) prefetch(later + at);
            prefetch_for_writing(dots.at(entry + kEntriesAhead));
            store_one(dots.at(entry) + h * dots.head,
                      dot(own.base + h * own.head, other.at(entry) + h * other.head));
          }
        }
      };
      if (width == 1) {
        one_by_one([](const T* a, const T* b) { return load_one(a) * load_one(b); });
      } else if (is_small(view.shape, width)) {
        one_by_one([&](const T* a, const T* b) { return total(serial_dot(a, b, width)); });
      } else if (width > kMostSerialWidth) {
        one_by_one([&](const T* a, const T* b) { return total(wide_dot(a, b, width)); });
      } else {
        typename Block::Pairs totals;
        FeatureLoops<T, DotScore>::reduce(block, {own, other, absent(piece), {}, width, 0}, other,
                                          totals);
        block.scatter(totals, dots);
      }
    }
  }

  static void spmm(const SpmmPass& pass, const Piece& piece) {
    const SpmmView& view = pass.view;
    const int64_t width = view.sums.width;
    if (width == 1) return spmv(view, piece);
    if (is_small(view.shape, width)) return small_spmm(view, piece);
    for (int64_t head = 0; head < view.shape.heads;) {
      const Block block(piece, head, view.shape.heads, 1);
      typename Block::Pairs weights;
      block.gather(block.template source<T>(view.weights, By::kEntry), weights);
      sum_weighted<true>(block, block.template source<T>(view.features, By::kPartner),
                         absent(piece), width, weights, static_cast<A*>(piece.sums) + head * width);
      head += block.heads;
    }
    if (piece.whole) finish_line<T>(pass.results, piece.batch, piece.line, piece.sums);
  }

  static void dropout_factors(const DropoutFactorsView& view, int64_t batch, int64_t begin,
                              int64_t end) {
    const Dropout dropout = view.dropout;
    const auto seed = static_cast<uint64_t>(dropout.seeds != nullptr ? dropout.seeds[batch] : 0);
    T* factors = static_cast<T*>(view.factors) + batch * view.places;
    T kept;
    store_one(&kept, static_cast<A>(dropout.kept_gain));
    const T choices[] = {kept, T{}};
    for (int64_t place = begin; place < end; ++place)
      factors[place] = choices[dropout.drops(seed, place)];
  }

 private:
  static constexpr int64_t kSmallWidth = int64_t{8} * N, kMostSerialWidth = int64_t{128} * N;

  static GRADOPS_INLINE Source<T> absent(const Piece& piece) { return {nullptr, piece.partners}; }

  // Whether each entry has too little work to repay the layout of cpu/pattern/pairs.h.
  static GRADOPS_INLINE bool is_small(const ProductShape& shape, int64_t width) {
    return shape.heads == 1 && width < kSmallWidth;
  }

  static GRADOPS_INLINE A total(V x) {
    return M::fold(x, [](V a, V b) { return a + b; })[0];
  }
  static GRADOPS_INLINE V serial_dot(const T* a, const T* b, int64_t width) {
    V sum{};
    for_each_vector<N>(width, [&](int64_t at, auto count) {
      sum += load<N>(a + at, count) * load<N>(b + at, count);
    });
    return sum;
  }
  // Sums in a tree, which keeps the small terms.
  static V wide_dot(const T* a, const T* b, int64_t width) {
    if (width <= kMostSerialWidth) return serial_dot(a, b, width);
    const int64_t half = round_up(width / 2, N);
    return wide_dot(a, b, half) + wide_dot(a + half, b + half, width - half);
  }

  static GRADOPS_INLINE void small_spmm(const SpmmView& view, const Piece& piece) {
    const Block block(piece, 0, 1, 1);
    const Source<T> weights = block.template source<T>(view.weights, By::kEntry),
                    features = block.template source<T>(view.features, By::kPartner),
                    sums = block.template source<T>(view.sums, By::kLine);
    for_each_vector<N>(view.sums.width, [&](int64_t at, auto count) {
      V sum{};
      for (int entry = 0; entry < block.entries; ++entry) {
        prefetch(features.at(entry + kEntriesAhead) + at);
        sum += load_one(weights.at(entry)) * load<N>(features.at(entry) + at, count);
      }
      if (piece.whole) return store<N>(sums.base + at, sum, count);
      store<N>(static_cast<A*>(piece.sums) + at, sum, count);
    });
  }

  static GRADOPS_INLINE void spmv(const SpmmView& view, const Piece& piece) {
    const HeadOperand &weights = view.weights, &features = view.features, &sums = view.sums;
    for (int64_t head = 0; head < view.shape.heads; ++head) {
      const auto at = [&](const HeadOperand& operand, int64_t index) {
        return static_cast<T*>(operand.data) +
               (piece.batch * operand.batch + head * operand.head + index * operand.index);
      };
      A sum = 0;
      for (int entry = 0; entry < piece.entries; ++entry) {
        sum += load_one(at(weights, piece.positions[entry])) *
               load_one(at(features, piece.partners[entry]));
      }
      if (piece.whole) {
        store_one(at(sums, piece.line), sum);
      } else {
        static_cast<A*>(piece.sums)[head] = sum;
      }
    }
  }
};

}  // namespace gradops::cpu::GRADOPS_ISA
