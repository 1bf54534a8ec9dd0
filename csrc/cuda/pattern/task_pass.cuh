// The launches of one pass over one side of a pattern, by its plan.
#pragma once

#include "cuda/pattern/task_team.cuh"

namespace gradops::cuda {

// What a kernel reads for each entry.
struct Gathering {
  int operands;        // how many operands it gathers a head of
  int64_t lane_bytes;  // the bytes that a lane reads of each
  bool reads_scalars;  // whether it also reads per-entry numbers
};

// The pieces of heavy lines are merged through `Sums`.
template <class Sums>
class SidePass {
 public:
  SidePass(const PlannedLines& side, int64_t batches, int64_t heads, Gathering gathering)
      : side_(side), batches_(batches), heads_(heads), gathering_(gathering) {}

  size_t partial_bytes(int lane_bits) const {
    return slots() * Sums::kQuads * sizeof(uint4) << lane_bits;
  }

  unsigned* counters(Context& context) const {
    const LinePlan& plan = side_.plan;
    if (slots() == 0 ||
        (plan.lends_counters && slots() <= plan.room.pieces * LinePlan::kCountersPerPiece))
      return plan.counters();
    return static_cast<unsigned*>(zeroed_scratch(slots() * sizeof(unsigned), context));
  }

  template <class Launch>
  void run(void (*kernel)(Launch), Launch arguments, unsigned* counters, bool overlaps,
           Context& context) const {
    constexpr int64_t kMostRanks = 65535;  // of a grid along y and z
    const LinePlan& plan = side_.plan;
    arguments.lines = side_.lines;
    arguments.plan = plan;
    arguments.arrivals = counters;
    arguments.walked_heads = heads_;
    arguments.head_bits = head_bits(arguments.lane_bits, context);
    const int64_t tasks = plan.counts.pieces + plan.counts.long_lines + plan.lines,
                  head_sets = ceil_div(heads_, 1 << arguments.head_bits);
    Grid grid{ceil_div(tasks << (arguments.lane_bits + arguments.head_bits), kTaskThreads),
              kTaskThreads, 0, overlaps};
    for (int64_t batch = 0; tasks > 0 && batch < batches_; batch += kMostRanks) {
      for (int64_t set = 0; set < head_sets; set += kMostRanks) {
        arguments.first_batch = batch;
        arguments.first_head = set << arguments.head_bits;
        grid.blocks_y = smaller(head_sets - set, kMostRanks);
        grid.blocks_z = smaller(batches_ - batch, kMostRanks);
        launch(kernel, grid, context, arguments);
      }
    }
  }

 private:
  size_t slots() const { return side_.plan.counts.pieces * batches_ * heads_; }

  // The device works through one set of heads at a time. A set fills a warp, unless that would
  // leave many lanes idle, or a smaller one keeps the rows that it gathers in L2.
  int head_bits(int lane_bits, const Context& context) const {
    constexpr int64_t kLineBytes = 128, kLeastReuse = 5;
    int bits = bits_for(kWarp) - lane_bits;
    while (bits > 0 && round_up(heads_, 1 << bits) * 8 > heads_ * 9) --bits;
    const Lines& lines = side_.lines;
    // Each set would fetch a whole sector for its few per-entry numbers.
    const bool may_shrink =
        !gathering_.reads_scalars && lines.entries >= kLeastReuse * lines.partner_count;
    const int64_t head_bytes = gathering_.lane_bytes << lane_bits;
    for (int fewer = bits; may_shrink && fewer >= 0 && head_bytes << fewer >= kLineBytes; --fewer) {
      if (gathering_.operands * lines.partner_count * (head_bytes << fewer) <= context.l2_bytes)
        return fewer;
    }
    return bits;
  }

  const PlannedLines& side_;
  const int64_t batches_, heads_;
  const Gathering gathering_;
};

}  // namespace gradops::cuda
