#include "ops/sparse/sparse_values.h"

#include "ops/framework/operators.h"
#include "ops/framework/running_pass.h"
#include "ops/sparse/sparse_gradient.h"
#include "ops/sparse/sparse_lookup.h"
#include "ops/sparse/sparse_softmax.h"

namespace gradops {
namespace {

Tensor values_at_kernel(const Tensor& source, const Tensor& pattern) {
  Tensor values = read_at_entries(source, pattern);
  const bool shared = source.layout() != at::kStrided && values.storage().use_count() > 1;
  return shared ? versioned_with(std::move(values), source) : values;
}

Tensor sparse_like_kernel(const Tensor& values, const Tensor& pattern, bool own_indices) {
  const SparseParts parts(pattern);
  return versioned_with((own_indices ? parts.with_own_indices() : parts).with_values(values),
                        values);
}

Tensor pattern_kernel(const Tensor& sparse) {
  if (sparse.layout() == at::kSparseBsr || sparse.layout() == at::kSparseBsc)
    return searchable(sparse);
  const SparseParts parts(sparse);
  return parts.with_own_indices().with_values(
      parts.values.new_empty({}).expand(parts.values.sizes()));
}

Tensor values_over_kernel(const Tensor& sparse, const Tensor& /*pattern*/) {
  return values_at_kernel(sparse, sparse);
}

Tensor sparse_over_kernel(const Tensor& values, const Tensor& pattern) {
  return sparse_like_kernel(values, pattern, false);
}

Tensor coalesce_kernel(const Tensor& sparse) { return searchable(sparse); }

const Operator<decltype(values_at_kernel)> kValuesAt("gradops::_values_at");
const Operator<decltype(sparse_like_kernel)> kSparseLike("gradops::_sparse_like");
const Operator<decltype(values_over_kernel)> kValuesOver("gradops::_values_over");
const Operator<decltype(sparse_over_kernel)> kSparseOver("gradops::_sparse_over");
const Operator<decltype(pattern_kernel)> kPatternOf("gradops::_pattern_of");
const Operator<decltype(coalesce_kernel)> kCoalesce("gradops::_coalesce");

Tensor scatter_to_strided(const Tensor& sparse, const Tensor& values) {
  SparseParts pattern(sparse);
  // index_put would add duplicates up in an order that changes from run to run.
  if (!pattern.coalesced) {
    const Tensor summed = kCoalesce(sparse_like(values, sparse));
    return scatter_to_strided(summed, values_at(summed, summed));
  }
  const KeyView positions = row_major_keys(pattern.shape, pattern.indexed_dims());
  const Tensor entries = values.flatten(0, pattern.batch_dims());
  if (entries.numel() == 0) return values.new_zeros(pattern.shape);
  c10::DimVector rows(entries.sizes());
  rows[0] = positions.bound;
  const c10::List<std::optional<Tensor>> where({pattern.keys(positions.weights)});
  return values.new_zeros(rows).index_put(where, entries).view(pattern.shape);
}

// Clones `values` unless nobody else holds their memory, because a leaf takes over the memory of
// its gradient. `values` belong to the incoming `grad`; `aliases` counts our own further references
// to their storage.
Tensor unshared(const Tensor& values, const Tensor& grad, size_t aliases) {
  const bool exclusive =
      grad.use_count() == 1 && values.has_storage() && values.storage().use_count() <= 1 + aliases;
  return exclusive ? values : values.clone();
}

Tensor values_of_gradient(const Tensor& grad) {
  if (grad.layout() != at::kStrided) return strided_grad(grad);
  // A node that `borrows_indices` calls `unshared` itself if it passes the values on.
  return gradient_is_only_borrowed() ? grad : unshared(grad, grad, 0);
}

Tensors values_at_vjp(const Call& call, const Tensors& grads) {
  const Tensor &source = call.tensor(0), &pattern = call.tensor(1);
  const Tensor values = values_of_gradient(grads[0]);
  if (source.layout() == at::kStrided) return {scatter_to_strided(pattern, values)};

  const Tensor own = searchable(source);
  const bool same =
      own.is_same(pattern) || SparseParts(own).shares_pattern_with(SparseParts(pattern));
  return {sparse_like(same ? values : values_at(kSparseOver(values, pattern), own), own)};
}

Tensors sparse_like_vjp(const Call& call, const Tensors& grads) {
  const Tensor values = values_at(grads[0], call.tensor(1));
  // With `own_indices` (argument 2) the caller is one of our operators, which passes the values
  // straight to a kernel that only reads them.
  return {call[2].toBool() ? values : unshared(values, grads[0], 1)};
}

// Of a strided source, only the shape counts.
uint32_t unread_source(Values arguments, uint32_t /*wanted*/) {
  return arguments[0].toTensor().layout() == at::kStrided ? positions(0) : 0;
}

const Derivative kValuesAtDerivative =
    with(with_sparse_arguments(
             {"GradopsSparseValuesBackward", 1, positions(0, 1), positions(), values_at_vjp},
             pattern_of),
         &Derivative::unread, unread_source);

const Derivative kSparseLikeDerivative = with(
    with_sparse_arguments(
        {"GradopsSparseTensorBackward", 1, positions(1), positions(), sparse_like_vjp}, pattern_of),
    &Derivative::borrows_indices, true);

// The next two derivatives save their pattern without copying it.
const Derivative kValuesOverDerivative =
    with_sparse_arguments({"GradopsSparseValuesBackward", 1, positions(1), positions(),
                           [](const Call& call, const Tensors& grads) -> Tensors {
                             return {gradient_like(values_of_gradient(grads[0]), call.tensor(1))};
                           }});

const Derivative kSparseOverDerivative =
    with(Derivative{"GradopsSparseTensorBackward", 1, positions(1), positions(),
                    [](const Call& call, const Tensors& grads) -> Tensors {
                      return {values_at(grads[0], call.tensor(1))};
                    }},
         &Derivative::borrows_indices, true);

const Derivative kCoalesceDerivative =
    with_sparse_arguments({"GradopsCoalesceBackward", 1, positions(), positions(),
                           [](const Call&, const Tensors& grads) { return grads; }});

Tensor own_values(const Tensor& sparse) {
  return kValuesOver(sparse, is_tracked(sparse) ? pattern_of(sparse) : sparse);
}

Tensor stored_values(const Tensor& input) {
  const Tensor sparse = coalesced(Checks("values"), {"input", input});
  if (!sparse.is_same(input)) return own_values(sparse);
  return as_view_of(input, own_values(input), own_values);
}

// Autograd can't make a sparse tensor a view of its values. So values with a history are copied,
// and only a leaf's stay shared, for the sake of its optimizer.
Tensor construct(const Tensor& values, const Tensor& pattern) {
  const bool has_history =
      is_tracked(values) && !(values.is_view() ? values._base() : values).is_leaf();
  Tensor result = kSparseLike(has_history ? values.clone() : values, pattern, false);
  if (!has_history) forbid_writes_through(result);
  return result;
}

// For autocast, whose result only our operators see. The backward pass of a sparse tensor's own
// `to` can neither add nor store every gradient.
Tensor cast_values(const Tensor& given, at::ScalarType dtype) {
  const Tensor sparse = coalesced(Checks("torch_gradops"), {"input", given});
  const Tensor pattern = is_tracked(sparse) ? pattern_of(sparse) : sparse;
  return kSparseOver(kValuesOver(sparse, pattern).to(dtype), pattern);
}

}  // namespace

Tensor values_at(const Tensor& source, const Tensor& pattern) { return kValuesAt(source, pattern); }

Tensor sparse_like(const Tensor& values, const Tensor& pattern) {
  return kSparseLike(values, pattern, true);
}

Tensor gradient_like(const Tensor& values, const Tensor& pattern) {
  return kSparseLike(values, pattern, !gradient_is_only_borrowed());
}

Tensor pattern_of(const Tensor& sparse) {
  // The softmax's own backward pass reads the indices of its result, so a copy would protect
  // nothing.
  return is_softmax_result(sparse) ? sparse.detach() : kPatternOf(sparse);
}

Tensor values_over(const Tensor& sparse, const Tensor& pattern) {
  return kValuesOver(sparse, pattern);
}

Tensor with_own_pattern(const Tensor& given) {
  const Checks check("torch_gradops");
  Tensor sparse = coalesced(check, {"input", given});
  if (!sparse.is_same(given)) return sparse;
  const Tensor pattern = pattern_of(sparse);
  return kSparseOver(kValuesOver(sparse, pattern), pattern);
}

Tensor coalesced(const Checks& check, Argument sparse) {
  const at::Layout layout = sparse.tensor.layout();
  TORCH_CHECK(layout != at::kSparseBsr && layout != at::kSparseBsc, check.op, ": ", sparse.name,
              " has the block layout ", layout,
              ", but must be COO, CSR or CSC. Convert it with .to_sparse(), and with "
              ".to_sparse_csr() after that for CSR");
  TORCH_CHECK(layout == at::kSparse || layout == at::kSparseCsr || layout == at::kSparseCsc,
              check.op, ": ", sparse.name, " must be sparse (COO, CSR or CSC), but has layout ",
              layout);
  return layout != at::kSparse || sparse.tensor.is_coalesced() ? sparse.tensor
                                                               : kCoalesce(sparse.tensor);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, "_values_at(Tensor source, Tensor pattern) -> Tensor", values_at_kernel,
         kValuesAtDerivative);
  define(library, "_sparse_like(Tensor values, Tensor pattern, bool own_indices=False) -> Tensor",
         sparse_like_kernel, kSparseLikeDerivative);
  define(library, "_values_over(Tensor sparse, Tensor pattern) -> Tensor", values_over_kernel,
         kValuesOverDerivative);
  define(library, "_sparse_over(Tensor values, Tensor pattern) -> Tensor", sparse_over_kernel,
         kSparseOverDerivative);
  define_composite(library, "_cast_values(Tensor sparse, ScalarType dtype) -> Tensor", cast_values);
  define(library, "_coalesce(Tensor sparse) -> Tensor", coalesce_kernel, kCoalesceDerivative);
  define_without_derivative(library, "_pattern_of(Tensor sparse) -> Tensor", pattern_kernel);
  define_composite(library, "_with_own_pattern(Tensor sparse) -> Tensor", with_own_pattern);
  define_composite(library, "_construct(Tensor values, Tensor pattern) -> Tensor", construct);
  define_composite(library, "_values(Tensor input) -> Tensor", stored_values);
}

}  // namespace gradops
