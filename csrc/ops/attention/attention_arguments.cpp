#include <cmath>

#include "ops/attention/attention.h"
#include "ops/framework/tensor_views.h"

namespace gradops {
namespace {

// In the order of `Score`.
constexpr std::array<ScoreNames, 3> kNames{{
    {"sparse_attention",
     "sparse_attention_grad",
     {"q", "k", "v", "bias", "edge_key", "edge_value", nullptr, "scale"}},
    {"gat_attention", "gat_attention_grad", {"row_score", "col_score", "v", "bias"}},
    {"gatv2_attention",
     "gatv2_attention_grad",
     {"row_x", "col_x", nullptr, nullptr, "edge", nullptr, "att"}},
}};

Argument operand(const Attention& a, Role role) { return {a.names().operands[role], a.in[role]}; }
Argument model_of(const Attention& a) {
  return operand(a, a.score == Score::kGatV2 ? kCol : kValue);
}

void check_roles(const Checks& check, const Attention& a) {
  for (int role = 0; role < kRoles; ++role) {
    const char* name = a.names().operands[role];
    TORCH_CHECK(name != nullptr || !a.in[role].defined(), check.op, ": takes no operand ", role);
    const bool is_needed = name != nullptr && (role <= kValue || role == kAtt);
    TORCH_CHECK(!is_needed || a.in[role].defined(), check.op, ": ", name,
                " must be a tensor, but is None");
  }
}

void check_groups(const Checks& check, const Tensor& q, const Tensor& v) {
  TORCH_CHECK(q.dim() >= 3, check.op, ": q has shape ", q.sym_sizes(),
              ", but must have shape [..., n, heads, width]");
  const c10::SymInt heads = q.sym_size(-2), shared = v.sym_size(-2);
  TORCH_CHECK(heads == shared || (shared > 0 && heads > shared && heads % shared == 0), check.op,
              ": q has shape ", q.sym_sizes(), ", but its heads must be a multiple of those of v, ",
              "which has shape ", v.sym_sizes());
}

// `full` ends with the heads. An operand that all heads share may have 1 there, or no such dim.
void check_shareable(const Checks& check, Argument given, Argument model, c10::SymDimVector full) {
  check.strided(given);
  const auto rank = static_cast<int64_t>(full.size());
  if (given.tensor.dim() == rank - 1) full.pop_back();
  if (given.tensor.dim() == rank && given.tensor.sym_size(-1) == 1) full.back() = 1;
  check.shape(given, full);
  check.same_device(given, model);
}

void check_dropout(const Checks& check, const Attention& a, const HeadShape& shape) {
  TORCH_CHECK_VALUE(a.dropout_p >= 0 && a.dropout_p <= 1, check.op,
                    ": dropout_p must be in [0, 1], but is ", a.dropout_p);
  if (a.dropout_p == 0) return;
  TORCH_CHECK(a.seed.defined() && a.seed.scalar_type() == at::kLong, check.op,
              ": seed must be an int64 tensor when dropout_p is ", a.dropout_p);
  check.strided({"seed", a.seed});
  check.shape({"seed", a.seed}, shape.batch);
  check.same_device({"seed", a.seed}, model_of(a));
}

}  // namespace

const ScoreNames& Attention::names() const { return kNames.at(static_cast<size_t>(score)); }

void Attention::check(const Checks& check) const {
  check_roles(check, *this);
  TORCH_CHECK_TYPE(score == Score::kDot || factor, check.op,
                   ": negative_slope must be a float, but is None");
  const Argument model = model_of(*this);
  pattern.check(check, model, 1);
  const HeadShape by_column(summed(), 1);
  const c10::SymInt count = pattern.columns(columns()), out_width = summed().sym_size(-1);
  by_column.check(check, model, model, count, out_width);
  if (score == Score::kDot) check_groups(check, in[kRow], summed());
  c10::SymDimVector width;
  if (score != Score::kGat) width.push_back(in[score == Score::kDot ? kRow : kCol].sym_size(-1));
  const HeadShape heads = shape();
  heads.check(check, operand(*this, kRow), model, pattern.rows(), width);
  by_column.check(check, operand(*this, kCol), model, count, width);
  if (in[kEdgeKey].defined())
    heads.check(check, operand(*this, kEdgeKey), model, pattern.entries(), width);
  if (in[kEdgeValue].defined())
    heads.check(check, operand(*this, kEdgeValue), model, pattern.entries(), out_width);
  if (in[kBias].defined()) {
    check_shareable(check, operand(*this, kBias), model, heads.with(pattern.entries()));
    // 16 bits can't hold a mask of -1e9.
    if (in[kBias].scalar_type() != accumulation_dtype(summed()))
      check.same_dtype(operand(*this, kBias), model);
  }
  if (in[kScale].defined()) {
    check_shareable(check, operand(*this, kScale), model, heads.without_index());
    check.floating(operand(*this, kScale));
  }
  if (in[kAtt].defined()) {
    const Argument att = operand(*this, kAtt);
    check.strided(att);
    check.shape(att, heads.without_index(width));
    check.same_dtype(att, model);
    check.same_device(att, model);
  }
  check_dropout(check, *this, heads);
}

void Attention::check_like_out(const Checks& check, Argument argument) const {
  shape().check(check, argument, model_of(*this), pattern.rows(), summed().sym_size(-1));
}

void Attention::check_upstream(const Checks& check, const Attended& grads) const {
  TORCH_CHECK(grads.out.defined() || grads.weights.defined(), check.op,
              ": one of grad and weights_grad is needed, but both are None");
  if (grads.out.defined()) check_like_out(check, {"grad", grads.out});
  if (grads.weights.defined())
    shape().check(check, {"weights_grad", grads.weights}, model_of(*this), pattern.entries());
}

HeadShape Attention::shape() const {
  HeadShape result(summed(), 1);
  if (score == Score::kDot) result.heads = in[kRow].sym_size(-2);
  return result;
}

double Attention::scale() const {
  if (score != Score::kDot || in[kScale].defined()) return 1;
  if (factor) return *factor;
  return 1 / std::sqrt(larger(in[kRow].sym_size(-1).guard_int(__FILE__, __LINE__), 1));
}

Tensor Attention::with_every_dim(Role role, const Tensor& tensor) const {
  if (!tensor.defined()) return tensor;
  const int64_t batch_dims = summed().dim() - 3;
  Tensor result = role == kAtt || role == kScale ? tensor.unsqueeze(batch_dims) : tensor;
  return result.dim() == batch_dims + 1 ? result.unsqueeze(-1) : result;
}

Tensor Attention::as_gradient(Role role, const Tensor& full) const {
  const Tensor& given = in[role];
  const Tensor sum = full.sym_sizes() == given.sym_sizes()
                         ? full
                         : full.sum_to_size_symint(with_every_dim(role, given).sym_sizes())
                               .reshape_symint(given.sym_sizes());
  return sum.scalar_type() == given.scalar_type() ? sum : sum.to(given.scalar_type());
}

}  // namespace gradops
