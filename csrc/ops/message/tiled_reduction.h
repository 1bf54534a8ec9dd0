// `segment_reduce` of few channels and its gradient, on the CUDA segment engine.
#pragma once

#include "ops/message/aggregation.h"

namespace gradops {

// `model` is an operand with the call's channels.
bool suits_tiles(const Aggregation& call, const Tensor& model);

// These fill in `results` and `x_grad`, which must not be empty.
void reduce_in_tiles(const Aggregation& call, const Aggregated& results);
void share_in_tiles(const Aggregation& call, const Aggregated& upstream, const Tensor& x_grad);

}  // namespace gradops
