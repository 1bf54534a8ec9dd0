// Stands in for the backward pass of the dense softmax and log-softmax.
#include <ATen/ops/_log_softmax_backward_data_cpu_dispatch.h>
#include <ATen/ops/_softmax_backward_data_cpu_dispatch.h>

#ifdef GRADOPS_WITH_CUDA
#include <ATen/ops/_log_softmax_backward_data_cuda_dispatch.h>
#include <ATen/ops/_softmax_backward_data_cuda_dispatch.h>
#endif

#include "ops/dense/softmax.h"
#include "ops/framework/cards.h"
#include "ops/patch/routes.h"

namespace gradops {
namespace {

template <bool kLog>
Tensor stock_gradient(const Tensor& grad, const Tensor& out, int64_t dim, at::ScalarType dtype) {
#ifdef GRADOPS_WITH_CUDA
  if (grad.is_cuda() || out.is_cuda()) {
    return kLog ? at::cuda::_log_softmax_backward_data(grad, out, dim, dtype)
                : at::cuda::_softmax_backward_data(grad, out, dim, dtype);
  }
#endif
  return kLog ? at::cpu::_log_softmax_backward_data(grad, out, dim, dtype)
              : at::cpu::_softmax_backward_data(grad, out, dim, dtype);
}

// On the CPU, PyTorch's loop is as fast along contiguous rows, and faster while they are cached. It
// has more to set up for each row, and its running sums lose the small terms of a long one.
// On a GPU its log-softmax of such rows is one kernel too, which costs the host less.
bool stock_is_faster(const Tensor& grad, const Tensor& out, int64_t dim, bool log) {
  constexpr int64_t kShortRow = 64, kLongRow = 8192;
  return (dim == -1 || dim == out.dim() - 1) && out.size(-1) <= kLongRow &&
         (out.is_cpu() ? out.size(-1) > kShortRow : log && is_too_small_to_gain(out)) &&
         out.is_contiguous() && grad.is_contiguous();
}

template <bool kLog>
Tensor softmax_gradient_route(const Tensor& grad, const Tensor& out, int64_t dim,
                              at::ScalarType dtype) {
  const bool narrows = out.is_cuda() && dtype == at::kHalf && out.scalar_type() == at::kFloat;
  const bool is_covered = is_float(out.scalar_type()) && grad.scalar_type() == out.scalar_type() &&
                          grad.device() == out.device() && grad.sizes() == out.sizes() &&
                          dim >= -out.dim() && dim < out.dim() &&
                          (narrows || dtype == out.scalar_type());
  if (!is_covered || stock_is_faster(grad, out, dim, kLog) || !stands_in_on(out.device()))
    return stock_gradient<kLog>(grad, out, dim, dtype);
  return dense_softmax_grad(grad, out, dim, {kLog, false}, dtype);
}

}  // namespace

void route_softmax_gradients(torch::Library& device) {
  device.impl("_softmax_backward_data", TORCH_FN(softmax_gradient_route<false>));
  device.impl("_log_softmax_backward_data", TORCH_FN(softmax_gradient_route<true>));
}

}  // namespace gradops
