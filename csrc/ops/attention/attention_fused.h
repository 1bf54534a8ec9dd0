// Runs the attention engines on checked arguments. For meta tensors it only allocates the results.
#pragma once

#include "ops/attention/attention.h"

namespace gradops {

// Whether the engines take heads of these widths.
bool can_fuse(const Attention& a);

Attended fused_attention(const Checks& check, const Attention& a, bool return_weights);
// A gradient is written to `places[role]` if that is defined. Only its last dim must be contiguous.
ByRole fused_gradients(const Checks& check, const Attention& a, const Attended& grads,
                       uint32_t wanted, const ByRole& places = {});

}  // namespace gradops
