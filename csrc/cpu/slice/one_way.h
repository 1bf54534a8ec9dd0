// The FormulaKernels of a formula that only reduces or only maps.
#pragma once

#include <algorithm>

#include "core/slice/one_way_formulas.h"
#include "cpu/common/kernels.h"
#include "cpu/slice/partials.h"

namespace gradops::cpu::GRADOPS_ISA {

// Lanes run along the slice if a box has one column, and otherwise across neighbouring slices. What
// concerns whole slices is computed for a vector of them at a time in either case.
template <class F, class T>
class OneWayKernels {
  using A = Acc<T>;
  using M = typename F::Math;
  using V = typename F::Value;
  using State = Partial<F>;
  using Factors = typename F::Factors;
  static constexpr int N = M::kLanes, kValues = PartialSets<F>::kValues;

 public:
  static void whole(const Box& box) { grouped(box, nullptr, box.slabs); }

  // With offsets, the slabs are the groups of the box's rows.
  static void grouped(const Box& box, const int64_t* offsets, int64_t slabs) {
    if (box.columns > 1) {
      for (int64_t slab = 0; slab < slabs; ++slab) run_across(box, Rows(box, offsets, slab), slab);
      return;
    }
    for (int64_t first = 0; first < slabs; first += N) {
      const int count = static_cast<int>(smaller(N, slabs - first));
      run_along(box, offsets, Slices{box, first, 0, count, true});
    }
  }

  static void reduce(const Box& box, void* partials) {
    State states[kMostColumns / N];
    const Rows rows(box, nullptr, 0);
    if (box.columns == 1) {
      const Slices slice{box, 0, 0, 1, true};
      states[0] = reduce_along(box, rows, slice.positions()[0], in_every_lane(slice.prepare(), 0));
    } else {
      reduce_across(box, rows, 0, states);
    }
    PartialSets<F>::save(states, partials, box.columns);
  }

  static void conclude(const Box& box, const void* totals) {
    for_each_group_of_columns(box.columns, [&](int64_t column, int count) {
      Slices{box, 0, column, count, false}.conclude(
          PartialSets<F>::restore(totals, column, box.columns));
    });
  }

 private:
  struct Rows {
    const T *a, *b;
    T* result;
    int64_t count;

    GRADOPS_INLINE Rows(const Box& box, const int64_t* offsets, int64_t slab) {
      const auto start = [&](const BoxOperand& of) {
        return static_cast<T*>(of.data) + (offsets ? offsets[slab] * of.row : slab * of.slab);
      };
      a = start(box.a);
      b = F::kInputs == 2 ? start(box.b) : nullptr;
      result = F::kMaps ? start(box.result) : nullptr;
      count = offsets ? offsets[slab + 1] - offsets[slab] : box.rows;
    }
  };

  // Up to N slices, one in each lane: those of consecutive slabs if `by_slab`, or else of columns.
  struct Slices {
    const Box& box;
    int64_t slab, column;
    int count;
    bool by_slab;

    GRADOPS_INLINE A* address(const BoxOperand& of) const {
      return static_cast<A*>(of.data) + slab * of.slab + column;
    }
    V read(const BoxOperand& of) const {
      if (of.data == nullptr) return M::splat(1);
      if (!by_slab || of.slab == 1) return load<N>(address(of), count);
      V values{};
      for (int i = 0; i < count; ++i) values[i] = address(of)[i * of.slab];
      return values;
    }
    void write(const BoxOperand& of, V values) const {
      if (of.data == nullptr) return;
      if (!by_slab || of.slab == 1) return store<N>(address(of), values, count);
      for (int i = 0; i < count; ++i) address(of)[i * of.slab] = values[i];
    }

    GRADOPS_INLINE V positions() const { return F::kLabelled ? read(box.labels.positions) : V{}; }
    GRADOPS_INLINE Label<M> label() const {
      if constexpr (!F::kLabelled) return {V{} == V{}, V{}, V{}};
      return {positions() != A{BoxLabels::kIgnored}, read(box.labels.weights),
              M::splat(static_cast<A>(box.labels.weight_sum))};
    }
    Factors prepare() const {
      V inputs[F::kPerSlice] = {};
      for (int i = 0; i < F::kReadPerSlice; ++i) inputs[i] = read(box.per_slice[i]);
      if constexpr (F::kMaps) {
        return F::prepare(inputs, label(), box.options);
      } else {
        return F::prepare(inputs, box.options);
      }
    }
    void conclude(const State& total) const {
      V outputs[F::kPerSlice];
      F::conclude(total.reference, total.sum, total.side_sums(), label(), box.options, outputs);
      for (int i = F::kReadPerSlice; i < F::kPerSlice; ++i)
        write(box.per_slice[i], outputs[i - F::kReadPerSlice]);
    }
  };

  template <class Visitor>
  static GRADOPS_INLINE void for_each_group_of_columns(int64_t columns, Visitor visit) {
    for (int64_t at = 0; at < columns; at += N)
      visit(at, static_cast<int>(smaller(N, columns - at)));
  }

  static GRADOPS_INLINE Factors in_every_lane(Factors factors, int lane) {
    for (size_t i = 0; i < sizeof(factors) / sizeof(V); ++i)
      vectors_in<V>(factors)[i] = M::splat(vectors_in<V>(factors)[i][lane]);
    return factors;
  }

  static void run_along(const Box& box, const int64_t* offsets, const Slices& slices) {
    const V positions = slices.positions();
    const Factors factors = slices.prepare();
    if constexpr (F::kMaps) {
      for (int lane = 0; lane < slices.count; ++lane) {
        const Factors own = in_every_lane(factors, lane);
        const Rows rows(box, offsets, slices.slab + lane);
        for_each_along(box, rows, 0, rows.count, positions[lane],
                       [&rows, own](int64_t at, V x, auto of, auto count) {
                         prefetch_inputs(rows, at + kAhead<T>);
                         prefetch_for_writing(rows.result + at + kAhead<T>);
                         store<N>(rows.result + at, F::map(x, of, own), count);
                       });
      }
    } else {
      State all = State::empty();
      for (int lane = 0; lane < slices.count; ++lane) {
        State own = reduce_along(box, Rows(box, offsets, slices.slab + lane), positions[lane],
                                 in_every_lane(factors, lane));
        for (int i = 0; i < kValues; ++i)
          vectors_in<V>(all)[i] =
              M::lanes() == lane ? vectors_in<V>(own)[i] : vectors_in<V>(all)[i];
      }
      slices.conclude(all);
    }
  }

  static GRADOPS_INLINE void prefetch_inputs(const Rows& rows, int64_t at) {
    prefetch(rows.a + at);
    if constexpr (F::kInputs == 2) prefetch(rows.b + at);
  }

  template <class Visitor>
  static GRADOPS_INLINE void for_each_along(const Box& box, const Rows& rows, int64_t begin,
                                            int64_t size, A position, Visitor visit) {
    const T *a = rows.a, *b = rows.b;
    const A* weights = static_cast<const A*>(box.labels.class_weights);
    V to_label = position - static_cast<A>(begin) - __builtin_convertvector(M::lanes(), V);
    for_each_vector<N>(size, [&](int64_t at, auto count) {
      const V x = load<N>(a + begin + at, count);
      if constexpr (F::kLabelled) {
        const bool weighs = F::kWeighsClasses && weights != nullptr;
        visit(at, x,
              Class<M>{to_label == 0, weighs ? load<N>(weights + begin + at, count) : M::splat(1)},
              count);
        to_label -= N;
      } else if constexpr (F::kInputs == 2) {
        visit(at, x, load<N>(b + begin + at, count), count);
      } else {
        visit(at, x, V{}, count);
      }
    });
  }

  // The result is the same in every lane.
  static GRADOPS_INLINE State reduce_along(const Box& box, const Rows& rows, A position,
                                           const Factors factors) {
    // Short enough to stay in L1 between the two sweeps, and to keep rounding errors small.
    constexpr int64_t kPiece = 2048;
    State total = State::empty();
    for (int64_t done = 0; done < rows.count; done += kPiece) {
      const int64_t size = smaller(kPiece, rows.count - done);
      State piece = State::empty(), other = piece;
      for_each_along(box, rows, done, size, position, [&](int64_t, V x, auto of, auto count) {
        // Two maxima, so that a step need not wait for the one before.
        std::swap(piece.reference, other.reference);
        within(piece, count, [&](State& state) { state.preview(x, of, factors); });
      });
      piece.reference = largest(M::max(piece.reference, other.reference));
      if constexpr (State::kSecondMaximum) piece.sides[0] = largest(piece.sides[0]);
      piece.end_preview(factors);
      for_each_along(box, rows, done, size, position, [&](int64_t at, V x, auto of, auto count) {
        prefetch_inputs(rows, done + at + kPiece);
        within(piece, count, [&](State& state) { state.add(x, of, factors); });
      });
      if (done == 0) {
        total = piece;
      } else {
        total.merge(piece);
      }
    }
    total.sum = sum_of(total.sum);
    if constexpr (F::kSideSums > 0) {
      for (int i = State::kSecondMaximum; i < F::kSideSums; ++i)
        total.sides[i] = sum_of(total.sides[i]);
    }
    return total;
  }

  static GRADOPS_INLINE V largest(V lanes) {
    return M::fold(lanes, [](V a, V b) { return M::max(a, b); });
  }
  static GRADOPS_INLINE V sum_of(V lanes) {
    return M::fold(lanes, [](V a, V b) { return a + b; });
  }

  // Applies `step` to the first `count` lanes of `state`.
  template <class Count, class Step>
  static GRADOPS_INLINE void within(State& state, Count count, Step step) {
    State before = state;
    step(state);
    if constexpr (!std::is_same_v<Count, Whole>) {
      for (int i = 0; i < kValues; ++i)
        vectors_in<V>(state)[i] =
            M::first_lanes(count) ? vectors_in<V>(state)[i] : vectors_in<V>(before)[i];
    }
  }

  // The formula's second argument for the elements of `row` from column `at` on.
  template <class Count>
  static GRADOPS_INLINE auto element_across(const Box& box, const Rows& rows, V positions,
                                            int64_t row, int64_t at, Count count) {
    if constexpr (F::kLabelled) {
      const A* weights = static_cast<const A*>(box.labels.class_weights);
      return Class<M>{positions == static_cast<A>(row),
                      M::splat(F::kWeighsClasses && weights != nullptr ? weights[row] : 1)};
    } else if constexpr (F::kInputs == 2) {
      return load<N>(rows.b + row * box.b.row + at, count);
    } else {
      return V{};
    }
  }

  // What is known beforehand of each vector of a slab's columns.
  struct Columns {
    V positions[kMostColumns / N];
    Factors factors[kMostColumns / N];

    Columns(const Box& box, int64_t slab) {
      for_each_group_of_columns(box.columns, [&](int64_t column, int count) {
        const Slices slices{box, slab, column, count, false};
        positions[column / N] = slices.positions();
        factors[column / N] = slices.prepare();
      });
    }
  };

  static void run_across(const Box& box, const Rows& rows, int64_t slab) {
    if constexpr (F::kMaps) {
      const Columns columns(box, slab);
      for (int64_t row = 0; row < rows.count; ++row) {
        const T* a = rows.a + row * box.a.row;
        T* result = rows.result + row * box.result.row;
        for_each_vector<N>(box.columns, [&](int64_t at, auto count) {
          prefetch(a + box.a.row + at);
          prefetch_for_writing(result + box.result.row + at);
          const auto of = element_across(box, rows, columns.positions[at / N], row, at, count);
          store<N>(result + at, F::map(load<N>(a + at, count), of, columns.factors[at / N]), count);
        });
      }
    } else {
      State states[kMostColumns / N];
      reduce_across(box, rows, slab, states);
      for_each_group_of_columns(box.columns, [&](int64_t column, int count) {
        Slices{box, slab, column, count, false}.conclude(states[column / N]);
      });
    }
  }

  // Sums are grouped by step and by piece, to keep the rounding error of long slices small.
  static void reduce_across(const Box& box, const Rows& rows, int64_t slab, State* states) {
    constexpr int64_t kStepRows = 6, kPieceRows = 64 * kStepRows;
    const Columns columns(box, slab);
    State recent[kMostColumns / N];
    const int64_t vectors = ceil_div(box.columns, N);
    for (int64_t top = 0; top == 0 || top < rows.count; top += kPieceRows) {
      State* const into = top == 0 ? states : recent;
      std::fill_n(into, vectors, State::empty());
      for (int64_t first = top; first < smaller(top + kPieceRows, rows.count); first += kStepRows) {
        const int64_t end = smaller(first + kStepRows, rows.count);
        for_each_vector<N>(box.columns, [&](int64_t at, auto count) {
          const auto for_each_row = [&](auto visit) {
            for (int64_t row = first; row < end; ++row) {
              const T* a = rows.a + row * box.a.row + at;
              visit(a, load<N>(a, count),
                    element_across(box, rows, columns.positions[at / N], row, at, count));
            }
          };
          State step = into[at / N], raised = State::empty();
          const Factors& factors = columns.factors[at / N];
          for_each_row([&](const T*, V x, auto of) { raised.preview(x, of, factors); });
          raised.end_preview(factors);
          step.raise_to(raised);
          for_each_row([&](const T* a, V x, auto of) {
            prefetch(a + kStepRows * box.a.row);
            step.add(x, of, factors);
          });
          into[at / N] = step;
        });
      }
      for (int64_t i = 0; top > 0 && i < vectors; ++i) states[i].merge(recent[i]);
    }
  }
};

}  // namespace gradops::cpu::GRADOPS_ISA
