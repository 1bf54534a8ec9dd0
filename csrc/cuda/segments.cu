#include <utility>

#include "cuda/segments.cuh"

namespace gradops::cuda {
namespace {

template <class T>
SegmentPlan plan_segments(const SegmentView& view, const Context& context) {
  constexpr int N = kPackSize<T>;
  const SliceView& values = view.values;
  SegmentPlan plan{values, view.order};
  plan.sheet_heads = smaller(values.inner, kWarp);
  plan.head_lanes = power_of_two_above(plan.sheet_heads);
  plan.sheets = ceil_div(values.inner, plan.sheet_heads);
  plan.problems = values.outer * plan.sheets;

  const auto is_flat = [&](const Operand& operand) {
    const auto phase = [&](const Operand& of) {
      return phase_of<N>(static_cast<const T*>(of.data));
    };
    return view.order.data == nullptr && plan.sheets == 1 && operand.along == values.inner &&
           (values.inner == 1 || operand.inner == 1) && phase(operand) == phase(values.result) &&
           (values.outer == 1 || (operand.outer - values.result.outer) % N == 0);
  };
  plan.result_flat = is_flat(values.result);
  plan.a_flat = plan.result_flat && is_flat(values.a);
  plan.b_flat = plan.result_flat && is_flat(values.b);

  Boundaries& boundaries = plan.boundaries;
  boundaries.entries = values.length;
  boundaries.tile_entries = kSegmentThreads / plan.head_lanes * kChunk;
  boundaries.tiles = ceil_div(values.length, boundaries.tile_entries);
  boundaries.most_waiting_tiles = smaller(tuning.most_segment_blocks, context.multiprocessors);
  return plan;
}

// One allocation, so that one memset clears it.
void allocate(SegmentPlan& plan, size_t slot_bytes, Context& context) {
  Boundaries& boundaries = plan.boundaries;
  const int64_t tiles = boundaries.tiles;
  size_t used = 0;
  const auto take = [&](size_t bytes) { return std::exchange(used, used + round_up(bytes, 128)); };
  const size_t tickets = take(sizeof(unsigned)), revisit_count = take(sizeof(unsigned));
  const size_t starts = take((tiles * boundaries.tile_entries / 32 + 2) * sizeof(uint32_t));
  const size_t crossings = take((tiles + 1) * sizeof(TileSpan));
  const size_t revisits = take(2 * tiles * sizeof(int)), slots = take(slot_bytes);
  char* memory = static_cast<char*>(zeroed_scratch(used, context));
  plan.tickets = reinterpret_cast<unsigned*>(memory + tickets);
  plan.slots = memory + slots;
  boundaries.revisit_count = reinterpret_cast<unsigned*>(memory + revisit_count);
  boundaries.starts = reinterpret_cast<uint32_t*>(memory + starts);
  boundaries.crossings = reinterpret_cast<TileSpan*>(memory + crossings);
  boundaries.revisits = reinterpret_cast<int*>(memory + revisits);
}

}  // namespace

void run(const SegmentView& view, Context& context) {
  with_dtype(view.values.input_type, [&](auto element) {
    using T = decltype(element);
    SegmentPlan plan = plan_segments<T>(view, context);
    const int64_t items = int64_t{plan.problems} * plan.boundaries.tiles;
    with_segment_formula<Math<T>>(view.values.formula, [&](auto formula) {
      using F = decltype(formula);
      allocate(plan, Slots<F>::bytes(items * kSlotKinds, plan.head_lanes), context);
      mark_boundaries(view, plan.boundaries, context);
      launch(segments_kernel<F, T>, {items, kSegmentThreads, sizeof(SegmentMemory<F, T>), true},
             context, plan);
    });
  });
}

}  // namespace gradops::cuda
