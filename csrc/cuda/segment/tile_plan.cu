// The sizes of the tiles, and the choice of launches.
#include <algorithm>

#include "core/slice/trace.h"
#include "cuda/segment/tile_edges.cuh"

namespace gradops::cuda {
namespace {

// The largest power of two, up to a pack, that divides `bytes`.
int alignment_of(int64_t bytes) { return static_cast<int>((bytes | 16) & -(bytes | 16)); }

// A window in shared memory lies as far past a pack's boundary as `model` does.
TileOperand tile_operand(const SegmentView& view, const TilePlan& plan, const Operand& operand,
                         const Operand& model) {
  if (operand.data == nullptr) return {};
  const SliceView& values = view.values;
  const int size = size_of(values.input_type);
  const auto address = [](const Operand& of) { return reinterpret_cast<intptr_t>(of.data); };
  const auto outer_bytes = [&](const Operand& of) {
    return values.outer > 1 ? of.outer * size : 0;
  };
  const auto has_rows = [&](const Operand& of) { return values.inner == 1 || of.inner == 1; };
  const auto is_run = [&](const Operand& of) {
    return view.order.data == nullptr && plan.sheets == 1 && has_rows(of) &&
           of.along == values.inner &&
           alignment_of(address(of) | outer_bytes(of)) >= size * heads_per_lane(values);
  };
  TileOperand made{static_cast<char*>(operand.data), outer_bytes(operand), operand.along * size,
                   operand.inner * size};
  const int64_t phases = (address(operand) - address(model)) | (made.outer - outer_bytes(model));
  if (is_run(operand) && is_run(model) && phases % 16 == 0) return made;
  const int unit = alignment_of(address(operand) | made.outer | made.along | values.inner * size);
  made.unit = !has_rows(operand) ? size : unit == 16 ? 16 : larger(smaller(unit, 4), size);
  return made;
}

// Cuts the heads into sheets, and so the view into problems.
TilePlan plan_problems(const SegmentView& view, const FormulaTraits& formula) {
  const SliceView& values = view.values;
  TilePlan plan{view.by_offsets.offsets};
  plan.batches = view.by_offsets.batches;
  plan.all_entries = values.length;
  plan.entries = values.length / plan.batches;
  plan.groups = view.by_offsets.groups;
  plan.top_probe_bits = larger(bits_for(plan.groups) - 1, 0) / kProbeBits * kProbeBits;
  plan.heads = values.inner;
  plan.pitch = smaller(values.inner, kWarp * heads_per_lane(values));
  plan.across_bits = bits_for(plan.pitch / heads_per_lane(values));
  const int64_t sheets = ceil_div(values.inner, plan.pitch),
                problems = values.outer * view.by_offsets.batches * sheets;
  if (problems > INT32_MAX) check(cudaErrorInvalidConfiguration);
  plan.sheets = sheets;
  plan.problems = problems;

  const Operand& model = formula.maps ? values.result : values.a;
  plan.a = tile_operand(view, plan, values.a, model);
  plan.b = tile_operand(view, plan, values.b, model);
  plan.result = tile_operand(view, plan, model, model);
  plan.order = view.order;
  plan.options = values.options;
  std::copy_n(values.per_slice, kGroupOperands, plan.per_group);
  plan.is_first_per_group_narrow = values.slice_input_type == values.input_type;
  plan.keys = view.by_keys;
  return plan;
}

// Returns whether the input is small: its tiles are then not full, and all run at once.
bool choose_sizes(TilePlan& plan, int element_bytes, const FormulaTraits& formula,
                  const Context& context) {
  // A block's shared memory besides its window and queues, and the slack for rounding those.
  constexpr int kOtherBytes = 2560, kSlackBytes = 128;
  constexpr int kLeastBytes = 12 * 1024, kLeastTileElements = 512, kLeastOverhang = 4;
  // All but the last window of a spilled group are read twice. A group of more windows than this is
  // cut into pieces.
  constexpr int kMostWholeWindows = 2;

  plan.shared_bytes =
      tuning.tile_kb > 0
          ? tuning.tile_kb * 1024
          : larger(context.multiprocessor_shared_bytes / kTileBlocks - kOtherBytes, kLeastBytes);
  const int room = plan.shared_bytes - kSlackBytes,
            entry_bytes = formula.inputs * plan.pitch * element_bytes;
  plan.window_entries = room / entry_bytes;
  // A one-way formula moves a value for each head of a group, which evens out the tiles' times.
  const int group_bytes = kBytesPerGroup + (formula.is_one_way() ? entry_bytes : 0);
  plan.group_room = plan.has_offsets() ? ceil_div(group_bytes << kFractionBits, entry_bytes) : 0;
  const int64_t line = plan.entries + plan.shift(plan.groups) + 1;

  // Every key may begin a group, and the longer classes' queues take a third of a byte an entry.
  const int line_bytes = entry_bytes + (plan.has_offsets() ? 0 : kBytesPerGroup);
  const int64_t most = 3 * room / (3 * line_bytes + 1) - 1,
                mean = plan.has_offsets() ? plan.entries / plan.groups : most / 16;
  const int64_t full = most - larger(std::clamp(2 * mean, most / 16, most / 5), kLeastOverhang);
  const int64_t blocks = int64_t{tuning.tile_least_blocks} * context.multiprocessors;
  const int64_t filling = blocks == 0 ? full : ceil_div(line * plan.problems, blocks);
  plan.tile_entries = smaller(larger(filling, ceil_div(kLeastTileElements, plan.pitch)), full);
  plan.overhang = most - plan.tile_entries;
  const int64_t tiles = ceil_div(line, plan.tile_entries);
  if (tiles * plan.problems > INT32_MAX) check(cudaErrorInvalidConfiguration);
  plan.tiles = tiles;
  const double share = static_cast<double>(plan.tile_entries << kFractionBits) / line;
  plan.mean_entries =
      plan.has_offsets() ? share * plan.entries : plan.tile_entries << kFractionBits;
  plan.mean_groups = share * plan.groups;

  const bool is_small = plan.tile_entries < full;
  const int held_bits = kMostHeldBits + kWarpBits - plan.across_bits;
  plan.warp_class = held_bits - kLeastHeldBits + 1;
  plan.most_warp_entries = larger(plan.tile_entries / 3, 2 << held_bits);
  // A one-way formula reads nothing twice, so it loses nothing by cutting a group.
  plan.most_whole_entries =
      plan.window_entries * (is_small || formula.is_one_way() ? 1 : kMostWholeWindows);
  plan.most_waiting_entries =
      formula.is_one_way() ? 0
                           : plan.tile_entries * tuning.tile_most_waiting * context.multiprocessors;
  plan.most_polls = tuning.tile_most_polls;
  plan.piece_bits =
      formula.reduces && !is_small ? bits_for(ceil_div(tiles, tuning.tile_most_pieces)) : 0;
  return is_small;
}

void take_scratch(TilePlan& plan, int64_t slot_bytes, Context& context) {
  const int64_t edges = plan.problems * (plan.tiles + int64_t{1}),
                slots_bytes = 2 * edges * slot_bytes;
  plan.edges = static_cast<TileEdge*>(
      context.scratch(edges * (sizeof(TileEdge) + 2 * sizeof(unsigned)) + slots_bytes));
  plan.slots = plan.edges + edges;
  plan.reduced = reinterpret_cast<unsigned*>(static_cast<char*>(plan.slots) + slots_bytes);
  plan.unfinished = plan.reduced + edges;
}

constexpr int kEdgeWarps = 8;

// A warp for each edge. A tile that searched for its own would keep its shared memory idle.
__global__ void __launch_bounds__(kEdgeWarps* kWarp)
    edges_kernel(const __grid_constant__ TilePlan plan) {
  let_next_kernel_start();
  const unsigned own = blockIdx.x * kEdgeWarps + warp_index();
  const unsigned problem = own / (plan.tiles + 1);
  if (problem >= plan.problems) return;
  if (own == 0 && lane_index() == 0) plan.unfinished[0] = 0;
  const TileEdge edge = find_edge(plan, problem, own - problem * (plan.tiles + 1));
  if (lane_index() == 0) plan.edges[own] = edge, plan.reduced[own] = 0;
}

}  // namespace

// A small input is bound by its launches, so it takes one. So do problems of one tile each, whose
// edges need no search and could take more memory than their values. Any other input takes up to
// three launches, which overlap.
void launch_tiles(void (*kernel)(TilePlan), int partial_bytes, const SegmentView& view,
                  Context& context) {
  const FormulaTraits formula = traits_of(view.values.formula);
  TilePlan plan = plan_problems(view, formula);
  const bool is_small = choose_sizes(plan, size_of(view.values.input_type), formula, context);
  const bool may_cut = formula.reduces && plan.entries > plan.most_whole_entries;
  if (segment_trace.on) {
    segment_trace.facts = {{"tile_entries", plan.tile_entries},
                           {"overhang", plan.overhang},
                           {"window_entries", plan.window_entries},
                           {"most_whole_entries", plan.most_whole_entries},
                           {"most_waiting_entries", plan.most_waiting_entries}};
  }
  Grid grid{int64_t{plan.problems} * plan.tiles, kTileThreads,
            static_cast<size_t>(plan.shared_bytes)};
  if ((is_small || plan.tiles == 1) && !may_cut) return launch(kernel, grid, context, plan);
  take_scratch(plan, may_cut ? partial_bytes * heads_per_lane(view.values) << plan.across_bits : 0,
               context);
  plan.stage = TileStage::kAllAtOnce;
  if (is_small && launch_all_at_once(kernel, grid, context, plan)) return;

  launch(edges_kernel, {ceil_div(grid.blocks + plan.problems, kEdgeWarps), kEdgeWarps * kWarp},
         context, plan);
  plan.stage = TileStage::kFirst;
  grid.overlaps = true;
  launch(kernel, grid, context, plan);
  if (!may_cut) return;
  plan.stage = TileStage::kFinishing;
  grid.blocks = smaller(grid.blocks, kTileBlocks * context.multiprocessors);
  launch(kernel, grid, context, plan);
}

}  // namespace gradops::cuda
