// Lets a backward pass write over a tensor that others may still refer to.
#pragma once

#include <ATen/core/Tensor.h>

namespace gradops {

// A tensor like `tensor` that has taken its memory. Whatever then reads or writes through `tensor`,
// or through any view or alias of it, raises with `message`.
//
// Undefined, with nothing changed, if the memory holds more than `tensor` or has another owner:
// NumPy, another process, or a CUDA graph.
at::Tensor consume(const at::Tensor& tensor, const char* message);

}  // namespace gradops
