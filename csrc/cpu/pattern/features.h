// The loops over a head's features, between operands and the numbers of cpu/pattern/pairs.h. They
// are kept out of line: every pass shares them, and so gets the same bits for a score.
#pragma once

#include "cpu/pattern/pairs.h"

namespace gradops::cpu::GRADOPS_ISA {

// The operands of a score's term. `edge` is added to `col`, and may be null.
template <class T>
struct Features {
  Source<T> row, col, edge, att;
  int64_t width;
  Acc<T> negative_slope;
};

// Which derivative of a term to take.
enum class Of : uint8_t { kRow, kCol, kAtt };

// `Policy` is a score of core/pattern/scores.h. With DotScore these are sddmm and spmm.
template <class T, class Policy>
class FeatureLoops {
  using A = Acc<T>;
  using M = Math<A>;
  using V = typename M::Value;
  using Block = HeadBlock<A>;
  using Pairs = typename Block::Pairs;
  static constexpr int N = M::kLanes;

 public:
  // totals[pair] = Σ term. Prefetches `ahead`, which is `x.row` or `x.col`.
  static GRADOPS_INLINE void reduce(const Block& block, const Features<T>& x,
                                    const Source<T>& ahead, Pairs& totals) {
    if (x.edge.base != nullptr) return reduce_as<0>(block, x, ahead, totals);
    if (packs_heads(block, x)) return reduce_packed(block, x, ahead, totals);
    if (x.width <= N) return reduce_as<1>(block, x, ahead, totals);
    if (x.width == 2 * N) return reduce_as<2>(block, x, ahead, totals);
    if (x.width == 4 * N) return reduce_as<4>(block, x, ahead, totals);
    reduce_as<0>(block, x, ahead, totals);
  }

  // sums[head] = Σ weights[pair] * derivative, on top of what is there if `adds`. `sums` is the
  // block's [heads, width]. Set kPrefetches if no earlier loop has read `x.col`.
  template <Of kOf, bool kPrefetches = false>
  static __attribute__((noinline)) void sum(const Block& block, const Features<T>& x,
                                            const Pairs& weights, A* sums, bool adds = false) {
    // Takes a few entries at a time, so that their features stay in L1 while the heads take turns.
    int first = 0;
    do {
      const Run run{first, static_cast<int>(smaller(first + kEntriesAhead, block.entries)),
                    adds || first > 0};
      int64_t at = 0;
      const auto take = [&](auto vectors, auto edge, auto count) {
        sum_as<kOf, kPrefetches, vectors(), edge()>(block, x, weights, sums, run, at, count);
        at += vectors() * N;
      };
      const auto rest = [&] { return static_cast<int>(smaller(x.width - at, N)); };
      if (x.edge.base != nullptr) {
        while (at < x.width) take(Int<1>{}, std::true_type{}, rest());
      } else if (packs_heads(block, x)) {
        sum_packed<kOf, kPrefetches>(block, x, weights, sums, run);
      } else {
        while (at + 4 * N <= x.width) take(Int<4>{}, std::false_type{}, Whole{});
        if (at + 2 * N <= x.width) take(Int<2>{}, std::false_type{}, Whole{});
        while (at < x.width) take(Int<1>{}, std::false_type{}, rest());
      }
    } while ((first += kEntriesAhead) < block.entries);
  }

  // target[pair] = weights[pair] * the derivative by `col`
  static __attribute__((noinline)) void spread(const Block& block, const Features<T>& x,
                                               const Pairs& weights, const Source<T>& target) {
    for (int entry = 0; entry < block.entries; ++entry) {
      Head head = head_of(x, entry, 0);
      for (int h = 0; h < block.heads; ++h, head.advance(x)) {
        const A weight = weights.numbers()[entry * block.pitch + h];
        T* to = target.at(entry) + h * target.head;
        for_each_vector<N>(x.width, [&](int64_t at, auto count) {
          store<N>(to + at, weight * head.template term<true>(at, count).by_col, count);
        });
      }
    }
  }

 private:
  template <int kValue>
  using Int = std::integral_constant<int, kValue>;

  // Fills the lanes that belong to no pair. Zeros would be written by a slow string instruction.
  static constexpr A kUnused = 1;

  struct Head {
    const T *row, *col, *edge, *att;
    V negative_slope;

    // Lanes past `count` have operands of 0.
    template <bool kMayHaveEdge, class Count>
    GRADOPS_INLINE ScoreTerm<V> term(int64_t at, Count count) const {
      V column = load<N>(col + at, count);
      if (kMayHaveEdge && edge != nullptr) column += load<N>(edge + at, count);
      const V factor = Policy::kHasAtt ? load<N>(att + at, count) : V{};
      return Policy::term(load<N>(row + at, count), column, factor, negative_slope);
    }
    GRADOPS_INLINE void advance(const Features<T>& x) {
      row += x.row.head, col += x.col.head, edge += x.edge.head, att += x.att.head;
    }
  };

  static GRADOPS_INLINE Head head_of(const Features<T>& x, int entry, int head) {
    return {x.row.at(entry) + head * x.row.head, x.col.at(entry) + head * x.col.head,
            x.edge.at(entry) + head * x.edge.head, x.att.base + head * x.att.head,
            M::splat(x.negative_slope)};
  }

  template <int kVectors>
  static GRADOPS_INLINE void prefetch_vectors(const T* address) {
    for (int at = 0; at < kVectors * N; at += kCacheLine<T>) prefetch(address + at);
  }

  // A head has kVectors vectors, which may be partial if there is only one. 0 takes any width.
  template <int kVectors>
  static __attribute__((noinline)) void reduce_as(const Block& block, const Features<T>& given,
                                                  const Source<T>& given_ahead, Pairs& totals) {
    const Features<T> x = given;
    const Source<T> ahead = given_ahead;
    const int entries = block.entries, heads = block.heads, pitch = block.pitch;
    V parts[N];
    for (V& part : parts) part = M::splat(kUnused);
    V* total = totals.of;
    for (int entry = 0, lane = 0; entry < entries; ++entry) {
      Head head = head_of(x, entry, 0);
      const T* later = ahead.at(entry + kEntriesAhead);
      for (int h = 0; h < heads; ++h, head.advance(x), later += ahead.head) {
        V part{};
        const auto add = [&](int64_t at, auto count) {
          const ScoreTerm<V> term = head.template term<kVectors == 0>(at, count);
          part += term.left * term.right;
        };
        prefetch_vectors<kVectors>(later);
        if constexpr (kVectors == 0) {
          for_each_vector<N>(x.width, [&](int64_t at, auto count) {
            prefetch(later + at);
            add(at, count);
          });
        } else if constexpr (kVectors == 1) {
          add(0, static_cast<int>(x.width));
        } else {
          for (int i = 0; i < kVectors; ++i) add(i * N, Whole{});
        }
        parts[lane + h] = part;
      }
      lane = (lane + pitch) % N;
      if (lane == 0 || entry + 1 == entries) *total++ = M::totals(parts);
    }
  }

  // Whether two neighbouring heads fill a vector.
  static GRADOPS_INLINE bool packs_heads(const Block& block, const Features<T>& x) {
    return x.width == N / 2 && block.heads % 2 == 0 && x.row.head == N / 2 && x.col.head == N / 2 &&
           (!Policy::kHasAtt || x.att.head == N / 2);
  }

  static __attribute__((noinline)) void reduce_packed(const Block& block, const Features<T>& given,
                                                      const Source<T>& given_ahead, Pairs& totals) {
    const Features<T> x = given;
    const Source<T> ahead = given_ahead;
    const int entries = block.entries, vectors = block.heads / 2, pitch = block.pitch / 2;
    V parts[N / 2];
    for (V& part : parts) part = M::splat(kUnused);
    V* total = totals.of;
    for (int entry = 0, first = 0; entry < entries; ++entry) {
      const Head head = head_of(x, entry, 0);
      const T* later = ahead.at(entry + kEntriesAhead);
      for (int i = 0; i < vectors; ++i) {
        prefetch(later + i * N);
        const ScoreTerm<V> term = head.template term<false>(i * N, Whole{});
        parts[first + i] = term.left * term.right;
      }
      first = (first + pitch) % (N / 2);
      if (first != 0 && entry + 1 < entries) continue;
      *total++ = M::permute(M::template totals<N / 2>(parts),
                            [](size_t lane) { return lane / 2 + lane % 2 * (N / 2); });
    }
  }

  template <Of kOf>
  static GRADOPS_INLINE V derivative(const ScoreTerm<V>& term) {
    return kOf == Of::kRow ? term.by_row : kOf == Of::kCol ? term.by_col : term.by_att;
  }

  struct Run {
    int begin, end;
    bool adds;
  };

  template <Of kOf, bool kPrefetches>
  static GRADOPS_INLINE void sum_packed(const Block& block, const Features<T>& given,
                                        const Pairs& weights, A* sums, Run run) {
    const Features<T> x = given;
    const int heads = block.heads, pitch = block.pitch;
    for (int h = 0; h < heads; h += 2, sums += N) {
      V sum{};
      const A* weight = weights.numbers() + run.begin * pitch + h;
      for (int entry = run.begin; entry < run.end; ++entry, weight += pitch) {
        if (kPrefetches) prefetch(head_of(x, entry + kEntriesAhead, h).col);
        const V both = M::first_lanes(N / 2) ? M::splat(weight[0]) : M::splat(weight[1]);
        sum += both * derivative<kOf>(head_of(x, entry, h).template term<false>(0, Whole{}));
      }
      store<N>(sums, run.adds ? load<N>(sums) + sum : sum);
    }
  }

  template <Of kOf, bool kPrefetches, int kVectors, bool kEdge, class Count>
  static GRADOPS_INLINE void sum_as(const Block& block, const Features<T>& given,
                                    const Pairs& weights, A* sums, Run run, int64_t at,
                                    Count count) {
    const Features<T> x = given;
    const int heads = block.heads, pitch = block.pitch;
    for (int h = 0; h < heads; ++h) {
      V sum[kVectors] = {};
      const A* weight = weights.numbers() + run.begin * pitch + h;
      for (int entry = run.begin; entry < run.end; ++entry, weight += pitch) {
        const Head head = head_of(x, entry, h);
        if (kPrefetches) prefetch_vectors<kVectors>(head_of(x, entry + kEntriesAhead, h).col + at);
        for (int i = 0; i < kVectors; ++i)
          sum[i] += *weight * derivative<kOf>(head.template term<kEdge>(at + i * N, count));
      }
      A* to = sums + h * x.width + at;
      for (int i = 0; i < kVectors; ++i)
        store<N>(to + i * N, run.adds ? load<N>(to + i * N, count) + sum[i] : sum[i], count);
    }
  }
};

// sums[head] = Σ weights[pair] * (features + edge)
template <bool kPrefetches, class T>
GRADOPS_INLINE void sum_weighted(const HeadBlock<Acc<T>>& block, const Source<T>& features,
                                 const Source<T>& edge, int64_t width,
                                 const typename HeadBlock<Acc<T>>::Pairs& weights, Acc<T>* sums,
                                 bool adds = false) {
  FeatureLoops<T, DotScore>::template sum<Of::kRow, kPrefetches>(
      block, {features, features, edge, {}, width, 0}, weights, sums, adds);
}

}  // namespace gradops::cpu::GRADOPS_ISA
