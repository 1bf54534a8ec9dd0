// The softmax gradient over the stored entries of a sparse tensor, as a differentiable call.
#pragma once

#include "ops/dense/softmax_derivatives.h"
#include "ops/framework/operators.h"

namespace gradops {

// `op` is the name that errors give.
Tensor sparse_softmax_grad(const char* op, const Tensor& grad, const Tensor& out, int64_t dim,
                           SoftmaxKind kind, OptionalDtype dtype = std::nullopt);

// The softmax along a `dim` that is not negative, saving the tensors that torch.sparse.softmax
// does.
Tensor sparse_softmax_saving_as_stock(const Tensor& input, int64_t dim, bool log);

// Whether the node of `sparse` is that of a sparse softmax or log-softmax.
bool is_softmax_result(const Tensor& sparse);

}  // namespace gradops
