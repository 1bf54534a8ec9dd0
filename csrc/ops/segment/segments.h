// Softmax over groups of entries in strided values, as differentiable calls.
#pragma once

#include "core/index/entries.h"
#include "ops/dense/softmax_derivatives.h"

namespace gradops {

struct Segments {
  // Offsets [batches..., groups + 1], sorted keys [key dims, entries], or unsorted keys [entries].
  Tensor groups;
  // Set if `groups` are keys: the extent of each key dim.
  std::optional<std::vector<c10::SymInt>> key_extents;
  // If set, the groups' i-th entry is stored at order[i].
  std::optional<Tensor> order;
  int64_t dim = 0;
  SoftmaxKind kind;

  // Groups the entries of `values` by key. `view.wide` and `view.keys` need not be set.
  static Segments with_equal_keys(KeyView view, const Tensor& values, SoftmaxKind kind);

  Tensor softmax(const Tensor& src) const;
  Tensor gradient(const Tensor& grad, const Tensor& out) const;
  // Gives every entry its group's sum.
  Tensor sum(const Tensor& x) const;
};

}  // namespace gradops
