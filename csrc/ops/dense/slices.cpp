#include "ops/dense/slices.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <array>

#include "ops/framework/engines.h"

namespace gradops {
namespace {

enum SliceRole : uint8_t {
  kA,
  kB,
  kResult,
  kLabels,
  kPerSlice,
  kSliceRoles = kPerSlice + kMostPerSlice
};

// One dim, or several that every operand lets merge.
struct Axis {
  int64_t size = 1;
  std::array<int64_t, kSliceRoles> stride{};
};
using Axes = c10::SmallVector<Axis, 6>;

// The tensors of one call by role. The result gives the call's shape.
class Operands {
 public:
  Operands(const SliceTensors& tensors, int64_t dim)
      : dim_(dim),
        of_{&tensors.a, &tensors.b, tensors.result.defined() ? &tensors.result : &tensors.a,
            &tensors.labels} {
    for (int i = 0; i < kMostPerSlice; ++i) of_[kPerSlice + i] = &tensors.per_slice[i];
  }

  const Tensor& operator[](int role) const { return *of_[role]; }

  Axis axis(int64_t dim) const {
    const Tensor& result = *of_[kResult];
    Axis axis{result.sizes()[dim]};
    for (int role = 0; role < (dim == dim_ ? kLabels : kSliceRoles); ++role) {
      const Tensor& tensor = *of_[role];
      if (!tensor.defined() || tensor.dim() == 0) continue;
      axis.stride[role] = tensor.strides()[dim - (dim > dim_ && tensor.dim() < result.dim())];
    }
    return axis;
  }

 private:
  int64_t dim_;
  std::array<const Tensor*, kSliceRoles> of_;
};

// The dims other than `dim`, from the result's fastest to its slowest.
Axes other_axes(const Operands& tensors, int64_t dim) {
  Axes axes, merged;
  for (int64_t d = tensors[kResult].dim() - 1; d >= 0; --d) {
    if (d != dim && tensors[kResult].sizes()[d] > 1) axes.push_back(tensors.axis(d));
  }
  std::sort(axes.begin(), axes.end(),
            [](const Axis& x, const Axis& y) { return x.stride[kResult] < y.stride[kResult]; });
  for (const Axis& axis : axes) {
    bool continues = !merged.empty();
    for (int role = 0; continues && role < kSliceRoles; ++role) {
      continues = axis.stride[role] == merged.back().stride[role] * merged.back().size;
    }
    if (continues) {
      merged.back().size *= axis.size;
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

Axis take(Axes& axes, Axes::iterator which) {
  if (which == axes.end()) return {};
  const Axis axis = *which;
  axes.erase(which);
  return axis;
}

// The axis along which the result, or else an input, runs faster than along the slice.
Axis take_inner(Axes& axes, const Axis& along) {
  for (const SliceRole role : {kResult, kA, kB}) {
    auto* fastest = axes.end();
    int64_t least = along.size > 1 ? along.stride[role] : INT64_MAX;
    for (Axis& axis : axes) {
      if (axis.stride[role] == 0 || axis.stride[role] >= least) continue;
      least = axis.stride[role];
      fastest = &axis;
    }
    if (fastest != axes.end()) return take(axes, fastest);
  }
  return {};
}

// A box spans only `outer`, `inner` and the slice, so `outer` should be long enough to fill one.
Axis take_outer(Axes& axes, int64_t slab_elements) {
  constexpr int64_t kFullBox = 2048;
  auto* chosen = std::find_if(axes.begin(), axes.end(), [](const Axis& axis) {
    return axis.stride[kA] == 1 || axis.stride[kB] == 1;
  });
  if (chosen == axes.end()) chosen = axes.begin();
  if (chosen != axes.end() && chosen->size * slab_elements < kFullBox) {
    chosen = std::max_element(axes.begin(), axes.end(),
                              [](const Axis& x, const Axis& y) { return x.size < y.size; });
  }
  return take(axes, chosen);
}

Tensor laid_out_like(const Tensor& tensor, const Tensor& model) {
  return tensor.defined() ? at::empty_like(model, tensor.options()).copy_(tensor) : tensor;
}

// Copies of the inputs in the outputs' order let all the dims merge.
void run_on_copies(Formula formula, const FormulaOptions& options, SliceTensors tensors,
                   int64_t dim, const Labels& labels, const Summary& summary) {
  const FormulaTraits traits = traits_of(formula);
  const Tensor result = tensors.result;
  if (traits.is_one_way()) {
    tensors.a = tensors.a.contiguous();
    if (traits.inputs == 2) tensors.b = tensors.b.contiguous();
    if (traits.maps && !result.is_contiguous())
      tensors.result = at::empty(result.sizes(), result.options());
  } else {
    tensors.a = laid_out_like(tensors.a, result);
    tensors.b = laid_out_like(tensors.b, result);
    if (traits.read_per_slice > 0)
      tensors.per_slice[0] = laid_out_like(tensors.per_slice[0], result.narrow(dim, 0, 1));
  }
  run_slices(formula, options, tensors, dim, labels, summary);
  if (!tensors.result.is_same(result)) result.copy_(tensors.result);
}

}  // namespace

c10::SymDimVector per_slice_shape(const Tensor& x, int64_t dim) {
  c10::SymDimVector shape(x.sym_sizes());
  if (!shape.empty()) shape[dim] = 1;
  return shape;
}

Tensor allocate_slice_output(const Tensor& a, const Tensor& result, int64_t dim) {
  const at::TensorOptions options = a.options().dtype(accumulation_dtype(a));
  return result.is_contiguous() ? at::empty_symint(per_slice_shape(result, dim), options)
                                : at::empty_like(result.narrow(dim, 0, 1), options);
}

void run_slices(Formula formula, const FormulaOptions& options, const SliceTensors& tensors,
                int64_t dim, const Labels& labels, const Summary& summary) {
  const Operands operands(tensors, dim);
  const Tensor &result = operands[kResult], &first_per_slice = tensors.per_slice[0];
  if (!has_work(result)) return;
  const FormulaTraits traits = traits_of(formula);
  TORCH_INTERNAL_ASSERT(tensors.b.defined() == (traits.inputs == 2) &&
                        tensors.result.defined() == traits.maps &&
                        first_per_slice.defined() == (traits.per_slice > 0) &&
                        tensors.labels.defined() == traits.labelled);
  if (traits.per_slice > 0 && !mixes_dtypes(result.device()) &&
      first_per_slice.scalar_type() != accumulation_dtype(tensors.a)) {
    SliceTensors widened = tensors;
    widened.per_slice[0] = first_per_slice.to(accumulation_dtype(tensors.a));
    return run_slices(formula, options, widened, dim);
  }

  const auto is_strided = [](const Tensor& tensor) {
    return tensor.defined() && !tensor.is_contiguous();
  };
  if (traits.is_one_way() &&
      (is_strided(tensors.labels) ||
       std::any_of(tensors.per_slice.begin(), tensors.per_slice.end(), is_strided))) {
    // The engines use one offset for a slice's label and all its per-slice operands.
    SliceTensors alike = tensors;
    if (traits.labelled) alike.labels = alike.labels.contiguous();
    for (Tensor& operand : alike.per_slice)
      operand = is_strided(operand) ? operand.contiguous() : operand;
    return run_slices(formula, options, alike, dim, labels, summary);
  }

  const bool single = result.dim() == 0 || result.sizes()[dim] == 1;
  const Axis along = single ? Axis{1, {1, 1, 1}} : operands.axis(dim);
  Axes axes = other_axes(operands, dim);
  const Axis inner = take_inner(axes, along), outer = take_outer(axes, inner.size * along.size);
  if (axes.size() > kMaxBatchDims)
    return run_on_copies(formula, options, tensors, dim, labels, summary);

  SliceView view{formula, options, dtype_of(tensors.a), dtype_of(result)};
  if (traits.per_slice > 0) view.slice_input_type = dtype_of(first_per_slice);
  view.outer = outer.size;
  view.length = along.size;
  view.inner = inner.size;
  view.batch_dims = static_cast<int>(axes.size());
  for (int d = 0; d < view.batch_dims; ++d) view.batch[d] = axes[d].size;
  const auto operand = [&](int role) {
    if (!operands[role].defined()) return Operand{};
    Operand made{input_data(operands[role]), outer.stride[role], along.stride[role],
                 inner.stride[role]};
    for (int d = 0; d < view.batch_dims; ++d) made.batch[d] = axes[d].stride[role];
    return made;
  };
  view.a = operand(kA);
  view.b = operand(kB);
  view.result = operand(kResult);
  for (int i = 0; i < traits.per_slice; ++i) view.per_slice[i] = operand(kPerSlice + i);
  view.labels = labels;
  view.labels.of = operand(kLabels);
  view.summary = summary;
  run_on(result.device(), view);
}

}  // namespace gradops
