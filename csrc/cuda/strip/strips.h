// The entry points of attention by strips.
#pragma once

#include "core/pattern/strips.h"
#include "cuda/common/engines.h"

namespace gradops::cuda {

// Whether the strip kernels can run the call, given a pattern that suits them.
bool strips_can_run(const AttentionView& view);
bool strips_can_run(const AttentionGradView& view);

// A plan without memory yet. The sizes alone may show that strips don't suit the pattern.
StripPlan empty_strip_plan(const Lines& lines);

void run(const StripPlanView& view, Context& context);
void run(const WithStrips<AttentionView>& call, Context& context);
void run(const WithStrips<AttentionGradView>& call, Context& context);

}  // namespace gradops::cuda
