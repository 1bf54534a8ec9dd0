// The six arrays of a Pattern, from its entries, in one call that never waits for the device.
#include "ops/index/build_pattern.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include "ops/attention/seal.h"
#include "ops/framework/checks.h"
#include "ops/framework/operators.h"
#include "ops/framework/tensor_views.h"
#include "ops/segment/sort.h"

namespace gradops {
namespace {

// The user's words for the call, and for its two index arguments.
struct Names {
  std::string_view op, given[2];
};

void raise_first_malformed(const GroupingView& view, const Names& names) {
  for (const int side : {0, 1}) {
    const GroupingView::Side& own = view.sides[side];
    const std::string rule = view.is_compressed(side)
                                 ? c10::str("rise from 0 to the number of entries, ", view.count)
                                 : c10::str("be in [0, ", own.extent, ")");
    for (int64_t i = 0; i < view.given_length(side); ++i) {
      TORCH_CHECK_VALUE(view.is_valid(side, i), names.op, ": ", names.given[side], " must ", rule,
                        ", but has ", own.given[i], " at position ", i);
    }
  }
}

IndexResult result_in(const Tensor& array) {
  return {array.data_ptr(), array.scalar_type() == at::kLong};
}

// `row` holds offsets if `compressed`. For `loops`, see GroupingView::has_spare_line. With
// `reports`, a seventh result holds GroupingView::findings, and a GPU leaves a malformed index for
// the caller to raise. With `seals`, the caller hands the arrays to nobody; see seal.h. With
// `wide`, the arrays are int64 whatever the sizes.
std::vector<Tensor> build_pattern(const Tensor& row, const Tensor& col, c10::SymInt rows,
                                  c10::SymInt cols, bool compressed,
                                  std::optional<c10::SymInt> loops, bool reports,
                                  std::string_view op, std::string_view row_name,
                                  std::string_view col_name, bool seals, bool wide) {
  const Checks check("_build_pattern");
  check.index_vector({"row", row}, {"row", row});
  check.index_vector({"col", col}, {"row", row});
  TORCH_CHECK_VALUE(rows >= 0 && cols >= 0, op, ": shape must not be negative, but is (", rows,
                    ", ", cols, ")");
  check.shape({"row", row}, {compressed ? rows + 1 : col.sym_size(0)});
  TORCH_CHECK_VALUE(!loops || (!compressed && *loops >= 0 && *loops <= rows && *loops <= cols), op,
                    ": loops must fit on the diagonal of entries given as coordinates");

  // Leaves inference mode, so that a pattern first built for evaluation can serve training too.
  std::optional<c10::InferenceMode> ordinary_tensors;
  if (c10::InferenceMode::is_enabled() && !row.is_meta()) ordinary_tensors.emplace(false);

  const c10::SymInt count = col.sym_size(0) + loops.value_or(0);
  const c10::SymInt lines[] = {loops ? rows + 1 : rows, loops ? cols + 1 : cols};
  std::vector<Tensor> results;
  const auto allocate = [&](const c10::SymInt& length, bool is_wide) {
    const at::ScalarType type = is_wide ? at::kLong : at::kInt;
    results.push_back(at::empty_symint({length}, row.options().dtype(type)));
  };
  for (const int side : {0, 1}) {
    allocate(lines[side] + 1, wide || count >= kNarrowBound);
    allocate(count, wide || lines[1 - side] > kNarrowBound);
    allocate(compressed && side == 0 ? 0 : count,
             wide || count >= kNarrowBound || lines[side] > kNarrowBound);
  }
  if (reports) results.push_back(at::zeros({}, row.options().dtype(at::kInt)));
  if (row.is_meta()) return results;

  const auto side_of = [](const Tensor& given, const c10::SymInt& extent, const Tensor* arrays) {
    return GroupingView::Side{
        {{given.const_data_ptr(), given.scalar_type() == at::kLong}, given.stride(0)},
        extent.expect_int(),
        result_in(arrays[0]),
        result_in(arrays[1]),
        result_in(arrays[2])};
  };
  GroupingView view{{side_of(row, rows, results.data()), side_of(col, cols, &results[3])},
                    compressed,
                    loops.has_value(),
                    col.size(0),
                    count.expect_int()};
  uint32_t unreported = 0;
  if (row.is_cpu()) view.findings = &unreported;
  if (reports) view.findings = static_cast<uint32_t*>(results.back().data_ptr());
  run_on(row.device(), view);
  if (row.is_cpu() && (*view.findings & kFoundMalformed) != 0)
    raise_first_malformed(view, {op, {row_name, col_name}});
  if (seals) {
    seal(results[0]);
    seal(results[3]);
  }
  return results;
}

const Operator<decltype(build_pattern)> kBuildPattern("gradops::_build_pattern");

}  // namespace

std::vector<Tensor> build_compressed(const Tensor& offsets, const Tensor& col,
                                     const c10::SymInt& rows, const c10::SymInt& cols) {
  return kBuildPattern(offsets, col, rows, cols, true, std::nullopt, false, "transpose", "offsets",
                       "col", false, false);
}

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_without_derivative(
      library,
      "_build_pattern(Tensor row, Tensor col, SymInt rows, SymInt cols, bool compressed, "
      "SymInt? loops, bool reports, str op, str row_name, str col_name, bool seals=False, "
      "bool wide=False) -> Tensor[]",
      build_pattern);
}

}  // namespace gradops
