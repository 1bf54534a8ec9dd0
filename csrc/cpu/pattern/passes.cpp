// The CPU pattern engine: each view becomes one or two walks over the pattern.
#include <memory>

#include "cpu/common/engines.h"
#include "cpu/common/kernels.h"
#include "cpu/common/threads.h"
#include "cpu/pattern/walk.h"

namespace gradops::cpu {
namespace {

// What a head costs besides its features, in elements.
constexpr int64_t kHeadWork = 8;

PatternKernels kernels_for(Dtype type, Score score = Score::kDot) {
  return best_kernels().for_patterns(type, score);
}

LineResults no_results(int64_t heads) { return {{}, heads}; }

HeadOperand as_wide(HeadOperand operand) {
  operand.wide = true;
  return operand;
}

void run_pass(const AttentionPass& pass, PatternKernels::Attend PatternKernels::* which,
              const Lines& lines, Merge merge) {
  const AttentionProblem& problem = pass.problem;
  const PatternKernels kernels = kernels_for(problem.type, problem.score);
  const int64_t work = problem.heads * (kHeadWork + problem.in.col.width + problem.in.value.width);
  for_each_piece({lines, problem.type, problem.batches, work, pass.results, kernels.finish, merge,
                  merge == Merge::kSoftmaxGrad ? pass.row_statistics : nullptr},
                 [&](const Piece& piece) { (kernels.*which)(pass, piece); });
}

template <class View>
void run_messages(const View& view, const Lines& lines, MessageSteps<View> MessagePasses::* which) {
  const Messages& messages = view.messages;
  const MessageSteps<View> steps =
      best_kernels().for_messages(messages.type, messages.reduction).*which;
  const LineResults partials{{}, 1, ceil_div(messages.channels, steps.lanes) * steps.numbers};
  Walk walk{lines, messages.type, messages.batches, kHeadWork + messages.channels, partials};
  walk.merge_pieces = [&](int64_t batch, void* into, const void* from) {
    steps.merge(view, batch, into, from);
  };
  walk.finish_pieces = [&](int64_t batch, int64_t line, const void* merged) {
    steps.finish(view, batch, line, merged);
  };
  for_each_piece(walk, [&](const Piece& piece) { steps.visit(view, piece); });
}

}  // namespace

void run(const AggregateView& view) {
  run_messages(view, view.rows.lines, &MessagePasses::forward);
}

void run(const AggregateGradView& view) {
  run_messages(view, view.walked.lines, &MessagePasses::backward);
}

void run(const AttentionView& view) {
  AttentionPass pass{view.problem, no_results(view.problem.heads), view.scores};
  pass.results.set(kOut, view.out);
  run_pass(pass, &PatternKernels::forward, view.rows.lines, Merge::kSoftmax);
}

void run(const AttentionGradView& view) {
  const AttentionProblem& problem = view.problem;
  const std::unique_ptr<char[]> row_statistics(
      new char[problem.batches * view.rows.lines.count * kStatistics * problem.heads *
               size_of(accumulation_type(problem.type))]);
  AttentionPass pass{problem, no_results(problem.heads), {}, &view, row_statistics.get()};
  pass.results.set(kRowGrad, view.grads.row);
  pass.results.set(kScaleGrad, as_wide(view.grads.scale));
  run_pass(pass, &PatternKernels::backward_by_rows, view.rows.lines, Merge::kSoftmaxGrad);

  pass.results = no_results(problem.heads);
  pass.results.set(kColGrad, view.grads.col, problem.group);
  pass.results.set(kValueGrad, view.grads.value, problem.group);
  pass.results.set(kAttGrad, as_wide(view.grads.att));
  run_pass(pass, &PatternKernels::backward_by_columns, view.columns.lines, Merge::kAdd);
}

void run(const SddmmView& view) {
  const ProductShape& shape = view.shape;
  const PatternKernels kernels = kernels_for(shape.type);
  for_each_piece({shape.lines, shape.type, shape.batches,
                  shape.heads * (kHeadWork + view.other.width), no_results(shape.heads)},
                 [&](const Piece& piece) { kernels.sddmm(view, piece); });
}

void run(const SpmmView& view) {
  const ProductShape& shape = view.shape;
  const PatternKernels kernels = kernels_for(shape.type);
  SpmmPass pass{view, no_results(shape.heads)};
  pass.results.set(kOut, view.sums);
  for_each_piece({shape.lines, shape.type, shape.batches,
                  shape.heads * (kHeadWork + view.sums.width), pass.results, kernels.finish},
                 [&](const Piece& piece) { kernels.spmm(pass, piece); });
}

void run(const DropoutFactorsView& view) {
  const PatternKernels kernels = kernels_for(view.type);
  parallel_for(view.batches * view.places, 1, [&](int64_t begin, int64_t end) {
    for (int64_t batch = begin / view.places; batch * view.places < end; ++batch) {
      const int64_t first = batch * view.places;
      kernels.dropout_factors(view, batch, larger(begin - first, 0),
                              smaller(end - first, view.places));
    }
  });
}

}  // namespace gradops::cpu
