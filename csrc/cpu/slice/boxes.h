// The FormulaKernels of one formula and element type.
#pragma once

#include "cpu/segment/short_groups.h"
#include "cpu/slice/partials.h"

namespace gradops::cpu::GRADOPS_ISA {

template <class F, int N>
struct WithLanes;
template <template <class> class Of, class M, int N>
struct WithLanes<Of<M>, N> {
  using Type = Of<Math<typename M::Scalar, N>>;
};

template <class F, class T>
class BoxKernels {
  using A = Acc<T>;
  using State = Partial<F>;
  static constexpr int N = F::Math::kLanes;
  // Most groups of a graph, and most head counts, fit 8 lanes; wider vectors only slow them down.
  static constexpr int kFew = N < 8 ? N : 8;
  using Few = typename WithLanes<F, kFew>::Type;
  // Up to this many rows, a plain running sum is accurate enough.
  static constexpr int64_t kShortRows = 32;
  static constexpr int64_t kMostUnrolledRows = int64_t{4} * N;
  // Fetching the result of a longer slice during the reduce would push its inputs out of L2.
  static constexpr int64_t kMostEarlyRows = 65536 / sizeof(T);

 public:
  static void whole(const Box& box) {
    if (box.columns == 1 && box.rows >= kFew && box.rows <= kMostUnrolledRows)
      return whole_unrolled(box);
    for_each_slab(box, box.slabs,
                  [box](int64_t i) { return std::make_pair(Slab<T>::of(box, i), box.rows); });
  }

  static void grouped(const Box& box, const int64_t* offsets, int64_t groups) {
    if constexpr (kPacksShortGroups<F>) {
      if (box.columns == 1) return ShortGroups<F, T>::run(Slab<T>::of(box, 0), offsets, groups);
    }
    for_each_slab(box, groups, [all = Slab<T>::of(box, 0), offsets](int64_t i) {
      return std::make_pair(all.from_row(offsets[i]), offsets[i + 1] - offsets[i]);
    });
  }

  static void reduce(const Box& box, void* partials) {
    State states[kMostColumns / N];
    if (box.columns == 1) {
      states[0] = Along<F, T>::template reduce<false>(Slab<T>::of(box, 0), box.rows);
    } else {
      Across<F, T>::reduce(Slab<T>::of(box, 0), box.rows, box.columns, states);
    }
    PartialSets<F>::save(states, partials, box.columns);
  }

  static void map(const Box& box, const void* totals) {
    const A* values = static_cast<const A*>(totals);
    if (box.columns == 1) {
      const State total{F::Math::splat(values[0]), F::Math::splat(values[1])};
      return Along<F, T>::template map<true>(Slab<T>::of(box, 0), box.rows, total);
    }
    State states[kMostColumns / N];
    for (int64_t at = 0; at < box.columns; at += N)
      states[at / N] = PartialSets<F>::restore(totals, at, box.columns);
    Across<F, T>::template map<false>(Slab<T>::of(box, 0), box.rows, box.columns, states);
  }

 private:
  // Slices of a few vectors, whose cost would otherwise be that of setting up their loops.
  static void whole_unrolled(const Box box) {
    const int64_t rows = smaller(larger(box.rows, 1), kMostUnrolledRows);  // tells the compiler
    for (int64_t i = 0; i < box.slabs; ++i) {
      const Slab<T> slab = Slab<T>::of(box, i);
      if (rows == kFew) {
        Along<Few, T>::run_short(slab, Whole{});
      } else if (N > kFew && rows <= N) {
        Along<F, T>::run_short(slab, static_cast<int>(rows));
      } else {
        Along<F, T>::template run_inline<false>(slab, rows);
      }
    }
  }

  // `slab_at(i)` gives a slab and its number of rows.
  template <class SlabAt>
  static GRADOPS_INLINE void for_each_slab(const Box& box, int64_t slabs, SlabAt slab_at) {
    const int64_t columns = box.columns;
    if (columns == 1) {
      for (int64_t i = 0; i < slabs; ++i) {
        const auto [slab, rows] = slab_at(i);
        if (__builtin_expect(rows <= kFew, 1)) {
          Along<Few, T>::run_short(slab, static_cast<int>(rows));
        } else if (rows <= kMostEarlyRows) {
          Along<F, T>::template run<false>(slab, rows);
        } else {
          Along<F, T>::template run<true>(slab, rows);
        }
      }
      return;
    }
    for (int64_t i = 0; i < slabs; ++i) {
      const auto [slab, rows] = slab_at(i);
      if (columns == kFew && rows <= kShortRows) {
        Across<Few, T>::run_narrow(slab, rows, Whole{});
      } else if (columns < kFew && rows <= kShortRows) {
        Across<Few, T>::run_narrow(slab, rows, static_cast<int>(columns));
      } else if (rows > 0) {
        Across<F, T>::run(slab, rows, columns);
      }
    }
  }
};

}  // namespace gradops::cpu::GRADOPS_ISA
