// sddmm and spmm of each row's heads with the features of its own entries, which all heads share.
//
// Expanding the features would do, but their gradient would then have a vector for each entry and
// head. Here it is a second product, which sums over the heads.
//
// `pattern` is two sets of rows. The first has the entries' numbers as its partners. The second has
// a row for each entry, whose partners are `its row * heads + head`.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>

#include "ops/attention/pattern_products.h"
#include "ops/framework/operators.h"
#include "ops/framework/tensor_views.h"

namespace gradops {
namespace {

// Batch dims lead everywhere. Vectors are [rows, heads, width], weights [entries, heads], and
// features [entries, width].
class EdgeProducts {
 public:
  explicit EdgeProducts(at::TensorList arrays) : arrays_(arrays.vec()) {
    TORCH_CHECK(arrays_.size() == 6, "pattern must be six tensors, but is ", arrays_.size());
  }

  Tensor dots(const Tensor& vectors, const Tensor& features) const {
    if (suits_a_thread_each(vectors, features)) return dots_by_entry(vectors, features);
    return sddmm(rows(0), vectors, for_each_head(features, vectors.sym_size(-2)));
  }
  Tensor sums(const Tensor& weights, const Tensor& features) const {
    return spmm(rows(0), weights, for_each_head(features, weights.sym_size(-1)));
  }
  Tensor over_heads(const Tensor& weights, const Tensor& vectors) const {
    c10::SymDimVector shape(weights.sym_sizes());
    shape.end()[-2] *= std::exchange(shape.back(), 1);
    const Tensor flat_weights = weights.reshape_symint(shape);
    shape.end()[-2] = vectors.sym_size(-3) * vectors.sym_size(-2);
    shape.push_back(vectors.sym_size(-1));
    return spmm(rows(3), flat_weights, vectors.reshape_symint(shape)).squeeze(-2);
  }

 private:
  // Whether the kernel with a thread for each dot product applies. Other calls, and invalid ones,
  // go to sddmm.
  bool suits_a_thread_each(const Tensor& vectors, const Tensor& features) const {
    constexpr int64_t kMostWidth = 64;
    const Tensor& partners = arrays_[4];
    const auto is_ordinary = [&](const Tensor& tensor, int64_t dims) {
      return tensor.device() == features.device() && tensor.layout() == at::kStrided &&
             tensor.dim() == dims && !at::isTensorSubclassLike(tensor) && !is_tracked(tensor) &&
             tensor.numel() > 0;
    };
    return features.is_cuda() && is_ordinary(vectors, 3) && is_ordinary(features, 2) &&
           is_ordinary(partners, 1) && vectors.scalar_type() == features.scalar_type() &&
           vectors.size(2) == features.size(1) && features.size(1) <= kMostWidth &&
           partners.numel() == features.size(0) * vectors.size(1) &&
           (partners.scalar_type() == at::kInt || partners.scalar_type() == at::kLong);
  }

  Tensor dots_by_entry(const Tensor& vectors, const Tensor& features) const {
    const Tensor left = vectors.contiguous(), right = features.contiguous(),
                 partners = arrays_[4].contiguous();
    const int64_t entries = right.size(0), heads = left.size(1);
    Tensor dots = at::empty({entries, heads}, right.options());
    run_on(dots.device(),
           EdgeDotsView{dtype_of(dots), entries, heads, right.size(1), left.size(0) * heads,
                        left.const_data_ptr(), right.const_data_ptr(), index_array(partners),
                        dots.data_ptr()});
    return dots;
  }

  Pattern rows(size_t first) const { return Pattern(at::TensorList(arrays_).slice(first, 3)); }

  static Tensor for_each_head(const Tensor& features, const c10::SymInt& heads) {
    c10::SymDimVector shape(features.sym_sizes());
    shape.insert(shape.end() - 1, heads);
    return features.unsqueeze(-2).expand_symint(shape);
  }

  Tensors arrays_;
};

Tensor edge_dots(const Tensor& vectors, const Tensor& features, at::TensorList pattern) {
  return EdgeProducts(pattern).dots(vectors, features);
}

Tensor edge_sums(const Tensor& weights, const Tensor& features, at::TensorList pattern) {
  return EdgeProducts(pattern).sums(weights, features);
}

// Each product's gradient for its first operand is the other product.
template <bool kDots>
const Derivative kEdgeDerivative{
    kDots ? "GradopsEdgeDotsBackward" : "GradopsEdgeSumsBackward",
    2,
    positions(0, 1),
    positions(),
    [](const Call& call, const Tensors& grads) -> Tensors {
      const EdgeProducts products(call[2].toTensorVector());
      const Tensor grad = strided_grad(grads[0]), &first = call.tensor(0),
                   &features = call.tensor(1);
      Tensors results(2);
      if (call.needs(0))
        results[0] = kDots ? products.sums(grad, features) : products.dots(grad, features);
      if (call.needs(1))
        results[1] = kDots ? products.over_heads(grad, first) : products.over_heads(first, grad);
      return results;
    },
    [](const Call& call, const Tensors& tangents) -> Tensors {
      const Tensors pattern = call[2].toTensorVector();
      constexpr auto kProduct = kDots ? edge_dots : edge_sums;
      return {kProduct(tangents[0], call.tensor(1), pattern)
                  .add(kProduct(call.tensor(0), tangents[1], pattern))};
    },
    nullptr,
    positions(),
    unread_factors};

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, "_edge_dots(Tensor vectors, Tensor features, Tensor[] pattern) -> Tensor",
         edge_dots, kEdgeDerivative<true>);
  define(library, "_edge_sums(Tensor weights, Tensor features, Tensor[] pattern) -> Tensor",
         edge_sums, kEdgeDerivative<false>);
}

}  // namespace gradops
