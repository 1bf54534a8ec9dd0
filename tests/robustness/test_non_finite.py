"""NaN and infinities spread as in stock's formulas, and change no bit anywhere else."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import workloads
from attention_oracles import DOT, attentions, gradients, lines, sides
from calls import l2_normalize
from helpers import (
    LOG_SOFTMAX,
    kinds,
    ops,
    randn,
    transposed,
    unchanged,
    upstream,
    with_every_segment_kernel,
)
from oracles import Groups
from patterns import COO, CSC, CSR, random_mask, segments, stored, to_sparse, with_values
from sparse_checks import grad_op

import torch_gradops as tg

# Places in a line on both sides of where a vector, a warp or a tile ends.
EDGES = [4096, -1, 0, 3, 4, 7, 8, 15, 16, 31, 32, 127, 128, 255, 256, 1023, 1024, 4095]
LENGTHS = [3, 1, 0, 2, 127, 128, 129, 5, 0, 300, 1, 33, 257, 4, 8, 16, 9, 0]
# bfloat16 has wider vectors than float32 but the same range, so that no weight rounds to 0.
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def arguments_of(builder):
    """The workloads that one builder makes, which are one for each of its kernel strategies."""
    return {name: made for name, made in workloads.WORKLOADS.items() if made.func is builder}


DENSE, MV, SEGMENT = map(arguments_of, (workloads.dense, workloads.mv, workloads.segment))


def line_spots(line):
    """Two masks over entries with these line numbers. Both spare most lines.

    The first has both ends of some lines, and the second one entry each, at the next of `EDGES`.
    """
    _, rank, lengths = line.unique(return_inverse=True, return_counts=True)
    place = torch.empty_like(rank)
    place[rank.argsort(stable=True)] = torch.arange(len(rank), device=rank.device)
    place -= (lengths.cumsum(0) - lengths)[rank]
    chosen, length = rank % 3 == lengths.argmax() % 3, lengths[rank]
    edge = torch.tensor(EDGES, device=line.device)[rank // 3 % len(EDGES)] % length
    return [chosen & ((place == 0) | (place == length - 1)), chosen & (place == edge)]


def slice_spots(shape, dim, device):
    kept = [1 if d == dim else n for d, n in enumerate(shape)]
    line = torch.arange(math.prod(kept), device=device).view(kept).expand(shape)
    return [mask.view(shape) for mask in line_spots(line.flatten())]


def in_one_head(masks, heads):
    """The last head, then the first: their neighbours in memory belong to other entries."""
    head = torch.arange(heads, device=masks[0].device)
    return [masks[0][:, None] & (head == heads - 1), masks[1][:, None] & (head == 0)]


def assert_none(wrong, actual, expected, label):
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{label}: {int(wrong.sum())} of {tuple(wrong.shape)}; the first, at {at}, is "
            f"{actual[at].item()} instead of {expected[at].item()}"
        )


def check(ours, stock, inputs, spots, inf_for_nan=()):
    """Poisons one input at a time, at each of its masks in `spots`.

    Stock's results for NaN show what depends on the poisoned elements. For the (input, result)
    pairs in `inf_for_nan`, an infinity may stand for NaN.
    """
    clean = ours(*inputs)
    doubles = [t.double() for t in inputs]
    tolerance = 1e-3 if inputs[0].dtype == torch.float32 else 0.1
    bits = torch.int32 if inputs[0].dtype == torch.float32 else torch.int16
    for i, mask in [(i, mask) for i, masks in enumerate(spots) for mask in masks]:
        for poison in (math.nan, math.inf, -math.inf):
            # Unlike masked_fill, clone keeps the strides, and with them the kernel.
            results, references = (
                run(*given[:i], given[i].clone().masked_fill_(mask, poison), *given[i + 1 :])
                for run, given in ((ours, inputs), (stock, doubles))
            )
            if math.isnan(poison):
                spared = [~t.isnan() for t in references]
                assert any(t.any() for t in spared) and not all(t.all() for t in spared)
            for j, (actual, expected) in enumerate(zip(results, references, strict=True)):
                label = f"result {j} with {poison} in input {i}"
                leaked = (actual.view(bits) != clean[j].view(bits)) & spared[j]
                assert_none(leaked, actual, clean[j], f"{label} left the clean run")
                got, expected = actual.float(), expected.float()
                if (i, j) in inf_for_nan:
                    got = got.masked_fill(got.isinf() & expected.isnan(), math.nan)
                scale = float(expected.nan_to_num(0, 0, 0).abs().max())
                close = got.isclose(expected, 0, tolerance * scale, equal_nan=True)
                assert_none(~close, got, expected, f"{label} differs from stock")


def both_ways(function):
    return lambda *tensors: gradients(function, tensors[:-1], tensors[-1])


class GroupSoftmax(torch.autograd.Function):
    """Stock's formulas for a dense row, within groups. `safe` makes a row of -inf give 0."""

    @staticmethod
    def forward(ctx, x, rows, log=False, safe=False):
        top = rows.max(x)
        shifted = x - top
        total = rows.sum(shifted.exp())
        out = shifted - total.log() if log else shifted.exp() / total
        if safe:
            out = out.masked_fill(rows.sum((x != -math.inf).double()) == 0, 0)
        ctx.rows, ctx.log = rows, log
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        (out,), total = ctx.saved_tensors, ctx.rows.sum
        result = grad - out.exp() * total(grad) if ctx.log else out * (grad - total(grad * out))
        return result, None, None, None


def group_softmax(index, kind=None, safe=False):
    rows = Groups(index)
    return lambda x: GroupSoftmax.apply(x, rows, kind is LOG_SOFTMAX, safe)


SLICE_FUNCTIONS = {
    "softmax": (tg.softmax, torch.softmax),
    "log_softmax": (tg.log_softmax, torch.log_softmax),
    "normalize": (tg.normalize, F.normalize),
    "l2_normalize": (tg.l2_normalize, partial(l2_normalize, eps=1e-10)),
}


def check_slices(function, shape, device, dtype, thorough):
    x = randn(shape, device, dtype)
    x = x.where(x != 0, 1)  # 0 * inf would hide the sign of an infinity
    ends, edges = slice_spots(shape, 1, device)
    spots = [[ends, edges]] * 2 if thorough else [[ends], [edges]]
    ours, stock = (both_ways(partial(f, dim=1)) for f in SLICE_FUNCTIONS[function])
    check(ours, stock, [x, upstream(x)], spots)


@pytest.mark.parametrize("function", SLICE_FUNCTIONS)
@pytest.mark.parametrize("name", DENSE)
def test_dense_strategies(device, name, function):
    shape = DENSE[name].args[0]
    if device.type == "cpu":
        # The CPU has no further strategy for longer slices.
        shape = (min(shape[0], 1001), min(shape[1], 70_001), *shape[2:])
    if math.prod(shape) == shape[1]:
        shape = (2, *shape[1:])  # a slice to leak into
    check_slices(function, shape, device, torch.float32, thorough=device.type == "cuda")


@dtypes
@pytest.mark.parametrize("function", SLICE_FUNCTIONS)
def test_slices_that_share_a_vector(device, dtype, function):
    for shape in [(70, 2), (70, 7), (57, 33), (57, 257), (5, 9, 3), (4, 33, 19)]:
        check_slices(function, shape, device, dtype, thorough=True)


@pytest.mark.parametrize("name", MV)
def test_mv_grad(device, name):
    (shape,) = MV[name].args
    arrange = transposed if MV[name].keywords else unchanged
    grad, mat, vec = (randn(s, device) for s in (shape[:1], shape, shape[1:]))
    inputs = [grad, arrange(mat), vec]
    spots = [slice_spots(t.shape, 0, device) for t in inputs]
    check(ops.mv_grad, lambda g, m, v: (g.outer(v), (m * g[:, None]).sum(0)), inputs, spots)


def check_groups(kind, lengths, heads, by, device, dtype, thorough=True):
    ptr, index = segments(lengths, device)
    grouping = {"ptr": ptr}
    if by != "ptr":
        index = index[torch.randperm(len(index), device=device)]
        grouping = {"index": index, "num_nodes": len(lengths) if by == "bounded_index" else None}
    src = randn((len(index), heads), device, dtype)
    ends, edges = in_one_head(line_spots(index), heads)
    spots = [[ends, edges]] * 2 if thorough else [[ends], [edges]]
    ours, stock = partial(kind.segment, **grouping), group_softmax(index, kind)
    check(both_ways(ours), both_ways(stock), [src, upstream(src)], spots)


@kinds
@pytest.mark.parametrize("name", SEGMENT)
@with_every_segment_kernel
def test_segment_strategies(device, kind, name):
    lengths, heads = SEGMENT[name].args
    by = "bounded_index" if SEGMENT[name].keywords else "ptr"
    check_groups(kind, lengths(), heads, by, device, torch.float32, device.type == "cuda")


@kinds
@dtypes
@pytest.mark.parametrize("by", ["ptr", "index", "bounded_index"])
@with_every_segment_kernel
def test_groups_that_share_a_vector(device, dtype, kind, by):
    for heads in (1, 3, 8):
        check_groups(kind, LENGTHS * 2, heads, by, device, dtype)


@kinds
@pytest.mark.parametrize(
    ("layout", "shape", "dense"),
    [(layout, (40, 210), ()) for layout in (COO, CSR, CSC)]
    + [(layout, (4, 9, 20), (3,)) for layout in (COO, CSR, CSC)],
    ids=str,
)
@with_every_segment_kernel
def test_sparse_softmax(device, kind, layout, shape, dense):
    mask, shape = random_mask(shape), (*shape, *dense)
    pattern = to_sparse(torch.arange(math.prod(shape), device=device).view(shape), mask, layout)
    places = stored(pattern).flatten()
    values = randn(places.shape, device)

    def ours(dim, *flat):
        x, grad = (with_values(pattern, t.view(stored(pattern).shape)) for t in flat)
        return [stored(t).flatten() for t in gradients(partial(kind.function, dim=dim), [x], grad)]

    for dim, extent in enumerate(shape):
        stride = math.prod(shape[dim + 1 :])
        line = places - places // stride % extent * stride
        stock = both_ways(group_softmax(line, kind))
        check(partial(ours, dim), stock, [values, upstream(values)], [line_spots(line)] * 2)


@kinds
@pytest.mark.parametrize("layout", [COO, CSR, CSC], ids=str)
def test_a_gradient_outside_the_pattern_is_never_read(device, kind, layout):
    mask = random_mask((40, 70))
    x, grad = to_sparse(randn(mask.shape, device), mask, layout), randn(mask.shape, device)
    op = grad_op(kind, layout)
    for dim in (0, 1):
        out = kind.function(x, dim)
        clean = stored(op(grad, out, dim))
        for poison in (math.nan, math.inf, -math.inf):
            bad = grad.masked_fill(~mask.to(device), poison)
            for given in (bad, *(to_sparse(bad, mask | True, form) for form in (COO, CSR, CSC))):
                workloads.assert_same_bits([stored(op(given, out, dim))], [clean])


@dtypes
@pytest.mark.parametrize("layout", [COO, CSR], ids=str)
def test_sparse_mv(device, dtype, layout):
    mask = torch.rand(150, 300) < 0.03
    mask[7] = mask[:, 128] = True
    mask[8] = mask[:, 0] = False
    row, col = mask.nonzero().T.to(device)
    mat = to_sparse(randn(mask.shape, device, dtype), mask, layout)
    grad, vec = (randn(n, device, dtype) for n in mask.shape)

    def ours(values, vec, grad):
        out, grad_mat, grad_vec = gradients(tg.mv, [with_values(mat, values), vec], grad)
        return out, stored(grad_mat), grad_vec

    def stock(values, vec):
        return vec.new_zeros(len(mask)).index_add(0, row, values * vec[col])

    spots = [line_spots(row), *(line_spots(torch.zeros_like(t).long()) for t in (vec, grad))]
    # The vector's first element alone meets no entry.
    spots[1][1] = torch.arange(len(vec), device=device) == 128
    check(ours, both_ways(stock), [stored(mat), vec, grad], spots)


BATCHES, HEADS = 2, 3


def graph_of(side, device):
    """Lines on both sides of a piece's length. Unless they are sorted, entries are permuted."""
    return lines(LENGTHS, side, device, shuffle=side == "columns")


def pattern_spots(graph, t, by):
    """Masks over `[batch, index, head, ...]`, each within one batch and one head."""
    if by == "entry":
        indices = line_spots(graph.row)
    else:
        line = graph.row if by == "row" else graph.col
        each, lengths = torch.arange(t.shape[1], device=t.device), line.bincount()
        indices = [each == lengths.argmax(), (each % 4 == 1) | (each == len(each) - 1)]
    masks = [torch.zeros_like(t, dtype=torch.bool) for _ in indices]
    for mask, index, end in zip(masks, indices, (-1, 0), strict=True):
        mask[(-1 - end, slice(None), end, end)[: t.dim()]] = index
    return masks


def check_pattern(graph, ours, stock, inputs, indexed_by, **options):
    """`stock` gets its batch dim second, where it acts as more heads."""

    def batched(*operands):
        return stock(*(t.movedim(0, 1) for t in operands)).movedim(1, 0)

    spots = [pattern_spots(graph, *pair) for pair in zip(inputs, indexed_by.split(), strict=True)]
    check(both_ways(ours), both_ways(batched), inputs, spots, **options)


def spmm(graph, weights, x):
    return graph.sum_rows(weights[..., None] * x[graph.col])


@sides
@dtypes
@pytest.mark.parametrize("width", [1, 7, 16])
def test_sddmm_and_spmm(device, dtype, side, width):
    graph = graph_of(side, device)
    a, b, _, w = DOT.operands(graph, HEADS, width, 0, dtype, (BATCHES,))

    def sddmm(a, b):
        return (a[graph.row] * b[graph.col]).sum(-1)

    check_pattern(graph, partial(tg.sddmm, graph.pattern), sddmm, [a, b, w], "row col entry")
    ours = partial(tg.spmm, graph.pattern)
    check_pattern(graph, ours, partial(spmm, graph), [w, b, a], "entry col row")


@sides
@dtypes
@with_every_segment_kernel
def test_edge_softmax(device, dtype, side):
    graph = graph_of(side, device)
    scores = randn((BATCHES, graph.nnz, HEADS), device, dtype)
    ours, stock = partial(tg.edge_softmax, graph.pattern), group_softmax(graph.row)
    check_pattern(graph, ours, stock, [scores, upstream(scores)], "entry entry")


def check_attention(kind, graph, width, value_width, dtype):
    operands = kind.operands(graph, HEADS, width, value_width, dtype, (BATCHES,))
    softmax = group_softmax(graph.row, safe=True)

    def stock(a, b, v, bias):
        return spmm(graph, softmax(kind.scores(a[graph.row], b[graph.col], bias)), v)

    inputs = [*operands, kind.upstream(graph, operands[2])]
    # As in stock's fused attention, the row's mean is subtracted from sums over entries. For an
    # infinite grad or value that can be one infinity, where each entry alone would give NaN.
    loose = [(2, 1), (4, 1), (4, 2), (4, 4)]
    check_pattern(graph, kind.on(graph), stock, inputs, "row col col entry row", inf_for_nan=loose)


@attentions
@sides
@pytest.mark.parametrize(
    ("width", "dtype"), [(7, torch.float32), (8, torch.float32), (8, torch.bfloat16)], ids=str
)
def test_fused_attention(device, kind, side, width, dtype):
    check_attention(kind, graph_of(side, device), width, width, dtype)


@attentions
def test_attention_too_wide_to_fuse(device, kind):
    check_attention(kind, lines([3, 1, 0, 130, 2, 5], "rows", device), 4, 260, torch.float32)
