// The linear maps of a layer as one matrix, and back. Everything is contiguous.
#pragma once

#include "core/common.h"

namespace gradops {

constexpr int kMostMaps = 4, kMostAtts = 2;

// GAT's vectors `att`, each [heads, channels]. Their dot products with the heads of the first map
// are linear in the input too, so each adds `heads` rows to the matrix.
struct AttVectors {
  const void* of[kMostAtts] = {};
  int count = 0;
  int64_t heads = 0, channels = 0;
};

struct StackView {
  Dtype given_type{}, stacked_type{};
  int64_t inputs = 0;
  const void *weights[kMostMaps] = {}, *biases[kMostMaps] = {};  // a null bias is zeros
  int64_t rows[kMostMaps] = {};  // how many each map adds to the matrix
  AttVectors atts;
  int64_t stacked_rows = 0;
  void* stacked_weights = nullptr;
  // These two have an element for each stacked row, and may be null. `spare_row` is set to zeros.
  void *stacked_biases = nullptr, *spare_row = nullptr;
};

// Turns the gradient of the rows that the vectors `att` added into the gradients of those vectors
// and of the first map.
struct UnfoldView {
  Dtype type{};
  int64_t inputs = 0;
  AttVectors atts;
  const void* weight = nullptr;      // [heads * channels, inputs]
  const void* score_rows = nullptr;  // [atts.count * heads, inputs]
  void* weight_grad = nullptr;
  bool adds = false;          // to what `weight_grad` holds
  void* att_grads = nullptr;  // [atts.count, heads * channels]
};

namespace cuda {
class Context;
void run(const StackView& view, Context& context);
void run(const UnfoldView& view, Context& context);
}  // namespace cuda

}  // namespace gradops
