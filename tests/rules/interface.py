"""The whole public interface in one table. To put a new function under every rule, list it here."""

import contextlib
from functools import partial, wraps

import calls
import pytest
import torch
from attention_formulas import (
    dot_with_every_option,
    gatv2,
    gatv2_grad,
    gatv2_operands,
    with_every_option,
)
from block_entries import block_calls
from entry import Entry, sliced
from head_entries import head_calls
from helpers import ops
from loss_entries import loss_calls
from message_entries import message_calls
from operands import FORMS, coordinates
from patterns import COO, CSR, index_tensors, stored
from plain_formulas import (
    by_group,
    by_row,
    dot_attention,
    gat_attention,
    groups_of,
    log_softmax,
    log_softmax_grad,
    norm_grad,
    normalize,
    softmax,
    softmax_grad,
    spmm,
)

import torch_gradops as tg

SPARSE = [form for form in FORMS if form != "strided"]
COO_FORMS, CSR_FORMS = ([form for form in FORMS if FORMS[form][0] == x] for x in (COO, CSR))
COMPRESSED = [form for form in SPARSE if form not in COO_FORMS]
MATRICES = ["strided", "coo", "uncoalesced", "csr"]
SPARSE_MATRICES = ["coo", "uncoalesced", "csr", "csc"]
# These must be what the forward operator gave, and are differentiated through its arguments.
ATTENTION_RESULTS = ("out", "stats")


def in_forms(forms, name, arguments, formula):
    return [Entry(name, arguments, formula, form) for form in forms]


def constructed(d, *arguments):
    *indices, entries, size = arguments[:-1] if d.layout == COO else arguments
    if d.layout == CSR:
        entries = entries.flatten(0, len(d.batch))
    where = tuple(indices[0]) if d.layout == COO else d.mask.nonzero().to(d.device).unbind(1)
    return entries.new_zeros(size).index_put(where, entries, accumulate=True)


def constructor_arguments(d):
    x = d.matrix()
    names = ["indices"] if d.layout == COO else ["crow_indices", "col_indices"]
    given = dict(zip(names, index_tensors(x), strict=True), values=stored(x), size=tuple(x.shape))
    given = {name: t.clone() if torch.is_tensor(t) else t for name, t in given.items()}
    return {**given, "is_coalesced": x.is_coalesced()} if d.layout == COO else given


def stored_values(d, x):
    like = d.matrix()
    return x[coordinates(like)].view(*d.batch * (d.layout != COO), -1, *d.dense)


def backward_of(forward, **options):
    """The arguments of a softmax's backward operator."""
    return lambda d: dict(
        grad=d.matrix(), out=d.matrix(lambda t: forward(t, d.dim)), dim=d.dim, **options
    )


def segments(name, formula, **options):
    def arguments(d, grouping):
        groups = {"index": None, "ptr": None, "num_nodes": None} | grouping(d)
        return {"src": d("eh"), **groups, "dim": 0, **options}

    groupings = {
        "ptr": lambda d: {"ptr": d.ptr},
        "index": lambda d: {"index": d.row},
        "num_nodes": lambda d: {"index": d.row, "num_nodes": d.extents["r"]},
    }
    return [
        Entry(name, partial(arguments, grouping=grouping), formula, variant=variant)
        for variant, grouping in groupings.items()
    ]


def attentions(name, draw_scores, factor, formula):
    """The function and its two operators."""

    def operands(d):
        return {**draw_scores(d), "v": d("chd", lambda t: t + 10 * (d.mean - 1)), "bias": d("eh")}

    def forward(d):
        options = {"pattern": d.pattern.tensors, factor: 0.3, "dropout_p": 0.0, "seed": None}
        return operands(d) | options

    def backward(d):
        given = list(forward(d).items())
        saved = zip(ATTENTION_RESULTS, getattr(ops, name)(**dict(given)), strict=True)
        return dict([("grad", d("rhd")), *given[:4], *saved, *given[4:]])

    def gradients(d, grad, *rest):
        return torch.func.vjp(lambda *x: formula(d, *x, rest[7]), *rest[:4])[1](grad)

    def whole(d, *given):
        return formula(d, *given[:4], given[5])

    def of_function(d):
        return operands(d) | {
            "pattern": d.pattern,
            factor: 0.3,
            "dropout_p": 0.0,
            "return_weights": False,
        }

    return [
        Entry(name, of_function, whole),
        Entry(f"ops.{name}", forward, whole),
        Entry(f"ops.{name}_grad", backward, gradients),
    ]


def gatv2_entries():
    def options(pattern):
        return {"pattern": pattern, "negative_slope": 0.3, "dropout_p": 0.0}

    def of_function(d):
        return gatv2_operands(d) | options(d.pattern) | {"return_weights": True}

    def of_operators(d):
        return gatv2_operands(d) | options(d.pattern.tensors) | {"seed": None}

    return [
        Entry("gatv2_attention", of_function, gatv2, variant="edge"),
        Entry("gatv2_attention", lambda d: of_function(d) | {"edge": None}, gatv2),
        Entry("ops.gatv2_attention", lambda d: of_operators(d) | {"return_weights": True}, gatv2),
        Entry(
            "ops.gatv2_attention_grad",
            lambda d: {"grad": d("rhd"), **of_operators(d), "weights_grad": d("eh")},
            gatv2_grad,
        ),
    ]


def product(matrix, operand, dims="c"):
    return lambda d: {matrix: d.matrix(), operand: d(dims)}


def alone(name):
    return lambda d: {name: d.matrix()}


def l2_normalize(d, x, dim, eps):
    return calls.l2_normalize(x, dim, eps)


SOFTMAX_OPTIONS = {"dtype": None, "safe": False}
CALLS = [
    *in_forms(FORMS, "softmax", sliced("input", **SOFTMAX_OPTIONS), softmax),
    *in_forms(FORMS, "log_softmax", sliced("input", **SOFTMAX_OPTIONS), log_softmax),
    *[
        Entry("softmax", lambda d: {"input": d.matrix(), "dim": 0}, softmax, form, "first_dim")
        for form in ("strided", "coo", "csr", "batched_csr")
    ],
    *[
        Entry("softmax", lambda d: {"input": d.matrix(), "dim": -1}, softmax, form, "dense_dim")
        for form in ("hybrid_coo", "hybrid_csr")
    ],
    *segments("segment_softmax", by_group, safe=False),
    *segments("segment_log_softmax", lambda *given: by_group(*given).log(), safe=False),
    Entry("normalize", lambda d: dict(input=d.matrix(), p=2.0, dim=1, eps=1e-3), normalize),
    Entry("l2_normalize", sliced("input", eps=0.1), l2_normalize),
    *in_forms(MATRICES, "mv", product("input", "vec"), lambda d, a, x: a @ x),
    *in_forms(SPARSE_MATRICES, "mm", product("input", "other", "cd"), lambda d, a, x: a @ x),
    *in_forms(["strided", "coo", "csr"], "trunc", alone("input"), lambda d, x: x.trunc()),
    *in_forms(SPARSE, "values", alone("input"), stored_values),
    *in_forms(COO_FORMS, "sparse_coo_tensor", constructor_arguments, constructed),
    *in_forms(CSR_FORMS, "sparse_csr_tensor", constructor_arguments, constructed),
    Entry(
        "sddmm",
        lambda d: dict(pattern=d.pattern, a=d("rhd"), b=d("chd")),
        lambda d, _, a, b: calls.sddmm(d.graph, a, b),
    ),
    Entry(
        "edge_softmax",
        lambda d: dict(pattern=d.pattern, scores=d("eh"), safe=False),
        lambda d, _, scores, safe: by_row(d, scores),
    ),
    Entry(
        "spmm",
        lambda d: dict(pattern=d.pattern, weights=d("eh"), x=d("chd")),
        lambda d, _, weights, x: spmm(d, weights, x),
    ),
    *attentions(
        "sparse_attention",
        lambda d: dict(q=d("rhd", lambda t: t / d.mean), k=d("chd")),
        "scale",
        dot_attention,
    ),
    *attentions(
        "gat_attention",
        lambda d: dict(row_score=d("rh"), col_score=d("ch", lambda t: t - 3 * d.mean + 1)),
        "negative_slope",
        gat_attention,
    ),
    Entry("sparse_attention", with_every_option, dot_with_every_option, variant="options"),
    *gatv2_entries(),
    Entry(
        "spmm",
        lambda d: dict(pattern=d.pattern, weights=d("e"), x=d("cd")),
        lambda d, _, weights, x: spmm(d, weights, x),
        variant="no_heads",
    ),
    *in_forms(MATRICES, "functions.Mv", product("mat", "vec"), lambda d, a, x: a @ x),
    *in_forms(["strided", "coo", "csr"], "functions.Trunc", alone("x"), lambda d, x: x.trunc()),
    Entry("functions.Softmax", sliced("x"), softmax),
    *in_forms(FORMS, "functions.LogSoftmax", sliced("x"), log_softmax),
    *in_forms(SPARSE, "functions.SparseSoftmax", sliced("x"), softmax),
    Entry("functions.L2Normalize", sliced("x", eps=0.1), l2_normalize),
    Entry(
        "functions.SegmentSoftmax",
        lambda d: dict(src=d("eh"), ptr=d.ptr),
        lambda d, src, ptr: by_group(d, src, None, ptr),
    ),
    Entry("ops.softmax_grad", backward_of(torch.softmax, dtype=None), softmax_grad),
    *in_forms(COO_FORMS, "ops.softmax_coo_grad", backward_of(torch.softmax), softmax_grad),
    *in_forms(COMPRESSED, "ops.softmax_csr_grad", backward_of(torch.softmax), softmax_grad),
    *in_forms(FORMS, "ops.log_softmax_grad", backward_of(torch.log_softmax), log_softmax_grad),
    Entry(
        "ops.segment_softmax_grad",
        lambda d: dict(grad=d("eh"), out=d("eh", lambda t: t.softmax(0)), ptr=d.ptr),
        lambda d, grad, out, ptr: out * (grad - groups_of(ptr).sum(grad * out)),
    ),
    Entry(
        "ops.norm_grad",
        lambda d: dict(
            grad=d("rc"), x=d("rc"), norm=d("r1", lambda t: t * t + 9), dim=1, min_norm=0.1
        ),
        norm_grad,
    ),
    *in_forms(
        [*MATRICES, "csc"],
        "ops.mv_grad",
        lambda d: dict(grad=d("r"), mat=d.matrix(), vec=d("c")),
        lambda d, grad, mat, vec: (grad.outer(vec) * d.stored, grad @ mat),
    ),
    *in_forms(
        SPARSE_MATRICES,
        "ops.mm_grad",
        lambda d: dict(grad=d("rd"), mat=d.matrix(), other=d("cd")),
        lambda d, grad, mat, other: (grad @ other.T * d.stored, mat.T @ grad),
    ),
    *in_forms(["strided", "coo", "csr"], "ops.trunc_grad", alone("grad"), lambda d, x: 0 * x),
    Entry("torch.softmax", sliced("input"), softmax),
    Entry("torch.log_softmax", sliced("input"), log_softmax),
    *in_forms(["coo", "uncoalesced", "csr"], "torch.sparse.softmax", sliced("input"), softmax),
    *in_forms(
        ["coo", "hybrid_csr", "csc"], "torch.sparse.log_softmax", sliced("input"), log_softmax
    ),
    *in_forms(
        SPARSE_MATRICES, "torch.sparse.mm", product("sparse", "dense", "cd"), lambda d, a, x: a @ x
    ),
    Entry(
        "torch.nn.functional.normalize",
        lambda d: dict(input=d.matrix(), p=2.0, dim=1, eps=1e-3),
        normalize,
    ),
    *segments("torch_geometric.utils.softmax", by_group),
    *loss_calls(),
    *head_calls(),
    *message_calls(),
    *block_calls(),
]


def builder(name, arguments, form="strided"):
    return Entry(f"Pattern.from_{name}", lambda d: arguments(d) | {"check": True}, None, form)


def method(name, **arguments):
    return Entry(f"Pattern.{name}", lambda d: {"self": d.pattern, **arguments}, None)


PATTERN_BUILDERS = [
    builder("coo", lambda d: dict(row=d.row, col=d.col, shape=d.shape)),
    builder("csr", lambda d: dict(crow=d.ptr, col=d.col, shape=d.shape)),
    *[builder("tensor", alone("sparse"), form) for form in ("coo", "csr", "csc")],
    builder(
        "edge_index",
        lambda d: dict(edge_index=torch.stack([d.col, d.row]), num_nodes=d.shape[::-1]),
    ),
]
PATTERN_METHODS = [
    *PATTERN_BUILDERS,
    method("to", device=torch.device("cpu"), non_blocking=False, dtype=None, copy=True),
    method("cuda", device=None, non_blocking=False),
    *map(method, ("cpu", "pin_memory", "indices", "t")),
]
TABLE = CALLS + PATTERN_METHODS


def over(entries, where=lambda entry: True):
    """Runs a test for each `entry`, under `patch()` if the entry is a stock function."""
    chosen = [entry for entry in entries if where(entry)]

    def decorate(test):
        @wraps(test)
        def run(**fixtures):
            with tg.patch() if fixtures["entry"].is_patched else contextlib.nullcontext():
                test(**fixtures)

        return pytest.mark.parametrize("entry", chosen, ids=[e.id for e in chosen])(run)

    return decorate
