// result = x * factor, rounded once. PyTorch's product of mixed dtypes moves one element at a time.
#pragma once

#include "core/common.h"

namespace gradops {

struct ScalingView {
  const float *x = nullptr, *factor = nullptr;
  BFloat16* result = nullptr;
  int64_t count = 0;
};

namespace cuda {
class Context;
void run(const ScalingView& view, Context& context);
}  // namespace cuda

}  // namespace gradops
