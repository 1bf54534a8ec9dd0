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

// Each thread holds kPacks packs of N elements, interleaved with its neighbours'.
template <class T, int N, int kPacks>
class HeadTeam {
  using A = Acc<T>;

 public:
  using Element = T;
  static constexpr bool kPacked = N > 1;
  static constexpr bool kBatches = sizeof(T) < 8 || kPacks == 1;

  struct Loaded {
    Pack<T, N> packs[kPacks];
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

  // In halves, because a branch on the width would wait for each load. A negative int32 comes out
  // above 2³¹, where no int32 index is in range.
  static __device__ __forceinline__ int64_t index_at(IndexArray array, int64_t i, bool exists,
                                                     int64_t otherwise) {
    const uint32_t* words = static_cast<const uint32_t*>(array.data) + (i << array.wide);
    uint2 halves = bit_cast<uint2>(otherwise);
    if (exists) halves = {words[0], 0};
    if (exists & array.wide) halves.y = words[1];
    return bit_cast<int64_t>(halves);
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

  __device__ __forceinline__ Loaded load(const T* address, int width) const {
    Loaded loaded = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
      if (column(k) < width) loaded.packs[k] = load_pack<N>(address + column(k));
    }
    return loaded;
  }

  __device__ __forceinline__ A dot(const Loaded& a, const Loaded& b) const {
    A sum[1] = {};
    for_each([&](int k, int i) { sum[0] = fma(a.packs[k].get(i), b.packs[k].get(i), sum[0]); });
    team_sum(sum, Team{lanes_, 1}, static_cast<A*>(nullptr));
    return sum[0];
  }
  __device__ __forceinline__ void add(Sum& sum, A weight, const Loaded& x) const {
    for_each([&](int k, int i) { sum.of[k][i] += weight * x.packs[k].get(i); });
  }
  __device__ __forceinline__ void add_kept(Sum& sum, A weight, const A* kept, int width) const {
    for_each([&](int k, int i) {
      sum.of[k][i] += column(k) + i < width ? weight * kept[column(k) + i] : 0;
    });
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
constexpr int kPatternBlocks = sizeof(typename Space::Element) == 8 ? 2
                               : sizeof(typename Space::Sum) == 4   ? 8
                               : !Space::kPacked                    ? 4
                               : Kind::kJob == PatternJob::kSums    ? 6
                                                                    : 5;

template <class Kind, class Space>
__global__ void __launch_bounds__(kPatternThreads, kPatternBlocks<Kind, Space>)
    pattern_kernel(const __grid_constant__ TeamPlan plan) {
  const PatternPlan& work = plan.work;
  const TeamPlace place(plan);
  const Space team(plan.lane_bits, Kind::kAttends ? 0 : plan.way_bits);
  Piece piece;
  if (place.exists && place.task >= work.tiles) {
    piece = Piece::of_light_line(work.view.lines, place.task - work.tiles);
  } else if (place.exists) {
    piece = Piece::of_tile(work.view.lines, place.task);
    if (work.owners != nullptr && place.batch + place.head + team.way() == 0 && team.leads())
      work.owners[place.task] = piece.line;
  }
  GRADOPS_DEVICE_ASSERT(piece.valid, "offsets must rise from 0 to the number of entries");
  if (!team.any(piece.exists())) return;
  PatternWorker<Space>(work, team, place.batch, place.head)
      .template run<Kind::kJob, Kind::kAdditive>(piece);
}

template <class T>
__global__ void __launch_bounds__(kPatternThreads)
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
  note({view.values, view.grad, view.out});
  if (!Kind::kAdditive) note({view.queries, view.keys});
  if (!Kind::kAdditive || Kind::kJob == PatternJob::kAttention) note({view.result});

  const auto run = [&](auto kernel, int lane_elements) {
    plan.lane_bits = bits_for(ceil_div(width, lane_elements));
    if (!Kind::kAttends) {
      // Where the heads don't fill a warp, more threads share a line that is long enough.
      const int64_t spare = kWarp / (view.heads << plan.lane_bits);
      const int64_t useful = view.lines.entries / view.lines.count / tuning.pattern_way_entries;
      plan.way_bits = bits_for(power_of_two_below(smaller(spare, useful)));
    }
    launch_teams(kernel, plan, false, context);
  };
  if constexpr (!Kind::kAttends) {
    if (width < 4 || (width == 4 && !aligned))
      return run(pattern_kernel<Kind, HeadTeam<T, 1, 1>>, 1);
  }
  if constexpr (Kind::kJob != PatternJob::kDropoutFactors) {
    run(aligned ? pattern_kernel<Kind, HeadTeam<T, N, kLaneElements / N>>
                : pattern_kernel<Kind, HeadTeam<T, 1, kLaneElements>>,
        kLaneElements);
  }
}

template <class T>
void run_pattern(const PatternView& view, Context& context) {
  TeamPlan plan{PatternPlan(view)};
  PatternPlan& work = plan.work;
  const bool merges = view.merges() && work.tiles > 0;
  if (merges) {
    work.owners = static_cast<int64_t*>(context.scratch(work.tiles * sizeof(int64_t)));
    work.slots = context.scratch(work.slot_bytes());
  }
  plan.tasks = work.tiles + view.lines.count;
  with_pattern_job(view, [&](auto kind) { run_pattern_job<T, decltype(kind)>(plan, context); });
  plan.tasks = work.tiles;
  plan.lane_bits = bits_for(ceil_div(smaller(view.result.width, kMostHeadWidth), kLaneElements));
  for (; merges && work.merge_step < work.tiles; work.merge_step *= kMergeWidth)
    launch_teams(merge_pieces_kernel<T>, plan, true, context);
}

}  // namespace gradops::cuda
