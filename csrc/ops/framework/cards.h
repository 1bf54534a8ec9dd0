// Which devices this build can compute on.
#pragma once

#include <c10/core/Device.h>

#include "cuda/common/card.h"

namespace gradops {

// `device` is a CUDA device with an index. In a build for the CPU alone, no card is served.
const cuda::Card& card_of(c10::Device device);

// Whether `patch` and `convert` may replace stock code on `device`. Warns once of an unserved GPU.
bool stands_in_on(c10::Device device);

// Whether a CUDA graph is capturing the current stream. This initialises CUDA, so ask only if a
// CUDA tensor is at hand.
bool is_capturing();

}  // namespace gradops
