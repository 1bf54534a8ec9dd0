// The three passes of attention over one piece. A piece is short enough to hold all its scores, so
// its softmax is a plain one; the driver merges the pieces of a heavy line.
#pragma once

#include "cpu/pattern/features.h"

namespace gradops::cpu::GRADOPS_ISA {

// `Policy` is a score of core/pattern/scores.h.
template <class T, class Policy>
class AttentionKernels {
  using A = Acc<T>;
  using M = Math<A>;
  using V = typename M::Value;
  using Block = HeadBlock<A>;
  using Pairs = typename Block::Pairs;
  using ScoreLoops = FeatureLoops<T, Policy>;
  using DotLoops = FeatureLoops<T, DotScore>;
  using Step = void (AttentionKernels::*)();

 public:
  static void forward(const AttentionPass& pass, const Piece& piece) {
    for_each_block<&AttentionKernels::attend>(pass, piece, By::kLine);
  }
  static void backward_by_rows(const AttentionPass& pass, const Piece& piece) {
    for_each_block<&AttentionKernels::differentiate_row>(pass, piece, By::kLine);
  }
  static void backward_by_columns(const AttentionPass& pass, const Piece& piece) {
    for_each_block<&AttentionKernels::differentiate_column>(pass, piece, By::kPartner);
  }

 private:
  template <Step kStep>
  static GRADOPS_INLINE void for_each_block(const AttentionPass& pass, const Piece& piece,
                                            By row_by) {
    for (int64_t head = 0; head < pass.problem.heads;) {
      AttentionKernels kernels(pass, piece, head, row_by);
      (kernels.*kStep)();
      head += kernels.block_.heads;
    }
    if (piece.whole) finish_line<T>(pass.results, piece.batch, piece.line, piece.sums);
  }

  GRADOPS_INLINE AttentionKernels(const AttentionPass& pass, const Piece& piece, int64_t head,
                                  By row_by)
      : pass_(pass),
        problem_(pass.problem),
        in_(problem_.in),
        piece_(piece),
        block_(piece, head, problem_.heads, problem_.group),
        by_rows_(row_by == By::kLine),
        terms_{source(in_.row, row_by),
               source(in_.col, by_rows_ ? By::kPartner : By::kLine, true),
               source(in_.edge_key, By::kEntry),
               source(in_.att, By::kNothing),
               in_.col.width,
               static_cast<A>(problem_.negative_slope)},
        values_{pass.grad != nullptr ? source(pass.grad->out_grad, row_by) : Source<T>{},
                source(value(), by_rows_ ? By::kPartner : By::kLine, true),
                source(in_.edge_value, By::kEntry),
                {},
                value().width,
                0} {}

  GRADOPS_INLINE void attend() {
    find_scores();
    if (pass_.scores.data != nullptr)
      block_.scatter(weights_, block_.template source<A>(pass_.scores, By::kEntry));
    take_softmax();
    if (draw_dropout()) for_each([&](int i) { weights_[i] *= kept_[i]; });
    if (A* out = sums_of(kOut))
      sum_weighted<!Policy::kSumsCol>(block_, values_.col, values_.edge, values_.width, weights_,
                                      out);
  }

  GRADOPS_INLINE void differentiate_row() {
    find_scores();
    find_weight_grads();
    take_softmax();
    V mean{};
    for_each([&](int i) { mean += block_.existing(i, weights_[i] * grads_[i]); });
    mean = block_.total(mean);
    block_.store_heads(statistic(kMean), mean);
    for_each([&](int i) { grads_[i] = weights_[i] * (grads_[i] - mean); });
    sum_row_grads(grads_, piece_.sums);
    if (!piece_.whole) sum_row_grads(weights_, piece_.sums_by_mean);
  }

  // From the gradients of the scores, which it overwrites.
  __attribute__((noinline)) void sum_row_grads(Pairs& grads, void* sums) {
    for_each([&](int i) { grads[i] *= slopes_[i]; });
    if (A* scale_grad = sums_of(kScaleGrad, sums))
      store_totals(scale_grad, [&](int i) { return grads[i] * totals_[i]; });
    for_each([&](int i) { grads[i] *= scale(i); });
    sum_derivatives<Of::kRow>(grads, sums_of(kRowGrad, sums));
  }

  GRADOPS_INLINE void differentiate_column() {
    const AttentionOperands& results = pass_.grad->grads;
    find_scores();
    const bool drops = find_weight_grads();
    recall(kMax);
    for_each([&](int i) { weights_[i] = exp_of_gap(i, spare_[i]); });
    recall(kSum);
    for_each([&](int i) { weights_[i] *= spare_[i]; });
    recall(kMean);
    for_each([&](int i) { grads_[i] = weights_[i] * (grads_[i] - spare_[i]) * slopes_[i]; });
    if (results.bias.data != nullptr) block_.template write_entries<T>(grads_, results.bias);
    for_each([&](int i) { grads_[i] *= scale(i); });
    if (drops) for_each([&](int i) { weights_[i] *= kept_[i]; });

    sum_derivatives<Of::kCol>(grads_, sums_of(kColGrad));
    if constexpr (Policy::kHasAtt) sum_derivatives<Of::kAtt>(grads_, sums_of(kAttGrad));
    if (A* sums = sums_of(Policy::kSumsCol ? kColGrad : kValueGrad)) {
      sum_weighted<false>(block_, values_.row, source({}, By::kNothing), values_.width, weights_,
                          sums, Policy::kSumsCol);
    }
    if constexpr (Policy::kTakesEdges) {
      if (results.edge_key.data != nullptr)
        ScoreLoops::spread(block_, terms_, grads_, source(results.edge_key, By::kEntry));
      if (results.edge_value.data != nullptr)
        DotLoops::spread(block_, values_, weights_, source(results.edge_value, By::kEntry));
    }
  }

  // Leaves the scores in `weights_`. Out of line, so that every pass rounds them alike.
  __attribute__((noinline)) void find_scores() {
    if constexpr (Policy::kHasFeatures) {
      ScoreLoops::reduce(block_, terms_, by_rows_ ? terms_.col : terms_.row, totals_);
    } else {
      block_.gather(terms_.row, totals_);
      block_.gather(terms_.col, spare_);
      for_each([&](int i) {
        const ScoreTerm<V> term = Policy::term(totals_[i], spare_[i], V{}, negative_slope());
        totals_[i] = term.left * term.right;
      });
    }
    if (in_.scale.data != nullptr)
      block_.gather(block_.template source<A>(in_.scale, By::kNothing), scales_);
    const bool biased = in_.bias.data != nullptr;
    if (biased) block_.template read_entries<T>(in_.bias, spare_);
    for_each([&](int i) {
      const V logit = totals_[i] * scale(i) + (biased ? spare_[i] : V{});
      const V slope = Policy::slope_at(logit, negative_slope());
      slopes_[i] = slope;
      weights_[i] = logit * slope;
    });
  }

  // Leaves the gradients of the weights before dropout in `grads_`. True if there is dropout.
  __attribute__((noinline)) bool find_weight_grads() {
    // If the weights sum `col`, the scores have prefetched it.
    const bool fetches_col = by_rows_ && !Policy::kSumsCol;
    DotLoops::reduce(block_, values_, fetches_col ? values_.col : values_.row, grads_);
    const bool drops = draw_dropout();
    if (drops) for_each([&](int i) { grads_[i] *= kept_[i]; });
    if (pass_.grad->weights_grad.data != nullptr) {
      block_.template read_entries<T>(pass_.grad->weights_grad, spare_);
      for_each([&](int i) { grads_[i] += spare_[i]; });
    }
    return drops;
  }

  // Turns the scores in `weights_` into weights.
  GRADOPS_INLINE void take_softmax() {
    V max = M::splat(kMaxOfNothing<A>), sum{};
    for_each([&](int i) { max = M::max(max, block_.existing(i, weights_[i], max)); });
    max = block_.fold(max, [](V a, V b) { return M::max(a, b); });
    for_each([&](int i) { sum += weights_[i] = block_.existing(i, exp_of_gap(i, max)); });
    sum = block_.total(sum);
    const V inverse = sum == 0 ? V{} : 1 / sum;
    for_each([&](int i) { weights_[i] *= inverse; });
    if (piece_.statistics == nullptr) return;
    block_.store_heads(statistic(kMax), max);
    block_.store_heads(statistic(kSum), piece_.whole ? inverse : sum);
  }

  // Lanes without an entry get 1, which keeps exp on its fast path.
  GRADOPS_INLINE V exp_of_gap(int i, V max) const {
    return M::exp_of_gap(block_.existing(i, weights_[i] - max));
  }

  // Fetches a statistic of each entry's row into `spare_`.
  GRADOPS_INLINE void recall(int which) {
    const int64_t heads = problem_.heads, size = kStatistics * heads;
    const HeadOperand statistics{static_cast<A*>(pass_.row_statistics) + which * heads,
                                 pass_.grad->rows.lines.count * size, size, 1};
    block_.gather(block_.template source<A>(statistics, By::kPartner), spare_);
  }

  // Leaves the factors in `kept_`. False without dropout.
  GRADOPS_INLINE bool draw_dropout() {
    if (problem_.dropout.seeds == nullptr) return false;
    block_.draw(problem_.dropout, problem_.heads, kept_);
    return true;
  }

  template <Of kOf>
  GRADOPS_INLINE void sum_derivatives(const Pairs& grads, A* sums) const {
    if (sums == nullptr) return;
    if constexpr (Policy::kHasFeatures) {
      ScoreLoops::template sum<kOf>(block_, terms_, grads, sums);
    } else {
      // The derivatives of a term without features are constants.
      const ScoreTerm<V> term = Policy::term(V{}, V{}, V{}, negative_slope());
      const V derivative = kOf == Of::kRow ? term.by_row : term.by_col;
      store_totals(sums, [&](int i) { return grads[i] * derivative; });
    }
  }

  template <class Term>
  GRADOPS_INLINE void store_totals(A* sums, Term term) const {
    V sum{};
    for_each([&](int i) { sum += block_.existing(i, term(i)); });
    store<M::kLanes>(sums, block_.total(sum), block_.heads);
  }

  // The block's part of the sums of result `which`, or null if that result is not wanted.
  GRADOPS_INLINE A* sums_of(int which, void* sums) const {
    const LineResult& result = pass_.results.of[which];
    if (result.operand.data == nullptr) return nullptr;
    return static_cast<A*>(sums) + result.at + block_.first_head * result.operand.width;
  }
  GRADOPS_INLINE A* sums_of(int which) const { return sums_of(which, piece_.sums); }
  GRADOPS_INLINE A* statistic(int which) const {
    return static_cast<A*>(piece_.statistics) + which * problem_.heads;
  }

  GRADOPS_INLINE Source<T> source(const HeadOperand& operand, By by, bool shared = false) const {
    return block_.template source<T>(operand, by, shared);
  }
  GRADOPS_INLINE const HeadOperand& value() const { return Policy::kSumsCol ? in_.col : in_.value; }
  GRADOPS_INLINE V negative_slope() const { return M::splat(terms_.negative_slope); }
  GRADOPS_INLINE V scale(int i) const {
    return in_.scale.data != nullptr ? scales_[i] : M::splat(static_cast<A>(problem_.scale));
  }
  template <class Visitor>
  GRADOPS_INLINE void for_each(Visitor visit) const {
    for (int i = 0, vectors = block_.vectors; i < vectors; ++i) visit(i);
  }

  const AttentionPass& pass_;
  const AttentionProblem& problem_;
  const AttentionOperands& in_;
  const Piece& piece_;
  const Block block_;
  const bool by_rows_;
  const Features<T> terms_;
  const Features<T> values_;  // with the gradient of `out` as the row
  Pairs totals_;              // the sums of each pair's terms
  Pairs scales_, slopes_, weights_, kept_, grads_, spare_;
};

}  // namespace gradops::cpu::GRADOPS_ISA
