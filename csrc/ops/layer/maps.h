// The linear maps of a layer, stacked into one matrix. It has a block of rows for each map, and
// then one for each vector `att` of GAT: that vector's dot products with the heads of the first
// map.
#pragma once

#include "core/layer/maps.h"
#include "ops/framework/derivative.h"

namespace gradops {

class Maps {
 public:
  // Each list may end in None. With `scores_only`, the matrix has no rows for the maps themselves.
  Maps(Values weights, Values atts, bool scores_only);

  bool has_scores() const { return !atts_.empty(); }
  size_t count() const { return scores_only_ ? 0 : weights_.size(); }
  // These two also work on a weight of which a backward pass kept only the shape.
  c10::SymInt rows_of(size_t map) const { return weights_[map].sym_size(-2); }
  at::ScalarType dtype() const { return weights_[0].scalar_type(); }

  // For the forward pass.
  void check(const Tensor& x, Values biases) const;
  int64_t stacked_rows() const;

  struct Stacked {
    Tensor weights, biases;  // `biases` is undefined if no map has a bias
  };
  // For ordinary tensors, unseen by autograd. It also sets `spare_row` to zeros, if that is
  // defined.
  Stacked stack(Values biases, at::ScalarType type, const Tensor& spare_row) const;
  // The stacked weights, built from differentiable operators.
  Tensor composed_weights() const;

  struct Unfolded {
    Tensor weight;
    std::array<Tensor, kMostAtts> atts;
  };
  // Turns the stacked matrix's gradient into the gradients of the first map and of the vectors
  // `att`. If `is_plain` (see PlainBackward), it may overwrite `stacked`.
  Unfolded unfold(const Tensor& stacked, bool is_plain) const;

 private:
  Tensor composed_biases(Values biases) const;
  Tensor by_head(const Tensor& weight) const;
  AttVectors att_vectors(c10::SmallVectorImpl<Tensor>& held) const;

  c10::SmallVector<Tensor, kMostMaps> weights_, atts_;
  bool scores_only_;
};

}  // namespace gradops
