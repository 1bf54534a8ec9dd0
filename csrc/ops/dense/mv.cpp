// The matrix-vector product and its gradient.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mv.h>

#include "ops/framework/checks.h"
#include "ops/framework/engines.h"
#include "ops/framework/operators.h"
#include "ops/framework/tensor_views.h"
#include "ops/sparse/sparse_gradient.h"
#include "ops/sparse/sparse_mv.h"
#include "ops/sparse/sparse_values.h"

namespace gradops {
namespace {

using OutputMask = std::array<bool, 2>;

void check_vector(const Checks& check, Argument vector, Argument mat, int dim) {
  check.strided(vector);
  check.shape(vector, mat.tensor.sym_sizes().slice(dim, 1));
  check.same_dtype(vector, mat);
  check.same_device(vector, mat);
}

std::tuple<Tensor, Tensor> mv_grad_kernel(const Tensor& grad, const Tensor& mat, const Tensor& vec,
                                          OutputMask wanted) {
  const Checks check("mv_grad");
  check_matrix(check, {"mat", mat});
  check_vector(check, {"grad", grad}, {"mat", mat}, 0);
  check_vector(check, {"vec", vec}, {"mat", mat}, 1);
  if (mat.layout() != at::kStrided) {
    const Tensors results = sparse_mv_grad(check, grad, mat, vec, wanted);
    return {results[0], results[1]};
  }

  Tensor grad_mat = wanted[0] ? at::empty_symint(mat.sym_sizes(), mat.options()) : Tensor();
  Tensor grad_vec = wanted[1] ? at::empty_symint(vec.sym_sizes(), mat.options()) : Tensor();
  if (!has_work(mat)) return {grad_mat, wanted[1] ? grad_vec.zero_() : grad_vec};
  if (!wanted[0] && !wanted[1]) return {};
  const int64_t rows = mat.size(0), columns = mat.size(1);
  // A single row or column is contiguous in the other direction, whatever its stride says.
  const int64_t column_stride = columns > 1                      ? mat.stride(1)
                                : mat.stride(0) == 1 && rows > 1 ? rows
                                                                 : 1;
  run_on(mat.device(), MatrixVectorView{dtype_of(mat),
                                        mat.is_complex(),
                                        rows,
                                        columns,
                                        mat.const_data_ptr(),
                                        rows > 1 ? mat.stride(0) : columns,
                                        column_stride,
                                        {input_data(grad), grad.stride(0)},
                                        {input_data(vec), vec.stride(0)},
                                        wanted[0] ? grad_mat.data_ptr() : nullptr,
                                        wanted[1] ? grad_vec.data_ptr() : nullptr});
  return {grad_mat, grad_vec};
}

// BLAS keeps a few running sums for each row, which lose the small terms of a long one.
bool has_long_rows(const Tensor& mat) {
  const int64_t most_columns = mat.is_cpu() ? 8192 : 65536;
  const at::ScalarType parts = c10::toRealValueType(mat.scalar_type());
  const bool has_kernels = mat.is_floating_point() ? mat.element_size() > 1 : parts == at::kFloat;
  return has_kernels && parts != at::kDouble && !mat.is_meta() && mat.dim() == 2 &&
         mat.size(1) > most_columns;
}

Tensor mv_kernel(const Tensor& mat, const Tensor& vec) {
  const bool strided = mat.layout() == at::kStrided;
  if (strided && (vec.layout() != at::kStrided || !has_long_rows(mat))) return at::mv(mat, vec);
  const Checks check("mv");
  check_matrix(check, {"input", mat});
  check_vector(check, {"vec", vec}, {"input", mat}, 1);
  if (!strided) return sparse_mv(check, {"input", mat}, vec);
  const Tensor unread = at::empty({mat.size(0)}, mat.options());
  return std::get<1>(mv_grad_kernel(vec.conj_physical(), mat.t(), unread, {false, true}))
      .conj_physical();
}

const Operator<decltype(mv_kernel)> kMv("gradops::_mv");
const Operator<decltype(mv_grad_kernel)> kMvGrad("gradops::mv_grad");

Tensor outer_conjugate(const Tensor& left, const Tensor& right) { return left.outer(right.conj()); }
Tensor adjoint_times(const Tensor& mat, const Tensor& vec) { return kMv(mat.mH(), vec); }

// A DTensor's gradient is laid out like the tensor, which its shape alone does not tell.
bool are_ordinary(Values operands) {
  return std::none_of(operands.begin(), operands.end(), [](const c10::IValue& operand) {
    return operand.toTensor().key_set().has(c10::DispatchKey::Python);
  });
}

uint32_t unread_by_mv(Values arguments, uint32_t wanted) {
  return are_ordinary(arguments) ? unread_factors(arguments, wanted) : 0;
}

// The first result is made of `grad` and `vec`, and the second of `mat` and `grad`.
uint32_t unread_by_mv_grad(Values arguments, uint32_t wanted) {
  const auto [has_outer, has_adjoint] = arguments[3].to<OutputMask>();
  const bool of_grad = (wanted & positions(0)) != 0;
  const bool reads_grad =
      (has_adjoint && (wanted & positions(1)) != 0) || (has_outer && (wanted & positions(2)) != 0);
  return (reads_grad ? 0 : positions(0)) | (of_grad && has_adjoint ? 0 : positions(1)) |
         (of_grad && has_outer ? 0 : positions(2));
}

const Derivative kMvDerivative =
    with(with_sparse_arguments(
             {"GradopsMvBackward", 2, positions(0, 1), positions(),
              [](const Call& call, const Tensors& grads) -> Tensors {
                const Tensor grad = strided_grad(grads[0]);
                auto [grad_mat, grad_vec] =
                    kMvGrad(grad, call.tensor_or_zeros(0), call.tensor_or_zeros(1),
                            {call.needs(0), call.needs(1)});
                return {std::move(grad_mat), std::move(grad_vec)};
              },
              [](const Call& call, const Tensors& tangents) -> Tensors {
                return {kMv(tangents[0], call.tensor(1)) + kMv(call.tensor(0), tangents[1])};
              }},
             with_own_pattern),
         &Derivative::unread, unread_by_mv);

const Derivative kMvGradDerivative{
    "GradopsMvGradBackward",
    3,
    positions(0, 1, 2),
    positions(),
    [](const Call& call, const Tensors& grads) {
      const Tensor &grad = call.tensor(0), &mat = call.tensor(1), &vec = call.tensor(2);
      Tensors result(3);
      if (const Tensor& u = grads[0]; u.defined()) {
        if (call.needs(0)) result[0] = kMv(u, vec);
        if (call.needs(2)) result[2] = adjoint_times(u, grad);
      }
      if (const Tensor& u = grads[1]; u.defined()) {
        if (call.needs(0)) result[0] = plus(result[0], kMv(mat, u));
        if (call.needs(1)) result[1] = outer_conjugate(grad, u);
      }
      return result;
    },
    [](const Call& call, const Tensors& t) -> Tensors {
      const Tensor &grad = call.tensor(0), &mat = call.tensor(1), &vec = call.tensor(2);
      return {call.outputs[0].defined() ? outer_conjugate(t[0], vec) + outer_conjugate(grad, t[2])
                                        : Tensor(),
              call.outputs[1].defined() ? adjoint_times(mat, t[0]) + adjoint_times(t[1], grad)
                                        : Tensor()};
    },
    [](c10::ArrayRef<c10::IValue> arguments) -> Tensors {
      const Tensor& mat = arguments[1].toTensor();
      if (mat.layout() == at::kStrided) return {};
      const auto [grad_mat, grad_vec] = mv_grad_kernel(
          arguments[0].toTensor(), mat, arguments[2].toTensor(), arguments[3].to<OutputMask>());
      return {grad_mat, grad_vec};
    },
    positions(),
    unread_by_mv_grad};

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library, "_mv(Tensor input, Tensor vec) -> Tensor", mv_kernel, kMvDerivative);
  define(library,
         "mv_grad(Tensor grad, Tensor mat, Tensor vec, bool[2] output_mask=[True, True]) -> "
         "(Tensor, Tensor)",
         mv_grad_kernel, kMvGradDerivative);
}

}  // namespace gradops
