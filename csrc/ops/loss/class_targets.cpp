#include "ops/loss/class_targets.h"

#include <ATen/core/Reduction.h>

#include "cpu/slice/bad_label.h"
#include "ops/dense/column_sums.h"

namespace gradops {

void check_smoothing(const Checks& check, double smoothing) {
  TORCH_CHECK_VALUE(smoothing >= 0 && smoothing <= 1, check.op,
                    ": label_smoothing must be in [0, 1], but is ", smoothing);
}

int64_t reduction_named(const Checks& check, std::string_view name) {
  TORCH_CHECK_VALUE(name == "none" || name == "mean" || name == "sum", check.op,
                    ": reduction must be 'none', 'mean' or 'sum', but is '", name, "'");
  return name == "none"   ? at::Reduction::None
         : name == "mean" ? at::Reduction::Mean
                          : at::Reduction::Sum;
}

void ClassTargets::check(const Checks& check, Argument rows, int64_t dim) const {
  check.strided(rows);
  check.floating(rows);
  TORCH_CHECK(rows.tensor.dim() > 0, check.op, ": ", rows.name,
              " must have a dim of classes, but is 0-D");
  check.strided({"target", target});
  const at::ScalarType type = target.scalar_type();
  TORCH_CHECK(type == at::kLong || type == at::kInt || type == at::kByte, check.op,
              ": target must be int64, int32 or uint8, but is ", type);
  c10::SymDimVector shape(rows.tensor.sym_sizes());
  shape.erase(shape.begin() + dim);
  check.shape({"target", target}, shape);
  check.same_device({"target", target}, rows);
  if (!weight.defined()) return;
  check.strided({"weight", weight});
  check.floating({"weight", weight});
  check.shape({"weight", weight}, classes);
  check.same_device({"weight", weight}, rows);
}

void ClassTargets::run(const Checks& check, Formula formula, const FormulaOptions& options,
                       SliceTensors tensors, int64_t dim, int64_t first_class,
                       const Summary& summary) const {
  if (!has_work(tensors.a)) return;
  Labels labels{{}, ignore_index, first_class, classes.expect_int()};
  Tensor weights, weight_sum;
  if (weight.defined() && labels.classes > 0) {
    weights = weight.to(accumulation_dtype(tensors.a)).contiguous();
    labels.weights = weights.const_data_ptr();
    if (options.class_share != 0) {
      weight_sum = column_sums(weights.unsqueeze(1));
      labels.weight_sum = weight_sum.const_data_ptr();
    }
  }
  tensors.labels = target.scalar_type() == at::kLong ? target : target.to(at::kLong);
  try {
    run_slices(formula, options, tensors, dim, labels, summary);
  } catch (const cpu::BadLabel& label) {
    TORCH_CHECK_INDEX(false, check.op, ": Target ", label.what(), " is out of bounds. There are ",
                      labels.classes, " classes, and ignore_index is ", ignore_index);
  }
}

}  // namespace gradops
