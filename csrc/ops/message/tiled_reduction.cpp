#include "ops/message/tiled_reduction.h"

#include "core/slice/registry.h"
#include "cuda/common/tuning.h"
#include "ops/framework/engines.h"
#include "ops/segment/segment_values.h"

namespace gradops {
namespace {

// `by_group.out` is the result or its gradient.
void run_in_tiles(Formula formula, const Aggregation& call, const Tensor& x, const Tensor& x_grad,
                  const Aggregated& by_group) {
  FormulaOptions options;
  options.scale = call.is_sum() ? 0 : call.reduce == Reduce::kMax ? 1 : -1;
  options.averages = call.reduce == Reduce::kMean;
  const Tensor &out = by_group.out, &statistics = by_group.statistics;
  SegmentValues values(formula, options, x, {}, x_grad, out.dim() - 2);
  SliceView& view = values.view.values;
  view.slice_input_type = view.input_type;
  view.per_slice[0] = values.operand(out);
  if (options.averages) {
    view.per_slice[formula == Formula::kGroupSum ? 1 : 2] =
        values.operand(statistics.select(-2, 0).expand(out.sizes()));
  }
  for (int kind = 0; kind < 2 && !call.is_sum(); ++kind)
    view.per_slice[1 + kind] = values.operand(statistics.select(-2, kind));
  values.group_by(call.pattern.offsets());
  run_on(out.device(), values.view);
}

}  // namespace

bool suits_tiles(const Aggregation& call, const Tensor& model) {
  const bool is_plain = call.by_entry && !call.in[kPartWeights].defined() && !call.relu &&
                        call.shift == 0 && !call.is_softmax();
  // Through a permutation, the pattern engine is the faster at every width.
  return is_plain && model.is_cuda() && !call.pattern.order() && call.pattern.entries() > 0 &&
         model.size(-1) <= cuda::tuning.tile_most_channels;
}

void reduce_in_tiles(const Aggregation& call, const Aggregated& results) {
  run_in_tiles(call.is_sum() ? Formula::kGroupSum : Formula::kGroupExtreme, call, call.in[kPartX],
               {}, results);
}

void share_in_tiles(const Aggregation& call, const Aggregated& upstream, const Tensor& x_grad) {
  run_in_tiles(Formula::kGroupShare, call, call.is_sum() ? Tensor() : call.in[kPartX], x_grad,
               upstream);
}

}  // namespace gradops
