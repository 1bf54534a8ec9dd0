// Log-sum-exp within groups of entries, and its gradient.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "ops/framework/engines.h"
#include "ops/framework/operators.h"
#include "ops/loss/logsumexp_derivatives.h"
#include "ops/segment/segment_values.h"
#include "ops/segment/segments.h"
#include "ops/segment/sort.h"

namespace gradops {
namespace {

c10::SymDimVector per_group_shape(const Tensor& src, const Tensor& offsets, int64_t dim) {
  c10::SymDimVector shape(src.sym_sizes());
  shape[dim] = offsets.sym_size(0) - 1;
  return shape;
}

// The private operators trust the shapes and types that their callers checked, but no index.
void run_by_groups(Formula formula, const Tensor& src, const Tensor& result,
                   std::array<Tensor, 3> per_group, const Tensor& offsets,
                   const OptionalTensor& order, int64_t dim) {
  if (src.is_meta()) return;
  if (src.size(dim) == 0) require_no_entries(offsets);
  if (!has_work(src)) return;
  SegmentValues values(formula, {0, false, true}, src, {}, result, dim);
  SegmentView& view = values.view;
  for (size_t i = 0; i < per_group.size(); ++i)
    view.values.per_slice[i] = values.operand(per_group[i]);
  values.group_by(offsets);
  if (order) view.order = values.indices(*order);
  run_on(src.device(), view);
}

std::tuple<Tensor, Tensor, Tensor> grouped_logsumexp_kernel(const Tensor& src,
                                                            const Tensor& offsets,
                                                            const OptionalTensor& order,
                                                            int64_t dim) {
  const auto per_group = [&](double of_empty_group) {
    const Tensor made = at::empty_symint(per_group_shape(src, offsets, dim),
                                         src.options().dtype(accumulation_dtype(src)));
    // The CPU's engine walks the entries, and so may never write an empty group's value.
    return has_work(made) && (made.is_cpu() || !has_work(src)) ? made.fill_(of_empty_group) : made;
  };
  const Tensor maximum = per_group(0), sum = per_group(0), result = per_group(-INFINITY);
  run_by_groups(Formula::kLogSumExp, src, {}, {maximum, sum, result}, offsets, order, dim);
  return {result.to(src.scalar_type()), maximum, sum};
}

Tensor grouped_grad_kernel(const Tensor& grad, const Tensor& src, const Tensor& maximum,
                           const Tensor& sum, const Tensor& offsets, const OptionalTensor& order,
                           int64_t dim) {
  Tensor result = at::empty_symint(src.sym_sizes(), src.options());
  const at::ScalarType exact = accumulation_dtype(src);
  run_by_groups(
      Formula::kLogSumExpGrad, src, result,
      {maximum.to(exact).contiguous(), sum.to(exact).contiguous(), grad.to(exact).contiguous()},
      offsets, order, dim);
  return result;
}

const Operator<decltype(grouped_logsumexp_kernel)> kGroupedLogSumExp("gradops::_grouped_logsumexp");
const Operator<decltype(grouped_grad_kernel)> kGroupedGrad("gradops::_grouped_logsumexp_grad");

class Groups {
 public:
  Groups(const Call& call, size_t first)
      : segments_{call.tensor(first),
                  {},
                  call[first + 1].toOptional<Tensor>(),
                  call[first + 2].toInt(),
                  {}} {}

  Tensor gradient(const Tensor& grad, const Tensor& src, const Tensor& maximum,
                  const Tensor& sum) const {
    return kGroupedGrad(grad, src, maximum, sum, segments_.groups, segments_.order, segments_.dim);
  }
  Tensor sum(const Tensor& x) const { return segments_.sum(x); }

  // Reads each group's sum at its first entry.
  Tensor total(const Tensor& x) const {
    const Tensor& offsets = segments_.groups;
    const int64_t dim = segments_.dim;
    if (x.sym_size(dim) == 0)
      return x.sum(dim, true).expand_symint(per_group_shape(x, offsets, dim));
    const Tensor is_empty = offsets.diff().eq(0);
    Tensor firsts = offsets.slice(0, 0, -1).masked_fill(is_empty, 0);
    if (segments_.order) firsts = segments_.order->index_select(0, firsts);
    return sum(x)
        .index_select(dim, firsts)
        .movedim(dim, -1)
        .masked_fill(is_empty, 0)
        .movedim(-1, dim);
  }

 private:
  Segments segments_;
};

// NOLINTBEGIN(bugprone-throwing-static-initialization)
const Derivative kGroupedDerivative =
    LogSumExpDerivatives<Groups>::of_result("GradopsSegmentLogsumexpBackward", positions(0, 1));
const Derivative kGroupedGradDerivative = LogSumExpDerivatives<Groups>::of_gradient(
    "GradopsSegmentLogsumexpGradBackward", positions(0, 1));
// NOLINTEND(bugprone-throwing-static-initialization)

Tensor segment_logsumexp(const Tensor& src, const OptionalTensor& index, const OptionalTensor& ptr,
                         std::optional<c10::SymInt> num_nodes, int64_t dim) {
  const Checks check("segment_logsumexp");
  const Argument values{"src", src};
  check_values(check, values);
  dim = check.dim(dim, values);
  if (ptr) {
    check_ptr(check, *ptr, values);
    return check.blaming(
        "ptr", [&] { return std::get<0>(kGroupedLogSumExp(src, *ptr, std::nullopt, dim)); });
  }
  check_index(check, index, num_nodes, values, dim);
  if (!num_nodes) num_nodes = count_groups(check, *index);
  return check.blaming("index", [&] {
    if (const auto found = ptr_if_sorted(*index, *num_nodes, true))
      return std::get<0>(kGroupedLogSumExp(src, *found, std::nullopt, dim));
    const auto [keys, order] = sort_index(*index, num_nodes);
    return std::get<0>(
        kGroupedLogSumExp(src, offsets_of_sorted(keys.squeeze(0), *num_nodes), order, dim));
  });
}

Tensor segment_logsumexp_grad(const Tensor& grad, const Tensor& src, const Tensor& ptr) {
  const Checks check("segment_logsumexp_grad");
  const Argument values{"src", src};
  check_values(check, values);
  check_ptr(check, ptr, values);
  check.strided({"grad", grad});
  check.floating({"grad", grad});
  check.shape({"grad", grad}, per_group_shape(src, ptr, 0));
  check.same_device({"grad", grad}, values);
  const WithoutAutocast exact_dtypes;
  return check.blaming("ptr", [&] {
    const auto [result, maximum, sum] = kGroupedLogSumExp(src.detach(), ptr, std::nullopt, 0);
    return kGroupedGrad(grad, src, maximum, sum, ptr, std::nullopt, 0);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(
      library,
      "_grouped_logsumexp(Tensor src, Tensor offsets, Tensor? order, int dim) -> (Tensor, Tensor, "
      "Tensor)",
      grouped_logsumexp_kernel, kGroupedDerivative);
  define(library,
         "_grouped_logsumexp_grad(Tensor grad, Tensor src, Tensor maximum, Tensor sum, Tensor "
         "offsets, Tensor? order, int dim) -> Tensor",
         grouped_grad_kernel, kGroupedGradDerivative);
  define_composite(library,
                   "_segment_logsumexp(Tensor src, Tensor? index, Tensor? ptr, SymInt? num_nodes, "
                   "int dim) -> Tensor",
                   segment_logsumexp);
  define_composite(library, "segment_logsumexp_grad(Tensor grad, Tensor src, Tensor ptr) -> Tensor",
                   segment_logsumexp_grad);
}

}  // namespace gradops
