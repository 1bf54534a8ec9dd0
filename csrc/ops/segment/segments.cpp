#include "ops/segment/segments.h"

#include <ATen/ops/empty.h>

#include "cpu/segment/table.h"
#include "cuda/common/tuning.h"
#include "ops/framework/engines.h"
#include "ops/framework/operators.h"
#include "ops/segment/segment_values.h"
#include "ops/segment/sort.h"

namespace gradops {
namespace {

using Extents = at::OptionalSymIntArrayRef;

c10::SymInt heads_of(const Tensor& values, int64_t dim) {
  c10::SymInt heads = 1;
  for (int64_t d = 0; d < values.dim(); ++d) heads *= d == dim ? 1 : values.sym_size(d);
  return heads;
}

// Whether to sum the groups in a table on CUDA, which needs no sort and no permuted pass.
bool suits_table(const Tensor& values, int64_t dim, const c10::SymInt& groups) {
  // The table's kernels count in 32 bits.
  constexpr int64_t kMostElements = int64_t{1} << 28;
  // A table that is mostly empty would cost more than the entries do.
  constexpr int64_t kFreeCells = 1 << 15, kCellsPerElement = 4;
  if (!values.is_cuda() || values.scalar_type() == at::kDouble) return false;
  const c10::SymInt heads = heads_of(values, dim);
  // Up to `table_least_entries`, an index is sorted in one launch, which does next to nothing if it
  // is in order. A guard on the number of entries would split an exported range, so `run_segments`
  // decides when that number is symbolic.
  return !TORCH_STATICALLY_KNOWN_TRUE(
             values.sym_size(dim).sym_le(cuda::tuning.table_least_entries)) &&
         TORCH_GUARD_OR_FALSE(heads.sym_le(cuda::tuning.table_most_heads)) &&
         TORCH_GUARD_OR_FALSE((groups * heads).sym_le(cuda::tuning.table_most_cells)) &&
         TORCH_GUARD_OR_FALSE(
             (groups * heads).sym_le(values.sym_numel() * kCellsPerElement + kFreeCells)) &&
         TORCH_GUARD_OR_FALSE(values.sym_numel().sym_le(kMostElements));
}

// Whether the CPU may sum the groups in a table, as far as can be told without reading the index.
bool may_suit_cpu_table(const Tensor& values, int64_t dim) {
  return values.is_cpu() && values.scalar_type() != at::kDouble && dim == 0 &&
         TORCH_GUARD_OR_FALSE(heads_of(values, dim).sym_le(cpu::kMostTableHeads));
}

// The private operators trust the shapes and types that their callers checked, but no index.
Tensor run_as_given(Formula formula, const FormulaOptions& options, const Tensor& a,
                    const Tensor& b, const Tensor& given_groups, Extents key_extents,
                    const OptionalTensor& order, int64_t dim) {
  const bool unsorted = key_extents && given_groups.dim() == 1;
  if (!key_extents && !a.is_meta() && a.size(dim) == 0) require_no_entries(given_groups);
  Tensor result = at::empty_symint(a.sym_sizes(), a.options());
  if (!has_work(result)) return result;
  SegmentValues values(formula, options, a, b, result, dim);
  SegmentView& view = values.view;
  if (order) view.order = values.indices(*order);
  if (unsorted) {
    view.by_index = {values.indices(given_groups), key_extents->front().expect_int()};
  } else if (key_extents) {
    view.by_keys = {values.indices(given_groups), static_cast<int>(key_extents->size()),
                    view.values.length};
    std::transform(key_extents->begin(), key_extents->end(), view.by_keys.extent,
                   [](const c10::SymInt& extent) { return extent.expect_int(); });
  } else {
    values.group_by(given_groups);
  }
  run_on(result.device(), view);
  return result;
}

// Chooses what to do about an unsorted index here, because a graph that was traced for a table may
// run on another device, or in another dtype.
Tensor run_segments(Formula formula, const FormulaOptions& options, const Tensor& a,
                    const Tensor& b, const Tensor& groups, Extents key_extents,
                    const OptionalTensor& order, int64_t dim) {
  const bool unsorted = key_extents && groups.dim() == 1;
  if (!unsorted || !has_work(a) || suits_table(a, dim, key_extents->front()))
    return run_as_given(formula, options, a, b, groups, key_extents, order, dim);
  c10::SymInt bound = key_extents->front();
  if (a.is_cpu()) {
    const Tensor index = groups.contiguous();
    const auto survey = cpu::survey_index(index_array(index), index.numel(), bound.expect_int());
    bound = survey.groups;
    if (survey.sorted)
      return run_as_given(formula, options, a, b, index.unsqueeze(0), key_extents, {}, dim);
    if (may_suit_cpu_table(a, dim) && are_few_groups(survey.groups, index.numel())) {
      return run_as_given(formula, options, a.contiguous(), b.defined() ? b.contiguous() : b, index,
                          c10::SymIntArrayRef(bound), {}, dim);
    }
  }
  const auto [keys, sorted_order] = sort_index(groups, bound);
  return run_as_given(formula, options, a, b, keys, key_extents, sorted_order, dim);
}

Tensor softmax_kernel(const Tensor& src, const Tensor& groups, Extents key_extents,
                      const OptionalTensor& order, int64_t dim, bool log, bool safe) {
  const SoftmaxKind kind{log, safe};
  return run_segments(kind.forward(), kind.options(), src, {}, groups, key_extents, order, dim);
}

Tensor gradient_kernel(const Tensor& grad, const Tensor& out, const Tensor& groups,
                       Extents key_extents, const OptionalTensor& order, int64_t dim, bool log,
                       bool safe) {
  const SoftmaxKind kind{log, safe};
  return run_segments(kind.backward(), kind.options(), grad, out, groups, key_extents, order, dim);
}

Tensor sum_kernel(const Tensor& x, const Tensor& groups, Extents key_extents,
                  const OptionalTensor& order, int64_t dim) {
  return run_segments(Formula::kSpreadSum, {}, x, {}, groups, key_extents, order, dim);
}

Segments of_unsorted(const Tensor& keys, const c10::SymInt& bound, int64_t dim, SoftmaxKind kind) {
  return {keys, std::vector{bound}, {}, dim, kind};
}

Segments of_sorted(const Sorted& sorted, const c10::SymInt& bound, int64_t dim, SoftmaxKind kind) {
  return {std::get<0>(sorted), std::vector{bound}, std::get<1>(sorted), dim, kind};
}

const Operator<decltype(softmax_kernel)> kSoftmax("gradops::_grouped_softmax");
const Operator<decltype(gradient_kernel)> kGradient("gradops::_grouped_softmax_grad");
const Operator<decltype(sum_kernel)> kSum("gradops::_grouped_sum");

// From the arguments that begin at `first`.
Segments segments_of(const Call& call, size_t first) {
  Segments segments{
      call.tensor(first), {}, call[first + 2].toOptional<Tensor>(), call[first + 3].toInt(), {}};
  if (!call[first + 1].isNone()) segments.key_extents = call[first + 1].toSymIntVector();
  if (call.arguments.size() > first + 4)
    segments.kind = {call[first + 4].toBool(), call[first + 5].toBool()};
  return segments;
}

SoftmaxDerivatives<Segments> derivatives_of(const Call& call, size_t first, const Tensor& out) {
  const Segments segments = segments_of(call, first);
  return {segments, segments.kind, out};
}

const Derivative kSoftmaxDerivative{
    "GradopsSegmentSoftmaxBackward",
    1,
    positions(1, 3),
    positions(0),
    [](const Call& call, const Tensors& grads) -> Tensors {
      return {segments_of(call, 1).gradient(grads[0], call.outputs[0])};
    },
    [](const Call& call, const Tensors& tangents) -> Tensors {
      return {derivatives_of(call, 1, call.outputs[0]).push_forward(tangents[0])};
    }};

const Derivative kGradientDerivative{
    "GradopsSegmentSoftmaxGradBackward",
    2,
    positions(0, 1, 2, 4),
    positions(),
    [](const Call& call, const Tensors& grads) {
      return derivatives_of(call, 2, call.tensor(1)).gradient_vjp(call, grads[0]);
    },
    [](const Call& call, const Tensors& tangents) -> Tensors {
      return {derivatives_of(call, 2, call.tensor(1)).gradient_jvp(call, tangents)};
    },
    nullptr,
    positions(),
    unread_upstream};

Tensors sum_again(const Call& call, const Tensors& changes) {
  return {segments_of(call, 1).sum(changes[0])};
}

const Derivative kSumDerivative{
    "GradopsSegmentSumBackward", 1, positions(1, 3), positions(), sum_again, sum_again};

Tensor segment_softmax(const Tensor& src, const OptionalTensor& index, const OptionalTensor& ptr,
                       std::optional<c10::SymInt> num_nodes, int64_t dim, bool log, bool safe) {
  const Checks check(log ? "segment_log_softmax" : "segment_softmax");
  const Argument values{"src", src};
  check_values(check, values);
  dim = check.dim(dim, values);
  if (ptr) {
    check_ptr(check, *ptr, values);
    return check.blaming("ptr",
                         [&] { return Segments{*ptr, {}, {}, dim, {log, safe}}.softmax(src); });
  }
  check_index(check, index, num_nodes, values, dim);
  if (num_nodes && suits_table(src, dim, *num_nodes))
    return of_unsorted(*index, *num_nodes, dim, {log, safe}).softmax(src);
  return check.blaming("index", [&] {
    if (const auto found = ptr_if_sorted(*index, num_nodes.value_or(kNarrowBound), false))
      return Segments{*found, {}, {}, dim, {log, safe}}.softmax(src);
    if (may_suit_cpu_table(src, dim)) {
      // The caller may overwrite the index before the backward pass.
      const Tensor kept = c10::GradMode::is_enabled() ? index->clone() : *index;
      return of_unsorted(kept, num_nodes.value_or(kNarrowBound), dim, {log, safe}).softmax(src);
    }
    return of_sorted(sort_index(*index, num_nodes), num_nodes.value_or(INT64_MAX), dim, {log, safe})
        .softmax(src);
  });
}

Tensor segment_softmax_grad(const Tensor& grad, const Tensor& out, const Tensor& ptr) {
  const Checks check("segment_softmax_grad");
  check_values(check, {"out", out});
  check.strided({"grad", grad});
  check.like({"grad", grad}, {"out", out});
  check_ptr(check, ptr, {"out", out});
  return check.blaming("ptr", [&] { return Segments{ptr, {}, {}, 0, {}}.gradient(grad, out); });
}

Extents extents_of(const Segments& segments) {
  return segments.key_extents ? Extents(*segments.key_extents) : std::nullopt;
}

}  // namespace

Segments Segments::with_equal_keys(KeyView view, const Tensor& values, SoftmaxKind kind) {
  if (!suits_table(values, 0, view.bound))
    return of_sorted(sort_keys(view, values.device()), view.bound, 0, kind);
  const Tensor keys = at::empty({view.entries.count}, values.options().dtype(at::kInt));
  view.keys = keys.data_ptr();
  if (view.entries.count > 0) run_on(keys.device(), view);
  return of_unsorted(keys, view.bound, 0, kind);
}

Tensor Segments::softmax(const Tensor& src) const {
  return kSoftmax(src, groups, extents_of(*this), order, dim, kind.log, kind.safe);
}

Tensor Segments::gradient(const Tensor& grad, const Tensor& out) const {
  // torch.func turns autocast on again below each transform, so a formula's dtypes may differ.
  Tensor given = strided_grad(grad);
  if (given.scalar_type() != out.scalar_type()) given = given.to(out.scalar_type());
  return kGradient(given, out, groups, extents_of(*this), order, dim, kind.log, kind.safe);
}

Tensor Segments::sum(const Tensor& x) const {
  return kSum(x, groups, extents_of(*this), order, dim);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(
      library,
      "_grouped_softmax(Tensor src, Tensor groups, SymInt[]? key_extents, Tensor? order, int dim, "
      "bool log, bool safe) -> Tensor",
      softmax_kernel, kSoftmaxDerivative);
  define(library,
         "_grouped_softmax_grad(Tensor grad, Tensor out, Tensor groups, SymInt[]? key_extents, "
         "Tensor? order, int dim, bool log, bool safe) -> Tensor",
         gradient_kernel, kGradientDerivative);
  define(library,
         "_grouped_sum(Tensor x, Tensor groups, SymInt[]? key_extents, Tensor? order, int dim) -> "
         "Tensor",
         sum_kernel, kSumDerivative);
  define_composite(library,
                   "_segment_softmax(Tensor src, Tensor? index, Tensor? ptr, SymInt? "
                   "num_nodes=None, int dim=0, bool log=False, bool safe=False) -> Tensor",
                   segment_softmax);
  define_composite(library, "segment_softmax_grad(Tensor grad, Tensor out, Tensor ptr) -> Tensor",
                   segment_softmax_grad);
}

}  // namespace gradops
