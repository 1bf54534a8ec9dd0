// Which devices this build can compute on.
#pragma once

#include <c10/core/Device.h>

#include "cuda/common/card.h"

namespace gradops {

// Of a CUDA device with an index. In a build for the CPU alone, no card is served.
const cuda::Card& card_of(c10::Device device);

// Whether `patch` and `convert` may replace stock code there. It warns once of a GPU where not.
bool stands_in_on(c10::Device device);

// Whether a CUDA graph records the current stream. It starts CUDA, so ask only beside a CUDA
// tensor.
bool is_capturing();

}  // namespace gradops
