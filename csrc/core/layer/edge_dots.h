// The dot products of each entry's features with every head of its row. Everything is contiguous.
#pragma once

#include "core/common.h"

namespace gradops {

struct EdgeDotsView {
  Dtype type{};
  int64_t entries = 0, heads = 0, width = 0, vector_count = 0;
  const void* vectors = nullptr;   // [vector_count, width]
  const void* features = nullptr;  // [entries, width]
  IndexArray partners;             // [entries, heads]: which vector; not trusted
  void* dots = nullptr;            // [entries, heads]
};

namespace cuda {
class Context;
void run(const EdgeDotsView& view, Context& context);
}  // namespace cuda

}  // namespace gradops
