// Tells the host whether two arrays on a GPU hold the same bytes.
#pragma once

#include "core/common.h"

namespace gradops {

// The addresses and `bytes`, which is not 0, are multiples of 4.
struct ComparisonView {
  const void *first, *second;
  int64_t bytes;
  int32_t* differs;  // in pinned host memory; set to 1, or left as it is
};

namespace cuda {
class Context;
void run(const ComparisonView& view, Context& context);
}  // namespace cuda

}  // namespace gradops
