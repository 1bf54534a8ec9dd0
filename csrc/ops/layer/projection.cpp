// All the linear maps of a layer as one matrix product. Its result has a block of columns for each
// map, and then one for each vector `att` of GAT: that vector's dot products with the heads of the
// first map, which are linear in `x` too.
//
// This operator and `_packed_attention` only save host time, so they have no rule for tracing,
// `vmap` or forward mode. Their backward pass may still be traced, batched or differentiated.
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>

#include "core/common.h"
#include "ops/dense/column_sums.h"
#include "ops/framework/operators.h"
#include "ops/framework/plain_backward.h"

namespace gradops {
namespace {

constexpr int kMostMaps = 4, kMostAtts = 2;
enum ProjectionPosition : uint8_t {
  kX,
  kWeights,
  kAtts = kWeights + kMostMaps,
  kBiases = kAtts + kMostAtts,
  kScoresOnly = kBiases + kMostMaps,
  kSpareColumns,
  kCasts,
  kProjectionArguments
};

Tensor joined(at::TensorList parts) { return parts.size() == 1 ? parts[0] : at::cat(parts); }

class Maps {
 public:
  explicit Maps(Values arguments) : scores_only_(arguments[kScoresOnly].toBool()) {
    for (int i = kWeights; i < kBiases; ++i) {
      if (arguments[i].isTensor())
        (i < kAtts ? weights_ : atts_).push_back(arguments[i].toTensor());
    }
  }

  bool has_scores() const { return !atts_.empty(); }

  Tensor stacked_weights() const {
    c10::SmallVector<Tensor, kMostMaps + 1> parts;
    if (!scores_only_) parts.append(weights_.begin(), weights_.end());
    if (has_scores())
      parts.push_back(joined(atts_).unsqueeze(3).mul(by_head(weights_[0])).sum(2).flatten(0, 1));
    return joined(parts);
  }

  // Undefined if no map has a bias.
  Tensor stacked_biases(Values arguments) const {
    const Values given = arguments.slice(kBiases, weights_.size());
    if (std::none_of(given.begin(), given.end(), std::mem_fn(&c10::IValue::isTensor))) return {};
    TORCH_CHECK(!has_scores(), "_project: maps with scores take no bias");
    c10::SmallVector<Tensor, kMostMaps> parts;
    for (size_t i = 0; i < given.size(); ++i) {
      parts.push_back(given[i].isTensor()
                          ? given[i].toTensor()
                          : at::zeros({weights_[i].size(0)}, weights_[i].options()));
    }
    return joined(parts);
  }

  // Gives each map its rows of `stacked`, from position `first` of `results` on.
  void unstack(const Tensor& stacked, ProjectionPosition first, const Call& call,
               Tensors& results) const {
    c10::SymInt row = 0;
    for (size_t i = 0; !scores_only_ && i < weights_.size(); ++i) {
      const c10::SymInt rows = weights_[i].sym_size(-2);
      if (call.needs(first + i)) results[first + i] = stacked.narrow_symint(0, row, rows);
      row += rows;
    }
  }

  // Adds what reaches the first map and the vectors `att` from the last rows of `stacked`.
  void unfold(const Tensor& stacked, const Call& call, Tensors& results) const {
    const Tensor weight = by_head(weights_[0]);
    const c10::SymInt heads = weight.sym_size(0), count = static_cast<int64_t>(atts_.size());
    const Tensor scores = stacked.narrow_symint(0, -count * heads, count * heads)
                              .reshape_symint({count, heads, weight.sym_size(2)});
    if (call.needs(kAtts) || call.needs(kAtts + 1)) {
      const Tensor both = scores.unsqueeze(2).mul(weight).sum(3);
      for (int i = 0; i < static_cast<int>(atts_.size()); ++i)
        results[kAtts + i] = both.narrow(0, i, 1);
    }
    if (!call.needs(kWeights)) return;
    Tensor total = scores_only_ ? Tensor() : by_head(results[kWeights]);
    for (int i = 0; i < static_cast<int>(atts_.size()); ++i) {
      const Tensor left = atts_[i].permute({1, 2, 0}), right = scores[i].unsqueeze(1);
      total = total.defined() ? total.addcmul(left, right) : left.mul(right);
    }
    results[kWeights] = total.reshape_symint(weights_[0].sym_sizes());
  }

  at::ScalarType dtype() const { return weights_[0].scalar_type(); }

 private:
  Tensor by_head(const Tensor& weight) const {
    return weight.reshape_symint({atts_[0].sym_size(1), atts_[0].sym_size(2), weight.sym_size(1)});
  }

  c10::SmallVector<Tensor, kMostMaps> weights_, atts_;
  bool scores_only_;
};

// Returns the stacked weights too if the gradient of `x` would have to stack them again.
void project(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const WithoutAutocast exact_dtypes;
  const Values arguments = torch::jit::last(*stack, kProjectionArguments);
  const Tensor& x = arguments[kX].toTensor();
  const Maps maps(arguments);
  Tensor weights = maps.stacked_weights(), biases = maps.stacked_biases(arguments);
  TORCH_CHECK(x.dim() == 2 && x.size(1) == weights.size(1), "the layer's linear maps take ",
              weights.size(1), " features, but got a tensor of shape ", x.sizes());
  if (arguments[kCasts].toBool()) {
    weights = weights.to(x.scalar_type());
    if (biases.defined()) biases = biases.to(x.scalar_type());
  }
  const int64_t rows = x.size(0), width = weights.size(0);
  const bool spare = arguments[kSpareColumns].toBool();
  // The scores must not put the heads of later rows out of alignment.
  const bool pads = maps.has_scores() && !arguments[kScoresOnly].toBool();
  const int64_t pitch = pads ? round_up(width, width > 256 ? 32 : 8) : width;
  const Tensor packed = at::empty_strided({rows + spare, width}, {pitch, 1}, x.options());
  Tensor product = spare ? packed.narrow(0, 0, rows) : packed;
  if (biases.defined()) {
    at::addmm_out(product, biases, x, weights.t());
  } else {
    at::mm_out(product, x, weights.t());
  }
  if (spare) packed[rows].zero_();
  if (weights.is_same(arguments[kWeights].toTensor()) || !x.requires_grad()) weights = Tensor();
  torch::jit::drop(*stack, kProjectionArguments);
  torch::jit::push(*stack, packed, weights);
}

Tensors project_vjp(const Call& call, const Tensors& grads) {
  const Tensor& x = call.tensor(kX);  // which may be unread, and then has a leading dim of 0
  const Maps maps(call.arguments);
  Tensor grad = strided_grad(grads[0]);
  const PlainBackward is_plain(grad);
  if (call[kSpareColumns].toBool()) grad = grad.narrow_symint(0, 0, x.sym_size(-2));
  Tensors results(kScoresOnly);
  if (call.needs(kX)) {
    const Tensor& saved = call.outputs[1];
    results[kX] =
        grad.mm(is_plain && saved.defined() ? saved : maps.stacked_weights().to(x.scalar_type()));
  }
  if ((call.needed & (positions(kBiases) - positions(kWeights))) != 0) {
    const Tensor stacked = grad.t().mm(x).to(maps.dtype());
    maps.unstack(stacked, kWeights, call, results);
    if (maps.has_scores()) maps.unfold(stacked, call, results);
  }
  if (call.needed >> kBiases != 0)
    maps.unstack((is_plain ? column_sums(grad) : grad.sum(0)).to(maps.dtype()), kBiases, call,
                 results);
  return results;
}

uint32_t unread_by_maps(Values arguments, uint32_t wanted) {
  const bool of_maps = (wanted & (positions(kBiases) - positions(kWeights))) != 0;
  uint32_t unread = of_maps ? 0 : positions(kX);
  if ((wanted & positions(kX)) != 0) return unread;
  // The scores are a product of the first map with the vectors `att`.
  const bool unfolds = of_maps && arguments[kAtts].isTensor();
  return unread | (positions(kAtts) - positions(unfolds ? kWeights + 1 : kWeights));
}

const Derivative kProjectionDerivative{"GradopsProjectBackward",
                                       kScoresOnly,
                                       positions(kBiases) - 1,
                                       positions(1),
                                       project_vjp,
                                       nullptr,
                                       nullptr,
                                       positions(1),
                                       unread_by_maps};

}  // namespace

// `spare` adds a row of zeros. With `casts`, the maps are rounded to the dtype of `x`.
TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         "_project(Tensor x, Tensor weight0, Tensor? weight1, Tensor? weight2, Tensor? weight3, "
         "Tensor? att0, Tensor? att1, Tensor? bias0, Tensor? bias1, Tensor? bias2, Tensor? bias3, "
         "bool scores_only, bool spare, bool casts) -> (Tensor, Tensor)",
         Boxed<project>{}, kProjectionDerivative);
}

}  // namespace gradops
