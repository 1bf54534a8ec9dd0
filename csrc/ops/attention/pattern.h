// A sparsity pattern as operators take it, and helpers that make an engine's view of tensors.
#pragma once

#include "core/pattern/operands.h"
#include "ops/framework/checks.h"
#include "ops/framework/derivative.h"
#include "ops/framework/engines.h"

namespace gradops {

constexpr const char* kPatternIndices = "the indices of the pattern";

// The offsets, partners and order of the rows, as in `Lines`, and then those of the columns. An
// empty order means that nothing is permuted. The columns may be left out; they are then grouped
// when needed.
class Pattern {
 public:
  explicit Pattern(at::TensorList arrays) : arrays_(arrays.vec()) {}

  at::TensorList arrays() const { return arrays_; }
  const Tensor& offsets() const { return arrays_[0]; }
  const Tensor& partners() const { return arrays_[1]; }
  std::optional<Tensor> order() const;
  c10::SymInt rows() const { return offsets().sym_size(0) - 1; }
  c10::SymInt entries() const { return arrays_[1].sym_size(0); }
  bool has_columns() const;
  Pattern transposed(const c10::SymInt& columns) const;
  // A pattern with these rows in which each entry has a column of its own, numbered in the caller's
  // order. Products over it take features with a row for each entry.
  Pattern over_entries() const;

  // Checks the arrays, and `model`, which is [batch..., index, heads] and `trailing` more dims.
  void check(const Checks& check, Argument model, int trailing) const;
  // How many columns there must be, given that an operand has `found`.
  c10::SymInt columns(const c10::SymInt& found) const;

  Lines lines(int64_t partner_count) const;

 private:
  Tensors arrays_;
};

// The batch dims and the heads that all operands of a call share.
class HeadShape {
 public:
  // `model` has `trailing` dims after its heads.
  HeadShape(const Tensor& model, int trailing)
      : batch(model.sym_sizes().slice(0, model.dim() - 2 - trailing)),
        heads(model.sym_size(-1 - trailing)) {}

  c10::SymDimVector with(const c10::SymInt& count, c10::SymIntArrayRef trailing = {}) const;
  c10::SymDimVector without_index(c10::SymIntArrayRef trailing = {}) const;
  bool is_empty() const;
  // Checks that `operand` has the shape `with(count, trailing)`, and is otherwise like `model`.
  void check(const Checks& check, Argument operand, Argument model, const c10::SymInt& count,
             c10::SymIntArrayRef trailing = {}) const;

  c10::SymDimVector batch;
  c10::SymInt heads;
};

// One run of a pattern engine. It keeps alive what the view's operands point to.
class PatternCall {
 public:
  // `model` gives the device and the element type.
  PatternCall(const HeadShape& shape, const Tensor& model);

  // [batch..., index, heads], with or without a width. A dim of 1 gets the stride 0, and undefined
  // gives a null operand.
  HeadOperand operand(const Tensor& tensor);
  Dropout dropout(double p, const Tensor& seeds);

  template <class View>
  void run(const Checks& check, const View& view) const {
    check.blaming(kPatternIndices, [&] { run_on(device_, view); });
  }

  const Dtype type;
  const int64_t batches, heads;

 private:
  int64_t batch_dims_;
  c10::Device device_;
  c10::SmallVector<Tensor, 12> held_;
};

}  // namespace gradops
