#include "ops/dense/column_sums.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "ops/framework/engines.h"
#include "ops/framework/tensor_views.h"

namespace gradops {

// ATen's sum along a first dim is several times slower than `mv_grad`, and needs scratch of twice
// the input's size. But it takes fewer launches, so it gets the small matrices.
Tensor column_sums(const Tensor& matrix) {
  constexpr int64_t kMostRowsForOneLaunch = 2048;
  const int64_t rows = matrix.size(0), columns = matrix.size(1);
  if (columns == 0 || rows <= (matrix.is_cuda() ? kMostRowsForOneLaunch : 1)) return matrix.sum(0);
  const Tensor one = matrix.is_cpu() ? at::ones({}, matrix.options()) : Tensor();
  const Tensor sums = at::empty({columns}, matrix.options());
  const VectorOperand ones{one.defined() ? one.data_ptr() : nullptr, 0};
  run_on(matrix.device(),
         MatrixVectorView{dtype_of(matrix), false, rows, columns, matrix.const_data_ptr(),
                          matrix.stride(0), columns > 1 ? matrix.stride(1) : 1, ones, ones, nullptr,
                          sums.data_ptr()});
  return sums;
}

}  // namespace gradops
