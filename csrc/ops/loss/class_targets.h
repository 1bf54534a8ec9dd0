// The targets of a loss and the weights of their classes, checked and made ready for the engine.
#pragma once

#include "ops/dense/slices.h"
#include "ops/framework/checks.h"

namespace gradops {

inline int64_t class_dim(const Tensor& input) { return input.dim() > 1 ? 1 : 0; }
inline c10::SymInt count_classes(const Tensor& input) {
  return input.dim() > 0 ? input.sym_size(class_dim(input)) : 0;
}

void check_smoothing(const Checks& check, double smoothing);
// Returns an at::Reduction.
int64_t reduction_named(const Checks& check, std::string_view name);

struct ClassTargets {
  Tensor target, weight;  // `weight` may be undefined
  int64_t ignore_index;
  c10::SymInt classes;  // in all; the logits at hand may hold only some

  // `rows` has a target for each of its slices along `dim`.
  void check(const Checks& check, Argument rows, int64_t dim) const;

  // Fills in `tensors.labels` itself. `tensors.a` holds the classes from `first_class` on. Every
  // class's weight is read if `options.class_share` is not 0.
  void run(const Checks& check, Formula formula, const FormulaOptions& options,
           SliceTensors tensors, int64_t dim, int64_t first_class = 0,
           const Summary& summary = {}) const;
};

}  // namespace gradops
