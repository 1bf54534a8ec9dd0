#include "ops/framework/tensor_views.h"

namespace gradops {

Dtype dtype_of(const Tensor& tensor) {
  const at::ScalarType type = c10::toRealValueType(tensor.scalar_type());
  if (type == at::kHalf) return Dtype::kFloat16;
  if (type == at::kBFloat16) return Dtype::kBFloat16;
  if (type == at::kFloat) return Dtype::kFloat32;
  TORCH_CHECK(type == at::kDouble, "torch_gradops has no kernels for ", tensor.scalar_type());
  return Dtype::kFloat64;
}

at::ScalarType accumulation_dtype(const Tensor& tensor) {
  return c10::isReducedFloatingType(tensor.scalar_type()) ? at::kFloat : tensor.scalar_type();
}

IndexArray index_array(const Tensor& contiguous) {
  return {contiguous.const_data_ptr(), contiguous.scalar_type() == at::kLong};
}

}  // namespace gradops
