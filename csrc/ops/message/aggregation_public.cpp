// The public operators of message passing, which take names such as "sum" and the user's shapes.
#include <ATen/ops/_unsafe_view.h>

#include "ops/framework/operators.h"
#include "ops/message/aggregation_fused.h"
#include "ops/segment/segment_values.h"
#include "ops/segment/sort.h"

namespace gradops {
namespace {

Reduce reduce_named(const Checks& check, std::string_view name, bool takes_softmax) {
  constexpr std::string_view kNames[] = {"sum", "mean", "max", "min", "softmax"};
  const auto* const end = std::end(kNames) - (takes_softmax ? 0 : 1);
  const auto* const found = std::find(std::begin(kNames), end, name);
  TORCH_CHECK_VALUE(found != end, check.op, ": reduce must be 'sum', 'mean', 'max'",
                    takes_softmax ? ", 'min' or 'softmax'" : " or 'min'", ", but is '", name, "'");
  return static_cast<Reduce>(found - std::begin(kNames));
}

// The side of `arrays` whose lines are what `gather` reads.
Pattern gathered_side(const Checks& check, at::TensorList arrays, std::string_view side,
                      Argument values) {
  TORCH_CHECK_VALUE(side == "col" || side == "row", check.op,
                    ": side must be 'col' or 'row', but is '", side, "'");
  check_values(check, values);
  const Pattern pattern(arrays);
  TORCH_CHECK(pattern.has_columns(), check.op, ": pattern must be the `tensors` of a Pattern");
  return side == "row" ? pattern : pattern.transposed(0);
}

// Applies `step` to `values` as [dims before `dim`..., its length, all later dims as one].
template <class Step>
Tensor along(const Tensor& values, int64_t dim, Step step) {
  if (values.dim() == dim + 2) return step(values);
  const Tensor flat =
      step(values.dim() == dim + 1 ? values.unsqueeze(-1) : values.flatten(dim + 1));
  c10::SymDimVector shape(values.sym_sizes());
  shape[dim] = flat.sym_size(dim);
  // Not a view, which would make a later change in place slow.
  return at::_unsafe_view_symint(flat, shape);
}

void check_length(const Checks& check, Argument values, const c10::SymInt& length) {
  c10::SymDimVector shape(values.tensor.sym_sizes());
  shape[0] = length;
  check.shape(values, shape);
}

Tensor gather(const Tensor& x, at::TensorList arrays, std::string_view side) {
  const Checks check("gather");
  const Pattern lines = gathered_side(check, arrays, side, {"x", x});
  check_length(check, {"x", x}, lines.rows());
  return check.blaming(kPatternIndices, [&] {
    return along(x, 0, [&](const Tensor& flat) { return spread_rows(lines, flat); });
  });
}

Tensor gather_grad(const Tensor& grad, at::TensorList arrays, std::string_view side) {
  const Checks check("gather_grad");
  const Pattern lines = gathered_side(check, arrays, side, {"grad", grad});
  check_length(check, {"grad", grad}, lines.entries());
  return check.blaming(kPatternIndices, [&] {
    return along(grad, 0, [&](const Tensor& flat) { return sum_entries(lines, flat); });
  });
}

// A pattern whose partners only say how many entries there are.
Pattern groups_at(const Tensor& ptr, const c10::SymInt& entries) {
  const Tensor offsets = ptr.contiguous();
  return Pattern({offsets, offsets.new_empty_symint({entries}), offsets.new_empty({0})});
}

// No engine sees the offsets of a call without groups or without entries.
void require_room(const Tensor& src, int64_t dim, const Tensor& ptr) {
  if (TORCH_GUARD_OR_FALSE(ptr.sym_size(0).sym_eq(1)) &&
      TORCH_GUARD_OR_FALSE(src.sym_size(dim).sym_gt(0))) {
    throw BlamedIndices("offsets", "must rise from 0 to the number of entries");
  }
}

Tensor segment_reduce(const Tensor& src, const OptionalTensor& index, const OptionalTensor& ptr,
                      std::optional<c10::SymInt> num_nodes, int64_t dim, std::string_view reduce) {
  const Checks check("segment_reduce");
  const Argument values{"src", src};
  const Reduce kind = reduce_named(check, reduce, false);
  check_values(check, values);
  dim = check.dim(dim, values);
  const auto reduced = [&](const Pattern& groups) {
    require_room(src, dim, groups.offsets());
    return along(src, dim,
                 [&](const Tensor& flat) { return aggregate({{flat}, groups, kind, true}).out; });
  };
  if (ptr) {
    check_ptr(check, *ptr, values);
    return check.blaming("ptr", [&] { return reduced(groups_at(*ptr, src.sym_size(dim))); });
  }
  check_index(check, index, num_nodes, values, dim);
  if (!num_nodes) num_nodes = count_groups(check, *index);
  return check.blaming("index", [&] {
    if (const auto found = ptr_if_sorted(*index, *num_nodes, true))
      return reduced(groups_at(*found, src.sym_size(dim)));
    const auto [keys, order] = sort_index(*index, num_nodes);
    return reduced(Pattern({offsets_of_sorted(keys.squeeze(0), *num_nodes), order, order}));
  });
}

// Runs the forward pass again if the reduction needs its statistics.
ByPart gradients_alone(const Aggregation& call, const Tensor& grad, uint32_t wanted) {
  const WithoutAutocast exact_dtypes;
  Aggregated upstream;
  if (call.reduce != Reduce::kSum) {
    Aggregation constant = call;
    for (Tensor& operand : constant.in) operand = operand.defined() ? operand.detach() : operand;
    upstream = aggregate(constant);
  }
  return aggregate_gradients(call, {grad, upstream.statistics}, wanted);
}

Tensor segment_reduce_grad(const Tensor& grad, const Tensor& src, const Tensor& ptr,
                           std::string_view reduce) {
  const Checks check("segment_reduce_grad");
  const Argument values{"src", src};
  const Reduce kind = reduce_named(check, reduce, false);
  check_values(check, values);
  check_ptr(check, ptr, values);
  c10::SymDimVector shape(src.sym_sizes());
  shape[0] = ptr.sym_size(0) - 1;
  check.strided({"grad", grad});
  check.shape({"grad", grad}, shape);
  check.same_dtype({"grad", grad}, values);
  check.same_device({"grad", grad}, values);
  return check.blaming("ptr", [&] {
    require_room(src, 0, ptr);
    return along(src, 0, [&](const Tensor& flat) {
      const Aggregation call{{flat}, groups_at(ptr, src.sym_size(0)), kind, true};
      return gradients_alone(call, grad.reshape_symint({shape[0], flat.sym_size(1)}),
                             positions(kPartX))[kPartX];
    });
  });
}

std::tuple<Tensor, Tensor, Tensor, Tensor> aggregate_grad(
    const Tensor& grad, const Tensor& x, const OptionalTensor& weights, const OptionalTensor& edge,
    const OptionalTensor& t, at::TensorList arrays, std::string_view reduce,
    std::optional<std::string_view> activation, std::array<bool, kParts> output_mask) {
  const Checks check("aggregate_grad");
  TORCH_CHECK_VALUE(!activation || *activation == "relu", check.op,
                    ": activation must be None or 'relu', but is '", *activation, "'");
  const bool is_scalar = t && t->dim() == 0;
  const Aggregation call{{x, weights.value_or(Tensor()), edge.value_or(Tensor()),
                          is_scalar ? t->unsqueeze(0) : t.value_or(Tensor())},
                         Pattern(arrays),
                         reduce_named(check, reduce, true),
                         false,
                         activation.has_value()};
  check_aggregation(check, call, {"x", x});
  check_rows(check, {"grad", grad}, {"x", x}, call.pattern.rows());
  uint32_t wanted = 0;
  for (int part = 0; part < kParts; ++part)
    wanted |= output_mask[part] && call.in[part].defined() ? positions(part) : 0;
  const auto [x_grad, weights_grad, edge_grad, t_grad] =
      check.blaming(kPatternIndices, [&] { return gradients_alone(call, grad, wanted); });
  return {x_grad, weights_grad, edge_grad,
          is_scalar && t_grad.defined() ? t_grad.squeeze(0) : t_grad};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_composite(
      library,
      "aggregate_grad(Tensor grad, Tensor x, Tensor? weights, Tensor? edge, Tensor? t, "
      "Tensor[] pattern, str reduce='sum', str? activation=None, bool[4] "
      "output_mask=[True, True, True, True]) -> (Tensor, Tensor, Tensor, Tensor)",
      aggregate_grad);
  define_composite(library, "_gather(Tensor x, Tensor[] pattern, str side) -> Tensor", gather);
  define_composite(library, "gather_grad(Tensor grad, Tensor[] pattern, str side='col') -> Tensor",
                   gather_grad);
  define_composite(library,
                   "_segment_reduce(Tensor src, Tensor? index, Tensor? ptr, SymInt? num_nodes, int "
                   "dim, str reduce) -> Tensor",
                   segment_reduce);
  define_composite(
      library,
      "segment_reduce_grad(Tensor grad, Tensor src, Tensor ptr, str reduce='sum') -> Tensor",
      segment_reduce_grad);
}

}  // namespace gradops
