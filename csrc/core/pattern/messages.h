// What the aggregation operators hand to an engine. Entry e = (i, j) carries the message
//
//   m[e] = weights[e] * (activation(x[j] + edge[e]) + shift)
//
// and each row reduces its messages, channel by channel. There is at least one batch and one
// channel.
#pragma once

#include "core/pattern/plan.h"
#include "core/pattern/reductions.h"

namespace gradops {

struct Messages {
  Dtype type{};
  Reduction reduction{};
  int64_t batches = 1, channels = 1;
  int64_t heads = 1;    // more only for a plain sum's forward pass on CUDA, which is `spmm`
  HeadOperand x;        // by column; a null one counts as 0
  HeadOperand edge;     // by entry; a null one counts as 0
  HeadOperand weights;  // by entry, with one channel or all; null ones count as 1
  bool relu = false;
  double shift = 0;
  // The factor t of reductions.h. If not null, `t` replaces `constant_t`; it is shared by all rows,
  // and is in the accumulation type.
  double constant_t = 1;
  HeadOperand t;

  bool is_plain() const {
    return edge.data == nullptr && weights.width <= 1 && !relu && shift == 0;
  }
};

// Where the ReLU lets a gradient through: bit k of byte b stands for channel kSignsPerByte * b + k.
// With these signs, the backward pass of a sum can do without `x` and `edge`.
constexpr int kSignsPerByte = 4;
struct Signs {
  uint8_t* data = nullptr;  // contiguous [batches, entries, bytes]
  int64_t entries = 0, bytes = 0;

  GRADOPS_INLINE uint8_t* at(int64_t batch, int64_t entry, int64_t channel) const {
    return data + (batch * entries + entry) * bytes + channel / kSignsPerByte;
  }
};

// What the forward pass leaves of each row, in the accumulation type. A sum leaves nothing.
struct RowStatistics {
  HeadOperand inverse_count;  // of a mean; it has one channel, and makes a sum into a mean
  HeadOperand reference, total, mean;
};

// An empty row gives zeros. If `rows` has no partners, entry e reads x[e].
struct AggregateView {
  Messages messages;
  PlannedLines rows;
  HeadOperand out;
  RowStatistics statistics;
  Signs signs;  // written if not null
};

// On CUDA a weight with one channel gets a partial gradient for every so many channels.
constexpr int kChannelsPerWeightSum = 128;

struct AggregateGradView {
  Messages messages;
  // The columns, so that the gradient of `x` needs no atomic sum. Without an `x` they may be the
  // rows, whose partners are then not read.
  PlannedLines walked;
  bool walks_rows = false;
  // By row: the result's gradient. Unless the reduction is a sum, it has been divided by the row's
  // total, and is in the accumulation type.
  HeadOperand share;
  RowStatistics statistics;
  Signs signs;  // if not null, they replace `x` and `edge` except in the weights' gradient
  bool holds_softmax_constant = false;
  // Written if not null. Two are in the accumulation type, and are left for the caller to add up:
  // `t_grad` has a term for each line, and `weight_sums` one or more for each entry.
  HeadOperand x_grad, edge_grad, channel_weights_grad, weight_sums, t_grad;

  bool is_plain() const {
    return messages.is_plain() && !walks_rows && edge_grad.data == nullptr &&
           weight_sums.data == nullptr;
  }
};

}  // namespace gradops
