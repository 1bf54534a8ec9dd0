#include "ops/segment/sort.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>

#include "cpu/index/offsets.h"
#include "cpu/segment/table.h"
#include "ops/framework/engines.h"
#include "ops/framework/operators.h"
#include "ops/framework/tensor_views.h"

namespace gradops {
namespace {

Sorted allocate_sorted(const c10::SymInt& count, const c10::SymInt& bound, c10::Device device) {
  // Sizes that depend on data can't choose a dtype, so they get a check at run time instead.
  if (!bound.has_hint()) TORCH_SYM_CHECK(bound.sym_le(kNarrowBound), "num_nodes is above 2^31");
  if (!count.has_hint()) TORCH_SYM_CHECK(count.sym_lt(kNarrowBound), "index has 2^31 entries");
  const bool wide = bound > kNarrowBound || count >= kNarrowBound;
  const auto options = at::TensorOptions(device).dtype(wide ? at::kLong : at::kInt);
  return {at::empty_symint({1, count}, options), at::empty_symint({count}, options)};
}

// Finding the largest index would make the host wait for the GPU, so kNarrowBound is the default.
Sorted sort_index_kernel(const Tensor& index, std::optional<c10::SymInt> num_nodes) {
  const c10::SymInt bound = num_nodes.value_or(kNarrowBound);
  if (index.is_meta()) return allocate_sorted(index.sym_numel(), bound, index.device());
  const Tensor contiguous = index.contiguous();
  KeyView view{
      {Storage::kCoordinates, index.numel(), 1, {bound.expect_int()}, index_array(contiguous)},
      {{1}},
      bound.expect_int()};
  return sort_keys(view, index.device());
}

const Operator<decltype(sort_index_kernel)> kSortIndex("gradops::_sort_index");

}  // namespace

Sorted sort_keys(KeyView view, c10::Device device) {
  auto [keys, order] = allocate_sorted(view.entries.count, view.bound, device);
  view.wide = keys.scalar_type() == at::kLong;
  view.keys = keys.data_ptr();
  if (view.entries.count > 0) run_on(device, SortView{view, order.data_ptr()});
  return {keys, order};
}

Sorted sort_index(const Tensor& index, const std::optional<c10::SymInt>& bound) {
  return kSortIndex(index, bound);
}

Tensor offsets_of_sorted(const Tensor& index, const c10::SymInt& groups) {
  const Tensor keys =
      TORCH_GUARD_OR_FALSE(groups.sym_lt(kNarrowBound)) ? index : index.to(at::kLong);
  const Tensor each = at::arange(c10::Scalar(groups + 1), keys.options());
  return at::searchsorted(keys.contiguous(), each, index.sym_numel() < kNarrowBound);
}

std::optional<Tensor> ptr_if_sorted(const Tensor& index, const c10::SymInt& bound,
                                    bool all_groups) {
  if (!index.is_cpu() || at::isTensorSubclassLike(index) || !index.has_storage() ||
      index._is_zerotensor() || index.is_neg() || !index.is_contiguous() || index.numel() == 0) {
    return {};
  }
  const IndexArray keys = index_array(index);
  const int64_t entries = index.numel(), most = bound.expect_int(), last = keys[entries - 1];
  if (!cpu::may_be_sorted(keys, entries) || !(all_groups || are_few_groups(last, entries)) ||
      !cpu::survey_index(keys, entries, most).sorted) {
    return {};
  }
  const int64_t groups = all_groups ? most : last + 1;
  Tensor ptr = at::empty({groups + 1}, index.options().dtype(at::kLong));
  // Inside nested transforms a plain index may still get a wrapped result.
  if (at::isTensorSubclassLike(ptr)) return {};
  cpu::write_offsets(keys, entries, groups, ptr.mutable_data_ptr<int64_t>());
  return ptr;
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_without_derivative(library,
                            "_sort_index(Tensor index, SymInt? num_nodes) -> (Tensor, Tensor)",
                            sort_index_kernel);
}

}  // namespace gradops
