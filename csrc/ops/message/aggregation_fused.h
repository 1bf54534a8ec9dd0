// Aggregation on the engines. Autograd does not see these calls.
#pragma once

#include "ops/message/aggregation.h"

namespace gradops {

Aggregated fused_aggregate(const Checks& check, const Aggregation& call);
ByPart fused_aggregate_gradients(const Checks& check, const Aggregation& call,
                                 const Aggregated& upstream, uint32_t wanted);

// `model` is `x` or the result's gradient. It gives the batch dims, the channels and the dtype.
void check_aggregation(const Checks& check, const Aggregation& call, Argument model);
// `operand` must have `count` rows, and be otherwise like `model`.
void check_rows(const Checks& check, Argument operand, Argument model, const c10::SymInt& count);

}  // namespace gradops
