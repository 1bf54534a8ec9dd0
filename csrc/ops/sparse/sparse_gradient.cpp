#include "ops/sparse/sparse_gradient.h"

#include <ATen/ops/cat.h>

#include "ops/framework/operators.h"
#include "ops/framework/running_pass.h"
#include "ops/sparse/sparse_parts.h"
#include "ops/sparse/sparse_values.h"

namespace gradops {
namespace {

bool is_16_bit(const Tensor& grad) { return c10::isReducedFloatingType(grad.scalar_type()); }
bool is_plain_csr(const Tensor& grad) { return grad.layout() == at::kSparseCsr && grad.dim() == 2; }

// PyTorch garbles the sum of two batched or hybrid CSR tensors. It refuses to add CSC tensors, and
// most 16-bit ones.
bool torch_can_add(const Tensor& grad) {
  if (grad.is_sparse()) return !is_16_bit(grad) || grad.is_cuda();
  return is_plain_csr(grad) && !is_16_bit(grad);
}

Tensor coo_tensor(SparseParts coo, const Tensor& indices, const Tensor& values) {
  coo.indices = indices;
  coo.coalesced = false;
  return sparse_like(values, coo.with_values(values.detach()));
}

Tensor as_coo(const Tensor& sparse) {
  if (sparse.is_sparse()) return sparse;
  SparseParts parts(sparse);
  const SparseParts coo = parts.as_coo(parts.indexed_dims());
  return coo_tensor(coo, coo.indices, values_at(sparse, sparse).flatten(0, parts.batch_dims()));
}

Tensor without_duplicates(const Tensor& grad) {
  return coalesced(Checks("backward"), {"a gradient", grad});
}

Tensor sum(const Tensor& first, const Tensor& second) {
  if (first.layout() == at::kStrided)
    return first.add(second.layout() == at::kStrided ? second : as_coo(second));
  if (second.layout() == at::kStrided) return sum(second, first);
  const Tensor a = without_duplicates(first), b = without_duplicates(second);
  const SparseParts left(a), right(b);
  if (left.layout == right.layout && left.indices.equal(right.indices) &&
      (!left.compressed() || left.offsets.equal(right.offsets))) {
    return sparse_like(values_at(a, a).add(values_at(b, b)), a);
  }
  if (left.compressed() || right.compressed()) return sum(as_coo(a), as_coo(b));
  return without_duplicates(coo_tensor(left, at::cat({left.indices, right.indices}, 1),
                                       at::cat({values_at(a, a), values_at(b, b)})));
}

// What `leaf.grad` becomes when `fresh` arrives.
Tensor accumulated(const Tensor& leaf, const Tensor& fresh) {
  const Tensor& held = leaf.grad();
  if (fresh.layout() == at::kStrided) return held.defined() ? sum(fresh, held) : fresh;
  Tensor grad = fresh;
  // PyTorch can't store a CSC gradient.
  if (grad.layout() == at::kSparseCsc) grad = as_coo(grad);
  if (grad.is_sparse() && is_plain_csr(leaf)) {
    grad = without_duplicates(grad);
    // `grad` has all the leaf's entries, so an equal count means that it has no others.
    if (grad._nnz() == leaf._nnz()) grad = sparse_like(values_at(grad, leaf), leaf);
  }
  return held.defined() ? sum(held, grad) : grad;
}

// `grad` is that of the running node's first input.
Tensor for_engine(const Tensor& grad) {
  if (grad.layout() == at::kStrided || !in_backward_pass()) return grad;
  if (grad.requires_grad()) keep_graph_through_coo_constructors();
  // Anomaly detection can look for NaN in no other sparse layout.
  const bool must_be_coo = checks_gradients_for_nan() && !grad.is_sparse();
  if (torch_can_add(grad) && !must_be_coo) return grad;
  accumulate_in_leaf_with(accumulated);
  return must_be_coo || senders_of_gradient().all > 1 ? as_coo(grad) : grad;
}

// On the CPU PyTorch adds no 16-bit sparse tensors at all, so the last of our nodes sends their
// sum.
Tensor send(const Tensor& given) {
  Tensor grad = given;
  const at::TensorOptions options = options_of_gradient();
  if (options.device().is_cpu() && c10::isReducedFloatingType(options.dtype().toScalarType())) {
    Senders& senders = senders_of_gradient();
    if (const Tensor earlier = std::exchange(senders.withheld, Tensor()); earlier.defined())
      grad = grad.defined() ? sum(earlier, grad) : earlier;
    if (--senders.waiting > 0) {
      --senders.all;
      senders.withheld = std::exchange(grad, Tensor());
    }
  }
  return grad.defined() ? for_engine(grad) : grad;
}

}  // namespace

Derivative with_sparse_arguments(Derivative derivative, Tensor (*save)(const Tensor&)) noexcept {
  derivative.save_sparse = save;
  derivative.save_pattern = [](const Tensor& sparse) {
    return pattern_of(without_duplicates(sparse));
  };
  derivative.send_sparse = send;
  return derivative;
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_composite(library, "_for_engine(Tensor grad) -> Tensor", for_engine);
}

}  // namespace gradops
