// One call of aggregation, and the differentiable operators that run it.
#pragma once

#include <array>

#include "ops/attention/pattern.h"

namespace gradops {

// Exported programs hold these as numbers. kConstantSoftmax passes no gradient through the
// softmax's weights.
enum class Reduce : uint8_t { kSum, kMean, kMax, kMin, kSoftmax, kConstantSoftmax };

// The differentiable operands, by their place among the arguments.
enum Part : uint8_t { kPartX, kPartWeights, kPartEdge, kPartT, kParts };
using ByPart = std::array<Tensor, kParts>;

// See core/pattern/messages.h. Each operand has the same leading batch dims, and then:
//
//   x         [columns, channels], or [entries, channels] if `by_entry`
//   weights   [entries], [entries, 1] or [entries, channels]
//   edge      [entries, channels]
//   t         [1] or [channels], in any floating dtype
struct Aggregation {
  ByPart in;
  // If `by_entry`, only the offsets and order of the rows are read, and there is no `edge`.
  Pattern pattern;
  Reduce reduce = Reduce::kSum;
  bool by_entry = false, relu = false;
  double shift = 0, constant_t = 1;

  bool is_sum() const { return reduce == Reduce::kSum || reduce == Reduce::kMean; }
  bool is_softmax() const { return reduce >= Reduce::kSoftmax; }
  // Whether the weights have one number for all channels, and no dim for them.
  bool has_flat_weights(const Tensor& model) const { return in[kPartWeights].dim() < model.dim(); }
};

// A result, and what the backward pass needs besides the operands.
struct Aggregated {
  Tensor out;
  // [batch..., rows, kinds, channels] in the accumulation type: the reference, the total and the
  // mean of `RowStatistics`, as far as the reduction has them. A mean has [rows, 1, 1] instead.
  Tensor statistics;
  // [batch..., entries, bytes], with no bytes unless a sum has a ReLU and an `edge`.
  Tensor signs;
};

Aggregated aggregate(const Aggregation& call);
// `upstream.out` is the result's gradient. `x` and `edge` may be left out where they are not read.
ByPart aggregate_gradients(const Aggregation& call, const Aggregated& upstream, uint32_t wanted);

// Gives each entry its row of `x`, which is [batch..., rows, channels].
Tensor spread_rows(const Pattern& pattern, const Tensor& x);
// The adjoint of `spread_rows`: sums the entries of each row.
Tensor sum_entries(const Pattern& pattern, const Tensor& values);

}  // namespace gradops
