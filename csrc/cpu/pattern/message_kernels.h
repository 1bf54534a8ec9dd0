// Aggregation and its gradient over one piece.
#pragma once

#include "cpu/pattern/pairs.h"

namespace gradops::cpu::GRADOPS_ISA {

// A byte of signs must not span two vectors.
template <class T>
using MessageMath = Math<Acc<T>, larger(kLanesOf<T>, kSignsPerByte)>;

// `State` is one of core/pattern/reductions.h. A piece of a heavy line leaves a state for each
// vector of channels in the forward pass, and the two sums of `Sums` in the backward pass.
template <class T, class State>
class MessageKernels {
  using A = Acc<T>;
  using M = MessageMath<T>;
  using V = typename M::Value;
  static constexpr int N = M::kLanes;
  static constexpr bool kIsSum = State::kKind == Reduction::kSum,
                        kIsSoftmax = State::kKind == Reduction::kSoftmax;
  using Share = std::conditional_t<kIsSum, T, A>;

  struct Sums {
    V x_grad{}, t_grad{};
  };

 public:
  static constexpr MessageSteps<AggregateView> forward() {
    return {N, sizeof(State) / sizeof(A), reduce, merge_states, finish_row};
  }
  static constexpr MessageSteps<AggregateGradView> backward() {
    return {N, sizeof(Sums) / sizeof(A), differentiate, merge_sums, finish_line};
  }

 private:
  template <int kValue>
  using Int = std::integral_constant<int, kValue>;

  // The operands of a piece's messages.
  struct Operands {
    Source<T> x, edge, weights;
    bool by_channel, relu;
    A shift;

    Operands(const Messages& messages, const Piece& piece, By x_by)
        : x(source<T>(messages.x, piece, x_by)),
          edge(source<T>(messages.edge, piece, By::kEntry)),
          weights(source<T>(messages.weights, piece, By::kEntry)),
          by_channel(messages.weights.width > 1),
          relu(messages.relu),
          shift(static_cast<A>(messages.shift)) {}

    template <bool kPlain, class Count>
    GRADOPS_INLINE V input(int entry, int64_t at, Count count) const {
      if constexpr (kPlain) return load<N>(x.at(entry) + at, count);
      const V own = x.base != nullptr ? load<N>(x.at(entry) + at, count) : V{};
      return edge.base != nullptr ? own + load<N>(edge.at(entry) + at, count) : own;
    }
    template <bool kPlain>
    GRADOPS_INLINE V activate(V input) const {
      if constexpr (kPlain) return input;
      return (relu ? (input <= 0 ? V{} : input) : input) + shift;
    }
    template <bool kPlain, class Count>
    GRADOPS_INLINE V weight(int entry, int64_t at, Count count) const {
      if (!kPlain && by_channel) return load<N>(weights.at(entry) + at, count);
      return M::splat(weights.base != nullptr ? load_one(weights.at(entry)) : 1);
    }
  };

  template <class S>
  static GRADOPS_INLINE Source<S> source(const HeadOperand& operand, const Piece& piece, By by) {
    return HeadBlock<A>(piece, 0, 1, 1).template source<S>(operand, by);
  }
  template <class S>
  static GRADOPS_INLINE S* row_of(const HeadOperand& operand, int64_t batch, int64_t line) {
    return static_cast<S*>(operand.data) + (batch * operand.batch + line * operand.index);
  }
  template <class Count>
  static GRADOPS_INLINE V t_of(const Messages& messages, int64_t batch, int64_t at, Count count) {
    if (!kIsSoftmax || messages.t.data == nullptr) return M::splat(A(messages.constant_t));
    return load<N>(row_of<A>(messages.t, batch, 0) + at, count);
  }
  template <int kVectors, class S>
  static GRADOPS_INLINE void prefetch_later(const Source<S>& from, int entry, int64_t at) {
    for (int i = 0; i < kVectors * N; i += kCacheLine<S>)
      prefetch(from.at(entry + kEntriesAhead) + at + i);
  }

  // Copied out, because a piece's memory is aligned for scalars but not for vectors.
  template <class Partial>
  static GRADOPS_INLINE Partial partial_at(const void* partials, int64_t at) {
    Partial partial;
    std::memcpy(static_cast<void*>(&partial),
                static_cast<const char*>(partials) + at / N * sizeof(Partial), sizeof(Partial));
    return partial;
  }
  template <class Partial>
  static GRADOPS_INLINE void keep_partial(void* partials, int64_t at, const Partial& partial) {
    std::memcpy(static_cast<char*>(partials) + at / N * sizeof(Partial), &partial, sizeof(Partial));
  }

  static GRADOPS_INLINE typename M::Bits sign_bits() {
    const auto lanes = bit_cast<typename M::Bits>(M::lanes());
    return (typename M::Bits{} + 1) << (lanes % kSignsPerByte + lanes / kSignsPerByte * 8);
  }
  static GRADOPS_INLINE size_t sign_bytes(Whole) { return N / kSignsPerByte; }
  static GRADOPS_INLINE size_t sign_bytes(int count) { return ceil_div(count, kSignsPerByte); }

  // Calls `visit(vectors, plain, first channel, count)` for runs of channels that fit the
  // registers.
  template <class Visitor>
  static GRADOPS_INLINE void for_each_run(int64_t channels, bool is_plain, Visitor visit) {
    constexpr int kVectors = kIsSum ? 4 : 2;
    const auto runs = [&](auto plain) {
      int64_t at = 0;
      for (; at + kVectors * N <= channels; at += kVectors * N)
        visit(Int<kVectors>{}, plain, at, Whole{});
      for (; at < channels; at += N)
        visit(Int<1>{}, plain, at, static_cast<int>(smaller(channels - at, N)));
    };
    if constexpr (!kIsSoftmax) {
      if (is_plain) return runs(std::true_type{});
    }
    runs(std::false_type{});
  }

  static void reduce(const AggregateView& view, const Piece& piece) {
    const Messages& messages = view.messages;
    const Operands operands(messages, piece, By::kPartner);
    for_each_run(messages.channels, messages.is_plain(),
                 [&](auto vectors, auto plain, int64_t at, auto count) {
                   reduce_run<vectors(), plain()>(view, piece, operands, at, count);
                 });
  }

  template <int kVectors, bool kPlain, class Count>
  static GRADOPS_INLINE void reduce_run(const AggregateView& view, const Piece& piece,
                                        const Operands& in, int64_t first, Count count) {
    State states[kVectors];
    V t[kVectors];
    for (int i = 0; i < kVectors; ++i)
      t[i] = t_of(view.messages, piece.batch, first + i * N, count);
    for (int entry = 0, entries = piece.entries; entry < entries; ++entry) {
      prefetch_later<kVectors>(in.x, entry, first);
      if (!kPlain && in.edge.base != nullptr) prefetch_later<kVectors>(in.edge, entry, first);
      if (in.weights.base != nullptr) prefetch_later<1>(in.weights, entry, 0);
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        const int64_t at = first + i * N;
        const V input = in.template input<kPlain>(entry, at, count);
        if (kIsSum && !kPlain && view.signs.data != nullptr) {
          const auto bits = M::fold(M::from_bits(input <= 0 ? 0 : sign_bits()),
                                    [](V a, V b) { return M::from_bits(M::bits(a) | M::bits(b)); });
          const auto word = M::bits(bits)[0];
          std::memcpy(view.signs.at(piece.batch, piece.positions[entry], at), &word,
                      sign_bytes(count));
        }
        states[i].add(
            in.template weight<kPlain>(entry, at, count) * in.template activate<kPlain>(input),
            t[i]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      if (piece.whole) {
        write_row(view, piece.batch, piece.line, piece.entries, states[i], first + i * N, count);
      } else {
        keep_partial(piece.sums, first + i * N, states[i]);
      }
    }
  }

  template <class Count>
  static GRADOPS_INLINE void write_row(const AggregateView& view, int64_t batch, int64_t row,
                                       int64_t entries, const State& state, int64_t at,
                                       Count count) {
    const RowStatistics& statistics = view.statistics;
    const auto keep = [&](const HeadOperand& to, V x) {
      store<N>(row_of<A>(to, batch, row) + at, x, count);
    };
    V result = state.result(t_of(view.messages, batch, at, count));
    if constexpr (!kIsSum) {
      keep(statistics.reference, state.reference);
      keep(statistics.total, state.divisor());
      if constexpr (kIsSoftmax) keep(statistics.mean, result);
    } else if (statistics.inverse_count.data != nullptr) {
      const auto divisor = static_cast<A>(larger(entries, 1));
      result /= divisor;
      if (at == 0) *row_of<A>(statistics.inverse_count, batch, row) = 1 / divisor;
    }
    store<N>(row_of<T>(view.out, batch, row) + at, result, count);
  }

  static void merge_states(const AggregateView& view, int64_t batch, void* into, const void* from) {
    for_each_vector<N>(view.messages.channels, [&](int64_t at, auto count) {
      auto state = partial_at<State>(into, at);
      state.merge(partial_at<State>(from, at), t_of(view.messages, batch, at, count));
      keep_partial(into, at, state);
    });
  }

  static void finish_row(const AggregateView& view, int64_t batch, int64_t row,
                         const void* states) {
    const IndexArray& offsets = view.rows.lines.offsets;
    for_each_vector<N>(view.messages.channels, [&](int64_t at, auto count) {
      write_row(view, batch, row, offsets[row + 1] - offsets[row], partial_at<State>(states, at),
                at, count);
    });
  }

  // What the backward pass reads of each entry's row, and writes for the entry.
  struct GradOperands {
    Source<Share> share;
    Source<A> inverse_count, reference, mean;
    Source<T> edge_grad, weights_grad;
    V* weight_sums;  // one for each entry, or null

    GradOperands(const AggregateGradView& view, const Piece& piece, By by, V* weight_sums)
        : share(source<Share>(view.share, piece, by)),
          inverse_count(source<A>(view.statistics.inverse_count, piece, by)),
          reference(source<A>(view.statistics.reference, piece, by)),
          mean(source<A>(view.statistics.mean, piece, by)),
          edge_grad(source<T>(view.edge_grad, piece, By::kEntry)),
          weights_grad(source<T>(view.channel_weights_grad, piece, By::kEntry)),
          weight_sums(weight_sums) {}
  };

  static void differentiate(const AggregateGradView& view, const Piece& piece) {
    const bool sums_weights = view.weight_sums.data != nullptr;
    V weight_sums[kPieceEntries];
    for (int entry = 0; sums_weights && entry < piece.entries; ++entry) weight_sums[entry] = V{};
    const Operands in(view.messages, piece, By::kLine);
    const GradOperands grads(view, piece, view.walks_rows ? By::kLine : By::kPartner,
                             sums_weights ? weight_sums : nullptr);
    for_each_run(view.messages.channels, view.is_plain(),
                 [&](auto vectors, auto plain, int64_t at, auto count) {
                   differentiate_run<vectors(), plain()>(view, piece, in, grads, at, count);
                 });
    for (int entry = 0; sums_weights && entry < piece.entries; ++entry) {
      *row_of<A>(view.weight_sums, piece.batch, piece.positions[entry]) =
          M::fold(weight_sums[entry], [](V a, V b) { return a + b; })[0];
    }
  }

  template <int kVectors, bool kPlain, class Count>
  static GRADOPS_INLINE void differentiate_run(const AggregateGradView& view, const Piece& piece,
                                               const Operands& in, const GradOperands& grads,
                                               int64_t first, Count count) {
    Sums sums[kVectors];
    V t[kVectors];
    for (int i = 0; i < kVectors; ++i)
      t[i] = t_of(view.messages, piece.batch, first + i * N, count);
    for (int entry = 0, entries = piece.entries; entry < entries; ++entry) {
      prefetch_later<kVectors>(grads.share, entry, first);
      if (!kIsSum) prefetch_later<kVectors>(grads.reference, entry, first);
      if (kIsSoftmax) prefetch_later<kVectors>(grads.mean, entry, first);
      if (!kPlain && in.edge.base != nullptr) prefetch_later<kVectors>(in.edge, entry, first);
      if (in.weights.base != nullptr) prefetch_later<1>(in.weights, entry, 0);
      if (!kPlain && grads.edge_grad.base != nullptr)
        prefetch_later<kVectors>(grads.edge_grad, entry, first);
      const A scale = grads.inverse_count.base != nullptr ? *grads.inverse_count.at(entry) : 1;
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        const int64_t at = first + i * N;
        const V input = kIsSum && kPlain ? V{} : in.template input<kPlain>(entry, at, count);
        const V activated = in.template activate<kPlain>(input),
                weight = in.template weight<kPlain>(entry, at, count);
        const V share = load<N>(grads.share.at(entry) + at, count);
        const ReducedRow<V> row{kIsSum ? V{} : load<N>(grads.reference.at(entry) + at, count),
                                kIsSoftmax ? load<N>(grads.mean.at(entry) + at, count) : V{}};
        const MessageSlopes<V> slopes =
            State::slopes(kIsSum ? share * scale : share, weight * activated, row, t[i],
                          view.holds_softmax_constant);
        V input_grad = slopes.by_message * weight;
        if constexpr (!kPlain) {
          if (kIsSum && view.signs.data != nullptr) {
            typename M::Word word = 0;
            std::memcpy(&word, view.signs.at(piece.batch, piece.positions[entry], at),
                        sign_bytes(count));
            input_grad = (sign_bits() & word) != 0 ? input_grad : V{};
          } else if (in.relu) {
            input_grad = input <= 0 ? V{} : input_grad;
          }
          const V weight_grad = slopes.by_message * activated;
          if (grads.edge_grad.base != nullptr)
            store<N>(grads.edge_grad.at(entry) + at, input_grad, count);
          if (grads.weights_grad.base != nullptr)
            store<N>(grads.weights_grad.at(entry) + at, weight_grad, count);
          if (grads.weight_sums != nullptr)
            grads.weight_sums[entry] += existing(weight_grad, count);
        }
        sums[i].x_grad += input_grad;
        if (kIsSoftmax) sums[i].t_grad += slopes.by_t;
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      if (piece.whole) {
        write_line(view, piece.batch, piece.line, sums[i], first + i * N, count);
      } else {
        keep_partial(piece.sums, first + i * N, sums[i]);
      }
    }
  }

  static GRADOPS_INLINE V existing(V x, Whole) { return x; }
  static GRADOPS_INLINE V existing(V x, int count) { return M::first_lanes(count) ? x : V{}; }

  template <class Count>
  static GRADOPS_INLINE void write_line(const AggregateGradView& view, int64_t batch, int64_t line,
                                        const Sums& sums, int64_t at, Count count) {
    if (view.x_grad.data != nullptr)
      store<N>(row_of<T>(view.x_grad, batch, line) + at, sums.x_grad, count);
    if (kIsSoftmax && view.t_grad.data != nullptr)
      store<N>(row_of<A>(view.t_grad, batch, line) + at, sums.t_grad, count);
  }

  static void merge_sums(const AggregateGradView& view, int64_t /*batch*/, void* into,
                         const void* from) {
    for (int64_t at = 0; at < view.messages.channels; at += N) {
      const Sums a = partial_at<Sums>(into, at), b = partial_at<Sums>(from, at);
      keep_partial(into, at, Sums{a.x_grad + b.x_grad, a.t_grad + b.t_grad});
    }
  }

  static void finish_line(const AggregateGradView& view, int64_t batch, int64_t line,
                          const void* sums) {
    for_each_vector<N>(view.messages.channels, [&](int64_t at, auto count) {
      write_line(view, batch, line, partial_at<Sums>(sums, at), at, count);
    });
  }
};

}  // namespace gradops::cpu::GRADOPS_ISA
