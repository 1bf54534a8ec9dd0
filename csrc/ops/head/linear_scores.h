// The scores of a linear layer's logits. The backward pass computes the logits again.
#pragma once

#include "ops/head/chunks.h"

namespace gradops {

// These are differentiable. A gradient that is not `wanted` is undefined.
Tensors linear_scores(const Head& head);
Tensors linear_scores_gradients(const Head& head, const Tensors& scores, const Tensors& grads,
                                uint32_t wanted);

// Writes a chunk's part of `scores`, and returns that part.
Tensors score_chunk(const HeadChunks::Chunk& chunk, const Tensors& scores);

}  // namespace gradops
