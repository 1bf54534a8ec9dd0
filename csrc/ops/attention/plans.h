// The GPU's plans for one side of a pattern. Those of a sealed pattern are derived only once.
#pragma once

#include "core/pattern/strips.h"
#include "ops/attention/pattern.h"

namespace gradops {

// A plan and its device memory, valid for the work that is queued while this object lives.
template <class Plan>
struct Held {
  Plan plan;
  Tensor memory;
};

// `lines` describes `side`. This does not wait for the device. On the CPU the plan is empty.
Held<LinePlan> plan_of(const Pattern& side, const Lines& lines);

// False, with nothing done, if strips don't suit the call or its pattern.
bool run_by_strips(const AttentionView& view, const Pattern& rows);
bool run_by_strips(const AttentionGradView& view, const Pattern& rows, const Pattern& columns);

void run_on(c10::Device device, const StripPlanView& view);
void run_on(c10::Device device, const WithStrips<AttentionView>& call);
void run_on(c10::Device device, const WithStrips<AttentionGradView>& call);

}  // namespace gradops
