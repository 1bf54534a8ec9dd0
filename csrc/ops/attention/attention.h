// One call of attention with any score: its arguments, their checks, and the private operators.
#pragma once

#include <array>

#include "core/pattern/scores.h"
#include "ops/attention/pattern.h"

namespace gradops {

// The operands of core/pattern/scores.h, in the order of the private operators' arguments.
enum Role : uint8_t { kRow, kCol, kValue, kBias, kEdgeKey, kEdgeValue, kAtt, kScale, kRoles };
// Undefined where a call has no such operand, or its gradient is not wanted.
using ByRole = std::array<Tensor, kRoles>;

inline bool has_bit(uint32_t roles, int role) { return (roles >> role & 1) != 0; }

// The result and the weights before dropout, or their gradients or tangents. Either may be
// undefined.
struct Attended {
  Tensor out, weights;
};

// The public names of a score's functions and operands. An operand that the score lacks is null.
struct ScoreNames {
  const char *op, *grad_op;
  std::array<const char*, kRoles> operands;
};

struct Attention {
  Score score;
  ByRole in;
  Pattern pattern;
  std::optional<double> factor;  // the constant scale, or the negative slope
  double dropout_p;
  Tensor seed;

  const ScoreNames& names() const;
  void check(const Checks& check) const;
  // Checks that `argument` could be the result.
  void check_like_out(const Checks& check, Argument argument) const;
  void check_upstream(const Checks& check, const Attended& grads) const;

  // The methods below assume that `check` has passed.

  // The operand that the attention weights sum. It gives the call its dtype, device and batch dims.
  const Tensor& summed() const { return in[score == Score::kGatV2 ? kCol : kValue]; }
  c10::SymInt columns() const { return summed().sym_size(-3); }
  // The result's batch dims and heads. `col` and `value` may have fewer heads.
  HeadShape shape() const;
  double scale() const;
  double negative_slope() const { return factor.value_or(0); }

  // An operand, or its tangent, with a dim of 1 for the index or the heads that it leaves out.
  Tensor with_every_dim(Role role, const Tensor& tensor) const;
  // Sums `full` over the operand's broadcast dims, and rounds it to the operand's dtype.
  Tensor as_gradient(Role role, const Tensor& full) const;
};

// These call the private operators through the dispatcher. `wanted` has a bit for each role.
Attended attend(const Attention& attention, bool return_weights);
ByRole attention_gradients(const Attention& attention, const Attended& grads, uint32_t wanted);

}  // namespace gradops
