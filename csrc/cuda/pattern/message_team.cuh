// The threads that hold one section of the channels of one task of the aggregation kernels.
// Channels don't meet, so a section is walked as a head of attention is.
#pragma once

#include "core/pattern/messages.h"
#include "cuda/pattern/task_team.cuh"

namespace gradops::cuda {

// `View` is AggregateView or AggregateGradView.
template <class View>
struct MessageLaunch : TaskLaunch {
  View view;
  // Converting a double is slow.
  float narrow_shift = 0, narrow_t = 1;
};

// A kernel for the reduction `State`. kPlain: the view's `is_plain` holds. kGeneral: it takes any
// alignment and 64-bit indices, where the others move 16 bytes at a time.
template <class T, class Reducing, bool kIsPlain, bool kIsGeneral>
struct MessageVariant {
  using Element = T;
  using State = Reducing;
  using Index = std::conditional_t<kIsGeneral, uint64_t, uint32_t>;
  static constexpr bool kPlain = kIsPlain, kGeneral = kIsGeneral;
  static constexpr int kChannels = kGeneral ? kSignsPerByte : kPackSize<T>;  // of a lane
  // How many entries are loaded before any is used.
  static constexpr int kStep = kPlain ? 4 : sizeof(T) == 8 ? 1 : 2;
};

template <class Variant, class View>
class MessageTeam : public TaskTeam<typename Variant::Index, MessageLaunch<View>> {
  using T = typename Variant::Element;
  using A = Acc<T>;
  using Index = typename Variant::Index;
  static constexpr int E = Variant::kChannels, U = Variant::kStep;

 public:
  // A lane's channels as they are stored, because converting them at once would wait for the load.
  template <class S>
  struct Stored {
    static constexpr int N = Variant::kGeneral ? 1 : kPackSize<S>;
    Pack<S, N> packs[E / N];

    __device__ __forceinline__ A operator[](int i) const { return packs[i / N].get(i % N); }
  };

  struct Entry {
    bool exists;
    Index partner, position;  // `position` is in the caller's order
  };

  __device__ __forceinline__ explicit MessageTeam(const MessageLaunch<View>& launch)
      : TaskTeam<Index, MessageLaunch<View>>(launch, threadIdx.x),
        channel(((this->head << launch.lane_bits) + this->lane) * E),
        held(static_cast<int>(
            smaller(launch.view.messages.channels - static_cast<int64_t>(channel), E))) {}

  // Zeros for an operand that is null, and past the last channel.
  template <class S>
  __device__ __forceinline__ Stored<S> load(const HeadOperand& operand, Index index) const {
    constexpr int N = Stored<S>::N;
    Stored<S> stored = {};
    if (!Variant::kPlain && operand.data == nullptr) return stored;
    const S* first = at<S>(operand, index, channel);
    GRADOPS_EACH(k, E / N) {
      using Raw = Access<sizeof(S) * N>;
      if (k * N < held)
        stored.packs[k] = bit_cast<Pack<S, N>>(__ldg(reinterpret_cast<const Raw*>(first + k * N)));
    }
    return stored;
  }

  template <class S>
  __device__ __forceinline__ void store(const HeadOperand& operand, Index index,
                                        const A (&values)[E]) const {
    constexpr int N = Stored<S>::N;
    if (operand.data == nullptr) return;
    S* first = at<S>(operand, index, channel);
    GRADOPS_EACH(k, E / N) {
      A pack[N];
      GRADOPS_EACH(i, N) pack[i] = values[k * N + i];
      if (k * N < held) store_global_pack(first + k * N, Pack<S, N>::from(pack));
    }
  }

  template <class S>
  __device__ __forceinline__ S* at(const HeadOperand& operand, Index index, Index first = 0) const {
    S* const base = static_cast<S*>(operand.data) + (this->batch * operand.batch + first);
    return reinterpret_cast<S*>(advanced(reinterpret_cast<char*>(base), index,
                                         static_cast<Index>(operand.index * sizeof(S))));
  }

  __device__ __forceinline__ void store_signs(Index position, const A (&inputs)[E]) const {
    uint8_t* const bytes = this->launch.view.signs.at(this->batch, position, channel);
    GRADOPS_EACH(b, E / kSignsPerByte) {
      unsigned bits = 0;
      GRADOPS_EACH(i, kSignsPerByte) bits |= (inputs[b * kSignsPerByte + i] <= 0 ? 0U : 1U) << i;
      if (held > 0) bytes[b] = static_cast<uint8_t>(bits);
    }
  }

  // Bit i is that of the lane's channel i.
  __device__ __forceinline__ unsigned load_signs(Index position) const {
    const uint8_t* const bytes = this->launch.view.signs.at(this->batch, position, channel);
    unsigned bits = 0;
    GRADOPS_EACH(b, E / kSignsPerByte) {
      if (held > 0) bits |= unsigned{__ldg(bytes + b)} << b * kSignsPerByte;
    }
    return bits;
  }

  __device__ __forceinline__ void load_t(A (&t)[E]) const {
    const MessageLaunch<View>& launch = this->launch;
    const Messages& messages = launch.view.messages;
    GRADOPS_EACH(i, E) t[i] = sizeof(A) == 8 ? messages.constant_t : launch.narrow_t;
    if (Variant::State::kKind != Reduction::kSoftmax || messages.t.data == nullptr) return;
    const Stored<A> stored = load<A>(messages.t, 0);
    GRADOPS_EACH(i, E) t[i] = stored[i];
  }

  // Calls `use(entry, fetch(entry))` for the task's entries. An entry with an index out of range is
  // passed over, and then trips an assertion. Indices are read a step ahead, so they cost no wait.
  template <class Fetch, class Use>
  __device__ __forceinline__ void for_each_entry(Fetch fetch, Use use) const {
    const Lines& lines = this->launch.lines;
    Entry next[U];
    const auto read_indices = [&](int first) {
      GRADOPS_EACH(u, U) {
        const bool is_listed = first + u < this->entries;
        const Index place = this->begin + (first + u);
        next[u] = {is_listed, index_at(lines.partners, place, is_listed),
                   index_at(lines.order, place, is_listed)};
      }
    };
    bool valid = true;
    read_indices(0);
#pragma unroll 1
    for (int first = 0; first < this->entries; first += U) {
      Entry entries[U];
      GRADOPS_EACH(u, U) {
        entries[u] = next[u];
        entries[u].exists &= (next[u].partner < static_cast<Index>(lines.partner_count)) &
                             (next[u].position < static_cast<Index>(lines.entries));
        valid &= entries[u].exists == next[u].exists;
      }
      read_indices(first + U);
      decltype(fetch(entries[0])) fetched[U] = {};
      GRADOPS_EACH(u, U) {
        if (entries[u].exists) fetched[u] = fetch(entries[u]);
      }
      GRADOPS_EACH(u, U) {
        if (entries[u].exists) use(entries[u], fetched[u]);
      }
    }
    GRADOPS_DEVICE_ASSERT(valid, "index out of range");
  }

  const Index channel;  // the lane's first
  const int held;       // how many of its channels exist; 0 or less if none

 private:
  // A null array counts up. A negative index comes out too large to be in range.
  static __device__ __forceinline__ Index index_at(IndexArray array, Index place, bool is_listed) {
    if (!is_listed || array.data == nullptr) return place;
    if constexpr (Variant::kGeneral) return array[place];
    return __ldg(static_cast<const uint32_t*>(array.data) + place);
  }
};

// What one entry's message is made of, besides `x`.
template <class Variant, class View>
class EntryOperands {
  using T = typename Variant::Element;
  using A = Acc<T>;
  using Team = MessageTeam<Variant, View>;

 public:
  __device__ __forceinline__ void load(const Team& team, typename Variant::Index position) {
    const Messages& messages = team.launch.view.messages;
    if constexpr (!Variant::kPlain) {
      edge_ = team.template load<T>(messages.edge, position);
      if (messages.weights.width > 1) weights_ = team.template load<T>(messages.weights, position);
    }
    if (messages.weights.width == 1) weight_ = *team.template at<T>(messages.weights, position);
  }

  __device__ __forceinline__ A input(A x, int i) const {
    return Variant::kPlain ? x : x + edge_[i];
  }
  static __device__ __forceinline__ A activate(const Team& team, A input) {
    if constexpr (Variant::kPlain) return input;
    const Messages& messages = team.launch.view.messages;
    const A shift = sizeof(A) == 8 ? messages.shift : team.launch.narrow_shift;
    return (messages.relu && input <= 0 ? 0 : input) + shift;
  }
  __device__ __forceinline__ A weight(const Team& team, int i) const {
    const int64_t width = team.launch.view.messages.weights.width;
    return !Variant::kPlain && width > 1 ? weights_[i] : width == 1 ? widen(weight_) : 1;
  }

 private:
  typename Team::template Stored<T> edge_, weights_;
  T weight_;
};

}  // namespace gradops::cuda
