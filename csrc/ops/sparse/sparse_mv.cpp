#include "ops/sparse/sparse_mv.h"

#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/complex.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/real.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include "ops/attention/pattern_products.h"
#include "ops/framework/operators.h"
#include "ops/sparse/row_offsets.h"
#include "ops/sparse/sparse_parts.h"
#include "ops/sparse/sparse_values.h"

namespace gradops {
namespace {

// [n, 1, k] from a vector or from k of them as columns. A complex number takes two places.
Tensor as_features(const Tensor& vector) {
  // The usual case takes a single view, because each view adds a node to the graph.
  if (vector.dim() == 2 && !vector.is_complex()) return vector.unsqueeze(1);
  return (vector.is_complex() ? at::view_as_real(vector.resolve_conj()) : vector.unsqueeze(1))
      .flatten(1)
      .unsqueeze(1);
}

Tensor times_i(const Tensor& x) { return x.mul(c10::complex<double>(0, 1)); }

class SparseMatrix {
 public:
  // If autograd `records` a graph, that graph saves the index arrays, so they are copied first.
  SparseMatrix(const Checks& check, Argument given, bool records)
      : matrix_(coalesced(check, given)),
        pattern_(records ? pattern_of(matrix_) : matrix_),
        parts_(pattern_) {
    TORCH_CHECK(parts_.dense_dims == 0, check.op, ": ", given.name,
                " must have two sparse dims, but has ", parts_.dense_dims, " dense dims");
    const Tensor partners = parts_.compressed() ? parts_.indices : parts_.indices.select(0, 1);
    const Tensor offsets =
        parts_.compressed() ? parts_.offsets : row_offsets(parts_.indices, parts_.shape[0]);
    arrays_ = {offsets.contiguous(), partners.contiguous(), partners.new_empty({0})};
  }

  // The matrix, or its adjoint, times `vector`, which may have several columns.
  Tensor times(const Tensor& vector, bool adjoint) const {
    const Pattern stored(arrays_);
    const Pattern lines =
        adjoint == by_columns() ? stored : stored.transposed(parts_.shape[by_columns() ? 0 : 1]);
    const Tensor values = values_over(matrix_, pattern_).unsqueeze(1), x = as_features(vector);
    c10::SymDimVector shape(vector.sym_sizes());
    shape[0] = lines.rows();
    if (!values.is_complex()) return at::_unsafe_view_symint(spmm(lines, values, x), shape);
    shape.push_back(2);
    const auto part = [&](const Tensor& weights) {
      return at::view_as_complex(spmm(lines, weights, x).view_symint(shape));
    };
    return part(at::real(values)).add(times_i(part(at::imag(values))), adjoint ? -1 : 1);
  }

  // left times the adjoint of right, at the stored entries. A vector is one column.
  Tensor outer(const Tensor& left, const Tensor& right) const {
    const auto dots = [&](const Tensor& across) {
      const Tensor a = as_features(left), b = as_features(across);
      return sddmm(Pattern(arrays_), by_columns() ? b : a, by_columns() ? a : b).flatten();
    };
    return sparse_like(
        left.is_complex() ? at::complex(dots(right), dots(times_i(right))) : dots(right), matrix_);
  }

 private:
  bool by_columns() const { return parts_.layout == at::kSparseCsc; }

  WithoutAutocast exact_dtypes_;
  Tensor matrix_, pattern_;
  SparseParts parts_;
  Tensors arrays_;
};

// Rewords the errors of spmm and sddmm, which speak of a pattern that the caller never saw.
template <class Body>
auto with_matrix(const Checks& check, Argument mat, bool records, Body body) {
  try {
    return body(SparseMatrix(check, mat, records));
  } catch (const cpu::MalformedIndices& error) {
    TORCH_CHECK(false, check.op, ": the indices of ", mat.name, " ", error.what());
  } catch (const BlamedIndices& error) {
    TORCH_CHECK(false, check.op, ": the indices of ", mat.name, " ", error.fault);
  }
}

// For the batching rules, which can't take a sparse tensor apart themselves.
Tensor product(const Tensor& mat, const Tensor& columns, bool adjoint) {
  const Checks check("mv");
  check.rank({"input", mat}, 2);
  check.rank({"a batch of vec", columns}, 2);
  check.shape({"a batch of vec", columns}, {mat.sym_size(adjoint ? 0 : 1), columns.sym_size(1)});
  check.same_dtype({"vec", columns}, {"input", mat});
  return with_matrix(check, {"input", mat}, is_tracked(mat) || is_tracked(columns),
                     [&](const SparseMatrix& matrix) { return matrix.times(columns, adjoint); });
}

// `operand` has a row for each place along `dim` of `mat`, and as many columns as `model`.
void check_operand(const Checks& check, Argument operand, Argument mat, int dim,
                   const Tensor& model) {
  check.strided(operand);
  check.rank(operand, 2);
  check.shape(operand, {mat.tensor.sym_size(dim), model.sym_size(1)});
  check.same_dtype(operand, mat);
  check.same_device(operand, mat);
}

Tensor mm(const Tensor& input, const Tensor& other) {
  const Checks check("mm");
  check_matrix(check, {"input", input});
  check_operand(check, {"other", other}, {"input", input}, 1, other);
  return with_matrix(check, {"input", input}, is_tracked(input) || is_tracked(other),
                     [&](const SparseMatrix& matrix) { return matrix.times(other, false); });
}

std::tuple<Tensor, Tensor> mm_grad(const Tensor& grad, const Tensor& mat, const Tensor& other,
                                   std::array<bool, 2> wanted) {
  const Checks check("mm_grad");
  check_matrix(check, {"mat", mat});
  check_operand(check, {"other", other}, {"mat", mat}, 1, other);
  check_operand(check, {"grad", grad}, {"mat", mat}, 0, other);
  const Tensors results = sparse_mv_grad(check, grad, mat, other, wanted);
  return {results[0], results[1]};
}

}  // namespace

void check_matrix(const Checks& check, Argument mat) {
  check.rank(mat, 2);
  const at::ScalarType type = mat.tensor.scalar_type();
  if (type != at::kComplexFloat && type != at::kComplexDouble) check.floating(mat);
}

Tensor sparse_mv(const Checks& check, Argument mat, const Tensor& vec) {
  return with_matrix(check, mat, false,
                     [&](const SparseMatrix& matrix) { return matrix.times(vec, false); });
}

Tensors sparse_mv_grad(const Checks& check, const Tensor& grad, const Tensor& mat,
                       const Tensor& vec, std::array<bool, 2> wanted) {
  return with_matrix(check, {"mat", mat}, is_tracked(mat) || is_tracked(grad) || is_tracked(vec),
                     [&](const SparseMatrix& matrix) {
                       // The vector's gradient comes first, because transposing the matrix needs
                       // the most memory.
                       const Tensor of_vec = wanted[1] ? matrix.times(grad, true) : Tensor();
                       return Tensors{wanted[0] ? matrix.outer(grad, vec) : Tensor(), of_vec};
                     });
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_composite(library, "_sparse_mv(Tensor mat, Tensor columns, bool adjoint) -> Tensor",
                   product);
  define_composite(library, "_mm(Tensor input, Tensor other) -> Tensor", mm);
  define_composite(library,
                   "mm_grad(Tensor grad, Tensor mat, Tensor other, bool[2] output_mask=[True, "
                   "True]) -> (Tensor, Tensor)",
                   mm_grad);
}

}  // namespace gradops
