// Chooses the box kernel's box, its layout in shared memory, its teams and its walks.
#include <utility>

#include "cuda/slice/alignment.h"
#include "cuda/slice/plans.h"

namespace gradops::cuda {
namespace {

// Measured on an H100 and an H200. A box's size is that of all its inputs together.
// Small enough that several blocks share a multiprocessor, and overlap their loads and stores.
constexpr int kBoxBytes = 32768, kClusterBoxBytes = 32768;
// A box may grow to this size if that keeps its slices on chip.
constexpr int kMostBoxBytes = 65536;
// The shortest contiguous run worth fetching: a cache line. With two passes no slice has to fit on
// chip, so runs can be longer.
constexpr int kRunBytes = 128, kTwoPassRunBytes = 256;
// Threads that share a slice take at least this many of its elements each, to repay their merge.
constexpr int kLeastThreadRows = 8;

// Axes from the fastest in memory to the slowest. A broadcast operand has no order of its own.
std::array<Axis, 3> memory_order(const Strides& strides, const Strides& extents) {
  bool broadcast = false;
  for (int axis = 0; axis < 3; ++axis) broadcast |= extents[axis] > 1 && strides[axis] == 0;
  std::array<Axis, 3> order{kInner, kAlong, kOuter};
  const auto rank = [&](Axis axis) {
    return extents[axis] == 1 ? INT64_MAX : broadcast ? int64_t{axis} : strides[axis];
  };
  std::sort(order.begin(), order.end(), [&](Axis x, Axis y) {
    return std::make_pair(rank(x), x) < std::make_pair(rank(y), y);
  });
  return order;
}

// `extents` and `global` count packs along kInner if the walk moves runs. Rows that are
// `row_multiple` apart are misaligned alike, which makes them cheaper for one thread to move.
Walk plan_walk(const Strides& extents, const Strides& global, const Strides& shared,
               const std::array<Axis, 3>& order, int row_multiple = 1) {
  Walk walk;
  walk.threads = 1;
  for (int level = 0; level < 3; ++level) {
    const Axis axis = order[level];
    auto threads = static_cast<int>(smaller(extents[axis], kBoxThreads / walk.threads));
    if (level == 1 && threads > row_multiple && threads < extents[axis])
      threads -= threads % row_multiple;
    walk.loops[level] = {axis, Divisor(threads), Divisor(walk.threads),
                         static_cast<int>(shared[axis]), global[axis]};
    walk.threads *= threads;
  }
  const auto trips = [&](const Walk::Loop& loop) {
    return ceil_div(extents[loop.axis], loop.threads.value);
  };
  std::sort(std::begin(walk.loops), std::end(walk.loops),
            [&](const auto& x, const auto& y) { return trips(x) > trips(y); });
  return walk;
}

class BoxPlanner {
 public:
  // Every size of a box is divided by `shrinkage`.
  BoxPlanner(const SliceView& view, int most_cluster_blocks, int shrinkage)
      : view_(view),
        pack_(pack_size(view)),
        most_cluster_blocks_(most_cluster_blocks),
        shrinkage_(shrinkage) {
    plan_.view = view;
    const Axis fastest = fastest_axis(view.result);
    for (const Operand* input : {&view.a, &view.b}) {
      if (input->data == nullptr || is_broadcast(*input)) continue;
      elementwise_ |= fastest_axis(*input) != fastest;
      needs_outer_run_ |= fastest_axis(*input) == kOuter && view.inner * view.length > 1;
    }
    elementwise_ |= view.inner > 1 && view.result.inner != 1;
    // Short misaligned runs would be mostly padding.
    elementwise_ |= is_ragged(view, kInner) && view.inner < 4 * pack_ && view.length > 1 &&
                    view.result.along != view.inner;
    plan_.packed =
        !elementwise_ && !traits_of(view.formula).is_one_way() && !is_ragged(view, kInner);
    plan_.ragged = !elementwise_ && !plan_.packed;
    lanes_ = plan_.packed ? pack_ : 1;
    own_result_box_ = !plan_.packed && size_of(view.input_type) != size_of(view.result_type);
  }

  BoxPlan plan() {
    choose_slab();
    choose_shared_layout();
    choose_teams();
    plan_walks();
    place_in_shared_memory();
    for (int axis = 0; axis < 3; ++axis) {
      plan_.boxes[axis] = ceil_div(extents_of(view_)[axis], plan_.extent[axis]);
    }
    plan_.panels = view_.batches() * plan_.boxes[kOuter] * plan_.boxes[kInner];
    plan_.split.parts = static_cast<int>(plan_.boxes[kAlong]);
    plan_.split.width = plan_.team_stride * lanes_;
    return plan_;
  }

 private:
  bool stages_slice_input() const {
    const FormulaTraits traits = traits_of(view_.formula);
    return traits.read_per_slice > 0 && !traits.is_one_way();
  }

  Axis fastest_axis(const Operand& operand) const {
    return memory_order(strides_of(operand), extents_of(view_))[0];
  }

  bool is_broadcast(const Operand& operand) const {
    return (view_.inner > 1 && operand.inner == 0) || (view_.length > 1 && operand.along == 0);
  }

  int64_t elements_in(int bytes) const {
    // A one-way formula gains more from further blocks than from larger ones.
    if (traits_of(view_.formula).is_one_way()) bytes = bytes * 3 / 4;
    return bytes / shrinkage_ /
           (input_count(view_) * size_of(view_.input_type) +
            (own_result_box_ ? size_of(view_.result_type) : 0));
  }

  // The width of equal strips of `inner`, each at most `most` wide.
  int64_t width_within(int64_t most) const {
    const int64_t sector = larger(32 / size_of(view_.input_type), pack_);
    return view_.inner <= most ? view_.inner
                               : even_piece(view_.inner, larger(most, sector), sector);
  }

  void set_slab(int64_t width, int64_t rows) {
    plan_.extent[kInner] = static_cast<int>(width);
    plan_.extent[kAlong] = static_cast<int>(rows);
  }

  int64_t run_within(int bytes) const {
    const int64_t run = smaller(bytes / size_of(view_.input_type), kBoxThreads * lanes_);
    // Misaligned runs waste sectors at both ends, so a slab that is nearly one run stays whole.
    return plan_.ragged && view_.inner <= smaller(3 * run, kBoxThreads) ? view_.inner
                                                                        : width_within(run);
  }

  // Padding may add half again to a box that is not packed, and a block may have 99 KB.
  int64_t most_elements() const {
    return elements_in(plan_.packed ? kMostBoxBytes : kMostBoxBytes * 7 / 8);
  }

  void split_slab() {
    for (const int run_bytes : {kRunBytes, kRunBytes / 2}) {
      const int64_t width = run_within(run_bytes),
                    rows = ceil_div(view_.length, most_cluster_blocks_);
      if (rows * width > most_elements()) continue;
      set_slab(width,
               even_piece(view_.length, larger(rows, elements_in(kClusterBoxBytes) / width)));
      plan_.split.pass = plan_.extent[kAlong] < view_.length ? Pass::kCluster : Pass::kWhole;
      return;
    }
    const int64_t width = run_within(kTwoPassRunBytes);
    set_slab(width, even_piece(view_.length, elements_in(kBoxBytes) / width));
    plan_.split.pass = Pass::kReduce;
  }

  void choose_slab() {
    constexpr int64_t kOuterRun = 16;
    const int64_t length = view_.length, run = run_within(kRunBytes);
    if (length * run > most_elements()) return split_slab();
    int64_t budget = elements_in(kBoxBytes);
    if (needs_outer_run_ && length * smaller(run, kOuterRun) * kOuterRun <= budget) {
      budget /= kOuterRun;
    } else if (length * run > budget) {
      return set_slab(run, length);
    }
    // Strips of a misaligned slab share sectors, which costs more than a large box.
    const bool fits =
        length * view_.inner <= (plan_.ragged && !needs_outer_run_ ? most_elements() : budget);
    // Powers of two keep every thread busy, which is worth a larger box.
    set_slab(fits ? view_.inner : width_within(power_of_two_below(budget * 3 / 2 / length)),
             length);
  }

  // How many axes of `operand`'s box form one contiguous run.
  int run_axes_of(const Operand& operand) const {
    if (view_.inner > 1 && operand.inner != 1) return 0;
    if (plan_.extent[kInner] < view_.inner) return 1;
    if (view_.length > 1 && operand.along != view_.inner) return 1;
    if (plan_.extent[kAlong] < view_.length) return 2;
    return view_.outer > 1 && operand.outer != view_.inner * view_.length ? 2 : 3;
  }

  void choose_shared_layout() {
    const int run_axes = run_axes_of(view_.result);
    const auto stride = [&](int dense, int axes, int64_t global) {
      // Odd strides keep a transposing walk free of bank conflicts.
      if (elementwise_) return dense | 1;
      if (!plan_.ragged || run_axes >= axes) return dense;
      // Far enough apart that two runs never share a pack, and misaligned as the result is.
      const int apart = dense + pack_ - 1;
      return apart + static_cast<int>((global - apart) & (pack_ - 1));
    };
    plan_.along_stride = stride(plan_.extent[kInner], 2, view_.result.along);
    plan_.outer_stride = stride(plan_.extent[kAlong] * plan_.along_stride, 3, view_.result.outer);
    const int64_t slabs = elements_in(kBoxBytes + kBoxBytes / 16) / plan_.outer_stride;
    plan_.extent[kOuter] = plan_.split.pass != Pass::kWhole
                               ? 1
                               : static_cast<int>(smaller(larger(slabs, 1), view_.outer));
  }

  void choose_teams() {
    const int64_t units = ceil_div(plan_.extent[kInner], lanes_), rows = plan_.extent[kAlong];
    plan_.units = Divisor(static_cast<int>(units));
    int64_t stride = smaller(power_of_two_above(units), kBoxThreads);
    if (plan_.split.pass != Pass::kWhole) {
      plan_.team_stride = static_cast<int>(stride);
      plan_.team_size = kBoxThreads / plan_.team_stride;
      return;
    }
    int& slabs = plan_.extent[kOuter];
    int64_t size = larger(kBoxThreads / power_of_two_below(slabs * units), 1);
    if (plan_.outer_stride % 2 == 0) {
      // Slabs an even stride apart collide in the banks, so neighbours go down the slab instead.
      const int64_t in_one_access = plan_.packed ? 8 : kWarp;
      const int64_t least_rows = plan_.packed ? 4 : kLeastThreadRows;
      size = larger(
          size, smaller(in_one_access / stride, power_of_two_below(rows * lanes_ / least_rows)));
    }
    size = smaller(size, power_of_two_above(rows));
    plan_.team_size = static_cast<int>(size);
    plan_.team_stride = static_cast<int>(smaller(stride, kBoxThreads / size));
    // The teams take the units in rounds. Drop slabs rather than leave the last round half idle.
    const int64_t teams = kBoxThreads / size, full_rounds = slabs * units / teams;
    if (slabs < view_.outer && full_rounds > 0 && slabs * units % teams < teams / 2)
      slabs = static_cast<int>(larger(full_rounds * teams / units, 1));
  }

  Walk walk_of(const Operand& operand, Dtype type, bool aligned) const {
    Strides extents{plan_.extent[kInner], plan_.extent[kAlong], plan_.extent[kOuter]};
    Strides global = strides_of(operand), shared{1, plan_.along_stride, plan_.outer_stride};
    int run_axes =
        elementwise_ || !aligned ? 0 : std::min(run_axes_of(operand), run_axes_of(view_.result));
    if (plan_.ragged && run_axes < run_axes_of(view_.result)) run_axes = 0;
    if (run_axes == 0) return plan_walk(extents, global, shared, memory_order(global, extents));

    for (int axis = 1; axis < run_axes; ++axis) extents[kInner] *= std::exchange(extents[axis], 1);
    extents[kInner] = packs_in_run(static_cast<int>(extents[kInner]), pack_, plan_.ragged);
    global[kInner] = shared[kInner] = pack_;
    Walk walk =
        plan_walk(extents, global, shared, {kInner, kAlong, kOuter}, plan_.ragged ? pack_ : 1);
    walk.run_axes = run_axes;
    walk.one_run = extents[kAlong] == 1 && extents[kOuter] == 1;
    walk.low = operand.data;
    walk.high = static_cast<const char*>(operand.data) + view_.span(operand) * size_of(type);
    return walk;
  }

  void plan_walks() {
    plan_.a = walk_of(view_.a, view_.input_type, lines_up(view_, view_.a));
    if (view_.b.data != nullptr)
      plan_.b = walk_of(view_.b, view_.input_type, lines_up(view_, view_.b));
    plan_.result = walk_of(view_.result, view_.result_type, true);
    if (stages_slice_input()) {
      const Strides extents{plan_.extent[kInner], 1, plan_.extent[kOuter]};
      const Strides global = strides_of(view_.per_slice[0]);
      plan_.slice_input =
          plan_walk(extents, global, {1, 0, extents[kInner]}, memory_order(global, extents));
    }
  }

  void place_in_shared_memory() {
    int used = 0;
    const auto take = [&](int64_t count, int size) {
      return std::exchange(used, used + static_cast<int>(round_up(count * size, 16)));
    };
    const int64_t elements =
        int64_t{plan_.extent[kOuter]} * plan_.outer_stride + (plan_.ragged ? 2 * pack_ : 0);
    take(elements, size_of(view_.input_type));
    if (view_.b.data != nullptr) plan_.b_at = take(elements, size_of(view_.input_type));
    if (own_result_box_) plan_.result_at = take(elements, size_of(view_.result_type));
    if (stages_slice_input()) {
      plan_.slice_input_at = take(int64_t{plan_.extent[kOuter]} * plan_.extent[kInner],
                                  size_of(view_.slice_input_type));
    }
    if (plan_.team_size > 1 && plan_.team_size * plan_.team_stride > kWarp) {
      plan_.scratch_at =
          take(int64_t{kBoxThreads} * lanes_, size_of(accumulation_type(view_.input_type)));
    }
    if (plan_.split.pass == Pass::kCluster) {
      plan_.mailbox_at = take(int64_t{4} * plan_.team_stride * lanes_,
                              size_of(accumulation_type(view_.input_type)));
    }
    plan_.shared_bytes = used;
  }

  const SliceView& view_;
  const int pack_, most_cluster_blocks_, shrinkage_;
  int lanes_ = 1;
  bool elementwise_ = false;  // no packs move, as when operands are transposed
  bool needs_outer_run_ = false;
  bool own_result_box_ = false;  // otherwise the result overwrites `a`
  BoxPlan plan_;
};

}  // namespace

BoxPlan plan_boxes(const SliceView& view, int most_cluster_blocks, int most_shared_bytes) {
  const BoxPlan usual = BoxPlanner(view, most_cluster_blocks, 1).plan();
  return usual.shared_bytes <= most_shared_bytes ? usual
                                                 : BoxPlanner(view, most_cluster_blocks, 2).plan();
}

}  // namespace gradops::cuda
