// The public attention operators, each a form of the private ones for one score.
#include <ATen/ops/zeros.h>

#include "ops/attention/attention.h"
#include "ops/framework/operators.h"
#include "ops/framework/tensor_views.h"

namespace gradops {
namespace {

using Mask = std::array<bool, 4>;
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Tensor given(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

Gradients gradients_of(const Attention& a, const Attended& grads, std::array<Role, 4> roles,
                       Mask mask) {
  uint32_t wanted = 0;
  for (size_t i = 0; i < roles.size(); ++i) wanted |= mask[i] ? positions(roles[i]) : 0;
  const ByRole all = attention_gradients(a, grads, wanted);
  return {all[roles[0]], all[roles[1]], all[roles[2]], all[roles[3]]};
}

// Two operators return `stats`. Their gradient operators take `stats` and `out`, but read neither.
c10::SymDimVector stats_shape(const Attention& a) {
  return a.shape().with(a.pattern.rows(), c10::SymInt(2));
}

template <Score kScore, class Factor>
std::tuple<Tensor, Tensor> with_stats(const Tensor& row, const Tensor& col, const Tensor& v,
                                      const OptionalTensor& bias, at::TensorList pattern,
                                      Factor factor, double dropout_p, const OptionalTensor& seed) {
  const Attention a{kScore,     {row, col, v, given(bias)}, Pattern(pattern), factor, dropout_p,
                    given(seed)};
  const Tensor out = attend(a, false).out;
  return {out, at::zeros_symint(stats_shape(a), out.options().dtype(accumulation_dtype(out)))};
}

template <Score kScore, class Factor>
Gradients grad_with_stats(const Tensor& grad, const Tensor& row, const Tensor& col, const Tensor& v,
                          const OptionalTensor& bias, const Tensor& out, const Tensor& stats,
                          at::TensorList pattern, Factor factor, double dropout_p,
                          const OptionalTensor& seed, Mask mask) {
  const Attention a{kScore,     {row, col, v, given(bias)}, Pattern(pattern), factor, dropout_p,
                    given(seed)};
  const Checks check(a.names().grad_op);
  a.check(check);
  a.check_like_out(check, {"out", out});
  check.strided({"stats", stats});
  check.shape({"stats", stats}, stats_shape(a));
  check.same_device({"stats", stats}, {"v", v});
  TORCH_CHECK(stats.scalar_type() == accumulation_dtype(v), check.op, ": stats is ",
              stats.scalar_type(), ", but must be ", accumulation_dtype(v));
  return gradients_of(a, {grad, {}}, {kRow, kCol, kValue, kBias}, mask);
}

template <Score kScore, class Factor>
void define_with_stats(torch::Library& library, const char* name, const char* row_and_col,
                       const char* factor) {
  const std::string inputs = c10::str(row_and_col, ", Tensor v, Tensor? bias, ");
  const std::string options =
      c10::str("Tensor[] pattern, ", factor, ", float dropout_p=0., Tensor? seed=None");
  define_composite(library, c10::str(name, "(", inputs, options, ") -> (Tensor, Tensor)").c_str(),
                   with_stats<kScore, Factor>);
  define_composite(
      library,
      c10::str(
          name, "_grad(Tensor grad, ", inputs, "Tensor out, Tensor stats, ", options,
          ", bool[4] output_mask=[True, True, True, True]) -> (Tensor, Tensor, Tensor, Tensor)")
          .c_str(),
      grad_with_stats<kScore, Factor>);
}

ByRole gatv2_operands(const Tensor& row_x, const Tensor& col_x, const Tensor& att,
                      const OptionalTensor& edge) {
  ByRole in{row_x, col_x};
  in[kAtt] = att;
  in[kEdgeKey] = given(edge);
  return in;
}

std::tuple<Tensor, Tensor> gatv2(const Tensor& row_x, const Tensor& col_x, const Tensor& att,
                                 const OptionalTensor& edge, at::TensorList pattern,
                                 double negative_slope, double dropout_p,
                                 const OptionalTensor& seed, bool return_weights) {
  const Attended results = attend({Score::kGatV2, gatv2_operands(row_x, col_x, att, edge),
                                   Pattern(pattern), negative_slope, dropout_p, given(seed)},
                                  return_weights);
  return {results.out, results.weights};
}

Gradients gatv2_grad(const OptionalTensor& grad, const Tensor& row_x, const Tensor& col_x,
                     const Tensor& att, const OptionalTensor& edge, at::TensorList pattern,
                     double negative_slope, double dropout_p, const OptionalTensor& seed,
                     const OptionalTensor& weights_grad, Mask mask) {
  return gradients_of({Score::kGatV2, gatv2_operands(row_x, col_x, att, edge), Pattern(pattern),
                       negative_slope, dropout_p, given(seed)},
                      {given(grad), given(weights_grad)}, {kRow, kCol, kAtt, kEdgeKey}, mask);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(gradops, library) {
  define_with_stats<Score::kDot, std::optional<double>>(library, "sparse_attention",
                                                        "Tensor q, Tensor k", "float? scale=None");
  define_with_stats<Score::kGat, double>(
      library, "gat_attention", "Tensor row_score, Tensor col_score", "float negative_slope=0.2");
  define_composite(library,
                   "gatv2_attention(Tensor row_x, Tensor col_x, Tensor att, Tensor? edge, Tensor[] "
                   "pattern, float negative_slope=0.2, float dropout_p=0., Tensor? seed=None, bool "
                   "return_weights=False) -> (Tensor, Tensor)",
                   gatv2);
  define_composite(library,
                   "gatv2_attention_grad(Tensor? grad, Tensor row_x, Tensor col_x, Tensor att, "
                   "Tensor? edge, Tensor[] pattern, float negative_slope=0.2, float dropout_p=0., "
                   "Tensor? seed=None, Tensor? weights_grad=None, bool[4] output_mask=[True, True, "
                   "True, True]) -> (Tensor, Tensor, Tensor, Tensor)",
                   gatv2_grad);
}

}  // namespace gradops
