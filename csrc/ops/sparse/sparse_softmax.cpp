// Every layout and dim comes down to groups for the segment engine, or to a dense dim of the
// values.
#include "ops/sparse/sparse_softmax.h"

#include "ops/dense/softmax.h"
#include "ops/segment/segments.h"
#include "ops/sparse/sparse_gradient.h"
#include "ops/sparse/sparse_parts.h"
#include "ops/sparse/sparse_values.h"

namespace gradops {
namespace {

class SparseSoftmax {
 public:
  SparseSoftmax(const Tensor& pattern, int64_t dim, SoftmaxKind kind)
      : parts_(pattern), dim_(dim), kind_(kind) {}

  Tensor forward(const Tensor& values) {
    if (is_dense())
      return dense_softmax(values.dim() == 1 ? values.unsqueeze(1) : values, values_dim(), kind_)
          .view_as(values);
    return batched(segments(values).softmax(flat(values)));
  }

  Tensor backward(const Tensor& grad, const Tensor& out) {
    if (!is_dense()) return batched(segments(out).gradient(flat(grad), flat(out)));
    if (out.dim() > 1) return dense_softmax_grad(grad, out, values_dim(), kind_);
    return dense_softmax_grad(grad.unsqueeze(1), out.unsqueeze(1), 1, kind_).view_as(out);
  }

 private:
  // A 0-D tensor counts as having one dense dim of size 1.
  bool is_dense() const { return dim_ >= parts_.indexed_dims(); }
  int64_t values_dim() const { return dim_ - parts_.indexed_dims() + parts_.batch_dims() + 1; }

  Tensor flat(const Tensor& values) const {
    return parts_.batch_dims() == 0 ? values : values.flatten(0, parts_.batch_dims());
  }
  Tensor batched(const Tensor& values) const {
    return parts_.batch_dims() == 0 ? values : values.view(parts_.values.sizes());
  }

  Segments segments(const Tensor& values) {
    if (parts_.compressed() && dim_ == parts_.plain_dim())
      return {parts_.offsets, {}, {}, 0, kind_};
    if (!parts_.compressed() && dim_ == parts_.indexed_dims() - 1) {
      const std::vector<c10::SymInt> extents(parts_.shape.begin(), parts_.shape.begin() + dim_);
      return {parts_.indices.narrow(0, 0, dim_), extents, {}, 0, kind_};
    }
    KeyView view = row_major_keys(parts_.shape, parts_.indexed_dims(), dim_);
    view.entries = parts_.entries();
    return Segments::with_equal_keys(view, flat(values), kind_);
  }

  SparseParts parts_;
  int64_t dim_;
  SoftmaxKind kind_;
};

// The values of the gradient of a coalesced `out`.
Tensor gradient_values(const Checks& check, const Tensor& grad, const Tensor& out, int64_t dim,
                       SoftmaxKind kind, OptionalDtype dtype) {
  return check.blaming("the indices of out", [&] {
    // The segment operators save the offsets that they are given.
    const Tensor pattern = is_tracked(grad) || is_tracked(out) ? pattern_of(out) : out;
    const Tensor values =
        SparseSoftmax(pattern, dim, kind).backward(values_at(grad, out), values_over(out, pattern));
    return dtype ? values.to(*dtype) : values;
  });
}

Tensor entry_softmax_kernel(const Tensor& input, int64_t dim, bool log, bool safe,
                            OptionalDtype dtype) {
  const SoftmaxKind kind{log, safe};
  const Checks check(kind.name());
  const SparseParts parts(input);
  const Tensor values = dtype ? parts.values.to(*dtype) : parts.values;
  check.floating({"input", values});
  const Tensor result = check.blaming(
      "the indices of input", [&] { return SparseSoftmax(input, dim, kind).forward(values); });
  return parts.with_own_indices().with_values(result);
}

Tensors entry_softmax_vjp(const Call& call, const Tensors& grads) {
  const SoftmaxKind kind{call[2].toBool(), call[3].toBool()};
  const Tensor& out = call.outputs[0];
  return {gradient_like(
      gradient_values(Checks(kind.name()), grads[0], out, call[1].toInt(), kind, call.first_dtype),
      out)};
}

Derivative entry_softmax_derivative(uint32_t saved_arguments) noexcept {
  return with(with_sparse_arguments({"GradopsSparseSoftmaxBackward", 1, saved_arguments,
                                     positions(0), entry_softmax_vjp}),
              &Derivative::borrows_indices, true);
}

const Derivative kEntrySoftmaxDerivative = entry_softmax_derivative(positions());
// The stand-in saves the input too, as PyTorch's operator does.
const Derivative kSoftmaxStandInDerivative = entry_softmax_derivative(positions(0));

const Operator<decltype(entry_softmax_kernel)> kEntrySoftmax("gradops::_entry_softmax");
const Operator<decltype(entry_softmax_kernel)> kSoftmaxStandIn("gradops::_sparse_softmax_stand_in");

Tensor sparse_softmax(const Tensor& given, int64_t dim, bool log, bool safe, OptionalDtype dtype) {
  const Checks check(SoftmaxKind{log, safe}.name());
  dim = check.dim(dim, {"input", given});
  return kEntrySoftmax(coalesced(check, {"input", given}), dim, log, safe, dtype);
}

Tensor softmax_csr_grad(const Tensor& grad, const Tensor& out, int64_t dim) {
  TORCH_CHECK(!out.is_sparse() && out.layout() != at::kStrided,
              "softmax_csr_grad: out must be sparse CSR or CSC, but has layout ", out.layout());
  return sparse_softmax_grad("softmax_csr_grad", grad, out, dim, {});
}

Tensor softmax_coo_grad(const Tensor& grad, const Tensor& out, int64_t dim) {
  TORCH_CHECK(out.is_sparse(), "softmax_coo_grad: out must be sparse COO, but has layout ",
              out.layout(), ". Convert it with .to_sparse()");
  return sparse_softmax_grad("softmax_coo_grad", grad, out, dim, {});
}

}  // namespace

Tensor sparse_softmax_grad(const char* op, const Tensor& grad, const Tensor& given, int64_t dim,
                           SoftmaxKind kind, OptionalDtype dtype) {
  const Checks check(op);
  check.floating({"out", given});
  check.like({"grad", grad}, {"out", given});
  dim = check.dim(dim, {"out", given});
  const Tensor out = coalesced(check, {"out", given});
  return sparse_like(gradient_values(check, grad, out, dim, kind, dtype), out);
}

Tensor sparse_softmax_saving_as_stock(const Tensor& input, int64_t dim, bool log) {
  const Checks check(SoftmaxKind{log}.name());
  return kSoftmaxStandIn(coalesced(check, {"input", input}), dim, log, false, std::nullopt);
}

bool is_softmax_result(const Tensor& sparse) {
  const Derivative* const maker = derivative_of(sparse.grad_fn().get());
  return maker == &kEntrySoftmaxDerivative || maker == &kSoftmaxStandInDerivative;
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  const char* const arguments =
      "(Tensor input, int dim, bool log, bool safe, ScalarType? dtype) -> Tensor";
  define(library, c10::str("_entry_softmax", arguments).c_str(), entry_softmax_kernel,
         kEntrySoftmaxDerivative);
  define(library, c10::str("_sparse_softmax_stand_in", arguments).c_str(), entry_softmax_kernel,
         kSoftmaxStandInDerivative);
  define_composite(library,
                   "_sparse_softmax(Tensor input, int dim, bool log=False, bool safe=False, "
                   "ScalarType? dtype=None) -> Tensor",
                   sparse_softmax);
  define_composite(library, "softmax_csr_grad(Tensor grad, Tensor out, int dim=-1) -> Tensor",
                   softmax_csr_grad);
  define_composite(library, "softmax_coo_grad(Tensor grad, Tensor out, int dim=-1) -> Tensor",
                   softmax_coo_grad);
}

}  // namespace gradops
