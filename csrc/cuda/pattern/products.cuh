// The kernels of sddmm and spmm, with a team for each head of each piece, and of dropout's factors.
#pragma once

#include <initializer_list>

#include "cuda/pattern/products_walk.cuh"

namespace gradops::cuda {
namespace products {

constexpr int kMostThreads = 128;
// A block holds its registers until its longest line is done, so those that walk lines are small.
constexpr int kWalkThreads = 64;
// An average line must have this many entries for each subteam.
constexpr int kNarrowSubteamEntries = 6, kWideSubteamEntries = 18;
// Heads with fewer features have a lane for each.
constexpr int kNarrowWidth = 4;
// A wider sddmm sums its features in runs of this many.
constexpr int64_t kRunWidth = 64 * kSectionWidth;

// Heads run fastest, so that a warp reads one partner's features together.
struct TeamPlace {
  int64_t batch = 0, task, head = 0;
  bool exists;

  template <class View>
  __device__ __forceinline__ explicit TeamPlace(const Launch<View>& launch) {
    const ProductShape& shape = launch.view.shape;
    task = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >>
           (launch.lane_bits + launch.subteam_bits);
    exists = task < shape.batches * launch.tasks * shape.heads;
    if (!exists) task = 0;
    if (shape.heads > 1) head = task % shape.heads, task /= shape.heads;
    if (shape.batches > 1) batch = task / launch.tasks, task %= launch.tasks;
  }
};

template <class View>
constexpr bool kIsSpmm = std::is_same_v<View, SpmmView>;

// As many blocks on a multiprocessor as fit without spilling registers.
template <class Team, class View>
constexpr int kResidentBlocks = sizeof(typename Team::Element) == 8 ? 2
                                : !Team::kTakesSections             ? 8
                                : Team::kGeneral                    ? 4
                                : kIsSpmm<View>                     ? 6
                                                                    : 5;

// `Team` and `View` are those of Worker. kInRuns is for an sddmm wider than kRunWidth.
template <class Team, class View, bool kInRuns>
__global__ void __launch_bounds__(kMostThreads, kResidentBlocks<Team, View>)
    product_kernel(const __grid_constant__ Launch<View> launch) {
  const TeamPlace place(launch);
  const Team team(launch.lane_bits, launch.subteam_bits);
  Piece piece;
  if (place.exists && place.task >= launch.stretches) {
    piece = launch.light_line(place.task - launch.stretches);
  } else if (place.exists) {
    piece = launch.heavy_piece(place.task);
    if (kIsSpmm<View> && place.batch + place.head + team.subteam() == 0 && team.leads_subteam())
      launch.owners[place.task] = piece.line;
  }
  GRADOPS_DEVICE_ASSERT(piece.valid, "offsets must rise from 0 to the number of entries");
  if (!__any_sync(kFullWarp, piece.exists())) return;
  const Worker<Team, View> worker(launch, team, place.batch, place.head);
  if constexpr (kIsSpmm<View>) {
    worker.spmm(piece);
  } else {
    worker.template sddmm<kInRuns ? kRunWidth : 0>(piece);
  }
}

template <class T>
__global__ void __launch_bounds__(kMostThreads, 5)
    merge_sums_kernel(const __grid_constant__ Launch<SpmmView> launch) {
  using Team = ProductTeam<T, 1, kLaneElements>;
  const TeamPlace place(launch);
  const Team team(launch.lane_bits, 0);
  wait_for_previous_kernel();
  if (place.exists) Worker<Team, SpmmView>(launch, team, place.batch, place.head).merge(place.task);
}

template <class T>
__global__ void dropout_factors_kernel(const __grid_constant__ DropoutFactorsView view) {
  const int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (at >= view.batches * view.places) return;
  const int64_t batch = view.batches > 1 ? at / view.places : 0;
  const Dropout& dropout = view.dropout;
  const bool drops =
      dropout.seeds != nullptr && dropout.drops(dropout.seeds[batch], at - batch * view.places);
  narrow(drops ? Acc<T>{0} : static_cast<Acc<T>>(dropout.kept_gain),
         static_cast<T*>(view.factors)[at]);
}

template <class View>
void launch_teams(void (*kernel)(Launch<View>), const Launch<View>& teams, int block, bool overlaps,
                  Context& context) {
  const ProductShape& shape = teams.view.shape;
  const int64_t threads = shape.batches * teams.tasks * shape.heads
                          << (teams.lane_bits + teams.subteam_bits);
  launch(kernel, {ceil_div(threads, block), block, 0, overlaps}, context, teams);
}

// Chooses the team. `a` and `b` are the operands with features, and `by_entry` is the third.
template <class T, bool kInRuns = false, class View>
void walk(Launch<View> teams, const HeadOperand& a, const HeadOperand& b,
          const HeadOperand& by_entry, Context& context) {
  constexpr int N = kPackSize<T>;
  const ProductShape& shape = teams.view.shape;
  const Lines& lines = shape.lines;
  int64_t width = 1;
  bool aligned = true;
  for (const HeadOperand& x : {a, b}) {
    width = larger(width, smaller(x.width, kSectionWidth));
    aligned &=
        (phase_of<N>(static_cast<T*>(x.data)) | x.batch | x.index | x.head | x.width) % N == 0;
  }
  int64_t largest = larger(lines.entries, larger(lines.count, lines.partner_count));
  for (const HeadOperand& x : {a, b, by_entry}) largest = larger(largest, x.index * sizeof(double));
  const bool fits_32_bits = largest <= tuning.pattern_most_narrow;

  teams.tasks = teams.stretches + lines.count;
  const auto run = [&](auto kernel, int lane_elements) {
    teams.lane_bits = bits_for(ceil_div(width, lane_elements));
    // Where the heads don't fill a warp, more threads share a line that is long enough.
    const int64_t spare = kWarp / (shape.heads << teams.lane_bits);
    const int64_t useful = lines.entries / lines.count /
                           (width < kNarrowWidth ? kNarrowSubteamEntries : kWideSubteamEntries);
    teams.subteam_bits = bits_for(power_of_two_below(smaller(spare, useful)));
    launch_teams(kernel, teams, kWalkThreads, false, context);
  };
  if constexpr (!kInRuns) {
    if (fits_32_bits && (width < kNarrowWidth || (width == kNarrowWidth && !aligned)))
      return run(product_kernel<ProductTeam<T, 1, 1>, View, false>, 1);
  }
  if (fits_32_bits && aligned)
    return run(product_kernel<ProductTeam<T, N, kLaneElements / N>, View, kInRuns>, kLaneElements);
  run(product_kernel<ProductTeam<T, 1, kLaneElements>, View, kInRuns>, kLaneElements);
}

}  // namespace products

template <class T>
void run_product(const SddmmView& view, Context& context) {
  const products::Launch<SddmmView> teams(view);
  if (view.other.width > products::kRunWidth)
    return products::walk<T, true>(teams, view.own, view.other, view.dots, context);
  products::walk<T>(teams, view.own, view.other, view.dots, context);
}

template <class T>
void run_product(const SpmmView& view, Context& context) {
  products::Launch<SpmmView> teams(view);
  const int64_t width = view.sums.width;
  if (width == 0) return;
  if (teams.stretches > 0) {
    teams.owners = static_cast<int64_t*>(context.scratch(teams.stretches * sizeof(int64_t)));
    teams.slots = context.scratch(view.shape.batches * teams.stretches * view.shape.heads * width *
                                  sizeof(Acc<T>));
  }
  products::walk<T>(teams, view.features, view.sums, view.weights, context);
  teams.tasks = teams.stretches;
  teams.lane_bits = bits_for(ceil_div(smaller(width, kSectionWidth), kLaneElements));
  for (; teams.merge_step < teams.stretches; teams.merge_step *= products::kMergeWidth)
    products::launch_teams(products::merge_sums_kernel<T>, teams, products::kMostThreads, true,
                           context);
}

template <class T>
void run_product(const DropoutFactorsView& view, Context& context) {
  constexpr int kThreads = 256;
  const int64_t blocks = ceil_div(view.batches * view.places, kThreads);
  if (blocks > 0) launch(products::dropout_factors_kernel<T>, {blocks, kThreads}, context, view);
}

}  // namespace gradops::cuda
