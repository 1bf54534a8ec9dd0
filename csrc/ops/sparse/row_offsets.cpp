#include "ops/sparse/row_offsets.h"

#include <ATen/ops/empty.h>

#include "cpu/index/offsets.h"
#include "ops/framework/checks.h"
#include "ops/framework/operators.h"
#include "ops/framework/tensor_views.h"
#include "ops/segment/sort.h"

namespace gradops {
namespace {

Tensor row_offsets_kernel(const Tensor& indices, int64_t rows) {
  const Tensor row = indices.select(0, 0);
  if (!row.is_cpu()) {
    require_indices(row.slice(0, 1).ge(row.slice(0, 0, -1)).all(), "indices",
                    "must be in range and, if marked coalesced, sorted");
    return offsets_of_sorted(row, rows).to(at::kLong);
  }
  // On the CPU a search for each row takes several times as long as the product that follows.
  const Tensor sorted = row.contiguous();
  Tensor offsets = at::empty({rows + 1}, sorted.options());
  cpu::check_sorted(sorted.const_data_ptr<int64_t>(), sorted.numel(), rows);
  cpu::write_offsets(index_array(sorted), sorted.numel(), rows,
                     offsets.mutable_data_ptr<int64_t>());
  return offsets;
}

const Operator<decltype(row_offsets_kernel)> kRowOffsets("gradops::_row_offsets");

}  // namespace

Tensor row_offsets(const Tensor& indices, int64_t rows) { return kRowOffsets(indices, rows); }

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_without_derivative(library, "_row_offsets(Tensor indices, int rows) -> Tensor",
                            row_offsets_kernel);
}

}  // namespace gradops
