// Chooses the teams, blocks and passes of the kernels that hold slices in registers.
#include "cuda/slice/alignment.h"
#include "cuda/slice/plans.h"

namespace gradops::cuda {
namespace {

// Measured on an H100 and an H200.
// A shorter misaligned row is mostly partial packs, and goes to the box kernel. "Halves" are 16-bit
// elements.
constexpr int kLeastRaggedPacks = 8, kLeastRaggedHalves = 96;
// In a row of up to this many packs, each thread holds one pack instead of several.
constexpr int kMostLightPacks = 8;
// Packs for each thread of a short float32 row with one input.
constexpr int kSpreadPacks = 5;
// Block sizes: where several rows share a block, where a cluster shares a row, and in two passes.
constexpr int kSharedBlockThreads = 128, kLeastClusterThreads = 256, kTwoPassThreads = 256;
// A block of a cluster reads all its rounds but one again, which is cheap only while L2 has them.
constexpr int kMostRounds = 4;

// Every thread of a one-way formula's team finds the row's label and operands. In a shorter row
// that costs more than its elements do.
constexpr int kLeastOneWayPacks = 24;
// A row that is only reduced stays with one block, unless that would leave the device too few
// blocks, or a running sum too many terms.
constexpr int kLeastReducingBlocks = 2048;
constexpr int kMostReducingRounds = 64;

void cut_one_way(RowPlan& plan, int64_t packs, int64_t held) {
  const int64_t round = kOneWayRowThreads * held;
  const int64_t rounds =
      traits_of(plan.view.formula).maps
          ? 1
          : std::clamp<int64_t>(ceil_div(packs, round) * plan.rows / kLeastReducingBlocks, 1,
                                kMostReducingRounds);
  // A few rounds cost less than the two more launches of a split.
  constexpr int kFreeRounds = 8;
  const bool is_whole = traits_of(plan.view.formula).reduces && packs <= kFreeRounds * round;
  plan.part_packs =
      static_cast<int>(even_piece(packs, (is_whole ? kFreeRounds : rounds) * round, kWarp));
  plan.split.parts = static_cast<int>(ceil_div(packs, plan.part_packs));
  if (plan.split.parts > 1) plan.split.pass = Pass::kReduce;
  const int64_t threads = ceil_div(even_piece(plan.part_packs, round), held);
  plan.block_threads = plan.team_size = static_cast<int>(round_up(threads, kWarp));
}

}  // namespace

bool suits_rows(const SliceView& view) {
  if (view.inner != 1 || view.result.along != 1) return false;
  const int pack = pack_size(view);
  if (traits_of(view.formula).is_one_way()) return view.length >= int64_t{kLeastOneWayPacks} * pack;
  const int least = pack == 8 ? kLeastRaggedHalves : kLeastRaggedPacks * pack;
  return !is_ragged(view, kAlong) || view.length >= least;
}

ColumnPlan plan_columns(const SliceView& view) {
  // One thread adds up a whole slice. Long slices therefore need many warps to fill the device, and
  // very long ones would lose small terms.
  constexpr int64_t kShortLength = 64, kMostLength = 256, kLeastWarps = 2048;
  const int64_t strips = ceil_div(view.inner, kStripColumns),
                warps = view.batches() * view.outer * strips;
  const bool suits = view.a.inner == 1 && view.result.inner == 1 && view.per_slice[0].inner == 1 &&
                     view.inner >= 2 * kStripColumns && warps <= INT32_MAX &&
                     view.length <= (warps >= kLeastWarps ? kMostLength : kShortLength);
  return suits ? ColumnPlan{view, static_cast<unsigned>(strips), static_cast<unsigned>(warps)}
               : ColumnPlan{};
}

RowPlan plan_rows(const SliceView& view, int most_cluster_blocks) {
  const int64_t packs = view.length / pack_size(view), held = kHeldPacks / input_count(view);
  RowPlan plan{view, view.batches() * view.outer};
  plan.ragged = is_ragged(view, kAlong);
  plan.a_aligned = view.a.along == 1 && lines_up(view, view.a);
  plan.b_aligned = view.b.along == 1 && lines_up(view, view.b);

  if (traits_of(view.formula).is_one_way() && packs > int64_t{kOneWayRowThreads} * held) {
    cut_one_way(plan, packs, held);
    return plan;
  }
  const bool splits = packs > kMostRowThreads * held;
  plan.part_packs = static_cast<int>(smaller(packs, INT32_MAX));
  int64_t rounds = 1;
  if (splits) {
    // Powers of two fill a multiprocessor best.
    const int64_t in_full_cluster = power_of_two_above(ceil_div(packs, most_cluster_blocks * held));
    const bool on_chip =
        most_cluster_blocks > 1 && in_full_cluster <= int64_t{kMostRowThreads} * kMostRounds;
    const int64_t most = on_chip ? larger(in_full_cluster, kLeastClusterThreads) : kTwoPassThreads;
    plan.part_packs = static_cast<int>(even_piece(packs, most * held, kWarp));
    plan.split.parts = static_cast<int>(ceil_div(packs, plan.part_packs));
    plan.split.pass = on_chip ? Pass::kCluster : Pass::kReduce;
    rounds = ceil_div(plan.part_packs, tuning.row_round_threads * held);
  }
  int64_t threads = ceil_div(plan.part_packs, held * rounds);
  // A short float32 row with one input is faster in a larger team, whose accesses are longer.
  if (view.input_type == Dtype::kFloat32 && input_count(view) == 1 && !splits &&
      packs <= int64_t{kWarp} * kSpreadPacks) {
    threads = ceil_div(packs, kSpreadPacks);
  }
  if (splits || threads > kWarp) {
    plan.block_threads = plan.team_size = static_cast<int>(round_up(threads, kWarp));
    return plan;
  }
  // With fewer than four threads, one access of a team would not cover whole sectors.
  const int64_t least = plan.ragged ? larger(pack_size(view), 4) : 4;
  plan.light = !plan.ragged && packs <= kMostLightPacks;
  plan.team_size =
      static_cast<int>(power_of_two_above(plan.light ? packs : larger(threads, least)));
  plan.block_threads = kSharedBlockThreads;
  return plan;
}

}  // namespace gradops::cuda
