// The walk of a team over its task's entries, a few at a time, and what each pass computes of them.
#pragma once

#include "cuda/pattern/attention_team.cuh"

namespace gradops::cuda {

// What a call may have besides its rows and columns. Each costs registers, used or not.
enum Extras : uint8_t {
  kNoExtras = 0,
  kBias = 1,
  kDropout = 2,
  kWeights = 4,  // scores to write, or the weights' gradient to read
  kGroups = 8,
  kVectors = 16,  // edge_key or edge_value
  kAllButVectors = kVectors - 1,
  kAllExtras = 2 * kVectors - 1,
};

// A `Variant` of the attention kernels has:
//   Layout     a HeadLayout
//   Score      a policy of core/pattern/scores.h
//   kExtras    those that it handles; the call is sure to have it if there is just one
//   kStep      entries whose loads are in flight together; at most 4
//   kBlocks    blocks of kMostAttentionThreads that must fit a multiprocessor
constexpr int kMostAttentionThreads = 128;

// kStep entries of a task. The teams of a warp stay together for the sake of their shuffles, so
// some entries may not exist. Those load nothing: their registers keep what an earlier step left.
template <class Variant>
class Step {
  using Layout = typename Variant::Layout;
  using Score = typename Variant::Score;
  using Team = AttentionTeam<Layout>;
  using T = typename Layout::Element;
  using A = Acc<T>;
  using Index = typename Layout::Index;
  static constexpr int U = Variant::kStep;

 public:
  static constexpr bool kHasScalars = (Variant::kExtras & ~kGroups) != 0,
                        kHasVectors = (Variant::kExtras & kVectors) != 0;
  static __device__ __forceinline__ bool has(Extras extra, bool given) {
    return Variant::kExtras == extra || ((Variant::kExtras & extra) != 0 && given);
  }
  static constexpr bool kDotsInQuads = kMultipliesMatrices && Layout::kQuads && !kHasVectors;
  // How many features of the operands `row` and `col` each lane holds.
  static constexpr int kScoreFeatures = Score::kHasFeatures ? Layout::kFeatures : 1;

  // A per-entry number is the same in all lanes of a team, so kSharers of them divide the work: of
  // every kRound entries, each loads, hashes or stores kOwn.
  static constexpr int kSharers = kHasVectors || !kHasScalars ? 1 : smaller(Layout::kLeastLanes, 8);
  static constexpr int kRound = larger(kSharers, U), kOwn = kRound / kSharers;
  static_assert(kRound % U == 0 && (kSharers == 1 || kOwn == 1));
  // With kVectors, the pass by rows leaves its dot products for the pass by columns, which then
  // need not read the edge vectors again.
  static constexpr bool kLeavesDots = kHasVectors && Score::kIsProduct && !Layout::kGeneral;

  bool exists[U] = {}, owns[kOwn] = {};
  Index partner[U] = {}, position[kOwn] = {};

  // Indices are fetched a step ahead, and so cost no wait of their own.
  __device__ __forceinline__ explicit Step(const Team& team)
      : team_(team), next_(team.begin), left_(team.entries) {
    fetch_partners();
    fetch_positions();
  }

  // Calls `load()` and then `use()` for each step. The first load comes before the loop, or it
  // would wait behind whatever the compiler hoists out of `use` and that needs the task's own
  // operands.
  template <class Load, class Use>
  __device__ __forceinline__ void walk(Load load, Use use) {
    advance();
    load();
#pragma unroll 1
    while (true) {
      use();
      if (!__any_sync(kFullWarp, left_ > 0)) break;
      advance();
      load();
    }
    GRADOPS_DEVICE_ASSERT(valid_, "index out of range");
  }

  __device__ __forceinline__ void load_partners(typename Team::Packed (&to)[U],
                                                const typename Team::Reach& from) const {
    GRADOPS_EACH(u, U) team_.load(to[u], from, partner[u], exists[u]);
  }

  __device__ __forceinline__ void load_vectors(typename Team::Packed (&to)[U],
                                               const ByteOperand& from, Index head) const {
    if constexpr (kHasVectors) {
      // An absent operand has width 0.
      const auto reach = team_.features(from, head);
      GRADOPS_EACH(u, U) team_.template load<true>(to[u], reach, position[u], exists[u]);
    }
  }

  // A number as it was stored, because converting it at once would wait for its load.
  struct Stored {
    typename FloatLayout<A>::Bits bits = 0;

    __device__ __forceinline__ void load(const char* address, bool wide) {
      if (sizeof(T) > 2 || wide) {
        bits = *reinterpret_cast<const decltype(bits)*>(address);
      } else {
        bits = load_half_word(address);
      }
    }
    __device__ __forceinline__ A value(bool wide) const {
      if constexpr (sizeof(T) == 2) {
        if (!wide) return widen(T{static_cast<uint16_t>(bits)});
      }
      return bit_cast<A>(bits);
    }
  };

  // This lane's share of an operand with a number for each entry, on its way from memory.
  struct Scalars {
    Stored own[kOwn];
  };

  __device__ __forceinline__ void load_scalars(Scalars& to, Extras extra, const ByteOperand& from,
                                               Index head) const {
    if (!has(extra, from.exists()) || !begins_round()) return;
    const auto reach = team_.scalars(from, head);
    GRADOPS_EACH(r, kOwn) {
      if (owns[r]) to.own[r].load(reach.at(position[r]), from.wide);
    }
  }

  // Zeros if the operand is absent.
  __device__ __forceinline__ void spread(A (&values)[U], const Scalars& loaded, Extras extra,
                                         const ByteOperand& from) const {
    GRADOPS_EACH(u, U) values[u] = 0;
    if (has(extra, from.exists())) {
      GRADOPS_EACH(u, U) values[u] = from_owner(loaded.own[u % kOwn].value(from.wide), u);
    }
  }

  __device__ __forceinline__ void store_scalars(Extras extra, const ByteOperand& to, Index head,
                                                const A (&values)[U]) const {
    if ((Variant::kExtras & extra) == 0 || !to.exists()) return;
    const auto reach = team_.scalars(to, head);
    GRADOPS_EACH(r, kOwn) {
      const int u = kSharers == 1 ? r : team_.lane - in_round();
      A value = values[r];
      // Selects by the bits of `u`. Comparing `u` would compile to indexing, which moves `values`
      // out of registers.
      if constexpr (kSharers > 1 && U >= 2) value = (u & 1) != 0 ? values[1] : value;
      if constexpr (kSharers > 1 && U == 4)
        value = (u & 2) == 0 ? value : (u & 1) != 0 ? values[3] : values[2];
      if (!owns[r] || (kSharers == 1 ? team_.lane > 0 : u < 0 || u >= U)) continue;
      if (sizeof(T) > 2 || to.wide) {
        *reinterpret_cast<A*>(reach.at(position[r])) = value;
      } else {
        narrow(value, *reinterpret_cast<T*>(reach.at(position[r])));
      }
    }
  }

  // From out_grad · value, the dropout factor, and the gradient that the weight itself was given.
  static __device__ __forceinline__ A weight_grad(A dot, A kept, A given) {
    return (Variant::kExtras & (kDropout | kWeights)) != 0 ? fma(dot, kept, given) : dot;
  }

  // Draws the dropout mask. Call it with each step's loads, so that the hash runs while they wait.
  __device__ __forceinline__ void draw(Index head) {
    const AttentionLaunch& launch = team_.launch;
    if (!has(kDropout, launch.dropout.seeds != nullptr) || !begins_round()) return;
    const uint64_t seed = __ldg(launch.dropout.seeds + team_.batch);
    const A gain = sizeof(A) == 8 ? launch.dropout.kept_gain : launch.narrow_kept_gain;
    GRADOPS_EACH(r, kOwn) {
      const uint64_t place = uint64_t{position[r]} * static_cast<Index>(launch.heads) + head;
      own_kept_[r] = launch.dropout.drops(seed, place) ? 0 : gain;
    }
  }

  // What dropout multiplies each weight by.
  __device__ __forceinline__ void spread_dropout(A (&kept)[U]) const {
    const bool drops = has(kDropout, team_.launch.dropout.seeds != nullptr);
    GRADOPS_EACH(u, U) kept[u] = drops ? from_owner(own_kept_[u % kOwn], u) : 1;
  }

 private:
  // The step's place in its round, which is equal in all lanes of the warp.
  __device__ __forceinline__ int in_round() const { return kRound == U ? 0 : in_round_; }
  __device__ __forceinline__ bool begins_round() const { return in_round() == 0; }
  __device__ __forceinline__ A from_owner(A own, int u) const {
    return kSharers == 1 ? own : __shfl_sync(kFullWarp, own, in_round() + u, kSharers);
  }

  __device__ __forceinline__ void fetch_partners() {
    read(next_partners_, team_.launch.lines.partners, next_, left_);
  }

  // For the round that begins `ahead` entries on.
  __device__ __forceinline__ void fetch_positions(int ahead = 0) {
    if constexpr (kHasScalars) {
      const IndexArray& order = team_.launch.lines.order;
      const int first = ahead + team_.lane % kSharers;
      GRADOPS_EACH(r, kOwn) next_positions_[r] = next_ + first + r;
      read(next_positions_, order, next_ + first, order.data != nullptr ? left_ - first : 0);
    }
  }

  __device__ __forceinline__ void advance() {
    const Lines& lines = team_.launch.lines;
    in_round_ = (in_round_ + U) % kRound;
    if (kHasScalars && begins_round()) {
      GRADOPS_EACH(r, kOwn) {
        position[r] = next_positions_[r];
        const bool listed = team_.lane % kSharers + r < left_;
        owns[r] = listed & (position[r] < static_cast<Index>(lines.entries));
        valid_ &= owns[r] | !listed;
      }
      fetch_positions(kRound);
    }
    GRADOPS_EACH(u, U) {
      partner[u] = next_partners_[u];
      const bool listed = kHasVectors ? owns[u % kOwn] : u < left_;
      exists[u] = listed & (partner[u] < static_cast<Index>(lines.partner_count));
      valid_ &= exists[u] | !listed;
    }
    next_ += U, left_ -= U;
    fetch_partners();
  }

  // A negative index comes out too large to be in range.
  template <int kCount>
  static __device__ __forceinline__ void read(Index (&to)[kCount], IndexArray from, Index first,
                                              int count) {
    if constexpr (Layout::kGeneral) {
      GRADOPS_EACH(u, kCount) {
        if (u < count) to[u] = from[first + u];
      }
    } else {
      const uint32_t* words = pinned(static_cast<const uint32_t*>(from.data) + first);
      GRADOPS_EACH(u, kCount) {
        if (u < count) to[u] = __ldg(words + u);
      }
    }
  }

  const Team& team_;
  Index next_;
  int left_;
  Index next_partners_[U] = {}, next_positions_[kOwn] = {};
  unsigned in_round_ = kRound - U;
  A own_kept_[kOwn] = {};
  bool valid_ = true;
};

template <class A>
struct Activated {
  A score, slope;
};

// Leaves nothing for the compiler to fuse, because both backward passes must get the same bits.
template <class Score, class A>
__device__ __forceinline__ Activated<A> activate(A terms, A scale, A bias, A negative_slope) {
  const A logit = fma(terms, scale, bias), slope = Score::slope_at(logit, negative_slope);
  return {slope == 1 ? logit : multiply_rounded(logit, slope), slope};
}

}  // namespace gradops::cuda
