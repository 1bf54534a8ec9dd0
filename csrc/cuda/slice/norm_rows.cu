// From a view of a norm to its launches.
#include "cuda/slice/norm_rows.cuh"

namespace gradops::cuda {
namespace {

template <class T, bool kIsGradient>
bool can_hold_rows(const NormGradView& view, const Context& context) {
  constexpr int N = kPackSize<T>;
  const auto address = [](const void* data) { return reinterpret_cast<uintptr_t>(data); };
  const uintptr_t addresses =
      address(view.x) | address(view.grad) | address(view.weight.data) | address(view.bias.data);
  const int64_t threads = round_up(ceil_div(view.width, kNormPacks * N), kWarp);
  return addresses % 16 == 0 && (view.x_pitch | view.grad_pitch | view.width) % N == 0 &&
         threads <= kMostNormThreads &&
         kExchangeBytes + threads * HeldColumns<T, kIsGradient>::kSharedBytesPerThread <=
             context.most_shared_bytes();
}

template <class T, template <class, bool> class ColumnsOf, bool kIsGradient>
void launch_rows(const NormGradView& view, Context& context) {
  using Columns = ColumnsOf<T, kIsGradient>;
  // Each block of the gradient writes a set of sums, so those blocks are large and few. The forward
  // pass has none, and balances better with small blocks that come and go.
  constexpr int kForwardThreads = 128, kMostForwardRounds = 4, kLeastGradientRounds = 4;
  const int room =
      (context.most_shared_bytes() - kExchangeBytes) / larger(Columns::kSharedBytesPerThread, 1);
  const int shared_threads =
      power_of_two_below(smaller(room, kIsGradient ? kMostNormThreads : kForwardThreads));
  const int64_t wanted = smaller(ceil_div(view.width, Columns::N * kNormPacks), kMostNormThreads);
  NormPlan plan{view};
  plan.team_size =
      Columns::kHoldsRows && wanted < kWarp ? power_of_two_above(wanted) : round_up(wanted, kWarp);
  const int block_teams = Columns::kHoldsRows ? larger(shared_threads / plan.team_size, 1) : 1;
  Grid grid{1, block_teams * plan.team_size};
  grid.shared_bytes = kExchangeBytes + grid.threads * Columns::kSharedBytesPerThread;
  const auto kernel = view.centres ? norm_rows_kernel<T, ColumnsOf, true, kIsGradient>
                                   : norm_rows_kernel<T, ColumnsOf, false, kIsGradient>;
  allow_shared_memory(reinterpret_cast<const void*>(kernel), grid, context);
  int resident = 1;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, grid.threads,
                                                      grid.shared_bytes));
  const int64_t wave = int64_t{resident} * context.multiprocessors;
  const auto blocks_for = [&](int64_t rounds) { return ceil_div(view.rows, block_teams * rounds); };
  plan.blocks = grid.blocks =
      kIsGradient ? smaller(blocks_for(kLeastGradientRounds), wave)
                  : smaller(blocks_for(1), round_up(blocks_for(kMostForwardRounds), wave));
  const int64_t teams = grid.blocks * block_teams;
  plan.rounds = view.rows / teams;
  plan.longer_teams = view.rows % teams;
  plan.x_step = teams * view.x_pitch;
  plan.grad_step = teams * view.grad_pitch;
  plan.result_step = teams * view.width;

  const int kinds = view.column_sums();
  const size_t bytes = plan.blocks * kinds * view.width * sizeof(Acc<T>);
  if (kinds > 0)
    plan.sums = Columns::kHoldsRows ? context.scratch(bytes) : zeroed_scratch(bytes, context);
  launch(kernel, grid, context, plan);
  if (kinds == 0) return;
  Grid finishing{ceil_div(view.width, kFinishedColumns), kFinishThreads, 0, true};
  finishing.blocks_y = kinds;
  launch(finish_columns_kernel<T>, finishing, context, plan);
}

template <class T, bool kIsGradient>
void run_rows(const NormGradView& view, Context& context) {
  if constexpr (sizeof(T) < 8) {
    if (can_hold_rows<T, kIsGradient>(view, context))
      return launch_rows<T, HeldColumns, kIsGradient>(view, context);
  }
  launch_rows<T, StreamedColumns, kIsGradient>(view, context);
}

}  // namespace

void run(const NormView& view, Context& context) {
  with_dtype(view.type, [&](auto element) { run_rows<decltype(element), false>({view}, context); });
}

void run(const NormGradView& view, Context& context) {
  with_dtype(view.type, [&](auto element) { run_rows<decltype(element), true>(view, context); });
}

}  // namespace gradops::cuda
