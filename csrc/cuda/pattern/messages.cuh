// The kernels of aggregation: forward by rows, and backward by columns.
#pragma once

#include "cuda/pattern/message_team.cuh"
#include "cuda/pattern/task_merge.cuh"

namespace gradops::cuda {

// A `Partial` for each channel of a lane, in the form in which the pieces of a line are merged.
template <class Variant, class Partial>
struct ChannelSums {
  using A = Acc<typename Variant::Element>;
  static constexpr int E = Variant::kChannels, kNumbers = sizeof(Partial) / sizeof(A);
  static constexpr int kQuad = kPackSize<A>, kQuads = E * kNumbers / kQuad;

  A of[E * kNumbers];

  __device__ __forceinline__ ChannelSums() { GRADOPS_EACH(i, E) set(i, Partial{}); }

  __device__ __forceinline__ void set(int i, const Partial& partial) {
    memcpy(of + i * kNumbers, &partial, sizeof(Partial));
  }
  __device__ __forceinline__ Partial get(int i) const {
    Partial partial;
    memcpy(static_cast<void*>(&partial), of + i * kNumbers, sizeof(Partial));
    return partial;
  }
  template <class Change>
  __device__ __forceinline__ void update(int i, Change change) {
    Partial partial = get(i);
    change(partial);
    set(i, partial);
  }
  __device__ __forceinline__ void merge(const ChannelSums& other, const A (&t)[E]) {
    GRADOPS_EACH(i, E) update(i, [&](Partial& own) { own.merge(other.get(i), t[i]); });
  }
};

template <class Variant>
using RowStates = ChannelSums<Variant, typename Variant::State>;

template <class Variant>
__global__ void __launch_bounds__(kTaskThreads)
    aggregate_kernel(const __grid_constant__ MessageLaunch<AggregateView> launch) {
  using T = typename Variant::Element;
  using A = Acc<T>;
  using State = typename Variant::State;
  using Team = MessageTeam<Variant, AggregateView>;
  using Entry = typename Team::Entry;
  constexpr int E = Variant::kChannels;
  struct Loaded {
    typename Team::template Stored<T> x;
    typename EntryOperands<Variant, AggregateView>::Loaded own;
  };

  const AggregateView& view = launch.view;
  const Team team(launch);
  if (!team.exists) return;
  A t[E];
  team.load_t(t);
  RowStates<Variant> states;
  const auto x = team.template rows<T>(view.messages.x);
  const EntryOperands<Variant, AggregateView> operands(team);
  team.for_each_entry(
      [&](const Entry& entry) {
        return Loaded{team.load(x, entry.partner), operands.load(entry.position)};
      },
      [&](const Entry& entry, const Loaded& loaded) {
        A inputs[E];
        GRADOPS_EACH(i, E) {
          inputs[i] = operands.input(loaded.own, loaded.x[i], i);
          const A message = operands.weight(loaded.own, i) * operands.activate(inputs[i]);
          states.update(i, [&](State& state) { state.add(message, t[i]); });
        }
        if (!Variant::kPlain && State::kKind == Reduction::kSum && view.signs.data != nullptr)
          team.store_signs(entry.position, inputs);
      });
  if (!complete_line(team, states, t)) return;

  const RowStatistics& statistics = view.statistics;
  A results[E];
  GRADOPS_EACH(i, E) results[i] = states.get(i).result(t[i]);
  if constexpr (State::kKind != Reduction::kSum) {
    A references[E], totals[E];
    GRADOPS_EACH(i, E) {
      references[i] = states.get(i).reference;
      totals[i] = states.get(i).divisor();
    }
    team.template store_line<A>(statistics.reference, references);
    team.template store_line<A>(statistics.total, totals);
    if (State::kKind == Reduction::kSoftmax) team.template store_line<A>(statistics.mean, results);
  } else if (statistics.inverse_count.data != nullptr) {
    const IndexArray& offsets = launch.lines.offsets;
    const int64_t entries =
        team.is_piece() ? offsets[team.line + 1] - offsets[team.line] : team.entries;
    const auto divisor = static_cast<A>(larger(entries, 1));
    GRADOPS_EACH(i, E) results[i] /= divisor;
    if (team.channel == 0)
      *team.template rows<A>(statistics.inverse_count, 0)[team.line] = 1 / divisor;
  }
  team.template store_line<T>(view.out, results);
}

// The gradients of `x` and, for a softmax, of `t`.
template <class A, int kCount>
struct LineGrads {
  A of[kCount] = {};

  __device__ __forceinline__ void merge(const LineGrads& other, A /*t*/) {
    GRADOPS_EACH(k, kCount) of[k] += other.of[k];
  }
};

template <class Variant>
using LineSums =
    ChannelSums<Variant, LineGrads<Acc<typename Variant::Element>,
                                   Variant::State::kKind == Reduction::kSoftmax ? 2 : 1>>;

template <class Variant>
__global__ void __launch_bounds__(kTaskThreads)
    aggregate_grad_kernel(const __grid_constant__ MessageLaunch<AggregateGradView> launch) {
  using T = typename Variant::Element;
  using A = Acc<T>;
  using State = typename Variant::State;
  using Team = MessageTeam<Variant, AggregateGradView>;
  using Entry = typename Team::Entry;
  constexpr int E = Variant::kChannels;
  constexpr bool kPlain = Variant::kPlain, kIsSum = State::kKind == Reduction::kSum,
                 kIsSoftmax = State::kKind == Reduction::kSoftmax;
  using Share = std::conditional_t<kIsSum, T, A>;
  struct Loaded {
    typename Team::template Stored<Share> share;
    typename Team::template Stored<A> reference, mean;
    A inverse_count;
    unsigned signs;
    typename EntryOperands<Variant, AggregateGradView>::Loaded own;
  };

  const AggregateGradView& view = launch.view;
  const RowStatistics& statistics = view.statistics;
  const Team team(launch);
  if (!team.exists) return;
  A t[E];
  team.load_t(t);
  typename Team::template Stored<T> x = {};
  if (!(kPlain && kIsSum)) x = team.load(team.template rows<T>(view.messages.x), team.line);
  const bool has_signs = !kPlain && kIsSum && view.signs.data != nullptr;
  LineSums<Variant> sums;
  const EntryOperands<Variant, AggregateGradView> operands(team);
  const auto shares = team.template rows<Share>(view.share);
  const auto references = team.template rows<A>(statistics.reference),
             means = team.template rows<A>(statistics.mean),
             inverse_counts = team.template factors<A>(statistics.inverse_count);
  const auto edge_grads = team.template rows<T>(view.edge_grad);

  const auto fetch = [&](const Entry& entry) {
    const auto row = !kPlain && view.walks_rows ? team.line : entry.partner;
    Loaded loaded{team.load(shares, row), {}, {}, 1, 0, operands.load(entry.position)};
    if (!kIsSum) loaded.reference = team.load(references, row);
    if (kIsSoftmax) loaded.mean = team.load(means, row);
    if (kIsSum) loaded.inverse_count = inverse_counts.scalar(row);
    if (has_signs) loaded.signs = team.load_signs(entry.position);
    return loaded;
  };
  team.for_each_entry(fetch, [&](const Entry& entry, const Loaded& loaded) {
    A input_grads[E], weight_grads[E], weight_sum = 0;
    GRADOPS_EACH(i, E) {
      const A input = operands.input(loaded.own, x[i], i), activated = operands.activate(input),
              weight = operands.weight(loaded.own, i);
      const MessageSlopes<A> slopes = State::slopes(
          kIsSum ? loaded.share[i] * loaded.inverse_count : loaded.share[i], weight * activated,
          {loaded.reference[i], loaded.mean[i]}, t[i], view.holds_softmax_constant);
      const bool is_shut =
          has_signs ? (loaded.signs >> i & 1) == 0 : !kPlain && view.messages.relu && input <= 0;
      input_grads[i] = is_shut ? 0 : slopes.by_message * weight;
      weight_grads[i] = slopes.by_message * activated;
      if (i < team.held) weight_sum += weight_grads[i];
      sums.update(i, [&](auto& grads) {
        grads.of[0] += input_grads[i];
        if constexpr (kIsSoftmax) grads.of[1] += slopes.by_t;
      });
    }
    if constexpr (!kPlain) {
      team.store(edge_grads, entry.position, input_grads);
      if (view.channel_weights_grad.data != nullptr)
        team.store(team.template rows<T>(view.channel_weights_grad), entry.position, weight_grads);
      if (view.weight_sums.data == nullptr) return;
      for (int distance = 1; distance < team.lanes; distance *= 2)
        weight_sum += __shfl_xor_sync(team.mask(), weight_sum, distance);
      if (team.lane == 0)
        *team.template rows<A>(view.weight_sums, team.head)[entry.position] = weight_sum;
    }
  });

  if (view.x_grad.data == nullptr && view.t_grad.data == nullptr) return;
  if (!complete_line(team, sums, t)) return;
  A grads[E];
  GRADOPS_EACH(i, E) grads[i] = sums.get(i).of[0];
  team.template store_line<T>(view.x_grad, grads);
  if constexpr (kIsSoftmax) {
    GRADOPS_EACH(i, E) grads[i] = sums.get(i).of[1];
    team.template store_line<A>(view.t_grad, grads);
  }
}

}  // namespace gradops::cuda
