// Attention on blocks of columns of one matrix, as `_project` gives it, with the layer's skip term
// and bias added. The gradients of all blocks are written into one matrix too.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_strided.h>

#include "ops/attention/attention_fused.h"
#include "ops/dense/column_sums.h"
#include "ops/framework/operators.h"
#include "ops/framework/plain_backward.h"

namespace gradops {
namespace {

enum Position : uint8_t {
  kPacked,
  kEntryBias,
  kEdge,
  kAttVector,
  kOutBias,
  kPattern,
  kScore,
  kHeads,
  kChannels,
  kFactor,
  kDropoutP,
  kSeed,
  kHasSkip,
  kSpare,
  kDtype,
  kReturnWeights,
  kArguments
};

// The blocks come in these orders, where `skip` is optional:
//   dot     row, col, value, skip
//   GAT     value, skip, col, row
//   GATv2   col, row, skip; without `row`, `col` stands for it
class PackedCall {
 public:
  // If `is_plain`, autograd need not see the views that are taken.
  PackedCall(Values arguments, bool is_plain)
      : is_plain(is_plain),
        packed(arguments[kPacked].toTensor()),
        heads(arguments[kHeads].toInt()),
        channels(arguments[kChannels].toInt()),
        width(heads * channels),
        spare(arguments[kSpare].toBool()),
        has_skip(arguments[kHasSkip].toBool()),
        attention{static_cast<Score>(arguments[kScore].toInt()),
                  {},
                  Pattern(arguments[kPattern].toTensorVector()),
                  arguments[kFactor].toOptional<double>(),
                  arguments[kDropoutP].toDouble(),
                  tensor_in(arguments[kSeed])} {
    lay_out();
    for (const Role role : {kRow, kCol, kValue}) attention.in[role] = block(packed, role);
    attention.in[kBias] = tensor_in(arguments[kEntryBias]);
    if (const Tensor edge = tensor_in(arguments[kEdge]); edge.defined()) {
      attention.in[kEdgeKey] = by_head(edge);
      if (attention.score == Score::kDot) attention.in[kEdgeValue] = attention.in[kEdgeKey];
    }
    if (const Tensor att = tensor_in(arguments[kAttVector]); att.defined())
      attention.in[kAtt] = att.squeeze(0).to(packed.scalar_type());
  }

  Tensor by_head(const Tensor& matrix) const {
    if (is_plain && matrix.dim() == 2 && matrix.size(1) == width) return heads_at(matrix, 0);
    return matrix.reshape_symint({matrix.sym_size(0), heads, channels});
  }
  // Undefined if the score has no such operand.
  Tensor block(const Tensor& matrix, Role role) const {
    if (starts_[role] < 0) return {};
    return is_scalar(role) ? columns(matrix, starts_[role], heads)
                           : heads_at(matrix, starts_[role]);
  }
  Tensor skip(const Tensor& matrix) const { return columns(matrix, skip_start_, width); }
  Tensor columns(const Tensor& matrix, int64_t first, int64_t count) const {
    if (!is_plain) return matrix.narrow(1, first, count);
    return plain_view(matrix, {matrix.size(0), count}, matrix.strides(), first * matrix.stride(1));
  }
  bool shares_block() const { return starts_[kRow] == starts_[kCol]; }

  // The packed gradient from differentiable operators.
  Tensor pack(const ByRole& grads, const Tensor& skip_grad) const {
    const auto placed = [&](const Tensor& part, int64_t start) {
      return at::constant_pad_nd_symint(part,
                                        {start, packed.sym_size(1) - start - part.sym_size(1)});
    };
    Tensor total = has_skip && skip_grad.defined() ? placed(skip_grad, skip_start_) : Tensor();
    for (const Role role : {kRow, kCol, kValue}) {
      if (starts_[role] >= 0) total = plus(total, placed(flat(grads[role]), starts_[role]));
    }
    return total;
  }

  Tensor flat(const Tensor& operand) const {
    return operand.dim() == 2 ? operand : operand.reshape_symint({operand.sym_size(0), width});
  }

  const bool is_plain;
  const Tensor& packed;
  const int64_t heads, channels, width;
  const bool spare, has_skip;
  Attention attention;

 private:
  Tensor heads_at(const Tensor& matrix, int64_t first) const {
    if (!is_plain) return by_head(matrix.narrow(1, first, width));
    const int64_t step = matrix.stride(1);
    return plain_view(matrix, {matrix.size(0), heads, channels},
                      {matrix.stride(0), channels * step, step}, first * step);
  }

  bool is_scalar(Role role) const { return attention.score == Score::kGat && role != kValue; }

  void lay_out() {
    const int64_t skip_width = has_skip ? width : 0;
    int64_t end = 0;
    switch (attention.score) {
      case Score::kDot:
        starts_ = {0, width, 2 * width};
        skip_start_ = 3 * width;
        end = skip_start_ + skip_width;
        break;
      case Score::kGat:
        starts_ = {width + skip_width + heads, width + skip_width, 0};
        skip_start_ = width;
        end = starts_[kRow] + heads;
        break;
      case Score::kGatV2:
        starts_ = {packed.sym_size(1) == width + skip_width ? 0 : width, 0, -1};
        skip_start_ = starts_[kRow] + width;
        end = skip_start_ + skip_width;
        break;
    }
    TORCH_CHECK(packed.dim() == 2 && packed.sym_size(1) == end, "the layer's linear maps give ",
                packed.sym_sizes(), ", but its heads need ", end, " columns in all");
  }

  std::array<int64_t, 3> starts_{};  // by role
  int64_t skip_start_ = 0;
};

void attend_packed(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const WithoutAutocast exact_dtypes;
  const Values arguments = torch::jit::last(*stack, kArguments);
  const PackedCall call(arguments, true);
  const Attention& a = call.attention;
  const Checks check(a.names().op);
  a.check(check);
  TORCH_CHECK(can_fuse(a), check.op, ": the heads are too wide to be packed");
  const Attended results = check.blaming(kPatternIndices, [&] {
    return fused_attention(check, a, arguments[kReturnWeights].toBool());
  });
  const int64_t rows = results.out.size(0) - call.spare;
  const Tensor out = plain_view(results.out, {rows, call.width}, {call.width, 1})
                         .to(arguments[kDtype].toScalarType());
  if (call.has_skip) out.add_(plain_rows(call.skip(call.packed), 0, rows));
  if (arguments[kOutBias].isTensor()) out.add_(arguments[kOutBias].toTensor());
  torch::jit::drop(*stack, kArguments);
  torch::jit::push(*stack, out, results.weights);
}

uint32_t wanted_roles(const Call& call, const Attention& a) {
  uint32_t wanted = call.needs(kPacked) ? positions(kRow, kCol, kValue) : 0;
  if (call.needs(kEntryBias)) wanted |= positions(kBias);
  if (call.needs(kEdge)) wanted |= positions(kEdgeKey, kEdgeValue);
  if (call.needs(kAttVector)) wanted |= positions(kAtt);
  for (int role = 0; role < kRoles; ++role) {
    if (!a.in[role].defined()) wanted &= ~positions(role);
  }
  return wanted;
}

// The operands' gradients, of which those of the blocks lie in `packed_grad`.
ByRole write_gradients(const PackedCall& packed, const Attended& grads, uint32_t wanted,
                       const Tensor& packed_grad) {
  const Attention& a = packed.attention;
  ByRole places;
  for (const Role role : {kRow, kCol, kValue}) places[role] = packed.block(packed_grad, role);
  if (packed.shares_block()) places[kRow] = Tensor();
  const Checks check(a.names().grad_op);
  ByRole results = check.blaming(kPatternIndices,
                                 [&] { return fused_gradients(check, a, grads, wanted, places); });
  if (packed.shares_block() && has_bit(wanted, kRow)) places[kCol].add_(results[kRow]);
  if (!packed.has_skip) return results;
  const Tensor skip = packed.by_head(packed.skip(packed_grad));
  grads.out.defined() ? skip.copy_(grads.out) : skip.zero_();
  return results;
}

Tensors packed_vjp(const Call& call, const Tensors& grads) {
  const auto upstream = [&](size_t i) {
    return i < grads.size() && grads[i].defined() ? strided_grad(grads[i]) : Tensor();
  };
  Tensor out_grad = upstream(0);
  const Tensor weights_grad = upstream(1);
  const PlainBackward is_plain({out_grad, weights_grad});
  Tensors results(kPattern);
  const auto add_bias_gradient = [&, given = out_grad] {
    if (given.defined() && call.needs(kOutBias))
      results[kOutBias] = is_plain ? column_sums(given) : given.sum(0);
  };
  if (call.needed == positions(kOutBias)) {
    add_bias_gradient();
    return results;
  }
  const PackedCall packed(call.arguments, bool{is_plain});
  const Tensor& matrix = packed.packed;
  if (out_grad.defined()) {
    out_grad = out_grad.to(matrix.scalar_type());
    if (packed.spare) {
      // The spare row of the packed matrix holds zeros.
      out_grad = is_plain
                     ? at::cat({out_grad, packed.columns(plain_rows(matrix, matrix.size(0) - 1, 1),
                                                         0, packed.width)})
                     : at::constant_pad_nd(out_grad, {0, 0, 0, 1});
    }
  }
  const uint32_t wanted = wanted_roles(call, packed.attention);
  const Attended upstreams{out_grad.defined() ? packed.by_head(out_grad) : out_grad, weights_grad};
  ByRole by_role;
  if (is_plain) {
    results[kPacked] = at::empty_strided(matrix.sizes(), matrix.strides(), matrix.options());
    by_role = write_gradients(packed, upstreams, wanted, results[kPacked]);
  } else {
    by_role = attention_gradients(packed.attention, upstreams, wanted);
    if (call.needs(kPacked)) results[kPacked] = packed.pack(by_role, out_grad);
  }
  // Queued after the long attention kernels, so that an idle GPU gets those first.
  add_bias_gradient();
  results[kEntryBias] = by_role[kBias];
  if (call.needs(kEdge)) results[kEdge] = packed.flat(plus(by_role[kEdgeKey], by_role[kEdgeValue]));
  if (call.needs(kAttVector)) results[kAttVector] = by_role[kAtt].unsqueeze(0);
  return results;
}

uint32_t unread_by_bias(Values /*arguments*/, uint32_t wanted) {
  return wanted == positions(kOutBias) ? ~0U : 0;
}

const Derivative kDerivative{"GradopsPackedAttentionBackward",
                             kPattern,
                             positions(kPacked, kEntryBias, kEdge, kAttVector, kSeed),
                             positions(),
                             packed_vjp,
                             nullptr,
                             nullptr,
                             positions(),
                             unread_by_bias};

}  // namespace

// `edge` is `[entries, heads * channels]`, and `att` is `[1, heads, channels]`. With `spare`, the
// last row is left out of the result.
TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define(library,
         "_packed_attention(Tensor packed, Tensor? bias, Tensor? edge, Tensor? att, Tensor? "
         "out_bias, Tensor[] pattern, int score, int heads, int channels, float? factor, float "
         "dropout_p, Tensor? seed, bool has_skip, bool spare, ScalarType dtype, bool "
         "return_weights) -> (Tensor, Tensor)",
         Boxed<attend_packed>{}, kDerivative);
}

}  // namespace gradops
