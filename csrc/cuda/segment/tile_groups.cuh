// Lists a tile's whole groups in shared memory, and sorts them into classes by length.
#pragma once

#include "cuda/segment/tile_edges.cuh"

namespace gradops::cuda {

// Must start as zeros.
struct ClassCounts {
  int found[kClasses];
  int starts_by_warp[kTileWarps];
};

// The groups of one class, in an order that varies from run to run and changes no result.
struct ClassQueue {
  int first, step;  // in bytes of shared memory
  int count;

  __device__ __forceinline__ uint16_t& operator[](int rank) const {
    return *in_shared<uint16_t>(first + rank * step);
  }
};

// Bit k says that the key of entry `first + k * kWarp` is above the one before it, or is the very
// first. Only the entries below `end` count.
template <int kCount>
__device__ __forceinline__ unsigned starts_among_keys(const KeyGroups& groups, int64_t first,
                                                      int64_t end, bool& valid) {
  const int left = smaller(end - first, kCount * kWarp);
  // Keys of no dims are all equal, and still make one group.
  unsigned starts = first == 0 && left > 0;
#pragma unroll 1
  for (int d = 0; d < groups.dims; ++d) {
    const IndexArray keys = groups.keys.from(d * groups.dim_stride + first);
    int64_t key[kCount] = {}, previous[kCount] = {};
    const auto load = [&](const auto* own) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (k * kWarp < left) key[k] = own[k * kWarp];
        if (k * kWarp < left && (k > 0 || first > 0)) previous[k] = own[k * kWarp - 1];
      }
    };
    keys.wide ? load(static_cast<const int64_t*>(keys.data))
              : load(static_cast<const int32_t*>(keys.data));
    const uint64_t extent = groups.extent[d];
    unsigned rises = 0, falls = 0;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      valid &= static_cast<uint64_t>(key[k]) < extent;
      if (previous[k] < key[k]) rises |= 1U << k;
      if (previous[k] > key[k]) falls |= 1U << k;
    }
    valid &= (falls & ~starts) == 0;
    starts |= rises;
  }
  return starts;
}

// The whole block must call every method.
//
// Two neighbouring classes fill one queue from its two ends. The first queue has room for all the
// groups, and each later one for as many as its lengths allow.
template <bool kKeepsEmpty>
class TileGroups {
 public:
  // Uses shared memory from `memory` on, for up to `most` groups of `length` entries in all.
  __device__ __forceinline__ TileGroups(const TilePlan& plan, ClassCounts& counts, int memory,
                                        int most, int length)
      : plan_(plan),
        counts_(counts),
        starts_(in_shared<uint16_t>(memory)),
        queues_(memory + 2 * (most + 2 - most % 2)),
        most_(most),
        length_(length) {
    const int size_class = min(lane_index(), kClasses - 1), is_odd = size_class % 2;
    const int queues_before = (size_class + 1) / 2;
    // length / 8 + length / 32 + ...
    const int later = length / 6 - (length / 6 >> 2 * max(queues_before - 1, 0));
    first_of_class_ =
        queues_ + 2 * (queues_before == 0 ? 0 : most + later + queues_before - is_odd);
  }

  static __device__ __forceinline__ int bytes(int most, int length) {
    return (most + 5) * kBytesPerGroup + length / 3;
  }

  // `read_offsets` and `read_keys` return false in a thread that meets malformed indices. The
  // entries are counted from `begin`.
  __device__ __forceinline__ bool read_offsets(IndexArray offsets, int64_t begin) const {
    constexpr int kAtOnce = 8;
    if (threadIdx.x == 0 && most_ > kAtOnce * kTileThreads)
      prefetch_run(offsets.data, most_ * (offsets.wide ? 8 : 4));
    const int words = offsets.wide ? 2 : 1;
    bool valid = true;
#pragma unroll 1
    for (int of_warp = warp_index() * kWarp; of_warp < most_; of_warp += kAtOnce * kTileThreads) {
      const int first = of_warp + lane_index();
      // Only the low word of a group's end is read. The next group's thread checks the high word.
      unsigned low[kAtOnce], end[kAtOnce];
      int high[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const int* own = static_cast<const int*>(offsets.data) +
                         unsigned(min(first + k * kTileThreads, most_ - 1) * words);
        low[k] = own[0], end[k] = own[words];
        high[k] = offsets.wide ? own[1] : 0;
      }
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const int group = first + k * kTileThreads;
        if (of_warp + k * kTileThreads >= most_) break;
        const uint64_t start = (uint64_t(high[k]) << 32 | low[k]) - begin;
        const unsigned length = end[k] - low[k];
        valid &= start <= unsigned(length_) && length <= length_ - unsigned(start);
        if (group < most_) starts_[group] = start;
        enqueue(group, valid && group < most_ ? int(length) : -1);
      }
    }
    if (threadIdx.x == 0) starts_[most_] = length_;
    return valid;
  }

  // Reads the keys from `first` on. Those in other tiles' groups are read too, so that all are
  // checked. Each warp notes the starts in its share as bits, and then lists them.
  __device__ __forceinline__ bool read_keys(int64_t first, int64_t begin) const {
    constexpr int kAtOnce = 8;
    auto* const words = in_shared<unsigned>(queues_);
    const int all_words = (most_ + kWarp - 1) / kWarp,
              each = (all_words + kTileWarps - 1) / kTileWarps, lane = lane_index();
    const int first_word = warp_index() * each, end_word = min(first_word + each, all_words);
    bool valid = true;
    int found = 0;
#pragma unroll 1
    for (int word = first_word; word < end_word; word += kAtOnce) {
      const unsigned starts = starts_among_keys<kAtOnce>(
          plan_.keys, first + word * kWarp + lane, first + min(most_, end_word * kWarp), valid);
      unsigned own = 0;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const unsigned bits = __ballot_sync(kFullWarp, (starts >> k & 1) != 0);
        if (lane == k) own = bits;
        found += __popc(bits);
      }
      if (lane < min(kAtOnce, end_word - word)) words[word + lane] = own;
    }
    if (lane == 0) counts_.starts_by_warp[warp_index()] = found;
    __syncthreads();
    int next = 0, count = 0;
#pragma unroll
    for (int warp = 0; warp < kTileWarps; ++warp) {
      if (warp == warp_index()) next = count;
      count += counts_.starts_by_warp[warp];
    }
    const int lead = larger(first - begin, -most_);
#pragma unroll 1
    for (int word = first_word; word < end_word; word += kWarp) {
      unsigned bits = word + lane < end_word ? words[word + lane] : 0;
      int up_to_own = __popc(bits);
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int below = __shfl_up_sync(kFullWarp, up_to_own, distance);
        if (lane >= distance) up_to_own += below;
      }
      for (int group = next + up_to_own - __popc(bits); bits != 0; bits &= bits - 1, ++group) {
        const unsigned start = lead + (word + lane) * kWarp + __ffs(bits) - 1;
        valid &= start <= length_;
        starts_[group] = start;
      }
      next += __shfl_sync(kFullWarp, up_to_own, kWarp - 1);
    }
    // A last group that is spilled begins here too, and so counts as empty.
    if (threadIdx.x == 0) starts_[count] = length_;
    if (__syncthreads_or(!valid)) return false;
#pragma unroll 1
    for (int of_warp = warp_index() * kWarp; of_warp < count; of_warp += kTileThreads)
      enqueue(of_warp + lane, of_warp + lane < count ? length(of_warp + lane) : -1);
    return true;
  }

  // The methods from here on need a barrier first. Bit c says that class c has groups.
  __device__ __forceinline__ unsigned classes() const {
    return __ballot_sync(kFullWarp, lane_index() < kClasses && counts_.found[lane_index()] > 0);
  }
  __device__ __forceinline__ ClassQueue queue(int size_class) const {
    return {__shfl_sync(kFullWarp, first_of_class_, size_class), size_class % 2 == 0 ? 2 : -2,
            counts_.found[size_class]};
  }
  __device__ __forceinline__ int start(int group) const { return starts_[group]; }
  __device__ __forceinline__ int length(int group) const {
    return starts_[group + 1] - starts_[group];
  }

 private:
  // A negative length stands for no group.
  __device__ __forceinline__ void enqueue(int group, int length) const {
    const int bits = 32 - __clz(max(length, 1 << kLeastHeldBits) - 1);
    const int size_class =
        min(bits - kLeastHeldBits, plan_.warp_class) + (length > plan_.most_warp_entries);
    const int first = __shfl_sync(kFullWarp, first_of_class_, size_class);
    const bool is_real = length >= (kKeepsEmpty ? 0 : 1);
    // One lane does the atomic for its whole class, because atomics on one address take turns.
    const unsigned peers = __match_any_sync(kFullWarp, is_real ? size_class : -1);
    int rank = __popc(peers & ((1U << lane_index()) - 1));
    const int base =
        is_real && rank == 0 ? atomicAdd(&counts_.found[size_class], __popc(peers)) : 0;
    rank += __shfl_sync(kFullWarp, base, __ffs(peers) - 1);
    // Overlapping groups, which some thread is about to report, must not overrun a queue.
    const int at = first + (size_class % 2 == 0 ? 2 * rank : -2 * rank);
    if (is_real && unsigned(at - queues_) < 2 * most_ + length_ / 3 + 12)
      *in_shared<uint16_t>(at) = group;
  }

  const TilePlan& plan_;
  ClassCounts& counts_;
  uint16_t* const starts_;
  const int queues_, most_, length_;
  int first_of_class_;  // in lane c, the address where the queue of class c begins
};

}  // namespace gradops::cuda
