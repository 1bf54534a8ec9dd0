#include "ops/layer/maps.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "ops/framework/engines.h"
#include "ops/framework/plain_backward.h"
#include "ops/framework/tensor_views.h"

namespace gradops {
namespace {

Tensor joined(at::TensorList parts) { return parts.size() == 1 ? parts[0] : at::cat(parts); }

bool has_any(Values tensors) {
  return std::any_of(tensors.begin(), tensors.end(), std::mem_fn(&c10::IValue::isTensor));
}

const void* hold_contiguous(const Tensor& tensor, c10::SmallVectorImpl<Tensor>& held) {
  return held.emplace_back(tensor.contiguous()).const_data_ptr();
}

}  // namespace

Maps::Maps(Values weights, Values atts, bool scores_only) : scores_only_(scores_only) {
  for (const c10::IValue& weight : weights) {
    if (weight.isTensor()) weights_.push_back(weight.toTensor());
  }
  for (const c10::IValue& att : atts) {
    if (att.isTensor()) atts_.push_back(att.toTensor());
  }
}

void Maps::check(const Tensor& x, Values biases) const {
  const auto require = [&](const Tensor& parameter, bool has_its_shape) {
    TORCH_CHECK(has_its_shape && parameter.numel() > 0, "the layer has a parameter of shape ",
                parameter.sizes(), ", which does not fit its others");
    TORCH_CHECK(parameter.scalar_type() == dtype() && parameter.device() == x.device(),
                "the layer's parameters must all be ", dtype(), " on ", x.device(), ", but one is ",
                parameter.scalar_type(), " on ", parameter.device());
  };
  for (size_t i = 0; i < weights_.size(); ++i) {
    const Tensor& weight = weights_[i];
    require(weight, weight.dim() == 2);
    TORCH_CHECK(x.dim() == 2 && x.size(1) == weight.size(1), "the layer's linear maps take ",
                weight.size(1), " features, but got a tensor of shape ", x.sizes());
    if (const Tensor& bias = tensor_in(biases[i]); bias.defined())
      require(bias, bias.dim() == 1 && bias.size(0) == weight.size(0) && !has_scores());
  }
  for (const Tensor& att : atts_) {
    require(att, att.dim() == 3 && att.size(0) == 1 && att.numel() == weights_[0].size(0) &&
                     att.sizes() == atts_[0].sizes());
  }
}

int64_t Maps::stacked_rows() const {
  int64_t rows = has_scores() ? static_cast<int64_t>(atts_.size()) * atts_[0].size(1) : 0;
  for (size_t i = 0; i < count(); ++i) rows += weights_[i].size(0);
  return rows;
}

Maps::Stacked Maps::stack(Values biases, at::ScalarType type, const Tensor& spare_row) const {
  if (!weights_[0].is_cuda() || (weights_.size() == 1 && !has_scores())) {
    if (spare_row.defined()) spare_row.zero_();
    return {composed_weights().to(type),
            has_any(biases) ? composed_biases(biases).to(type) : Tensor()};
  }
  StackView view{dtype_of(weights_[0]), {}, weights_[0].size(1)};
  view.stacked_rows = stacked_rows();
  const at::TensorOptions options = weights_[0].options().dtype(type);
  Stacked stacked{at::empty({view.stacked_rows, view.inputs}, options),
                  has_any(biases) ? at::empty({view.stacked_rows}, options) : Tensor()};
  c10::SmallVector<Tensor, 2 * kMostMaps + kMostAtts> held;
  for (size_t i = 0; i < weights_.size(); ++i) {
    view.weights[i] = hold_contiguous(weights_[i], held);
    view.rows[i] = scores_only_ ? 0 : weights_[i].size(0);
    if (biases[i].isTensor()) view.biases[i] = hold_contiguous(biases[i].toTensor(), held);
  }
  view.atts = att_vectors(held);
  view.stacked_type = dtype_of(stacked.weights);
  view.stacked_weights = stacked.weights.data_ptr();
  if (stacked.biases.defined()) view.stacked_biases = stacked.biases.data_ptr();
  if (spare_row.defined()) view.spare_row = spare_row.data_ptr();
  run_on(options.device(), view);
  return stacked;
}

Tensor Maps::composed_weights() const {
  c10::SmallVector<Tensor, kMostMaps + 1> parts(weights_.begin(), weights_.begin() + count());
  if (has_scores())
    parts.push_back(joined(atts_).unsqueeze(3).mul(by_head(weights_[0])).sum(2).flatten(0, 1));
  return joined(parts);
}

Tensor Maps::composed_biases(Values biases) const {
  c10::SmallVector<Tensor, kMostMaps> parts;
  for (size_t i = 0; i < weights_.size(); ++i) {
    parts.push_back(biases[i].isTensor() ? biases[i].toTensor()
                                         : at::zeros({weights_[i].size(0)}, weights_[i].options()));
  }
  return joined(parts);
}

Maps::Unfolded Maps::unfold(const Tensor& stacked, bool is_plain) const {
  const auto atts = static_cast<int64_t>(atts_.size());
  const Tensor& first = weights_[0];
  Unfolded grads;
  if (is_plain && stacked.is_cuda() && stacked.is_contiguous()) {
    c10::SmallVector<Tensor, 1 + kMostAtts> held;
    UnfoldView view{dtype_of(stacked), first.size(1), att_vectors(held),
                    hold_contiguous(first, held)};
    const int64_t score_rows = atts * view.atts.heads;
    grads.weight = scores_only_ ? at::empty(first.sizes(), first.options())
                                : plain_rows(stacked, 0, first.size(0));
    const Tensor all = at::empty({atts, view.atts.heads, view.atts.channels}, first.options());
    view.score_rows =
        plain_rows(stacked, stacked.size(0) - score_rows, score_rows).const_data_ptr();
    view.weight_grad = grads.weight.data_ptr();
    view.adds = !scores_only_;
    view.att_grads = all.data_ptr();
    run_on(stacked.device(), view);
    for (int64_t i = 0; i < atts; ++i) grads.atts[i] = plain_rows(all, i, 1);
    return grads;
  }
  const Tensor weight = by_head(first);
  const c10::SymInt heads = weight.sym_size(0);
  const Tensor scores = stacked.narrow_symint(0, -atts * heads, atts * heads)
                            .reshape_symint({atts, heads, weight.sym_size(2)});
  const Tensor all = scores.unsqueeze(2).mul(weight).sum(3);
  Tensor total = scores_only_ ? Tensor() : by_head(stacked.narrow_symint(0, 0, rows_of(0)));
  for (int64_t i = 0; i < atts; ++i) {
    grads.atts[i] = all.narrow(0, i, 1);
    const Tensor left = atts_[i].permute({1, 2, 0}), right = scores[i].unsqueeze(1);
    total = total.defined() ? total.addcmul(left, right) : left.mul(right);
  }
  grads.weight = total.reshape_symint(first.sym_sizes());
  return grads;
}

Tensor Maps::by_head(const Tensor& weight) const {
  return weight.reshape_symint({atts_[0].sym_size(1), atts_[0].sym_size(2), weight.sym_size(1)});
}

AttVectors Maps::att_vectors(c10::SmallVectorImpl<Tensor>& held) const {
  AttVectors vectors;
  for (const Tensor& att : atts_) {
    vectors.of[vectors.count++] = hold_contiguous(att, held);
    vectors.heads = att.size(1);
    vectors.channels = att.size(2);
  }
  return vectors;
}

}  // namespace gradops
