// From a view of a norm to the launch of as many blocks as the device runs at once.
#include "cuda/slice/norm_rows.cuh"

namespace gradops::cuda {
namespace {

template <class T>
bool can_hold_rows(const NormGradView& view) {
  constexpr int N = kPackSize<T>;
  const int64_t phases = phase_of<N>(static_cast<const T*>(view.x)) |
                         phase_of<N>(static_cast<const T*>(view.grad)) | view.x_pitch |
                         view.grad_pitch | view.width;
  return phases % N == 0 && view.width <= kMostNormThreads * kNormPacks * N;
}

template <class T, class Columns, bool kIsGradient>
void launch_rows(const NormGradView& view, Context& context) {
  constexpr int kSharedBlockThreads = 128;
  const int64_t wanted = smaller(ceil_div(view.width, Columns::N * kNormPacks), kMostNormThreads);
  const bool is_small = Columns::kHoldsRows && wanted <= kWarp;
  NormPlan plan{view};
  plan.team_size = is_small ? power_of_two_above(wanted) : round_up(wanted, kWarp);
  const int threads = is_small ? kSharedBlockThreads : plan.team_size;
  const auto kernel = view.centres ? norm_rows_kernel<T, Columns, true, kIsGradient>
                                   : norm_rows_kernel<T, Columns, false, kIsGradient>;
  int resident = 1;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, 0));
  // Each block reads the weights and writes a set of sums, which one row would not repay.
  constexpr int64_t kLeastRounds = kIsGradient ? 4 : 1;
  const int64_t block_teams = threads / plan.team_size,
                blocks = smaller(ceil_div(view.rows, block_teams * kLeastRounds),
                                 int64_t{resident} * context.multiprocessors);
  plan.teams = blocks * block_teams;
  plan.rows_ahead = 1;  // none and two are both slower
  plan.sets = is_small ? blocks * (threads / kWarp) : blocks;
  const int kinds = view.column_sums();
  const size_t bytes = plan.sets * kinds * view.width * sizeof(Acc<T>);
  if (kinds > 0)
    plan.sums = Columns::kHoldsRows ? context.scratch(bytes) : zeroed_scratch(bytes, context);
  launch(kernel, {blocks, threads}, context, plan);
  if (kinds == 0) return;
  Grid grid{ceil_div(view.width, kFinishedColumns), kFinishThreads, 0, true};
  grid.blocks_y = kinds;
  launch(finish_columns_kernel<T>, grid, context, plan);
}

template <class T, bool kIsGradient>
void run_rows(const NormGradView& view, Context& context) {
  if constexpr (sizeof(T) < 8) {
    if (can_hold_rows<T>(view)) return launch_rows<T, HeldColumns<T>, kIsGradient>(view, context);
  }
  launch_rows<T, StreamedColumns<T>, kIsGradient>(view, context);
}

}  // namespace

void run(const NormView& view, Context& context) {
  with_dtype(view.type, [&](auto element) { run_rows<decltype(element), false>({view}, context); });
}

void run(const NormGradView& view, Context& context) {
  with_dtype(view.type, [&](auto element) { run_rows<decltype(element), true>(view, context); });
}

}  // namespace gradops::cuda
