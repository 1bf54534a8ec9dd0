#include "ops/attention/plans.h"

#include <torch/library.h>

#ifdef GRADOPS_WITH_CUDA
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "cuda/strip/strips.h"
#include "ops/attention/seal.h"
#include "ops/framework/cards.h"
#include "ops/framework/tensor_views.h"
#endif

namespace gradops {

#ifdef GRADOPS_WITH_CUDA
namespace {

// A plan's device memory begins with the counts that its kernels found, which take this many bytes.
constexpr int64_t kFoundBytes = sizeof(PlanCounts);

void fill(LinePlan& plan, const Lines& lines, c10::Device device) {
  plan.lends_counters = true;
  run_on(device, PlanView{lines, plan});
}
void fill(StripPlan& plan, const Lines& lines, c10::Device device) {
  run_on(device, StripPlanView{lines, plan});
}

void learn(Held<LinePlan>& held, const void* found) {
  held.plan.counts = *static_cast<const PlanCounts*>(found);
}
void learn(Held<StripPlan>& held, const void* found) {
  held.plan.suits = Suits::kYes;
  if (*static_cast<const uint64_t*>(found) > held.plan.most_cells) held = {};
}

template <class Plan>
Held<Plan> derive(Plan plan, const Lines& lines, c10::Device device) {
  const Tensor memory =
      at::empty({static_cast<int64_t>(plan.bytes())}, at::TensorOptions(device).dtype(at::kByte));
  plan.memory = static_cast<char*>(memory.data_ptr());
  fill(plan, lines, device);
  return {plan, memory};
}

template <class Plan>
class Kept {
 public:
  // `limit` is the one number that the plan depends on besides the pattern's arrays.
  Kept(int64_t limit, Held<Plan> held, bool reports)
      : limit(limit), held_(std::move(held)), stream_(c10::cuda::getCurrentCUDAStream()) {
    if (reports) {
      found_ = at::empty({kFoundBytes}, at::TensorOptions(at::kByte).pinned_memory(true));
      found_.copy_(held_.memory.narrow(0, 0, kFoundBytes), true);
    }
    made_.record(stream_);
  }

  // Until the plan's counts reach the host, calls launch and allocate for the worst case.
  Held<Plan> use(bool waits) {
    if (waits) made_.synchronize();
    if (!is_made_ && made_.query()) {
      if (found_.defined()) learn(held_, found_.const_data_ptr());
      is_made_ = true;
    }
    Held<Plan> held = held_;
    if (const auto stream = c10::cuda::getCurrentCUDAStream();
        stream != stream_ && held.memory.defined()) {
      if constexpr (std::is_same_v<Plan, LinePlan>) held.plan.lends_counters = false;
      if (!is_made_) made_.block(stream);
      c10::cuda::CUDACachingAllocator::recordStream(held.memory.storage().data_ptr(), stream);
    }
    return held;
  }

  const int64_t limit;

 private:
  Held<Plan> held_;
  const c10::cuda::CUDAStream stream_;
  Tensor found_;
  at::cuda::CUDAEvent made_;
  bool is_made_ = false;
};

template <class Plan>
Held<Plan> kept_plan(const Plan& empty, const Lines& lines, const Tensor& offsets,
                     const Tensor& partners, int64_t limit, bool waits = false) {
  constexpr bool kHasStrips = std::is_same_v<Plan, StripPlan>;
  const c10::cuda::CUDAGuard guard(offsets.device());
  SealedSlot slot(kHasStrips ? SealedSlot::kStripPlan : SealedSlot::kLinePlan, offsets, partners);
  if (auto* kept = slot.find<Kept<Plan>>(); kept != nullptr && kept->limit == limit)
    return kept->use(waits);
  Held<Plan> fresh = derive(empty, lines, offsets.device());
  if (!slot.may_keep()) return fresh;
  // On a small graph, copying the counts to the host costs more than the idle blocks it avoids.
  constexpr int64_t kLeastReportingEntries = 1 << 14;
  const bool reports = waits || kHasStrips || lines.entries >= kLeastReportingEntries;
  slot.keep(std::make_shared<Kept<Plan>>(limit, std::move(fresh), reports));
  return slot.find<Kept<Plan>>()->use(waits);
}

Held<LinePlan> line_plan(const Tensor& offsets, const Lines& lines, bool waits) {
  const LinePlan empty = cuda::empty_plan(lines);
  return kept_plan(empty, lines, offsets, {}, empty.piece_entries, waits);
}

Held<StripPlan> strip_plan(const Pattern& side, const Lines& lines) {
  const StripPlan empty = cuda::empty_strip_plan(lines);
  if (empty.suits == Suits::kNo) return {};
  return kept_plan(empty, lines, side.offsets(), side.partners(), lines.partner_count);
}

void prepare_plan(const Tensor& offsets, int64_t entries) {
  if (offsets.is_cuda())
    line_plan(offsets, {index_array(offsets), {}, {}, offsets.size(0) - 1, 0, entries}, true);
}

template <class View>
bool may_take_strips(const View& view, const Pattern& rows) {
  const c10::Device device = rows.offsets().device();
  return device.is_cuda() && cuda::strips_can_run(view) && card_of(device).multiplies_bfloat16();
}

}  // namespace

Held<LinePlan> plan_of(const Pattern& side, const Lines& lines) {
  return side.offsets().is_cuda() ? line_plan(side.offsets(), lines, false) : Held<LinePlan>{};
}

bool run_by_strips(const AttentionView& view, const Pattern& rows) {
  if (!may_take_strips(view, rows)) return false;
  const Held<StripPlan> strips = strip_plan(rows, view.rows.lines);
  if (strips.plan.suits == Suits::kNo) return false;
  run_on(strips.memory.device(), WithStrips<AttentionView>{view, strips.plan, strips.plan});
  return true;
}

bool run_by_strips(const AttentionGradView& view, const Pattern& rows, const Pattern& columns) {
  if (!may_take_strips(view, rows)) return false;
  const Held<StripPlan> by_rows = strip_plan(rows, view.rows.lines);
  if (by_rows.plan.suits == Suits::kNo) return false;
  const Held<StripPlan> by_columns = strip_plan(columns, view.columns.lines);
  if (by_columns.plan.suits == Suits::kNo) return false;
  run_on(by_rows.memory.device(),
         WithStrips<AttentionGradView>{view, by_rows.plan, by_columns.plan});
  return true;
}
#else
namespace {
void prepare_plan(const Tensor&, int64_t) {}
}  // namespace

Held<LinePlan> plan_of(const Pattern&, const Lines&) { return {}; }
bool run_by_strips(const AttentionView&, const Pattern&) { return false; }
bool run_by_strips(const AttentionGradView&, const Pattern&, const Pattern&) { return false; }
#endif

// `_prepare_plan` is for a Pattern whose building waits for the device anyway. With the plan's
// counts known, even the first call allocates no more than the heavy lines need.
TORCH_LIBRARY_FRAGMENT(gradops, library) {
  library.def("_prepare_plan(Tensor offsets, int entries) -> ()", prepare_plan);
}

}  // namespace gradops
