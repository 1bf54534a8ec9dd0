"""Arguments for each traceable operator, for the tests that sweep the table of operators."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from calls import Call, leaves
from helpers import ops

from torch_gradops._rules.operators import OPERATORS

ROWS = {row.name: row for row in OPERATORS}


class Sample(NamedTuple):
    name: str
    shapes: str  # of its floating-point operands, as in `Call`
    arguments: Callable  # of the graph and those operands

    @property
    def row(self):
        return ROWS[self.name]

    def operands(self, g, dtype):
        return Call(self.shapes, None, None).operands(g, dtype)


def constants(operands):
    return [x.detach() for x in operands]


def seed(g):
    return torch.tensor(7, device=g.row.device)


def edge_rows(g, heads):
    """The two sets of rows of `_edge_dots`, for the entries in the order of their rows."""
    each = torch.arange(len(g.row), device=g.row.device)
    partners = (
        g.row.sort().values[:, None] * heads + torch.arange(heads, device=each.device)
    ).flatten()
    offsets = torch.arange(len(each) + 1, device=each.device) * heads
    return [g.ptr, each, each.new_empty(0), offsets, partners, each.new_empty(0)]


def attention(g, *operands, dropout_p=0.0):
    bias = operands[3] if len(operands) > 3 else None
    return *operands[:3], bias, g.pattern.tensors, 0.3, dropout_p, seed(g) if dropout_p else None


def attention_grad(op, mask=(True,) * 4, **options):
    def arguments(g, grad, *operands):
        given = attention(g, *operands, **options)
        with torch.no_grad():
            saved = op(*given)
        return grad, *given[:4], *saved, *given[4:], list(mask)

    return arguments


def every_dot_operand(g, q, k, v, bias, edge_key, edge_value, scale):
    operands = q, k, v, bias, edge_key, edge_value, None, scale
    return *operands, g.pattern.tensors, 0, None, 0.5, seed(g)


def slopes_at(g, row, col):
    """The slopes are constants."""
    return row.detach(), col.detach(), g.pattern.tensors, 0.2


def by_keys(g):
    keys, order = ops._sort_index(g.row, g.rows)
    return keys, [g.rows], order, 0


def building(g, row, *options):
    return row, g.col, *g.pattern.shape, *options, "op", "row", "col"


def classes(g, x):
    """One for each slice of `x`, of which the first is ignored."""
    each = torch.arange(x.select(1, 0).numel(), device=x.device).view(x.select(1, 0).shape)
    return (each % x.shape[1]).masked_fill(each == 0, -100)


def class_weights(x):
    return torch.linspace(0.5, 2, x.shape[1], dtype=x.dtype, device=x.device)


def loss_grad(g, grad, x):
    given = classes(g, x), class_weights(x)
    with torch.no_grad():
        saved = ops._cross_entropy(x, *given, -100, 1, 0.0, True, False)[1:]
    return grad, x, *given, *saved, -100, 0.1, 0, None


def with_sums(op, grad, x, *rest, widens=()):
    with torch.no_grad():
        return grad, x, *op(x, *rest, *widens)[1:], *rest


def messages(g, x, weights, edge, t, reduce):
    return x, weights, edge, t, g.pattern.tensors, reduce, False, True, 0.25, 1.0


def messages_grad(g, grad, *operands):
    given = messages(g, *operands, 4)
    with torch.no_grad():
        return *given, grad, *ops._aggregate(*given)[1:], 0b1111


def scoring(g, x, smooths=False):
    weight = class_weights(x) if smooths else None
    return classes(g, x), weight, -100, 0.5, 3.0, smooths, "op"


def head(g, x, w, bias=None):
    return x, w, bias, *scoring(g, x.detach() @ w.detach().T, bias is None), []


def scores_grad(op, given, *grads):
    """Nothing that a derivative rides on reaches such an operator."""
    given, grads = ([x.detach() if torch.is_tensor(x) else x for x in xs] for xs in (given, grads))
    _, _, spread, maximum, excess, _ = op(*given)
    return *given, maximum, excess, spread, *grads, 0, None


def divergence_grad(g, *operands):
    grad, student, teacher = (x.detach() for x in operands)
    given = student, teacher, 0.3, 2.0
    return *given, *ops._divergence(*given, [])[1:], grad


def head_targets(g, x, w):
    return classes(g, x.detach() @ w.detach().T)


SAMPLES = [
    Sample("_mv", "rc c", lambda g, a, x: (a, x)),
    Sample("mv_grad", "r rc c", lambda g, *xs: xs),
    Sample("mv_grad", "r rc c", lambda g, *xs: (*xs, [False, True])),
    Sample("_trunc", "rd", lambda g, x: (x,)),
    Sample("trunc_grad", "rd", lambda g, x: (x,)),
    Sample("_softmax", "rd", lambda g, x: (x, -1)),
    Sample("_softmax", "rhd", lambda g, x: (x, 1, True, True, torch.float64)),
    Sample("softmax_grad", "rd rd", lambda g, u, y: (u, y, 0)),
    Sample("log_softmax_grad", "rd rd", lambda g, u, y: (u, y)),
    Sample("_normalize", "rhd", lambda g, x: (x, 1, 1e-12)),
    Sample("_normalize", "rd", lambda g, x: (x, 0, 0.1, True)),
    Sample("norm_grad", "rd rd r1", lambda g, u, x, n: (u, x, *leaves([n.exp()]))),
    Sample("_segment_softmax", "eh", lambda g, x: (x, None, g.ptr)),
    Sample("_segment_softmax", "he", lambda g, x: (x, g.row, None, g.rows, 1, True)),
    Sample("segment_softmax_grad", "eh eh", lambda g, u, y: (u, y, g.ptr)),
    Sample("_sort_index", "", lambda g: (g.row, None)),
    Sample("_sort_index", "", lambda g: (g.row, 2**40)),
    Sample("_grouped_softmax", "eh", lambda g, x: (x, *by_keys(g), False, True)),
    Sample("_grouped_softmax_grad", "eh eh", lambda g, u, y: (u, y, *by_keys(g), True, False)),
    Sample("_grouped_sum", "eh", lambda g, x: (x, g.ptr, None, None, 0)),
    Sample(
        "_cross_entropy", "rd", lambda g, x: (x, classes(g, x), None, -100, 1, 0.0, False, False)
    ),
    Sample(
        "_cross_entropy",
        "rhd",
        lambda g, x: (x, classes(g, x), class_weights(x), -100, 0, 0.1, True, False),
    ),
    Sample("_cross_entropy_grad", "rd rhd", loss_grad),
    Sample("cross_entropy_grad", "1 rd", lambda g, u, x: (*leaves([u[0]]), x, classes(g, x))),
    Sample("_logsumexp", "rhd", lambda g, x: (x, 1, False)),
    Sample(
        "_logsumexp_grad", "r1 rd", lambda g, *xs: with_sums(ops._logsumexp, *xs, 1, widens=[True])
    ),
    Sample("_logsumexp_over", "rhd", lambda g, x: (x, [0, 2], False)),
    Sample("logsumexp_grad", "h rhd", lambda g, u, x: (u, x, [0, 2])),
    Sample("_grouped_logsumexp", "eh", lambda g, x: (x, g.ptr, None, 0)),
    Sample(
        "_grouped_logsumexp_grad",
        "rh eh",
        lambda g, *xs: with_sums(ops._grouped_logsumexp, *xs, g.ptr, None, 0),
    ),
    Sample("_segment_logsumexp", "he", lambda g, x: (x, g.row, None, g.rows, 1)),
    Sample("segment_logsumexp_grad", "rh eh", lambda g, u, x: (u, x, g.ptr)),
    Sample("_token_scores", "rd", lambda g, x: (x, *scoring(g, x))),
    Sample("_token_scores", "rd", lambda g, x: (x, *scoring(g, x, True))),
    Sample(
        "_token_scores_grad",
        "r rd",
        lambda g, u, x: scores_grad(ops._token_scores, (x, *scoring(g, x)), u, None, u),
    ),
    Sample("_token_log_probs", "rd", lambda g, x: (x, classes(g, x), 0.7, -100)),
    Sample("token_log_probs_grad", "r r rd", lambda g, u, v, x: (u, x, classes(g, x), v)),
    Sample(
        "_scaled_cross_entropy",
        "rhd",
        lambda g, x: (x, classes(g, x), class_weights(x), -100, "mean", 0.1, 0.5, 3.0, 0.1, False),
    ),
    Sample("_norm", "rhd d", lambda g, x, w: (x, w, None, [3], None, 1.0, False)),
    Sample("_norm", "rhd hd hd", lambda g, *xs: (*xs, [2, 3], 0.1, 0.0, True)),
    Sample(
        "_norm_grad",
        "rd d d rd",
        lambda g, *xs: (*constants(xs[:3]), [3], 0.1, 0.0, True, xs[3].detach(), 7),
    ),
    Sample("_gate", "rd rd", lambda g, *xs: (*xs, 2)),
    Sample("_gate_grad", "rd rd rd", lambda g, *xs: (*constants(xs[:2]), 1, xs[2].detach())),
    Sample("_rotary", "rhv r1v v", lambda g, *xs: (*xs, False, True)),
    Sample("_linear_scores", "rd cd c", head),
    Sample(
        "_linear_scores_grad",
        "r rd cd",
        lambda g, u, *xs: (*scores_grad(ops._linear_scores, head(g, *xs), u, u, None), 0b011),
    ),
    Sample("_linear_loss", "rd cd", lambda g, *xs: (*head(g, *xs), "mean", 0.1, 0.1, 0b011)),
    Sample(
        "_linear_cross_entropy",
        "rd cd c",
        lambda g, x, w, b: (
            x,
            w,
            b,
            head_targets(g, x, w),
            None,
            -100,
            "mean",
            0.1,
            0.5,
            3.0,
            0.1,
            False,
        ),
    ),
    Sample(
        "_linear_token_log_probs",
        "rd cd",
        lambda g, x, w: (x, w, None, head_targets(g, x, w), -100, 0.5, None, 0.7),
    ),
    Sample("_divergence", "rhd rhd", lambda g, s, t: (s, t.detach(), 0.3, 2.0, [])),
    Sample("_divergence_grad", "r rd rd", divergence_grad),
    Sample("softmax_divergence_grad", "r rd rd", lambda g, u, s, t: (u, s, t.detach())),
    Sample("_build_pattern", "", lambda g: building(g, g.row, False, 2, False)),
    Sample("_build_pattern", "", lambda g: building(g, g.ptr, True, None, True)),
    Sample("_sddmm", "rhd chd", lambda g, a, b: (a, b, g.pattern.tensors)),
    Sample("_spmm", "eh chd", lambda g, w, x: (w, x, g.pattern.tensors)),
    Sample("_edge_dots", "rhd ed", lambda g, q, features: (q, features, edge_rows(g, q.shape[-2]))),
    Sample("_edge_sums", "eh ed", lambda g, w, features: (w, features, edge_rows(g, w.shape[-1]))),
    Sample("_edge_softmax", "eh", lambda g, x: (x, g.pattern.tensors)),
    Sample(
        "_dropout_factors",
        "",
        lambda g: (seed(g), g.pattern.tensors, g.pattern.shape[1], 2, 0.5, torch.float32),
    ),
    Sample("sparse_attention", "rhd chd chv eh", lambda g, *xs: attention(g, *xs, dropout_p=0.5)),
    Sample("gat_attention", "rh ch chv", attention),
    Sample("sparse_attention_grad", "rhv rhd chd chv eh", attention_grad(ops.sparse_attention)),
    Sample(
        "gat_attention_grad",
        "rhv rh ch chv",
        attention_grad(ops.gat_attention, (False, True, True, True), dropout_p=0.5),
    ),
    Sample("gatv2_attention", "rhd chd hd", lambda g, *xs: (*xs, None, g.pattern.tensors)),
    Sample(
        "gatv2_attention",
        "rhd chd hd ehd",
        lambda g, *xs: (*xs, g.pattern.tensors, 0.1, 0.5, seed(g), True),
    ),
    Sample(
        "gatv2_attention_grad",
        "eh rhd rhd chd hd",
        lambda g, w, *xs: (*xs, None, g.pattern.tensors, 0.1, 0.0, None, w),
    ),
    Sample(
        "_attention", "rhd c1d c1v e ehd ehv h", lambda g, *xs: (*every_dot_operand(g, *xs), True)
    ),
    Sample(
        "_attention_grad",
        "rhv eh rhd c1d c1v e1 ehd ehv h",
        lambda g, u, w, *xs: (*every_dot_operand(g, *xs), u, w, 0b11111111),
    ),
    Sample("_aggregate", "cd e ed", lambda g, *xs: messages(g, *xs, None, 1)),
    Sample("_aggregate", "cd ed ed d", lambda g, *xs: messages(g, *xs, 4)),
    Sample("_aggregate_grad", "rd cd e ed d", messages_grad),
    Sample("_own_copy", "rd", lambda g, x: (x,)),
    Sample("_spread", "rd", lambda g, x: (x, g.pattern.tensors)),
    Sample("aggregate_grad", "rd cd e", lambda g, *xs: (*xs, None, None, g.pattern.tensors, "max")),
    Sample("_gather", "chd", lambda g, x: (x, g.pattern.tensors, "col")),
    Sample("gather_grad", "ehd", lambda g, u: (u, g.pattern.tensors, "row")),
    Sample("_segment_reduce", "he", lambda g, x: (x, g.row, None, g.rows, 1, "min")),
    Sample("_segment_reduce", "eh", lambda g, x: (x, None, g.ptr, None, 0, "mean")),
    Sample("segment_reduce_grad", "rh eh", lambda g, u, x: (u, x, g.ptr, "max")),
    Sample("_sloped_scores", "rhd chd rhd chd", lambda g, a, b, *at: (a, b, *slopes_at(g, *at))),
    Sample("_sloped_sums", "eh rhd chd", lambda g, w, *at: (w, *slopes_at(g, *at))),
]
samples = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
