// From a view to the launches of one variant of the attention kernels.
#pragma once

#include "cuda/pattern/attention_columns.cuh"
#include "cuda/pattern/attention_rows.cuh"
#include "cuda/pattern/task_pass.cuh"

namespace gradops::cuda {

inline ByteOperand in_bytes(const HeadOperand& x, Dtype type) {
  if (x.data == nullptr) return {};
  const uint64_t size = size_of(x.wide ? accumulation_type(type) : type);
  return {static_cast<char*>(x.data), x.batch * size, x.index * size, x.head * size,
          static_cast<int>(x.width),  x.wide};
}

inline ByteOperands in_bytes(const AttentionOperands& x, Dtype type) {
  const auto of = [&](const HeadOperand& operand) { return in_bytes(operand, type); };
  return {of(x.row),      of(x.col),        of(x.value), of(x.bias),
          of(x.edge_key), of(x.edge_value), of(x.att),   of(x.scale)};
}

inline int64_t widest_head(const AttentionProblem& problem) {
  return larger(larger(problem.in.row.width, problem.in.value.width), 1);
}

template <class Layout>
int lane_bits_for(const AttentionProblem& problem) {
  return bits_for(larger(ceil_div(widest_head(problem), Layout::kFeatures), Layout::kLeastLanes));
}

inline ByteOperand scratch_by_head(const AttentionProblem& problem, uint64_t count, uint64_t bytes,
                                   Context& context) {
  const uint64_t index = problem.heads * bytes, batch = count * index;
  return {static_cast<char*>(context.scratch(problem.batches * batch)), batch, index, bytes};
}

// The overloads of `launch_of` give the kernel arguments that depend on no variant and no pass.
inline AttentionLaunch launch_of(const AttentionProblem& problem) {
  AttentionLaunch launch;
  launch.heads = problem.heads;
  launch.group = problem.group;
  launch.narrow_scale = launch.scale = problem.scale;
  launch.narrow_negative_slope = launch.negative_slope = problem.negative_slope;
  launch.dropout = problem.dropout;
  launch.narrow_kept_gain = problem.dropout.kept_gain;
  launch.in = in_bytes(problem.in, problem.type);
  return launch;
}

inline AttentionLaunch launch_of(const AttentionView& view, Context&) {
  AttentionLaunch launch = launch_of(view.problem);
  launch.out = in_bytes(view.out, view.problem.type);
  launch.scores = in_bytes(view.scores, view.problem.type);
  return launch;
}

inline AttentionLaunch launch_of(const AttentionGradView& view, Context& context) {
  const Dtype type = view.problem.type;
  AttentionLaunch launch = launch_of(view.problem);
  launch.out_grad = in_bytes(view.out_grad, type);
  launch.weights_grad = in_bytes(view.weights_grad, type);
  launch.grads = in_bytes(view.grads, type);
  const size_t terms = type == Dtype::kFloat64 ? sizeof(RowTerms<double>) : sizeof(RowTerms<float>);
  launch.row_terms = scratch_by_head(view.problem, view.rows.lines.count, terms, context);
  return launch;
}

// What a call asks of a variant.
struct Needs {
  unsigned extras = 0;
  int64_t width = 1;
  uint64_t misalignment = 0;  // the bits of every feature's address, stride and width, in elements
  bool wide_indices = false;

  explicit Needs(const AttentionView& view) : Needs(view.problem) {
    note(view.rows);
    note(view.out, true);
    note_weights(view.scores);
  }
  explicit Needs(const AttentionGradView& view) : Needs(view.problem) {
    note(view.rows);
    note(view.columns);
    note(view.out_grad, true);
    note(view.grads);
    note_weights(view.weights_grad);
  }

 private:
  explicit Needs(const AttentionProblem& problem)
      : width(widest_head(problem)), type_(problem.type), score_(problem.score) {
    note(problem.in);
    if (problem.dropout.seeds != nullptr) extras |= kDropout;
    if (problem.group > 1) extras |= kGroups;
    note_count(problem.heads * sizeof(RowTerms<double>));
  }

  void note(const AttentionOperands& x) {
    for (const HeadOperand* operand : {&x.row, &x.col}) note(*operand, score_ != Score::kGat);
    for (const HeadOperand* operand : {&x.value, &x.edge_key, &x.edge_value, &x.att})
      note(*operand, true);
    for (const HeadOperand* operand : {&x.bias, &x.scale}) note(*operand, false);
    if (x.bias.data != nullptr) extras |= kBias;
    if (x.edge_key.data != nullptr || x.edge_value.data != nullptr) extras |= kVectors;
  }
  void note_weights(const HeadOperand& x) {
    note(x, false);
    if (x.data != nullptr) extras |= kAllButVectors;
  }
  void note(const HeadOperand& x, bool has_features) {
    if (x.data == nullptr) return;
    note_count(larger(x.index, x.head) * sizeof(double));
    if (has_features)
      misalignment |= reinterpret_cast<uintptr_t>(x.data) / size_of(type_) | x.batch | x.index |
                      x.head | x.width;
  }
  void note(const PlannedLines& side) {
    const Lines& lines = side.lines;
    wide_indices |= lines.partners.wide || lines.order.wide;
    note_count(larger(larger(lines.entries, lines.count), lines.partner_count));
  }

  void note_count(int64_t count) { wide_indices |= count > tuning.pattern_most_narrow; }

  Dtype type_;
  Score score_;
};

template <class Variant>
Gathering gathering_of(int operands) {
  using Layout = typename Variant::Layout;
  return {operands, Layout::kFeatures * sizeof(typename Layout::Element),
          (Variant::kExtras & (kBias | kWeights)) != 0};
}

template <class Score>
constexpr int kGatheredByRows = Score::kHasFeatures && !Score::kSumsCol ? 2 : 1;

template <class Variant>
void run_forward(const AttentionView& view, AttentionLaunch arguments, Context& context) {
  const AttentionProblem& problem = view.problem;
  arguments.lane_bits = lane_bits_for<typename Variant::Layout>(problem);
  const SidePass<ForwardSums<Variant>> rows(
      view.rows, problem.batches, problem.heads,
      gathering_of<Variant>(kGatheredByRows<typename Variant::Score>));
  arguments.partials = static_cast<char*>(context.scratch(rows.partial_bytes(arguments.lane_bits)));
  rows.run(attention_kernel<Variant>, arguments, rows.counters(context), false, context);
}

// The two variants may differ only in `kStep` and `kBlocks`, or their scores could differ in the
// last bit.
template <class ByRows, class ByColumns>
void run_backward(const AttentionGradView& view, AttentionLaunch arguments, Context& context) {
  using Layout = typename ByRows::Layout;
  using Score = typename ByRows::Score;
  using A = Acc<typename Layout::Element>;
  const AttentionProblem& problem = view.problem;
  arguments.lane_bits = lane_bits_for<Layout>(problem);
  if (Step<ByRows>::kLeavesDots)
    arguments.dots = scratch_by_head(problem, view.rows.lines.entries, 2 * sizeof(A), context);

  const SidePass<RowGradSums<ByRows>> rows(view.rows, problem.batches, problem.heads,
                                           gathering_of<ByRows>(kGatheredByRows<Score>));
  const SidePass<ColumnSums<ByColumns>> columns(
      view.columns, problem.batches, problem.heads / problem.group,
      gathering_of<ByColumns>((1 + Score::kHasFeatures) * problem.group));
  arguments.partials = static_cast<char*>(context.scratch(
      larger(rows.partial_bytes(arguments.lane_bits), columns.partial_bytes(arguments.lane_bits))));
  unsigned* const column_counters = columns.counters(context);
  rows.run(attention_row_grad_kernel<ByRows>, arguments, rows.counters(context), false, context);
  // The pass by columns reads its own operands before it waits for the previous kernel, so it may
  // overlap only the pass by rows.
  columns.run(attention_column_grad_kernel<ByColumns>, arguments, column_counters,
              view.rows.lines.count > 0, context);
}

}  // namespace gradops::cuda
