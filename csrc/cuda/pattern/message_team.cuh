// The threads that hold one section of the channels of one task of the aggregation kernels.
// Channels are independent, so a section is walked as a head of attention is.
#pragma once

#include "core/pattern/messages.h"
#include "cuda/pattern/task_team.cuh"

namespace gradops::cuda {

template <class S>
static __device__ const S stored_one = 1;
template <>
__device__ const Float16 stored_one<Float16> = {0x3c00};
template <>
__device__ const BFloat16 stored_one<BFloat16> = {0x3f80};

// `View` is AggregateView or AggregateGradView.
template <class View>
struct MessageLaunch : TaskLaunch {
  View view;
  int section_bits = 0;  // each head of the operands has room for 2^section_bits sections
  // Copies in float, because converting a double is slow.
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

  // An operand at the lane's first channel, or at `first`. The kernels are bound by instructions,
  // and with this struct a loop needs a single multiply-add for each address.
  template <class S>
  struct Rows {
    char* base;
    Index stride;  // in bytes
    bool exists;

    __device__ __forceinline__ S* operator[](Index index) const {
      return reinterpret_cast<S*>(base + uint64_t{index} * stride);
    }
    __device__ __forceinline__ S scalar(Index index) const {
      return bit_cast<S>(__ldg(reinterpret_cast<const Access<sizeof(S)>*>((*this)[index])));
    }
  };

  __device__ __forceinline__ explicit MessageTeam(const MessageLaunch<View>& launch)
      : TaskTeam<Index, MessageLaunch<View>>(launch, threadIdx.x),
        operand_head(Variant::kPlain ? this->head >> launch.section_bits : 0),
        channel((((this->head - (operand_head << launch.section_bits)) << launch.lane_bits) +
                 this->lane) *
                E),
        held(static_cast<int>(
            smaller(launch.view.messages.channels - static_cast<int64_t>(channel), E))) {}

  template <class S>
  __device__ __forceinline__ Rows<S> rows(const HeadOperand& operand, Index first) const {
    S* const base = static_cast<S*>(operand.data) +
                    (this->batch * operand.batch + operand_head * operand.head + first);
    return {pinned(reinterpret_cast<char*>(base)), static_cast<Index>(operand.index * sizeof(S)),
            operand.data != nullptr};
  }
  // A lane past the last channel reads the first ones, and stores nothing.
  template <class S>
  __device__ __forceinline__ Rows<S> rows(const HeadOperand& operand) const {
    return rows<S>(operand, held > 0 ? channel : 0);
  }

  // For an operand with one channel. A null operand reads as ones, which is cheaper than a test for
  // each entry.
  template <class S>
  __device__ __forceinline__ Rows<S> factors(const HeadOperand& operand) const {
    Rows<S> found = rows<S>(operand, 0);
    if (!found.exists) found = {reinterpret_cast<char*>(const_cast<S*>(&stored_one<S>)), 0, false};
    found.base = pinned(found.base);
    if constexpr (!Variant::kGeneral) forget(found.stride);
    return found;
  }

  // Zeros for an operand that is null.
  template <class S>
  __device__ __forceinline__ Stored<S> load(const Rows<S>& rows, Index index) const {
    constexpr int N = Stored<S>::N;
    Stored<S> stored = {};
    if (!Variant::kPlain && !rows.exists) return stored;
    GRADOPS_EACH(k, E / N) {
      using Raw = Access<sizeof(S) * N>;
      if (!Variant::kGeneral || k < held)
        stored.packs[k] =
            bit_cast<Pack<S, N>>(__ldg(reinterpret_cast<const Raw*>(rows[index]) + k));
    }
    return stored;
  }

  template <class S>
  __device__ __forceinline__ void store(const Rows<S>& rows, Index index,
                                        const A (&values)[E]) const {
    constexpr int N = Stored<S>::N;
    if (!rows.exists) return;
    GRADOPS_EACH(k, E / N) {
      A pack[N];
      GRADOPS_EACH(i, N) pack[i] = values[k * N + i];
      if (k * N < held) store_global_pack(rows[index] + k * N, Pack<S, N>::from(pack));
    }
  }
  template <class S>
  __device__ __forceinline__ void store_line(const HeadOperand& operand,
                                             const A (&values)[E]) const {
    store(rows<S>(operand), this->line, values);
  }

  __device__ __forceinline__ void store_signs(Index position, const A (&inputs)[E]) const {
    uint8_t* const bytes = this->launch.view.signs.at(this->batch, position, channel);
    GRADOPS_EACH(b, E / kSignsPerByte) {
      unsigned bits = 0;
      GRADOPS_EACH(i, kSignsPerByte) bits |= (inputs[b * kSignsPerByte + i] <= 0 ? 0U : 1U) << i;
      if (held > 0) bytes[b] = static_cast<uint8_t>(bits);
    }
  }

  // Bit i is the ReLU's sign for the lane's channel i.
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
    const Stored<A> stored = load(rows<A>(messages.t), 0);
    GRADOPS_EACH(i, E) t[i] = stored[i];
  }

  // Calls `use(entry, fetch(entry))` for the task's entries. An entry with an index out of range is
  // passed over, and then trips an assertion. Indices are read a step ahead, so they cost no wait.
  template <class Fetch, class Use>
  __device__ __forceinline__ void for_each_entry(Fetch fetch, Use use) const {
    const Lines& lines = this->launch.lines;
    const Indices partners(*this, lines.partners), positions(*this, lines.order);
    Entry next[U];
    const auto read_indices = [&](int first) {
      GRADOPS_EACH(u, U) next[u] = {true, partners.at(first, u), positions.at(first, u)};
    };
    bool valid = this->entries == 0 || lines.partner_count > 0;
    read_indices(0);
#pragma unroll 1
    for (int first = 0, end = valid ? this->entries : 0; first < end; first += U) {
      Entry entries[U];
      GRADOPS_EACH(u, U) {
        const bool is_listed = u < this->entries - first;
        const bool is_inside = (next[u].partner < static_cast<Index>(lines.partner_count)) &
                               (next[u].position < static_cast<Index>(lines.entries));
        const bool exists = is_listed & is_inside;
        entries[u] = {exists, exists ? next[u].partner : 0, exists ? next[u].position : 0};
        valid &= exists == is_listed;
      }
      read_indices(first + U);
      decltype(fetch(entries[0])) fetched[U];
      // In place of an entry that does not exist, fetching the first costs less than a branch.
      GRADOPS_EACH(u, U) fetched[u] = fetch(entries[u]);
      GRADOPS_EACH(u, U) {
        if (entries[u].exists) use(entries[u], fetched[u]);
      }
    }
    GRADOPS_DEVICE_ASSERT(valid, "index out of range");
  }

  const Index operand_head;
  const Index channel;  // the lane's first channel
  const int held;       // how many of its channels exist; 0 or less if none

 private:
  // The task's part of an index array. A null array stands for the entries' own numbers.
  class Indices {
   public:
    __device__ __forceinline__ Indices(const MessageTeam& team, IndexArray array)
        : is_wide_(Variant::kGeneral && array.wide),
          begin_(team.begin),
          words_(pinned(static_cast<const uint32_t*>(array.data) + (begin_ << is_wide_))),
          listed_(array.data != nullptr ? team.entries : 0) {}

    // It reads 32 bits at a time, because a branch on the array's type would wait for each load. A
    // negative index comes out too large to be in range.
    __device__ __forceinline__ Index at(int first, int u) const {
      const bool is_listed = u < listed_ - first;
      const uint32_t* const words = words_ + (first << is_wide_) + (u << is_wide_);
      const uint64_t place = begin_ + (first + u);
      const uint32_t low = is_listed ? __ldg(words) : static_cast<uint32_t>(place);
      if constexpr (!Variant::kGeneral) return low;
      return (is_listed & is_wide_ ? __ldg(words + 1) : is_listed ? 0 : place >> 32) << 32 | low;
    }

   private:
    const bool is_wide_;
    const Index begin_;
    const uint32_t* const words_;
    const int listed_;
  };
};

// What each entry's message is made of, besides `x`.
template <class Variant, class View>
class EntryOperands {
  using T = typename Variant::Element;
  using A = Acc<T>;
  using Team = MessageTeam<Variant, View>;

 public:
  struct Loaded {
    typename Team::template Stored<T> edge, weights;
    T weight;
  };

  __device__ __forceinline__ explicit EntryOperands(const Team& team)
      : team_(team),
        messages_(team.launch.view.messages),
        by_channel_(!Variant::kPlain && messages_.weights.width > 1),
        edge_(team.template rows<T>(messages_.edge)),
        weights_(by_channel_ ? team.template rows<T>(messages_.weights)
                             : team.template factors<T>(messages_.weights)) {}

  __device__ __forceinline__ Loaded load(typename Variant::Index position) const {
    Loaded loaded;
    if constexpr (!Variant::kPlain) loaded.edge = team_.load(edge_, position);
    if (by_channel_) loaded.weights = team_.load(weights_, position);
    loaded.weight = weights_.scalar(position);
    return loaded;
  }

  __device__ __forceinline__ A input(const Loaded& loaded, A x, int i) const {
    return Variant::kPlain ? x : x + loaded.edge[i];
  }
  __device__ __forceinline__ A activate(A input) const {
    if constexpr (Variant::kPlain) return input;
    const A shift = sizeof(A) == 8 ? messages_.shift : team_.launch.narrow_shift;
    return (messages_.relu && input <= 0 ? 0 : input) + shift;
  }
  __device__ __forceinline__ A weight(const Loaded& loaded, int i) const {
    return by_channel_ ? loaded.weights[i] : widen(loaded.weight);
  }

 private:
  const Team& team_;
  const Messages& messages_;
  const bool by_channel_;
  const typename Team::template Rows<T> edge_, weights_;
};

}  // namespace gradops::cuda
