"""Every score of attention with its options: operands by name, and a float64 reference."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from helpers import ops, randn
from oracles import Expected, Groups, assert_close

import torch_gradops as tg

# Where each function keeps the operands that the scores have in common.
ROLES = {
    "sparse_attention": {"q": "row", "k": "col", "v": "value"},
    "gat_attention": {"row_score": "row", "col_score": "col", "v": "value"},
    "gatv2_attention": {"row_x": "row", "col_x": "col", "edge": "edge_key"},
}


def off_the_kink(t, shift=0.0):
    """Sums of these, with one shift of 1/32, are exact and never 0."""
    return (16 * t).round().clamp(-100, 100) / 16 + shift


class Form(NamedTuple):
    """A function, and the optional operands that it is given."""

    name: str
    edges: tuple[str, ...] = ()
    bias: str = ""  # its dims
    scale: str | None = None
    wide: bool = False  # the bias and the scale are in at least float32
    grouped: bool = False

    def operands(self, graph, heads, width, value_width=None, dtype=torch.float32, batch=()):
        """None is centred on zero. A grouped form has 2, 3 or 4 heads to a group if it can."""
        group = next((g for g in (4, 3, 2) if heads % g == 0), 1) if self.grouped else 1
        extents = dict(r=graph.shape[0], c=graph.shape[1], e=graph.nnz, h=heads, d=width)
        extents |= {"g": heads // group, "v": width if value_width is None else value_width, "1": 1}
        wide = torch.promote_types(dtype, torch.float32) if self.wide else dtype
        unit = max(width, 1) ** -0.5

        def draw(dims, mean, dtype=dtype, batch=batch):
            return randn((*batch, *(extents[d] for d in dims)), graph.device, dtype, mean)

        if self.name == "sparse_attention":
            given = {"q": draw("rhd", 0.5), "k": draw("cgd", 1), "v": draw("cgv", 3)}
        elif self.name == "gat_attention":
            given = {"row_score": off_the_kink(draw("rh", 1)), "v": draw("chv", 3)}
            given["col_score"] = off_the_kink(draw("ch", -2), 1 / 32)
        else:
            given = {"row_x": off_the_kink(draw("rhd", -2)), "att": draw("hd", 0.3) * unit}
            given["col_x"] = off_the_kink(draw("chd", 2), 1 / 32)
        for name in self.edges:
            given[name] = off_the_kink(draw("ehv" if name == "edge_value" else "ehd", 0.5))
        if self.bias:
            given["bias"] = off_the_kink(draw(self.bias, 1, wide, batch * (self.bias != "e")))
        if self.scale is not None:
            given["scale"] = (draw(self.scale, 4, wide, ()) / 4) * unit
        return given

    def on(self, graph, **options):
        function = getattr(tg, self.name)
        return lambda given: function(**given, pattern=graph.pattern, **options)

    def by_entry(self, graph, given, negative_slope=0.2, scale=None):
        """Each entry's score, and what its weight multiplies."""
        x = {ROLES[self.name].get(name, name): t for name, t in given.items()}
        heads = x["row"].shape[1]
        row, bias = x["row"][graph.row], x.get("bias", 0)
        col, value = (
            t.repeat_interleave(heads // max(t.shape[1], 1), 1)[graph.col]
            for t in (x["col"], x.get("value", x["col"]))
        )
        col = col + x.get("edge_key", 0)
        bias = bias[:, None] if self.bias == "e" else bias
        if self.name == "sparse_attention":
            scale = max(row.shape[-1], 1) ** -0.5 if scale is None else scale
            scores = x.get("scale", scale) * (row * col).sum(-1) + bias
        elif self.name == "gat_attention":
            scores = F.leaky_relu(row + col + bias, negative_slope)
        else:
            scores = (x["att"] * F.leaky_relu(row + col, negative_slope)).sum(-1)
        return scores, value + x.get("edge_value", 0)

    def reference(self, graph, given, keep=1, **options):
        """The result and the weights. `keep` is dropout's factor."""
        scores, values = self.by_entry(graph, given, **options)
        rows = Groups(graph.row)
        e = (scores - rows.max(scores.detach()).nan_to_num(neginf=0)).exp()
        total = rows.sum(e)
        weights = e / total.where(total > 0, 1)
        return graph.sum_rows((weights * keep)[..., None] * values), weights


FORMS = {
    "dot": Form("sparse_attention"),
    "dot_key": Form("sparse_attention", ("edge_key",), "e1", "h"),
    "dot_value": Form("sparse_attention", ("edge_value",), "eh", wide=True),
    "dot_grouped": Form("sparse_attention", (), "e", "", grouped=True),
    "dot_all": Form("sparse_attention", ("edge_key", "edge_value"), "eh", "h", True, True),
    "gat": Form("gat_attention", (), "e", wide=True),
    "gatv2": Form("gatv2_attention"),
    "gatv2_edge": Form("gatv2_attention", ("edge",)),
}


def forms(*names):
    names = names or tuple(FORMS)
    return pytest.mark.parametrize("form", [FORMS[name] for name in names], ids=names)


# With and without edge operands, which the GPU has separate kernels for.
main_forms = forms("dot_grouped", "dot_all", "gat", "gatv2", "gatv2_edge")


def leaves_of(given, convert=lambda t: t):
    return {name: convert(t.detach()).requires_grad_() for name, t in given.items()}


def gradients_of(results, grads, leaves, **options):
    """By name. A result whose upstream gradient is None takes no part."""
    used = [pair for pair in zip(results, grads, strict=False) if pair[1] is not None]
    outputs, upstream = zip(*used, strict=True)
    inputs = list(leaves.values())
    found = torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True, **options)
    return dict(zip(leaves, found, strict=True))


def expected(form, graph, given, grads, keep=1, **options):
    """The result, the weights and each gradient, beside the size of what each one adds up."""
    leaves = leaves_of(given, torch.Tensor.double)
    grads = [t if t is None else t.double() for t in grads]
    out, weights = form.reference(graph, leaves, keep, **options)
    right = {"out": out, "weights": weights, **gradients_of((out, weights), grads, leaves)}

    sizes = leaves_of(leaves, lambda t: t.nan_to_num(neginf=0).abs() + 1e-3)
    scores, values = form.by_entry(graph, sizes, **{n: abs(x) for n, x in options.items()})
    weights = weights.detach()
    sums = graph.sum_rows((weights * keep)[..., None] * values)
    of_out, of_weights = (
        torch.zeros_like(result) if t is None else t.abs()
        for t, result in zip(grads, (out, weights), strict=True)
    )
    changes = weights * (keep * (of_out[graph.row] * values.detach()).sum(-1) + of_weights)
    changes = changes + weights * Groups(graph.row).sum(changes)
    terms = {"out": sums, "weights": weights}
    terms |= gradients_of((sums, scores), (of_out, changes), sizes)
    return {n: Expected(t.detach(), t.detach().abs(), terms[n].detach()) for n, t in right.items()}


def run(form, graph, given, uses=("out", "weights"), arrange=None, create_graph=False, **options):
    """The results and gradients by name, and the upstream gradients of the results in `uses`."""
    leaves = leaves_of(given)
    results = form.on(graph, return_weights="weights" in uses, **options)(leaves)
    results = results if "weights" in uses else (results,)
    named = dict(zip(("out", "weights"), results, strict=False))
    grads = [
        randn(named[n].shape, graph.device, named[n].dtype, mean=1.0) if n in uses else None
        for n in ("out", "weights")
    ]
    grads = [t if t is None or arrange is None else arrange(t) for t in grads]
    return named | gradients_of(results, grads, leaves, create_graph=create_graph), grads


def check(form, graph, given, uses=("out", "weights"), keep=1, **options):
    actual, grads = run(form, graph, given, uses, **options)
    constants = {n: options[n] for n in ("negative_slope", "scale") if n in options}
    right = expected(form, graph, given, grads, keep, **constants)
    label = {name: (tuple(t.shape), t.stride()) for name, t in given.items()}
    for name, tensor in actual.items():
        assert tensor.dtype == given.get(name, next(iter(given.values()))).dtype, name
        assert_close(tensor, right[name], f"{name} of {uses} from {label}")
    return actual


def check_with_dropout(form, graph, given, uses=("out", "weights"), p=0.4, **options):
    """The reference gets the mask of the seed that the call is about to draw."""
    first = next(iter(given.values()))
    torch.manual_seed(5)
    seed = torch.randint(1 << 62, (), device=graph.device)
    keep, rounded = (
        ops._dropout_factors(seed, graph.pattern.tensors, graph.shape[1], first.shape[1], p, dtype)
        for dtype in (torch.float64, first.dtype)
    )
    assert torch.equal(rounded, keep.to(first.dtype))
    torch.manual_seed(5)
    check(form, graph, given, uses, keep, dropout_p=p, **options)
