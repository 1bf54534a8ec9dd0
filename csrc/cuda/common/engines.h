// The CUDA engines' entry points. Each queues its work on one stream and never waits for it; equal
// inputs give equal bits. Malformed indices trip a device-side assertion.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>

#include "core/index/match.h"
#include "core/pattern/attention.h"
#include "core/pattern/products.h"
#include "core/slice/views.h"
#include "cuda/common/card.h"
#include "cuda/common/tuning.h"

namespace gradops {
// In core/pattern/messages.h.
struct AggregateView;
struct AggregateGradView;
}  // namespace gradops

namespace gradops::cuda {

class Context : public Card {
 public:
  Context(const Card& card, cudaStream_t stream) : Card(card), stream(stream) {}
  virtual ~Context() = default;

  // Uninitialised device memory, aligned to 256 bytes, that lasts for the work queued in this call.
  virtual void* scratch(size_t bytes) = 0;

  int most_cluster_blocks() const { return std::min(cluster_blocks, tuning.most_cluster_blocks); }
  int most_shared_bytes() const { return std::min(shared_bytes, tuning.most_shared_kb * 1024); }

  const cudaStream_t stream;
};

void run(const SliceView& view, Context& context);
void run(const SegmentView& view, Context& context);
void run(const MatrixVectorView& view, Context& context);
void run(const KeyView& view, Context& context);
void run(const SortView& view, Context& context);
void run(const MatchView& view, Context& context);
void run(const SddmmView& view, Context& context);
void run(const SpmmView& view, Context& context);
void run(const DropoutFactorsView& view, Context& context);
void run(const AttentionView& view, Context& context);
void run(const AttentionGradView& view, Context& context);
void run(const AggregateView& view, Context& context);
void run(const AggregateGradView& view, Context& context);
void run(const PlanView& view, Context& context);

// The limits and the room of a plan for lines of this size. It has no memory yet.
LinePlan empty_plan(const Lines& lines);

}  // namespace gradops::cuda
