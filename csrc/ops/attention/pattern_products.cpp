// sddmm and spmm are each other's derivatives, so they are differentiable to any order.
#include "ops/attention/pattern_products.h"

#include <ATen/ops/empty.h>

#include "core/pattern/messages.h"
#include "cpu/mv/sparse_rows.h"
#include "ops/attention/plans.h"
#include "ops/framework/operators.h"
#include "ops/framework/tensor_views.h"
#include "ops/sparse/cusparse_product.h"

namespace gradops {
namespace {

ProductShape product_of(const PatternCall& call, const Pattern& pattern, const Tensor& by_column) {
  return {call.type, pattern.lines(by_column.size(-3)), call.batches, call.heads};
}

Tensor sddmm_kernel(const Tensor& a, const Tensor& b, at::TensorList arrays) {
  const Checks check("sddmm");
  const Pattern pattern(arrays);
  const Argument model{"b", b};
  pattern.check(check, model, 1);
  const HeadShape shape(b, 1);
  shape.check(check, model, model, pattern.columns(b.sym_size(-3)), b.sym_size(-1));
  shape.check(check, {"a", a}, model, pattern.rows(), b.sym_size(-1));
  Tensor result = at::empty_symint(shape.with(pattern.entries()), b.options());
  if (!has_work(result)) return result;
  PatternCall call(shape, b);
  call.run(check, SddmmView{product_of(call, pattern, b), call.operand(a), call.operand(b),
                            call.operand(result)});
  return result;
}

void run_as_aggregation(const Checks& check, const PatternCall& call, const Pattern& pattern,
                        const SpmmView& view) {
  Messages messages{view.shape.type, Reduction::kSum,  view.shape.batches,
                    view.sums.width, view.shape.heads, view.features};
  messages.weights = view.weights;
  const Held<LinePlan> plan = plan_of(pattern, view.shape.lines);
  call.run(check, AggregateView{messages, {view.shape.lines, plan.plan}, view.sums});
}

Tensor spmm_kernel(const Tensor& weights, const Tensor& x, at::TensorList arrays) {
  const Checks check("spmm");
  const Pattern pattern(arrays);
  const Argument model{"x", x};
  pattern.check(check, model, 1);
  const HeadShape shape(x, 1);
  shape.check(check, model, model, pattern.columns(x.sym_size(-3)), x.sym_size(-1));
  shape.check(check, {"weights", weights}, model, pattern.entries());
  Tensor result = at::empty_symint(shape.with(pattern.rows(), x.sym_size(-1)), x.options());
  if (!has_work(result)) return result;
  PatternCall call(shape, x);
  const SpmmView view{product_of(call, pattern, x), call.operand(weights), call.operand(x),
                      call.operand(result)};
  const bool done = x.is_cpu() ? cpu::run_as_sparse_rows(view) : run_in_cusparse(pattern, view);
  if (done) return result;
  // A pattern with neither columns nor an order comes from a sparse tensor and is seen only once. A
  // plan for it would take more memory than PyTorch's product does.
  const bool follows_plan = x.is_cuda() && (pattern.has_columns() || pattern.order());
  follows_plan ? run_as_aggregation(check, call, pattern, view) : call.run(check, view);
  return result;
}

Tensor dropout_factors_kernel(const Tensor& seed, at::TensorList arrays, c10::SymInt /*columns*/,
                              c10::SymInt heads, double p, at::ScalarType dtype) {
  c10::SymDimVector shape(seed.sym_sizes());
  shape.append({Pattern(arrays).entries(), std::move(heads)});
  Tensor result = at::empty_symint(shape, seed.options().dtype(dtype));
  if (!has_work(result)) return result;
  if (p == 0) return result.fill_(1);
  PatternCall call(HeadShape(result, 0), result);
  call.run(Checks("dropout"),
           DropoutFactorsView{call.type, call.batches, result.size(-2) * call.heads,
                              call.dropout(p, seed), result.data_ptr()});
  return result;
}

Tensor edge_softmax(const Tensor& scores, at::TensorList arrays, bool safe) {
  const Checks check("edge_softmax");
  const Pattern pattern(arrays);
  const Argument model{"scores", scores};
  pattern.check(check, model, 0);
  HeadShape(scores, 0).check(check, model, model, pattern.entries());
  return check.blaming(kPatternIndices,
                       [&] { return rows_of(pattern, scores, safe).softmax(scores); });
}

const Operator<decltype(sddmm_kernel)> kSddmm("gradops::_sddmm");
const Operator<decltype(spmm_kernel)> kSpmm("gradops::_spmm");
const Operator<decltype(dropout_factors_kernel)> kDropoutFactors("gradops::_dropout_factors");

Pattern pattern_of(const Call& call) { return Pattern(call[2].toTensorVector()); }
Pattern transpose_of(const Call& call) {
  return pattern_of(call).transposed(call.tensor(1).sym_size(-3));
}

template <Tensor (*kProduct)(const Pattern&, const Tensor&, const Tensor&)>
Tensors product_rule(const Call& call, const Tensors& tangents) {
  const Pattern pattern = pattern_of(call);
  return {kProduct(pattern, tangents[0], call.tensor(1))
              .add(kProduct(pattern, call.tensor(0), tangents[1]))};
}

const Derivative kSddmmDerivative{
    "GradopsSddmmBackward",
    2,
    positions(0, 1),
    positions(),
    [](const Call& call, const Tensors& grads) -> Tensors {
      const Tensor grad = strided_grad(grads[0]);
      return {call.needs(0) ? spmm(pattern_of(call), grad, call.tensor(1)) : Tensor(),
              call.needs(1) ? spmm(transpose_of(call), grad, call.tensor(0)) : Tensor()};
    },
    product_rule<sddmm>,
    nullptr,
    positions(),
    unread_factors};

const Derivative kSpmmDerivative{
    "GradopsSpmmBackward",
    2,
    positions(0, 1),
    positions(),
    [](const Call& call, const Tensors& grads) -> Tensors {
      const Tensor grad = strided_grad(grads[0]);
      return {call.needs(0) ? sddmm(pattern_of(call), grad, call.tensor(1)) : Tensor(),
              call.needs(1) ? spmm(transpose_of(call), call.tensor(0), grad) : Tensor()};
    },
    product_rule<spmm>,
    nullptr,
    positions(),
    unread_factors};

}  // namespace

Tensor sddmm(const Pattern& pattern, const Tensor& a, const Tensor& b) {
  return kSddmm(a, b, pattern.arrays());
}

Tensor spmm(const Pattern& pattern, const Tensor& weights, const Tensor& x) {
  return kSpmm(weights, x, pattern.arrays());
}

Segments rows_of(const Pattern& pattern, const Tensor& scores, bool safe) {
  return {pattern.offsets(), {}, pattern.order(), scores.dim() - 2, {false, safe}};
}

Tensor dropout_factors(const Pattern& pattern, const c10::SymInt& columns, const Tensor& seed,
                       const c10::SymInt& heads, double p, at::ScalarType dtype) {
  return kDropoutFactors(seed, pattern.arrays(), columns, heads, p, dtype);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, "_sddmm(Tensor a, Tensor b, Tensor[] pattern) -> Tensor", sddmm_kernel,
         kSddmmDerivative);
  define(library, "_spmm(Tensor weights, Tensor x, Tensor[] pattern) -> Tensor", spmm_kernel,
         kSpmmDerivative);
  define_composite(library,
                   "_edge_softmax(Tensor scores, Tensor[] pattern, bool safe=False) -> Tensor",
                   edge_softmax);
  define_without_derivative(
      library,
      "_dropout_factors(Tensor seed, Tensor[] pattern, SymInt columns, SymInt heads, float p, "
      "ScalarType dtype) -> Tensor",
      dropout_factors_kernel);
}

}  // namespace gradops
