#include "ops/attention/pattern.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <c10/util/accumulate.h>

#include "ops/framework/tensor_views.h"
#include "ops/index/build_pattern.h"
#include "ops/segment/sort.h"

namespace gradops {
namespace {

constexpr size_t kSideArrays = 3;

std::tuple<Tensor, Tensor, Tensor> other_side(const Pattern& side, const c10::SymInt& columns) {
  const Tensor& offsets = side.offsets();
  if (offsets.is_cpu()) {
    // One counting sort, instead of the twenty or so operators below. A GPU takes those, because it
    // can't report malformed indices without making the host wait.
    try {
      const Tensors both = build_compressed(offsets, side.partners(), side.rows(), columns);
      return {both[3], both[4], both[5]};
    } catch (const c10::ValueError&) {  // NOLINT(bugprone-empty-catch)
      // Fall through: the steps below report malformed indices in words that the callers can use.
    }
  }
  // No kernel will check these offsets.
  const Tensor rises = offsets.diff().ge(0).all(), first = offsets.select(0, 0);
  require_indices(
      rises.logical_and(first.eq(0)).logical_and(offsets.select(0, -1).eq(side.entries())),
      "offsets", "must rise from 0 to the number of entries");
  const Tensor each = at::arange(c10::Scalar(side.entries()), offsets.options());
  const Tensor row = at::searchsorted(offsets, each, each.scalar_type() == at::kInt, true).sub(1);
  const auto [keys, order] = sort_index(side.partners(), columns);
  return {offsets_of_sorted(keys.squeeze(0), columns), row.index_select(0, order), order};
}

}  // namespace

std::optional<Tensor> Pattern::order() const {
  // If the order's length depends on data, it is the number of entries, so the order is present.
  const bool is_absent = TORCH_GUARD_OR_FALSE(arrays_[2].sym_numel().sym_eq(0));
  return is_absent ? std::nullopt : std::optional(arrays_[2]);
}

bool Pattern::has_columns() const { return arrays_.size() == 2 * kSideArrays; }

Pattern Pattern::transposed(const c10::SymInt& columns) const {
  Pattern result(arrays_);
  if (arrays_.size() == kSideArrays) {
    const auto [starts, partners, places] = other_side(*this, columns);
    result.arrays_.insert(
        result.arrays_.end(),
        {starts, partners, order() ? arrays_[2].index_select(0, places) : places});
  }
  std::rotate(result.arrays_.begin(), result.arrays_.begin() + kSideArrays, result.arrays_.end());
  return result;
}

Pattern Pattern::over_entries() const {
  const Tensor places =
      order() ? arrays_[2] : at::arange(c10::Scalar(entries()), offsets().options());
  // Transposing groups the other side, once for all later products.
  return Pattern({offsets(), places, arrays_[2]}).transposed(entries()).transposed(rows());
}

void Pattern::check(const Checks& check, Argument model, int trailing) const {
  check.strided(model);
  check.floating(model);
  TORCH_CHECK(model.tensor.dim() >= 2 + trailing, check.op, ": ", model.name, " has shape ",
              model.tensor.sym_sizes(), ", but must have shape [..., n, heads",
              trailing > 0 ? ", width]" : "]");
  bool fits = arrays_.size() == kSideArrays || arrays_.size() == 2 * kSideArrays;
  for (const Tensor& array : arrays_) {
    check.index_vector({"pattern", array}, model);
    fits &= array.is_contiguous();
  }
  // Sizes that a trace can't compare yet are checked at run time.
  const auto may_be = [](const c10::SymInt& size, const c10::SymInt& other) {
    return TORCH_GUARD_OR_TRUE(size.sym_eq(other));
  };
  for (size_t side = 0; fits && side < arrays_.size(); side += kSideArrays) {
    const c10::SymInt bounds = arrays_[side].sym_size(0), ordered = arrays_[side + 2].sym_size(0);
    fits = (TORCH_GUARD_OR_TRUE(bounds.sym_gt(1)) || (may_be(bounds, 1) && may_be(entries(), 0))) &&
           may_be(arrays_[side + 1].sym_size(0), entries()) &&
           (may_be(ordered, entries()) || may_be(ordered, 0));
  }
  TORCH_CHECK(fits, check.op, ": pattern must be the `tensors` of a Pattern, but is a list of ",
              arrays_.size(), " tensors that don't fit together");
}

c10::SymInt Pattern::columns(const c10::SymInt& found) const {
  return arrays_.size() > kSideArrays ? arrays_[kSideArrays].sym_size(0) - 1 : found;
}

Lines Pattern::lines(int64_t partner_count) const {
  return {index_array(offsets()),
          index_array(arrays_[1]),
          order() ? index_array(arrays_[2]) : IndexArray{},
          rows().expect_int(),
          partner_count,
          entries().expect_int()};
}

c10::SymDimVector HeadShape::with(const c10::SymInt& count, c10::SymIntArrayRef trailing) const {
  c10::SymDimVector shape = batch;
  shape.append({count, heads});
  shape.append(trailing.begin(), trailing.end());
  return shape;
}

c10::SymDimVector HeadShape::without_index(c10::SymIntArrayRef trailing) const {
  c10::SymDimVector shape = batch;
  shape.push_back(heads);
  shape.append(trailing.begin(), trailing.end());
  return shape;
}

bool HeadShape::is_empty() const {
  return heads == 0 || std::find(batch.begin(), batch.end(), 0) != batch.end();
}

void HeadShape::check(const Checks& check, Argument operand, Argument model,
                      const c10::SymInt& count, c10::SymIntArrayRef trailing) const {
  check.strided(operand);
  check.shape(operand, with(count, trailing));
  check.same_dtype(operand, model);
  check.same_device(operand, model);
}

PatternCall::PatternCall(const HeadShape& shape, const Tensor& model)
    : type(dtype_of(model)),
      batches(c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(shape.batch))),
      heads(shape.heads.expect_int()),
      batch_dims_(static_cast<int64_t>(shape.batch.size())),
      device_(model.device()) {}

HeadOperand PatternCall::operand(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const int64_t width = tensor.dim() > batch_dims_ + 2 ? tensor.size(-1) : 1;
  Tensor usable = tensor;
  if (width > 1 && tensor.stride(-1) != 1) {
    // Copies the repeated part of an expanded tensor only once.
    for (const int64_t dim : {-3, -2}) {
      if (usable.stride(dim) == 0) usable = usable.slice(dim, 0, 1);
    }
    usable = usable.contiguous();
  }
  if (batch_dims_ > 1) usable = usable.flatten(0, batch_dims_ - 1);
  if (width > 1 && usable.stride(-1) != 1) usable = usable.contiguous();
  held_.push_back(usable);
  const int64_t first = batch_dims_ > 0 ? 1 : 0;
  // The stride of a single element must not spoil the alignment.
  const auto stride = [&](int64_t dim) { return usable.size(dim) > 1 ? usable.stride(dim) : 0; };
  return {
      input_data(usable),      first > 0 ? stride(0) : 0, stride(first), stride(first + 1), width,
      dtype_of(usable) != type};
}

Dropout PatternCall::dropout(double p, const Tensor& seeds) {
  if (p == 0) return {};
  return {held_.emplace_back(seeds.contiguous()).const_data_ptr<int64_t>(),
          static_cast<uint64_t>(p * 0x1p32), p < 1 ? 1 / (1 - p) : 0};
}

}  // namespace gradops
