// The pattern kernels: a team of threads for each head of each line, and of each heavy line's
// piece.
#pragma once

#include <initializer_list>

#include "core/pattern_jobs.h"
#include "cuda/team.cuh"

namespace gradops::cuda {

constexpr int kPatternThreads = 128;
constexpr int kLaneElements = kMostHeadWidth / kWarp;

struct TeamPlan {
  PatternPlan work;
  // A team is 2^way_bits rows of 2^lane_bits threads. The rows take turns at the entries.
  int lane_bits = 0, way_bits = 0;
  int64_t tasks = 0;  // of one batch and head: the tiles, and then any lines
};

// Each thread holds kPacks packs of N elements, interleaved with its neighbours'. Only the most
// general team has 64-bit indices, because the others are short of
// instruction slots.
template <class T, int N, int kPacks>
class HeadTeam {
  using A = Acc<T>;

 public:
  using Element = T;
  static constexpr bool kGeneral = N == 1 && kPacks > 1, kTakesChunks = kPacks * N > 1;
  using Index = std::conditional_t<kGeneral, uint64_t, uint32_t>;
  static constexpr bool kBatches = sizeof(T) < 8 || kPacks == 1;

  struct Loaded {
    Pack<T, N> packs[kPacks];
  };
  struct Kept {
    Pack<A, 1> packs[kPacks];
  };
  struct Sum {
    A of[kPacks][N] = {};
    __device__ __forceinline__ explicit Sum(int /*width*/) {}
  };

  __device__ __forceinline__ HeadTeam(int lane_bits, int way_bits)
      : lanes_(1 << lane_bits),
        ways_(1 << way_bits),
        lane_(threadIdx.x & (lanes_ - 1)),
        way_(threadIdx.x >> lane_bits & (ways_ - 1)) {}

  static __device__ __forceinline__ A widen(T x) { return cuda::widen(x); }
  static __device__ __forceinline__ T narrow(A x) {
    T result;
    cuda::narrow(x, result);
    return result;
  }
  static __device__ __forceinline__ A exp(A x) { return Math<T>::exp_of_gap(x); }
  static __device__ __forceinline__ A max(A a, A b) { return Math<T>::max(a, b); }
  static __device__ __forceinline__ A product(A a, A b) { return multiply_rounded(a, b); }

  static __device__ __forceinline__ char* keep(char* address) { return pinned(address); }

  // In halves, because a branch on the width would wait for each load. Negative indices come out
  // too large to be in range.
  static __device__ __forceinline__ Index index_at(IndexArray array, Index i, bool exists) {
    const auto* words = reinterpret_cast<const uint32_t*>(static_cast<const char*>(array.data) +
                                                          uint64_t{i} * (array.wide ? 8U : 4U));
    const uint32_t low = exists ? words[0] : 0, high = exists & array.wide ? words[1] : 0;
    if constexpr (kGeneral)
      return array.wide ? uint64_t{high} << 32 | low : int64_t{static_cast<int32_t>(low)};
    return high == 0 ? low : ~0U;
  }

  __device__ __forceinline__ int way() const { return way_; }
  __device__ __forceinline__ int ways() const { return ways_; }
  __device__ __forceinline__ bool leads() const { return lane_ == 0; }
  __device__ __forceinline__ bool any(bool holds) const { return __any_sync(kFullWarp, holds); }
  __device__ __forceinline__ void require_in_range(bool valid) const {
    GRADOPS_DEVICE_ASSERT(valid, "index out of range");
  }
  __device__ __forceinline__ void finish_reading() const {
    __syncwarp(kFullWarp >> (kWarp - lanes_) << (lane_index() - lane_));
  }

  __device__ __forceinline__ Loaded load(const T* address, int width, bool exists) const {
    return load_as<Loaded>(address, width, exists);
  }
  __device__ __forceinline__ Kept load_kept(const A* address, int width) const {
    return load_as<Kept>(address, width, true);
  }

  __device__ __forceinline__ A dot(const Loaded& a, const Loaded& b) const {
    A sum[1] = {};
    for_each([&](int k, int i) { sum[0] = fma(a.packs[k].get(i), b.packs[k].get(i), sum[0]); });
    team_sum(sum, Team{lanes_, 1}, static_cast<A*>(nullptr));
    return sum[0];
  }
  template <class Held>
  __device__ __forceinline__ void add(Sum& sum, A weight, const Held& x) const {
    for_each([&](int k, int i) { sum.of[k][i] += weight * x.packs[k].get(i); });
  }
  __device__ __forceinline__ void add_to_first(Sum& sum, A x) const { sum.of[0][0] += x; }
  __device__ __forceinline__ void scale(Sum& sum, A factor) const {
    for_each([&](int k, int i) { sum.of[k][i] *= factor; });
  }
  __device__ __forceinline__ void join_ways(Sum& sum) const {
#pragma unroll 1
    for (int distance = lanes_; distance < lanes_ * ways_; distance *= 2) {
      for_each([&](int k, int i) {
        sum.of[k][i] += __shfl_xor_sync(kFullWarp, sum.of[k][i], distance);
      });
    }
  }

  __device__ __forceinline__ void store(T* address, const Sum& sum, int width) const {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (column(k) < width) store_global_pack(address + column(k), Pack<T, N>::from(sum.of[k]));
    }
  }
  template <class S>
  __device__ __forceinline__ void store_singly(S* address, const Sum& sum, int width) const {
    for_each([&](int k, int i) {
      if (column(k) + i < width) cuda::narrow(sum.of[k][i], address[column(k) + i]);
    });
  }

 private:
  __device__ __forceinline__ int column(int k) const { return (k * lanes_ + lane_) * N; }

  template <class Held, class S>
  __device__ __forceinline__ Held load_as(const S* address, int width, bool exists) const {
    Held held = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (exists & (column(k) < width)) held.packs[k] = load_pack<N>(address + column(k));
    }
    return held;
  }

  template <class Visitor>
  static __device__ __forceinline__ void for_each(Visitor visit) {
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int i = 0; i < N; ++i) visit(k, i);
    }
  }

  int lanes_, ways_, lane_, way_;
};

// Heads run fastest, so that a warp reads one partner's features together.
struct TeamPlace {
  int64_t batch = 0, task, head = 0;
  bool exists;

  __device__ __forceinline__ explicit TeamPlace(const TeamPlan& plan) {
    const PatternView& view = plan.work.view;
    task =
        (int64_t{blockIdx.x} * kPatternThreads + threadIdx.x) >> (plan.lane_bits + plan.way_bits);
    exists = task < view.batches * plan.tasks * view.heads;
    if (!exists) task = 0;
    if (view.heads > 1) head = task % view.heads, task /= view.heads;
    if (view.batches > 1) batch = task / plan.tasks, task %= plan.tasks;
  }
};

// As many as fit without spilling registers.
template <class Kind, class Space>
constexpr int kPatternBlocks = sizeof(typename Space::Element) == 8                          ? 2
                               : sizeof(typename Space::Sum) == 4                            ? 8
                               : Space::kGeneral || Kind::kJob == PatternJob::kAttentionGrad ? 4
                               : Kind::kJob == PatternJob::kSums                             ? 6
                                                                                             : 5;

template <class Kind, class Space>
__global__ void __launch_bounds__(kPatternThreads, kPatternBlocks<Kind, Space>)
    pattern_kernel(const __grid_constant__ TeamPlan plan) {
  const PatternPlan& work = plan.work;
  const TeamPlace place(plan);
  const Space team(plan.lane_bits, Kind::kAttends ? 0 : plan.way_bits);
  Piece piece;
  if (place.exists && place.task >= work.tiles) {
    piece = work.light_line(place.task - work.tiles);
  } else if (place.exists) {
    piece = work.heavy_piece(place.task);
    if (work.owners != nullptr && place.batch + place.head + team.way() == 0 && team.leads())
      work.owners[place.task] = piece.line;
  }
  GRADOPS_DEVICE_ASSERT(piece.valid, "offsets must rise from 0 to the number of entries");
  if (!team.any(piece.exists())) return;
  PatternWorker<Space>(work, team, place.batch, place.head)
      .template run<Kind::kJob, Kind::kAdditive>(piece);
}

template <class T>
__global__ void __launch_bounds__(kPatternThreads, 5)
    merge_pieces_kernel(const __grid_constant__ TeamPlan plan) {
  using Space = HeadTeam<T, 1, kLaneElements>;
  const TeamPlace place(plan);
  const Space team(plan.lane_bits, 0);
  wait_for_previous_kernel();
  if (place.exists)
    PatternWorker<Space>(plan.work, team, place.batch, place.head).merge(place.task);
}

inline int bits_for(int64_t count) { return __builtin_ctzll(power_of_two_above(count)); }

inline void launch_teams(void (*kernel)(TeamPlan), const TeamPlan& plan, bool overlaps,
                         Context& context) {
  const PatternView& view = plan.work.view;
  const int64_t threads = view.batches * plan.tasks * view.heads
                          << (plan.lane_bits + plan.way_bits);
  launch(kernel, {ceil_div(threads, kPatternThreads), kPatternThreads, 0, overlaps}, context, plan);
}

inline bool fits_32_bits(const PatternView& view) {
  int64_t largest = larger(view.lines.entries, larger(view.lines.count, view.lines.partner_count));
  for (const HeadOperand& x : {view.queries, view.grad, view.out, view.keys, view.values,
                               view.given, view.scores, view.terms})
    largest = larger(largest, x.index * sizeof(double));
  return largest <= tuning.pattern_most_narrow;
}

template <class T, class Kind>
void run_pattern_job(TeamPlan plan, Context& context) {
  constexpr int N = kPackSize<T>;
  const PatternView& view = plan.work.view;
  int64_t width = 1;
  bool aligned = true;
  const auto note = [&](std::initializer_list<HeadOperand> operands) {
    for (const HeadOperand& x : operands) {
      width = larger(width, smaller(x.width, kMostHeadWidth));
      aligned &=
          (phase_of<N>(static_cast<T*>(x.data)) | x.batch | x.index | x.head | x.width) % N == 0;
    }
  };
  note({view.values, view.grad, view.out, view.result});
  if (!Kind::kAdditive) note({view.queries, view.keys, view.second});

  const auto run = [&](auto kernel, int lane_elements) {
    plan.lane_bits = bits_for(ceil_div(width, lane_elements));
    if (!Kind::kAttends) {
      // Where the heads don't fill a warp, more threads share a line that is long enough.
      const int64_t spare = kWarp / (view.heads << plan.lane_bits);
      const int64_t useful = view.lines.entries / view.lines.count /
                             (tuning.pattern_way_entries * (width < 4 ? 1 : 4));
      plan.way_bits = bits_for(power_of_two_below(smaller(spare, useful)));
    }
    launch_teams(kernel, plan, false, context);
  };
  const bool small = fits_32_bits(view);
  if constexpr (!Kind::kAttends) {
    if (small && (width < 4 || (width == 4 && !aligned)))
      return run(pattern_kernel<Kind, HeadTeam<T, 1, 1>>, 1);
  }
  if constexpr (Kind::kJob != PatternJob::kDropoutFactors) {
    if (small && aligned)
      return run(pattern_kernel<Kind, HeadTeam<T, N, kLaneElements / N>>, kLaneElements);
  }
  run(pattern_kernel<Kind, HeadTeam<T, 1, kLaneElements>>, kLaneElements);
}

template <class T>
void run_pattern(const PatternView& view, Context& context) {
  // A piece is serial work, so a small problem needs short ones to keep the device full to its end.
  const int64_t even = view.batches * view.lines.entries * view.heads / tuning.pattern_least_pieces;
  TeamPlan plan{{view, smaller(larger(power_of_two_below(even), 32), kMostTileEntries)}};
  PatternPlan& work = plan.work;
  const bool merges = view.merges() && work.tiles > 0;
  if (merges) {
    work.owners = static_cast<int64_t*>(context.scratch(work.tiles * sizeof(int64_t)));
    work.slots = context.scratch(work.slot_bytes());
  }
  plan.tasks = work.tiles + view.lines.count;
  with_pattern_job(view, [&](auto kind) { run_pattern_job<T, decltype(kind)>(plan, context); });
  plan.tasks = work.tiles;
  plan.lane_bits = bits_for(ceil_div(
      smaller(larger(view.result.width, view.second.width), kMostHeadWidth), kLaneElements));
  for (; merges && work.merge_step < work.tiles; work.merge_step *= kMergeWidth)
    launch_teams(merge_pieces_kernel<T>, plan, true, context);
}

}  // namespace gradops::cuda
