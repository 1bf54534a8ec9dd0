// Stands in for torch.sparse.softmax and log_softmax. They are replaced above autograd, so that a
// backward pass that runs after the patch has ended is ours too.
#include <ATen/ops/_sparse_log_softmax_native.h>
#include <ATen/ops/_sparse_softmax_native.h>

#include "ops/framework/operators.h"
#include "ops/patch/routes.h"
#include "ops/sparse/sparse_softmax.h"

namespace gradops {
namespace {

const Operator<Tensor(const Tensor&, int64_t, bool, bool, OptionalDtype)> kRoutedSoftmax(
    "gradops::_sparse_softmax");

template <bool kLog>
Tensor sparse_softmax_route(const Tensor& input, int64_t dim, OptionalDtype dtype) {
  if (is_plain_sparse(input) && is_float(input.scalar_type()) && (!dtype || is_float(*dtype)) &&
      dim >= -input.dim() && dim < input.dim()) {
    // PyTorch's gradient is wrong for a negative dim.
    dim = c10::maybe_wrap_dim(dim, input.dim());
    const at::ScalarType type = dtype.value_or(input.scalar_type());
    const bool stock_has_it = input.is_sparse() && !c10::isReducedFloatingType(type);
    if (!(stock_has_it ? is_watched() : is_traced())) {
      return stock_has_it && has_saved_tensor_hooks()
                 ? sparse_softmax_saving_as_stock(input.to(type), dim, kLog)
                 : kRoutedSoftmax(input, dim, kLog, false, dtype);
    }
  }
  return kLog ? at::native::_sparse_log_softmax(input, dim, dtype)
              : at::native::_sparse_softmax(input, dim, dtype);
}

}  // namespace

void route_sparse_softmaxes(torch::Library& composite) {
  composite.impl("_sparse_softmax.int", TORCH_FN(sparse_softmax_route<false>));
  composite.impl("_sparse_log_softmax.int", TORCH_FN(sparse_softmax_route<true>));
}

}  // namespace gradops
