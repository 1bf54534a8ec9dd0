// What the CPU pattern engine's driver and its SIMD kernels agree on. The driver cuts lines into
// pieces and checks their indices; a kernel works on every head of one piece.
#pragma once

#include "core/pattern/attention.h"
#include "core/pattern/messages.h"
#include "core/pattern/products.h"

namespace gradops::cpu {

// A line with more entries is heavy, and is cut into equal pieces.
constexpr int kPieceEntries = 128;
// Kernels prefetch for the entry that lies this far ahead, which may be on a later line.
constexpr int kEntriesAhead = 16;

// A result with one index for each line.
struct LineResult {
  HeadOperand operand;  // null if it is not wanted
  int64_t group = 1;    // this many heads are summed into each of the operand's
  int64_t at = 0;       // where its [heads, width] begin among a piece's sums
};

// Sums stay in the accumulation type until their line is finished.
struct LineResults {
  static constexpr int kMost = 3;
  LineResult of[kMost];
  int64_t heads = 1, size = 0;

  void set(int which, const HeadOperand& operand, int64_t group = 1) {
    if (operand.data == nullptr) return;
    of[which] = {operand, group, size};
    size += heads * operand.width;
  }
};

// The places in `LineResults` of each pass's results.
constexpr int kOut = 0;
constexpr int kRowGrad = 0, kScaleGrad = 1;
constexpr int kColGrad = 0, kValueGrad = 1, kAttGrad = 2;

// The softmax of a piece or a row is described by [kStatistics, heads] numbers. A finished row has
// 1 / sum in place of the sum. The mean is that of the weights' gradients, under the weights.
constexpr int kMax = 0, kSum = 1, kMean = 2, kStatistics = 3;

// Consecutive entries of one line. All pointers to void are to the accumulation type.
struct Piece {
  int64_t batch, line;
  int entries;
  bool whole;  // the line has no other piece, so the kernel finishes it
  // The indices are in range, and readable for kEntriesAhead more entries. Positions are in the
  // caller's order.
  const int64_t *partners, *positions;
  void* sums;  // [results.size]
  // Attention by rows treats a piece as if it were a whole row. The driver corrects that with the
  // next two members.
  void* statistics;
  void* sums_by_mean;  // how much `sums` falls as the mean rises; only in the backward pass
};

struct AttentionPass {
  const AttentionProblem& problem;
  LineResults results;
  HeadOperand scores;                       // forward
  const AttentionGradView* grad = nullptr;  // backward
  void* row_statistics = nullptr;           // backward: [batches, rows, kStatistics, heads]
};

struct SpmmPass {
  const SpmmView& view;
  LineResults results;
};

using FinishLine = void (*)(const LineResults& results, int64_t batch, int64_t line, void* sums);

struct PatternKernels {
  using Attend = void (*)(const AttentionPass& pass, const Piece& piece);
  Attend forward, backward_by_rows, backward_by_columns;
  void (*sddmm)(const SddmmView& view, const Piece& piece);
  void (*spmm)(const SpmmPass& pass, const Piece& piece);
  void (*dropout_factors)(const DropoutFactorsView& view, int64_t batch, int64_t begin,
                          int64_t end);
  // Rounds a line's sums into its results.
  FinishLine finish;
};

// One direction of aggregation. A piece of a heavy line leaves `numbers` for each `lanes` channels.
template <class View>
struct MessageSteps {
  int64_t lanes, numbers;
  void (*visit)(const View& view, const Piece& piece);
  void (*merge)(const View& view, int64_t batch, void* into, const void* from);
  void (*finish)(const View& view, int64_t batch, int64_t line, const void* merged);
};

struct MessagePasses {
  MessageSteps<AggregateView> forward;
  MessageSteps<AggregateGradView> backward;
};

}  // namespace gradops::cpu
