// From a view of aggregation to the launch of the variant that suits it.
#include "cuda/pattern/messages.cuh"
#include "cuda/pattern/task_pass.cuh"

namespace gradops::cuda {
namespace {

// A section of the channels fills a line of the cache.
constexpr int kSectionLanes = 8;

// Whether a call can move packs of 16 bytes, and count in 32 bits.
class Packing {
 public:
  Packing(const Messages& messages, const Lines& lines)
      : pack_(16 / size_of(messages.type)),
        holds_(messages.channels % pack_ == 0 && !lines.partners.wide && !lines.order.wide) {
    for (const int64_t count : {lines.entries, lines.count, lines.partner_count}) note_count(count);
    note({messages.x, messages.edge, messages.weights, messages.t});
  }

  Packing& note(std::initializer_list<HeadOperand> operands) {
    for (const HeadOperand& x : operands) {
      note_count(larger(x.index, x.width) * sizeof(double));
      if (x.width > 1)
        holds_ &= reinterpret_cast<uintptr_t>(x.data) % 16 == 0 &&
                  (x.batch | x.index | x.head) % pack_ == 0;
    }
    return *this;
  }

  bool holds() const { return holds_; }

 private:
  void note_count(int64_t count) { holds_ &= count <= tuning.pattern_most_narrow; }

  const int pack_;
  bool holds_;
};

// Calls `visit` with a MessageVariant. Float64 has only general variants, a softmax has no plain
// variant, and only a sum has one that is both plain and general. These functions are not lambdas,
// because in nested lambdas nvcc's host pass can take T for a reference, and then names a kernel
// that does not exist.
template <class T, class State, class Visitor>
void with_variant_of(bool is_plain, bool is_packed, Visitor visit) {
  if constexpr (sizeof(T) < 8) {
    if constexpr (State::kKind != Reduction::kSoftmax) {
      if (is_packed && is_plain) return visit(MessageVariant<T, State, true, false>{});
    }
    if (is_packed) return visit(MessageVariant<T, State, false, false>{});
  }
  if constexpr (State::kKind == Reduction::kSum) {
    if (is_plain) return visit(MessageVariant<T, State, true, true>{});
  }
  visit(MessageVariant<T, State, false, true>{});
}

template <class T, class Visitor>
void with_variant_of(Reduction reduction, bool is_plain, bool is_packed, Visitor visit) {
  with_reduction<Math<T>>(reduction, [&](auto state) {
    with_variant_of<T, decltype(state)>(is_plain, is_packed, visit);
  });
}

template <class Visitor>
void with_variant(const Messages& messages, bool is_plain, bool is_packed, Visitor visit) {
  with_dtype(messages.type, [&](auto element) {
    with_variant_of<decltype(element)>(messages.reduction, is_plain, is_packed, visit);
  });
}

// Each entry gathers from `gathered` operands. A team holds up to `section` channels.
template <class Variant, class Sums, class View>
void launch_pass(void (*kernel)(MessageLaunch<View>), const View& view, const PlannedLines& side,
                 int gathered, int64_t section, Context& context) {
  const Messages& messages = view.messages;
  MessageLaunch<View> arguments{
      {}, view, 0, static_cast<float>(messages.shift), static_cast<float>(messages.constant_t)};
  arguments.lane_bits = bits_for(ceil_div(smaller(messages.channels, section), Variant::kChannels));
  const int64_t sections = ceil_div(messages.channels, Variant::kChannels << arguments.lane_bits);
  arguments.section_bits = bits_for(sections);
  const SidePass<Sums> pass(side, messages.batches,
                            ((messages.heads - 1) << arguments.section_bits) + sections,
                            {gathered, Variant::kChannels * sizeof(typename Variant::Element),
                             messages.weights.width == 1 && messages.heads > 1});
  arguments.partials = static_cast<char*>(context.scratch(pass.partial_bytes(arguments.lane_bits)));
  pass.run(kernel, arguments, pass.counters(context), false, context);
}

}  // namespace

void run(const AggregateView& view, Context& context) {
  const Messages& messages = view.messages;
  const RowStatistics& rows = view.statistics;
  const bool is_packed = Packing(messages, view.rows.lines)
                             .note({view.out, rows.reference, rows.total, rows.mean})
                             .holds();
  with_variant(messages, messages.is_plain(), is_packed, [&](auto variant) {
    using Variant = decltype(variant);
    launch_pass<Variant, RowStates<Variant>>(aggregate_kernel<Variant>, view, view.rows, 1,
                                             kSectionLanes * Variant::kChannels, context);
  });
}

void run(const AggregateGradView& view, Context& context) {
  const RowStatistics& rows = view.statistics;
  // A plain sum's gradient is a plain sum over the columns, and the forward kernel is the leaner.
  if (view.is_plain() && view.messages.reduction == Reduction::kSum &&
      rows.inverse_count.data == nullptr && view.x_grad.data != nullptr) {
    AggregateView transposed{view.messages, view.walked, view.x_grad};
    transposed.messages.x = view.share;
    return run(transposed, context);
  }
  Packing packing(view.messages, view.walked.lines);
  packing.note({view.share, rows.reference, rows.mean, rows.inverse_count});
  packing.note({view.x_grad, view.edge_grad, view.channel_weights_grad, view.t_grad});
  const int gathered = 1 + (rows.reference.data != nullptr) + (rows.mean.data != nullptr);
  with_variant(view.messages, view.is_plain(), packing.holds(), [&](auto variant) {
    using Variant = decltype(variant);
    const int64_t section = view.weight_sums.data != nullptr ? kChannelsPerWeightSum
                                                             : kSectionLanes * Variant::kChannels;
    launch_pass<Variant, LineSums<Variant>>(aggregate_grad_kernel<Variant>, view, view.walked,
                                            view.walks_rows ? 0 : gathered, section, context);
  });
}

}  // namespace gradops::cuda
