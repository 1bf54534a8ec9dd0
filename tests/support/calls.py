"""A small call of every strided function beside its stock formula, for tests of PyTorch features.

The formulas are plain tensor algebra, so every transform that is under test applies to them too.
"""

from collections.abc import Callable
from typing import NamedTuple

import block_oracles
import head_oracles
import torch
import torch.nn.functional as F
from helpers import ops

import torch_gradops as tg
from torch_gradops import functions

HEADS, WIDTH, VALUE_WIDTH = 2, 3, 4


class Graph(NamedTuple):
    row: torch.Tensor  # unsorted, and never the last row
    col: torch.Tensor
    ptr: torch.Tensor  # of the sorted rows
    pattern: tg.Pattern

    @property
    def rows(self):
        return self.pattern.shape[0]


def graph(device, rows=5):
    """No two extents are equal, or dynamic shapes would tie them together."""
    cols, nnz = rows + 2, 2 * rows + 1
    row, col = torch.randint(rows - 1, (nnz,)), torch.randint(cols, (nnz,))
    ptr = F.pad(row.bincount(minlength=rows).cumsum(0), (1, 0))
    pattern = tg.Pattern.from_coo(row, col, (rows, cols))
    return Graph(*(part.to(device) for part in (row, col, ptr, pattern)))


class Call(NamedTuple):
    shapes: str  # a word for each operand, and a letter for each dim
    ours: Callable  # of the graph and the operands
    stock: Callable

    def operands(self, g, dtype=torch.float64, batch=()):
        rows, cols = g.pattern.shape
        extents = dict(r=rows, c=cols, e=g.pattern.nnz, h=HEADS, d=WIDTH, v=VALUE_WIDTH)
        extents["1"] = 1
        shapes = [(*batch, *(extents[dim] for dim in word)) for word in self.shapes.split()]
        # Centred on zero, a term that is wrongly added or left out could average away.
        return tuple(torch.randn(s, device=g.row.device, dtype=dtype) + 0.5 for s in shapes)


def group_sum(x, index):
    return (index[:, None] == index).to(x.dtype) @ x


def group_softmax(x, index):
    return x.exp() / group_sum(x.exp(), index)


def index_of(ptr, x):
    return (torch.arange(len(x), device=x.device)[:, None] >= ptr[1:]).sum(1)


def ptr_softmax(g, x):
    return group_softmax(x, index_of(g.ptr, x))


def l2_normalize(x, dim, eps):
    return x / (x.square().sum(dim, keepdim=True) + eps).sqrt()


def sddmm(g, a, b):
    return (a[g.row] * b[g.col]).sum(-1)


def spmm(g, weights, x):
    member = torch.arange(g.rows, device=x.device)[:, None] == g.row
    return torch.einsum("re,eh,ehd->rhd", member.to(x.dtype), weights, x[g.col])


def attention(g, q, k, v, bias=0, scale=WIDTH**-0.5):
    return spmm(g, group_softmax(sddmm(g, q, k) * scale + bias, g.row), v)


def gat(g, a, b, v, bias=0, slope=0.2):
    return spmm(g, group_softmax(F.leaky_relu(a[g.row] + b[g.col] + bias, slope), g.row), v)


def flat(results):
    return torch.cat([t.flatten() for t in results])


def with_weights(g, scores, values):
    weights = group_softmax(scores, g.row)
    member = torch.arange(g.rows, device=scores.device)[:, None] == g.row
    return flat([torch.einsum("re,eh,ehd->rhd", member.to(values.dtype), weights, values), weights])


def with_options(g, q, k, v, bias, edge_key, edge_value, scale, **options):
    options |= dict(bias=bias, edge_key=edge_key, edge_value=edge_value, scale=scale / 4)
    return flat(tg.sparse_attention(q, k, v, g.pattern, return_weights=True, **options))


def stock_with_options(g, q, k, v, bias, edge_key, edge_value, scale):
    scores = (q[g.row] * (k[g.col] + edge_key)).sum(-1) * scale / 4 + bias
    return with_weights(g, scores, v[g.col] + edge_value)


def gatv2_scores(g, a, b, att, edge=0):
    return (att * F.leaky_relu(a[g.row] + b[g.col] + edge, 0.2)).sum(-1)


def row_sums(g, x):
    return (torch.arange(g.rows, device=x.device)[:, None] == g.row).to(x.dtype) @ x


def softmax_aggregate(g, x, weights, edge, t):
    m = weights * (x[g.col] + edge).relu()
    return row_sums(g, group_softmax(t * m / 4, g.row) * m)


def classes_of(x):
    return torch.arange(x.shape[0], device=x.device) % x.shape[1]


def cross_entropy(x, smoothing=0.0):
    chosen = classes_of(x)[:, None] == torch.arange(x.shape[1], device=x.device)
    shares = chosen.to(x.dtype) * (1 - smoothing) + smoothing / x.shape[1]
    return -(shares * x.log_softmax(1)).sum(1).mean()


def scores(logits):
    chosen = classes_of(logits)[:, None] == torch.arange(logits.shape[1], device=logits.device)
    logs = logits.log_softmax(1)
    return flat([(logs * chosen).sum(1), -(logs.exp() * logs).sum(1)])


def capped_loss(logits):
    z = head_oracles.shaped(logits, 0.5, 2.0)
    return cross_entropy(z, 0.1) + 0.1 * z.exp().sum(1).log().square().mean()


def teacher_of(x):
    return torch.arange(x.shape[-1], device=x.device).to(x.dtype).cos().expand(x.shape)


def tokens_of(x, w):
    return torch.arange(x.shape[0], device=x.device) % w.shape[0]


CAPPED = {"label_smoothing": 0.1, "logit_scale": 0.5, "softcap": 2.0, "z_loss": 0.1}

# `trunc` is multiplied by its input, so that a lost gradient differs from the right one.
FUNCTIONS = {
    "mv": Call("rc c", lambda g, a, x: tg.mv(a, x), lambda g, a, x: a @ x),
    "trunc": Call("rd", lambda g, x: tg.trunc(3 * x) * x, lambda g, x: (3 * x).trunc() * x),
    "softmax": Call("rd", lambda g, x: tg.softmax(x, 0), lambda g, x: x.softmax(0)),
    "log_softmax": Call(
        "rd", lambda g, x: tg.log_softmax(x, -1, safe=True), lambda g, x: x.log_softmax(-1)
    ),
    "normalize": Call("rd", lambda g, x: tg.normalize(x), lambda g, x: F.normalize(x)),
    "l2_normalize": Call(
        "rd", lambda g, x: tg.l2_normalize(x, 0, 0.1), lambda g, x: l2_normalize(x, 0, 0.1)
    ),
    "segment_ptr": Call("eh", lambda g, x: tg.segment_softmax(x, ptr=g.ptr), ptr_softmax),
    "segment_index": Call(
        "eh",
        lambda g, x: tg.segment_softmax(x, g.row, num_nodes=g.pattern.shape[0]),
        lambda g, x: group_softmax(x, g.row),
    ),
    "segment_log": Call(
        "he",
        lambda g, x: tg.segment_log_softmax(x, g.row, dim=-1),
        lambda g, x: group_softmax(x.T, g.row).log().T,
    ),
    "cross_entropy": Call(
        "rd",
        lambda g, x: tg.cross_entropy(x, classes_of(x), label_smoothing=0.1),
        lambda g, x: cross_entropy(x, 0.1),
    ),
    "capped_cross_entropy": Call(
        "rd", lambda g, x: tg.cross_entropy(x, classes_of(x), **CAPPED), lambda g, x: capped_loss(x)
    ),
    "token_log_probs": Call(
        "rd",
        lambda g, x: flat(
            tg.token_log_probs(x, classes_of(x), temperature=2.0, return_entropy=True)
        ),
        lambda g, x: scores(x / 2),
    ),
    "linear_cross_entropy": Call(
        "rd cd c",
        lambda g, x, w, b: tg.linear_cross_entropy(x, w, tokens_of(x, w), linear_bias=b, **CAPPED),
        lambda g, x, w, b: capped_loss(x @ w.T + b),
    ),
    "linear_token_log_probs": Call(
        "rd cd",
        lambda g, x, w: flat(tg.linear_token_log_probs(x, w, tokens_of(x, w), return_entropy=True)),
        lambda g, x, w: scores(x @ w.T),
    ),
    **{
        f"divergence_{beta}": Call(
            "rd",
            lambda g, x, beta=beta: tg.softmax_divergence(x, teacher_of(x), beta=beta),
            lambda g, x, beta=beta: head_oracles.divergence(x, teacher_of(x), beta),
        )
        for beta in (0.0, 0.3, 1.0)
    },
    "logsumexp": Call("rhd", lambda g, x: tg.logsumexp(x, 1), lambda g, x: x.exp().sum(1).log()),
    "segment_logsumexp": Call(
        "eh",
        lambda g, x: tg.segment_logsumexp(x, g.row, num_nodes=g.pattern.shape[0])[g.row],
        lambda g, x: group_sum(x.exp(), g.row).log(),
    ),
    "rms_norm": Call(
        "rhd d",
        lambda g, x, w: tg.rms_norm(x, WIDTH, w, 0.1, weight_offset=1.0),
        lambda g, x, w: block_oracles.rms_norm(x, [WIDTH], w, 0.1, 1.0),
    ),
    "layer_norm": Call(
        "rhd hd hd",
        lambda g, x, w, b: tg.layer_norm(x, (HEADS, WIDTH), w, b),
        lambda g, x, w, b: block_oracles.layer_norm(x, (HEADS, WIDTH), w, b),
    ),
    **{
        f"gated_{name}": Call(
            "rd rd",
            lambda g, *xs, name=name: tg.gated_activation(*xs, name),
            lambda g, *xs, name=name: block_oracles.gated_activation(*xs, name),
        )
        for name in block_oracles.ACTIVATIONS
    },
    "rotary_embedding": Call(
        "rhv r1v v",
        lambda g, *xs: tg.rotary_embedding(*xs),
        lambda g, *xs: block_oracles.rotary_embedding(*xs),
    ),
    "rotary_interleaved": Call(
        "rd h h",
        lambda g, *xs: tg.rotary_embedding(*xs, interleaved=True),
        lambda g, *xs: block_oracles.rotary_embedding(*xs, True),
    ),
    "sddmm": Call("rhd chd", lambda g, a, b: tg.sddmm(g.pattern, a, b), sddmm),
    "edge_softmax": Call(
        "eh", lambda g, x: tg.edge_softmax(g.pattern, x), lambda g, x: group_softmax(x, g.row)
    ),
    "spmm": Call("eh chd", lambda g, w, x: tg.spmm(g.pattern, w, x), spmm),
    "aggregate": Call(
        "cd e",
        lambda g, x, w: tg.aggregate(g.pattern, x, w),
        lambda g, x, w: row_sums(g, w[:, None] * x[g.col]),
    ),
    "aggregate_softmax": Call(
        "cd ed ed d",
        lambda g, x, w, edge, t: tg.aggregate(
            g.pattern, x, w, reduce="softmax", edge=edge, activation="relu", t=t / 4
        ),
        softmax_aggregate,
    ),
    "gather": Call("chd", lambda g, x: tg.gather(g.pattern, x), lambda g, x: x[g.col]),
    "segment_reduce": Call(
        "eh",
        lambda g, x: tg.segment_reduce(x, g.row, num_nodes=g.pattern.shape[0], reduce="mean"),
        lambda g, x: row_sums(g, x) / row_sums(g, torch.ones_like(x)).clamp_min(1),
    ),
    "attention": Call(
        "rhd chd chv eh",
        lambda g, q, k, v, bias: tg.sparse_attention(q, k, v, g.pattern, bias=bias),
        attention,
    ),
    "attention_options": Call("rhd c1d c1v e1 ehd ehv h", with_options, stock_with_options),
    "gat": Call(
        "rh ch chv eh",
        lambda g, a, b, v, bias: tg.gat_attention(a, b, v, g.pattern, bias=bias),
        gat,
    ),
    "gatv2": Call(
        "rhd chd hd",
        lambda g, *xs: tg.gatv2_attention(*xs, g.pattern),
        lambda g, a, b, att: spmm(g, group_softmax(gatv2_scores(g, a, b, att), g.row), b),
    ),
    "gatv2_edge": Call(
        "rhd chd hd ehd",
        lambda g, *xs: flat(
            tg.gatv2_attention(*xs[:3], g.pattern, edge=xs[3], return_weights=True)
        ),
        lambda g, a, b, *rest: with_weights(g, gatv2_scores(g, a, b, *rest), b[g.col]),
    ),
}

CLASSES = {
    "Mv": FUNCTIONS["mv"]._replace(ours=lambda g, a, x: functions.Mv.apply(a, x)),
    "Trunc": FUNCTIONS["trunc"]._replace(ours=lambda g, x: functions.Trunc.apply(3 * x) * x),
    "Softmax": FUNCTIONS["softmax"]._replace(ours=lambda g, x: functions.Softmax.apply(x, 0)),
    "LogSoftmax": FUNCTIONS["log_softmax"]._replace(
        ours=lambda g, x: functions.LogSoftmax.apply(x, -1)
    ),
    "L2Normalize": FUNCTIONS["l2_normalize"]._replace(
        ours=lambda g, x: functions.L2Normalize.apply(x, 0, 0.1)
    ),
    "CrossEntropy": Call(
        "rd",
        lambda g, x: functions.CrossEntropy.apply(x, classes_of(x)),
        lambda g, x: cross_entropy(x),
    ),
    "SegmentSoftmax": Call(
        "eh", lambda g, x: functions.SegmentSoftmax.apply(x, g.ptr), ptr_softmax
    ),
}

CALLS = FUNCTIONS | CLASSES

DROPOUT = {
    "attention": lambda g, q, k, v, bias: tg.sparse_attention(
        q, k, v, g.pattern, bias=bias, dropout_p=0.5
    ),
    "gat": lambda g, a, b, v, bias: tg.gat_attention(a, b, v, g.pattern, bias=bias, dropout_p=0.5),
    "gatv2": lambda g, *xs: tg.gatv2_attention(*xs, g.pattern, dropout_p=0.5),
}

BACKWARD_OPS = {
    "mv_grad": Call(
        "r rc c",
        lambda g, u, a, x: flat(ops.mv_grad(u, a, x)),
        lambda g, u, a, x: torch.cat([u.outer(x).flatten(), u @ a]),
    ),
    "softmax_grad": Call(
        "rd rd",
        lambda g, u, y: ops.softmax_grad(u, y),
        lambda g, u, y: y * (u - (u * y).sum(-1, True)),
    ),
    "log_softmax_grad": Call(
        "rd rd",
        lambda g, u, y: ops.log_softmax_grad(u, y, 0),
        lambda g, u, y: u - y.exp() * u.sum(0),
    ),
    "norm_grad": Call(
        "rd rd r1",
        lambda g, u, x, n: ops.norm_grad(u, x, n * n + 1),
        lambda g, u, x, n: (u - x * (x * u).sum(-1, True) / (n * n + 1) ** 2) / (n * n + 1),
    ),
    "segment_softmax_grad": Call(
        "eh eh",
        lambda g, u, y: ops.segment_softmax_grad(u, y, g.ptr),
        lambda g, u, y: y * (u - group_sum(u * y, index_of(g.ptr, y))),
    ),
}


def loss(out):
    """Its gradient differs from entry to entry; that of a sum of probabilities would vanish."""
    return (out + 1).sin().sum()


def leaves(operands):
    return tuple(x.detach().requires_grad_() for x in operands)


def step(function, g, operands):
    """The result and the gradients of its loss."""
    operands = leaves(operands)
    out = function(g, *operands)
    return out.detach(), *torch.autograd.grad(loss(out), operands)


def assert_matches(actual, expected, tolerance=1e-9, **options):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, **options)


def assert_step_is_right(function, call, g, dtype=torch.float64):
    operands = call.operands(g, dtype)
    expected = step(call.stock, g, [x.double() for x in operands])
    tolerance = 1e-9 if dtype == torch.float64 else 1e-4
    assert_matches(step(function, g, operands), [t.to(dtype) for t in expected], tolerance)


def combined(calls):
    """One call that makes all of `calls`, and joins their results."""
    counts = [len(call.shapes.split()) for call in calls]
    spans = [slice(sum(counts[:i]), sum(counts[: i + 1])) for i in range(len(counts))]

    def joined(parts):
        parts = list(zip(parts, spans, strict=True))
        return lambda g, *operands: torch.cat([f(g, *operands[s]).flatten() for f, s in parts])

    shapes, ours, stock = zip(*calls, strict=True)
    return Call(" ".join(shapes), joined(ours), joined(stock))
