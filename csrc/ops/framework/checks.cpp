#include "ops/framework/checks.h"

#include <ATen/ops/_assert_async.h>

#include <algorithm>

namespace gradops {

void require_indices(const Tensor& holds, const std::string& subject, const std::string& rule) {
  // An assertion, because reading the value of `holds` would keep fake tensors from being traced.
  try {
    at::_assert_async(holds, subject + " " + rule);
  } catch (const c10::Error&) {
    if (!holds.is_cpu()) throw;
    throw BlamedIndices(subject, rule);
  }
}

void Checks::strided(Argument argument) const {
  TORCH_CHECK(argument.tensor.layout() == at::kStrided, op, ": ", argument.name,
              " must be strided, but has layout ", argument.tensor.layout());
}

void Checks::floating(Argument argument) const {
  const at::ScalarType type = argument.tensor.scalar_type();
  TORCH_CHECK(
      type == at::kFloat || type == at::kBFloat16 || type == at::kHalf || type == at::kDouble, op,
      ": ", argument.name, " must be float16, bfloat16, float32 or float64, but is ", type);
}

void Checks::rank(Argument argument, int64_t expected) const {
  TORCH_CHECK(argument.tensor.dim() == expected, op, ": ", argument.name, " must be ", expected,
              "-D, but has shape ", argument.tensor.sym_sizes());
}

void Checks::shape(Argument argument, c10::SymIntArrayRef expected) const {
  const c10::SymIntArrayRef sizes = argument.tensor.sym_sizes();
  // Where a size depends on data, a trace puts the comparison off until run time.
  const auto same = [](const c10::SymInt& size, const c10::SymInt& other) {
    return size.sym_eq(other).expect_true(__FILE__, __LINE__);
  };
  TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), expected.begin(), expected.end(), same), op,
              ": ", argument.name, " has shape ", sizes, ", but must have shape ", expected);
}

void Checks::same_dtype(Argument argument, Argument model) const {
  TORCH_CHECK(argument.tensor.scalar_type() == model.tensor.scalar_type(), op, ": ", argument.name,
              " is ", argument.tensor.scalar_type(), ", but must be ", model.tensor.scalar_type(),
              " like ", model.name);
}

void Checks::same_device(Argument argument, Argument model) const {
  TORCH_CHECK(argument.tensor.device() == model.tensor.device(), op, ": ", argument.name, " is on ",
              argument.tensor.device(), ", but must be on ", model.tensor.device(), " like ",
              model.name);
}

void Checks::like(Argument argument, Argument model) const {
  shape(argument, model.tensor.sym_sizes());
  same_dtype(argument, model);
  same_device(argument, model);
}

void Checks::index_vector(Argument argument, Argument model) const {
  strided(argument);
  rank(argument, 1);
  const at::ScalarType type = argument.tensor.scalar_type();
  TORCH_CHECK(type == at::kInt || type == at::kLong, op, ": ", argument.name,
              " must be int32 or int64, but is ", type);
  same_device(argument, model);
}

int64_t Checks::dim(int64_t dim, Argument of) const {
  const int64_t dims = std::max<int64_t>(of.tensor.dim(), 1);
  TORCH_CHECK_INDEX(dim >= -dims && dim < dims, op, ": dim is ", dim, ", but must be in [", -dims,
                    ", ", dims - 1, "] for ", of.name, " of shape ", of.tensor.sym_sizes());
  return dim < 0 ? dim + dims : dim;
}

}  // namespace gradops
