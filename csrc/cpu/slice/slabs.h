// Reduce and map for one slab, with the lanes along a single slice or across neighbouring ones.
#pragma once

#include "core/slice/partial.h"
#include "cpu/common/access.h"
#include "cpu/common/kernels.h"

namespace gradops::cpu::GRADOPS_ISA {

// The [rows, columns] part of a box at one outer index. Each column is a slice.
template <class T>
struct Slab {
  const T *a, *b;
  T* result;
  const Acc<T>* slice_input;
  Acc<T>* slice_output;
  int64_t a_row, b_row, result_row;
  FormulaOptions options;

  static GRADOPS_INLINE Slab of(const Box& box, int64_t slab) {
    // Without a second input, `b` is never used; this keeps its arithmetic off a null pointer.
    const BoxOperand& b = box.b.data != nullptr ? box.b : box.a;
    return {static_cast<const T*>(box.a.data) + slab * box.a.slab,
            static_cast<const T*>(b.data) + slab * b.slab,
            static_cast<T*>(box.result.data) + slab * box.result.slab,
            static_cast<const Acc<T>*>(box.per_slice[0].data) + slab * box.per_slice[0].slab,
            static_cast<Acc<T>*>(box.per_slice[0].data) + slab * box.per_slice[0].slab,
            box.a.row,
            b.row,
            box.result.row,
            box.options};
  }

  GRADOPS_INLINE Slab from_row(int64_t row) const {
    return {a + row * a_row, b + row * b_row, result + row * result_row,
            slice_input,     slice_output,    a_row,
            b_row,           result_row,      options};
  }
};

// What Along and Across share: a formula applied to one vector at given offsets.
template <class F, class T>
struct Steps {
  using M = typename F::Math;
  using V = typename F::Value;
  using State = Partial<F>;
  using Factors = typename F::Factors;
  static constexpr int N = M::kLanes;

  struct Inputs {
    V a, b;
  };

  template <class Count>
  static GRADOPS_INLINE Inputs read(const T* a, const T* b, Count count) {
    return {load<N>(a, count), F::kInputs == 2 ? load<N>(b, count) : V{}};
  }

  static GRADOPS_INLINE void prefetch_inputs(const T* a, const T* b) {
    prefetch(a);
    if constexpr (F::kInputs == 2) prefetch(b);
  }

  template <class Count>
  static GRADOPS_INLINE void write(T* result, Inputs x, Factors factors, Count count) {
    store<N>(result, F::map(x.a, x.b, factors), count);
  }

  // For terms that were taken against the final reference.
  template <class Count>
  static GRADOPS_INLINE void write_from_terms(T* result, Inputs x, V terms, Factors factors,
                                              Count count) {
    if constexpr (F::kMapScalesTerm) {
      store<N>(result, terms * factors.inverse_sum, count);
    } else {
      write(result, x, factors, count);
    }
  }
};

// One contiguous slice. A state that leaves these functions is the same in every lane.
template <class F, class T>
struct Along : Steps<F, T> {
  using Base = Steps<F, T>;
  using Base::N;
  using typename Base::Inputs;
  using typename Base::M;
  using typename Base::State;
  using typename Base::V;

  static GRADOPS_INLINE State start(const Slab<T>& slab) {
    if constexpr (F::kReadsSliceInput) {
      return State::empty(F::reference_of(M::splat(*slab.slice_input), slab.options));
    }
    return State::empty();
  }

  // A slice that fits one vector never leaves the registers, and takes no branch.
  template <class Count>
  static GRADOPS_INLINE void run_short(const Slab<T>& slab, Count count) {
    const Inputs x = Base::read(slab.a, slab.b, count);
    State state = start(slab);
    if constexpr (State::kTracksMax)
      state.reference = fold_max(max_with(state.reference, x, count));
    const V terms = term(state.reference, x, count);
    state.sum = fold_sum(terms);
    const auto factors = state.finish(slab.options);
    Base::write_from_terms(slab.result, x, terms, factors, count);
    if constexpr (F::kWritesSliceOutput) *slab.slice_output = factors.slice_output[0];
  }

  template <bool kMapFollows>
  static GRADOPS_INLINE State reduce(const Slab<T>& slab, int64_t length) {
    // Short enough to stay in L1 between the two sweeps, and to keep rounding errors small.
    constexpr int64_t kPiece = 2048;
    State state = start(slab);
    for (int64_t done = 0; done < length; done += kPiece) {
      const T *a = slab.a + done, *b = slab.b + done;
      const int64_t size = smaller(kPiece, length - done);
      if constexpr (State::kTracksMax) {
        const V top = fold_max(sweep(
            a, b, size, state.reference,
            [](V so_far, Inputs x, int64_t, auto count) { return max_with(so_far, x, count); },
            [](V x, V y) { return M::max(x, y); }));
        if (done == 0) {
          state.reference = top;
        } else {
          state.raise_max(top);
        }
      }
      const V reference = state.reference;
      state.sum += sweep(
          a, b, size, M::splat(0),
          [&](V so_far, Inputs x, int64_t at, auto count) {
            Base::prefetch_inputs(a + at + kAhead<T>, b + at + kAhead<T>);
            if constexpr (kMapFollows) prefetch_for_writing(slab.result + done + at + kAhead<T>);
            return so_far + term(reference, x, count);
          },
          [](V x, V y) { return x + y; });
    }
    state.sum = fold_sum(state.sum);
    return state;
  }

  template <bool kLong>
  static GRADOPS_INLINE void map(const Slab<T>& slab, int64_t length, State total) {
    const auto factors = total.finish(slab.options);
    for_each_vector<N>(length, [&](int64_t at, auto count) {
      // The inputs of a long slice have left L2 again by now.
      if constexpr (kLong) {
        prefetch_for_writing(slab.result + at + kAhead<T>);
        Base::prefetch_inputs(slab.a + at + kAhead<T> / 2, slab.b + at + kAhead<T> / 2);
      }
      Base::write(slab.result + at, Base::read(slab.a + at, slab.b + at, count), factors, count);
    });
    if constexpr (F::kWritesSliceOutput) {
      if (slab.slice_output != nullptr) *slab.slice_output = factors.slice_output[0];
    }
  }

  template <bool kLong>
  static GRADOPS_INLINE void run_inline(const Slab<T>& slab, int64_t length) {
    map<kLong>(slab, length, reduce<!kLong>(slab, length));
  }

  template <bool kLong>
  static void run(Slab<T> slab, int64_t length) {
    run_inline<kLong>(slab, length);
  }

 private:
  static GRADOPS_INLINE V within(V x, V, Whole) { return x; }
  static GRADOPS_INLINE V within(V x, V otherwise, int count) {
    return M::first_lanes(count) ? x : otherwise;
  }
  template <class Count>
  static GRADOPS_INLINE V max_with(V so_far, Inputs x, Count count) {
    return M::max(so_far, within(F::magnitude(x.a, x.b), so_far, count));
  }
  template <class Count>
  static GRADOPS_INLINE V term(V reference, Inputs x, Count count) {
    return within(F::term(x.a, x.b, reference), M::splat(0), count);
  }
  static GRADOPS_INLINE V fold_max(V x) {
    return M::fold(x, [](V a, V b) { return M::max(a, b); });
  }
  static GRADOPS_INLINE V fold_sum(V x) {
    return M::fold(x, [](V a, V b) { return a + b; });
  }

  // Two accumulators, so that a step need not wait for the result of the one before.
  template <class Step, class Join>
  static GRADOPS_INLINE V sweep(const T* a, const T* b, int64_t length, V initial, Step step,
                                Join join) {
    V even = initial, odd = initial;
    for_each_vector<N>(length, [&](int64_t at, auto count) {
      even = std::exchange(odd, step(even, Base::read(a + at, b + at, count), at, count));
    });
    return join(even, odd);
  }
};

// Neighbouring slices, one in each lane. Rows are read from left to right.
template <class F, class T>
struct Across : Steps<F, T> {
  using Base = Steps<F, T>;
  using Base::N;
  using typename Base::Factors;
  using typename Base::State;
  using typename Base::V;

  // Slices of one vector's width, which need no array of states.
  template <class Count>
  static GRADOPS_INLINE void run_narrow(const Slab<T>& slab, int64_t rows, Count count) {
    const Factors factors =
        finish(slab, reduce_rows(start(slab, 0, count).reference, slab, rows, 0, count), 0, count);
    for (int64_t row = 0; row < rows; ++row) {
      const Slab<T> here = slab.from_row(row);
      Base::write(here.result, Base::read(here.a, here.b, count), factors, count);
    }
  }

  // `states` has one for each vector of columns.
  static void reduce(Slab<T> slab, int64_t rows, int64_t columns, State* states) {
    if (columns <= N) return reduce_in_steps<32>(slab, rows, columns, states);
    // One row at a time suits the prefetcher best, but a running maximum rescales at every step.
    reduce_in_steps<State::kTracksMax ? 4 : 1>(slab, rows, columns, states);
  }

  template <bool kCached>
  static void map(Slab<T> slab, int64_t rows, int64_t columns, const State* totals) {
    Factors factors[kMostColumns / N];
    for_each_vector<N>(columns, [&](int64_t column, auto count) {
      factors[column / N] = finish(slab, totals[column / N], column, count);
    });
    const int64_t ahead = ceil_div(kAhead<T>, columns);
    const auto map_at = [&](int64_t row, int64_t at, Factors own, auto count) {
      const Slab<T> here = slab.from_row(row), later = slab.from_row(row + ahead);
      if constexpr (!kCached) prefetch(later.a + at);
      if constexpr (F::kInputs == 2 && !(kCached && F::kReducesSecond)) prefetch(later.b + at);
      prefetch_for_writing(later.result + at);
      Base::write(here.result + at, Base::read(here.a + at, here.b + at, count), own, count);
    };
    if (columns <= N) {
      return for_each_vector<N>(columns, [&](int64_t, auto count) {
        for (int64_t row = 0; row < rows; ++row) map_at(row, 0, factors[0], count);
      });
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Factors* own = factors;
      for_each_vector<N>(columns, [&](int64_t at, auto count) { map_at(row, at, *own++, count); });
    }
  }

  static void run(Slab<T> slab, int64_t rows, int64_t columns) {
    State states[kMostColumns / N];
    reduce(slab, rows, columns, states);
    map<true>(slab, rows, columns, states);
  }

 private:
  // A second input that only the map needs is prefetched during the map instead.
  static GRADOPS_INLINE void prefetch_row(const Slab<T>& slab, int64_t row, int64_t column) {
    prefetch(slab.a + row * slab.a_row + column);
    if constexpr (F::kReducesSecond) prefetch(slab.b + row * slab.b_row + column);
  }

  // Sums are grouped by step and by piece, to keep the rounding error of long slices small.
  template <int kStepRows>
  static GRADOPS_INLINE void reduce_in_steps(const Slab<T>& slab, int64_t rows, int64_t columns,
                                             State* states) {
    constexpr int64_t kPiece = larger(32 * kStepRows, 128);
    const int64_t ahead = larger(kStepRows, kAhead<T> / columns);
    State recent[kMostColumns / N];
    for (int64_t top = 0; top < rows; top += kPiece) {
      State* const into = top == 0 ? states : recent;
      for_each_vector<N>(columns,
                         [&](int64_t at, auto count) { into[at / N] = start(slab, at, count); });
      const auto add_step = [&](int64_t row, auto height) {
        const Slab<T> here = slab.from_row(row), later = slab.from_row(row + ahead);
        State* own = into;
        for_each_vector<N>(columns, [&](int64_t at, auto count) {
          for (int64_t r = 0; r < height; ++r) prefetch_row(later, r, at);
          // The step starts from the maximum so far, so only the earlier sum needs rescaling.
          const State step = reduce_rows(own->reference, here, height, at, count);
          if constexpr (State::kTracksMax) own->raise_max(step.reference);
          own++->sum += step.sum;
        });
      };
      int64_t row = top;
      const int64_t end = smaller(top + kPiece, rows);
      for (; row + kStepRows <= end; row += kStepRows)
        add_step(row, std::integral_constant<int, kStepRows>{});
      if (row < end) add_step(row, end - row);
      for (int64_t i = 0; top > 0 && i < ceil_div(columns, N); ++i) states[i].merge(recent[i]);
    }
  }

  template <class Count>
  static GRADOPS_INLINE State start(const Slab<T>& slab, int64_t column, Count count) {
    if constexpr (F::kReadsSliceInput)
      return State::empty(F::reference_of(load<N>(slab.slice_input + column, count), slab.options));
    return State::empty();
  }

  template <class Count>
  static GRADOPS_INLINE State reduce_rows(V reference, const Slab<T>& slab, int64_t rows,
                                          int64_t column, Count count) {
    const auto read = [&](int64_t row) {
      return Base::read(slab.a + row * slab.a_row + column, slab.b + row * slab.b_row + column,
                        count);
    };
    State state{reference, V{}};
    for (int64_t row = 0; State::kTracksMax && row < rows; ++row) {
      const auto x = read(row);
      state.preview(x.a, x.b);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const auto x = read(row);
      state.add(x.a, x.b);
    }
    return state;
  }

  template <class Count>
  static GRADOPS_INLINE Factors finish(const Slab<T>& slab, State total, int64_t column,
                                       Count count) {
    const Factors factors = total.finish(slab.options);
    if constexpr (F::kWritesSliceOutput) {
      if (slab.slice_output != nullptr)
        store<N>(slab.slice_output + column, factors.slice_output, count);
    }
    return factors;
  }
};

}  // namespace gradops::cpu::GRADOPS_ISA
