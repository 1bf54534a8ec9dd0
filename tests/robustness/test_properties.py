"""Every public operator and function against float64, on problems that Hypothesis draws.

GRADOPS_PROPERTY_SCALE multiplies the most elements in a problem, and its root the number of
examples. At 50, slices and groups grow long enough for every CUDA strategy.
"""

import math
from functools import partial

import attention_oracles
import oracles
import pytest
import torch
from attention_oracles import DOT, GAT, gradients
from draws import INTEGERS, SCALE, Draw
from helpers import KINDS, LOG_SOFTMAX, SOFTMAX, check_mv_grad, forward_backward, ops, randn
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st
from oracles import Along, Expected, Groups, assert_close
from patterns import (
    COO,
    CSC,
    CSR,
    SPARSE_LAYOUTS,
    assert_owns_equal_indices,
    assert_same_pattern,
    index_tensors,
    rebuild,
    segments,
    stored,
    with_values,
)
from sparse_checks import grad_op

import torch_gradops as tg
from torch_gradops import functions

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
COMPLEX = (torch.complex64, torch.complex128)
SETTINGS = settings(
    max_examples=round(30 * math.sqrt(SCALE)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    report_multiple_bugs=False,
    # Shrinking a large problem takes minutes.
    phases=[Phase.generate, Phase.shrink] if SCALE <= 1 else [Phase.generate],
)


def allow_for_the_oracle(expected, dtype, entries):
    """The oracles add a group's entries one by one, so their own error grows with its length."""
    factor = max(1, entries / 5000) if dtype == torch.float64 else 1
    return Expected(expected.value, expected.size, expected.terms * factor)


def check(actual, like, oracle):
    """The oracles can't reduce an empty tensor, so they are only called for others."""
    assert (actual.shape, actual.dtype, actual.device) == (like.shape, like.dtype, like.device)
    if like.numel():
        assert_close(actual, allow_for_the_oracle(oracle(), like.dtype, max((1, *like.shape))))


def assume_in_range(dtype, expected):
    """A long sum of one sign overflows float16, and rightly."""
    if dtype == torch.float16:
        assume(all(bool((e.value.abs() < 60_000).all()) for e in expected))


def dense_problem(draw):
    shape = draw.shape(draw.one_of("rank", 2, 3, 2, 3, 1, 4, 5, 0))
    x = draw.tensor(shape, draw.one_of("dtype", *FLOATS))
    return x, draw.grad(x), draw.dim(x.dim())


def dense_softmax(kind, draw):
    x, grad, dim = dense_problem(draw)
    apply = (functions.Softmax if kind is SOFTMAX else functions.LogSoftmax).apply
    function = apply if draw.flag("class") else partial(kind.function, safe=draw.flag("safe"))
    out, result = forward_backward(lambda t: function(t, dim), x, grad)
    check(out, x, lambda: kind.oracle(x, Along(dim)))
    check(result, x, lambda: kind.grad_oracle(grad, out, Along(dim)))


def dense_softmax_grad(kind, draw):
    x, grad, dim = dense_problem(draw)
    stock = torch.softmax if kind is SOFTMAX else torch.log_softmax
    out = draw.arrange(stock(x.double(), dim).to(x.dtype))
    check(kind.grad_op(grad, out, dim), x, lambda: kind.grad_oracle(grad, out, Along(dim)))


def norm_problem(draw):
    x, grad, dim = dense_problem(draw)
    # The gradient at a norm near 0 overflows float16.
    return draw.arrange(x.where(x.abs() > 0.01, 0.5)), grad, dim, Along(dim)


def normalize(draw):
    x, grad, dim, rows = norm_problem(draw)
    eps = draw.one_of("eps", 1e-12, 1e-3, 2.0**15)  # below or above every norm
    out, result = forward_backward(lambda t: tg.normalize(t, dim=dim, eps=eps), x, grad)
    check(out, x, lambda: oracles.normalize(x, rows, eps))
    if eps < 1:
        check(result, x, lambda: oracles.norm_grad(grad, x, oracles.norm(x, rows), rows))
    else:
        clamped = grad.double() / eps
        check(result, x, lambda: Expected(clamped, clamped.abs(), clamped.abs()))


def l2_normalize(draw):
    x, grad, dim, rows = norm_problem(draw)
    eps = draw.one_of("eps", 1e-10, 0.5)
    function = functions.L2Normalize.apply if draw.flag("class") else tg.l2_normalize
    out, result = forward_backward(lambda t: function(t, dim, eps), x, grad)
    check(out, x, lambda: oracles.l2_normalize(x, rows, eps))
    check(result, x, lambda: oracles.norm_grad(grad, x, oracles.norm(x, rows, eps), rows))


def norm_grad(draw):
    x, grad, dim, rows = norm_problem(draw)
    dtype = torch.promote_types(x.dtype, torch.float32) if draw.flag("wide norm") else x.dtype
    norm = draw.arrange(oracles.norm(x, rows, 1e-10).to(dtype), broadcast=False)
    check(ops.norm_grad(grad, x, norm, dim), x, lambda: oracles.norm_grad(grad, x, norm, rows))


def trunc(draw):
    x, grad, _ = dense_problem(draw)
    function = functions.Trunc.apply if draw.flag("class") else tg.trunc
    out, result = forward_backward(function, x, grad)
    torch.testing.assert_close(out, x.double().trunc().to(x.dtype), rtol=0, atol=0)
    grad = draw.arrange(grad.to(draw.one_of("dtype", *FLOATS, *INTEGERS)))
    for zeros, like in ((result, x), (ops.trunc_grad(grad), grad)):
        torch.testing.assert_close(zeros, torch.zeros_like(like), rtol=0, atol=0)


def mv_problem(draw):
    shape, dtype = draw.shape(2), draw.one_of("dtype", *FLOATS, *COMPLEX)
    operands = [draw.tensor(s, dtype) for s in (shape[:1], shape, shape[1:])]
    assume_in_range(dtype, oracles.mv_grad(*operands))
    return [t.conj() if t.is_complex() and draw.flag("conj") else t for t in operands]


def mv_grad(draw):
    mask = draw.one_of("mask", (True, True), (True, False), (False, True))
    check_mv_grad(*mv_problem(draw), masks=[mask])


def mv(draw):
    grad, mat, vec = mv_problem(draw)
    function = functions.Mv.apply if draw.flag("class") else tg.mv
    out, *results = gradients(function, [mat, vec], grad)
    # The forward is stock's, except on rows so long that stock's sum would lose small terms.
    if not torch.equal(out, torch.mv(mat, vec)):
        assert_close(out, oracles.mv_grad(vec, mat.mH, grad)[1])
    for actual, expected in zip(results, oracles.mv_grad(grad, mat, vec), strict=True):
        assert_close(actual, expected)


def sparse_mv(layout, draw):
    shape, dtype = draw.shape(2), draw.one_of("dtype", *FLOATS, *COMPLEX)
    mat, places = draw.sparse(draw.mask(shape, layout), shape, layout, dtype)
    grad, vec = draw.tensor(shape[:1], dtype), draw.tensor(shape[1:], dtype)
    dense = vec.new_zeros(math.prod(shape)).index_put((places,), stored(mat)).view(shape)
    outer, column = oracles.mv_grad(grad, dense, vec)
    _, row = oracles.mv_grad(vec, dense.mH, grad)
    assume_in_range(dtype, [row, column])
    out, *results = gradients(tg.mv, [mat, vec], grad)
    assert_close(out, row)
    for grad_mat, grad_vec in (results, ops.mv_grad(grad, mat, vec)):
        assert_same_pattern(grad_mat, mat)
        assert_close(stored(grad_mat), outer[torch.unravel_index(places, shape)])
        assert_close(grad_vec, column)


def segment_problem(draw):
    entries, *heads = draw.shape(draw.one_of("rank", 2, 1, 3))
    if draw.flag("entries are the longest dim"):
        entries, *heads = sorted([entries, *heads], reverse=True)
    groups = draw.extent(2 * entries)
    index = draw.index(entries, groups)
    ptr, _ = segments(index.bincount(minlength=groups), draw.device)
    src = randn((entries, *heads), draw.device, draw.one_of("dtype", *FLOATS))
    return src, index, draw.indices(ptr)


def segment_softmax(kind, by, draw):
    src, index, ptr = segment_problem(draw)
    grouping = {"ptr": ptr}
    if by == "index":
        if draw.flag("shuffled"):
            index = index[torch.randperm(len(index), device=draw.device)]
        num_nodes = len(ptr) - 1 if draw.flag("num_nodes") else None
        grouping = {"index": draw.indices(index), "num_nodes": num_nodes}
    dim = draw.dim(src.dim())
    src = draw.arrange(src.movedim(0, dim).contiguous())
    grad = draw.grad(src)
    function = partial(kind.segment, **grouping, dim=dim, safe=draw.flag("safe"))
    results = forward_backward(function, src, grad)
    src, grad, out, result = (t.movedim(dim, 0) for t in (src, grad, *results))
    rows = Groups(index)
    check(out, src, lambda: kind.oracle(src, rows))
    check(result, src, lambda: kind.grad_oracle(grad, out, rows))


def segment_softmax_grad(draw):
    src, index, ptr = segment_problem(draw)
    grad, rows = draw.grad(src), Groups(index)
    out, result = forward_backward(lambda t: functions.SegmentSoftmax.apply(t, ptr), src, grad)
    check(out, src, lambda: oracles.softmax(src, rows))
    check(result, src, lambda: oracles.softmax_grad(grad, out, rows))
    out = draw.arrange(out)
    result = ops.segment_softmax_grad(grad, out, ptr)
    check(result, src, lambda: oracles.softmax_grad(grad, out, rows))


def sparse_problem(layout, draw):
    indexed = draw.one_of("batch and sparse dims", 2, 2, 3, 1 if layout == COO else 4)
    budget, dense = draw.budget(), draw.one_of("dense dims", (), (), (1,), (3,), (8,), (2, 5))
    shape = draw.shape(indexed, max(1, budget // math.prod(dense)))
    if layout != COO:
        # torch has no compressed tensor without a batch.
        shape = (*(max(n, 1) for n in shape[:-2]), *shape[-2:])
    mask = draw.mask(shape, layout)
    return mask, *draw.sparse(mask, (*shape, *dense), layout, draw.one_of("dtype", *FLOATS))


def sparse_grad(draw, mask, out, places, layouts=(COO, CSR, CSC)):
    """A gradient in any form, and its values at the entries of `out`."""
    form = draw.one_of("gradient", "shared", "equal", "strided", "other", "uncoalesced")
    if form in ("shared", "equal"):
        values = draw.grad(stored(out))
        return with_values(out, values, share=form == "shared"), values.flatten()
    if form == "strided":
        grad = draw.grad(out)
        return grad, grad.flatten()[places]
    compressible = form == "other" and mask.dim() > 1 and mask.numel() > 0
    layout = draw.one_of("layout", *layouts) if compressible else COO
    other = draw.mask(tuple(mask.shape), layout)
    grad, its_places = draw.sparse(other, out.shape, layout, out.dtype, mean=1.0)
    dense = stored(grad).new_zeros(out.numel()).index_put((its_places,), stored(grad).flatten())
    if form == "other":
        return grad, dense[places]
    # Every entry twice, which sums without rounding.
    order = torch.randperm(2 * grad._nnz(), device=draw.device) // 2
    twice = torch.sparse_coo_tensor(grad._indices()[:, order], stored(grad)[order], out.shape)
    return twice, 2 * dense[places]


def sparse_softmax(kind, layout, draw):
    mask, x, places = sparse_problem(layout, draw)
    dim = draw.dim(x.dim())
    stride = max(1, math.prod(x.shape[dim:][1:]))
    rows = Groups(places - places // stride % max(1, x.shape[dim]) * stride)
    apply = (functions.SparseSoftmax if kind is SOFTMAX else functions.LogSoftmax).apply
    function = apply if draw.flag("class") else partial(kind.function, safe=draw.flag("safe"))
    out = function(x.requires_grad_(), dim)
    assert_owns_equal_indices(out, x)
    values, saved = stored(x).flatten(), stored(out).flatten()
    check(saved, values, lambda: kind.oracle(values, rows))
    grad, grad_values = sparse_grad(draw, mask, out, places)
    if grad.layout == layout and draw.flag("autograd"):
        (result,) = torch.autograd.grad(out, x, grad)
    else:
        result = grad_op(kind, layout)(grad, out.detach(), dim)
    assert_owns_equal_indices(result, x)
    check(stored(result).flatten(), values, lambda: kind.grad_oracle(grad_values, saved, rows))


def constructors(draw):
    mask, like, places = sparse_problem(draw.one_of("layout", COO, CSR), draw)
    values = stored(like).requires_grad_()
    x = rebuild(like, values)
    assert (x.layout, x.shape) == (like.layout, like.shape)
    assert all(map(torch.equal, index_tensors(x), index_tensors(like)))
    read, grad = tg.values(x), draw.grad(values)
    assert torch.equal(read, values)
    assert torch.equal(torch.autograd.grad(read, values, grad, retain_graph=True)[0], grad)
    # The autograd engine refuses a compressed gradient for a tensor of another layout.
    grad, expected = sparse_grad(draw, mask, like, places, (COO, like.layout))
    assert torch.equal(torch.autograd.grad(x, values, grad)[0].flatten(), expected)


def each_batch(batch, *tensors):
    count = math.prod(batch)
    return zip(*(t.reshape(count, *t.shape[len(batch) :]) for t in tensors), strict=True)


def product(function, draw):
    batch, heads, width = draw.batch(), draw.extent(9), draw.extent(300)
    graph, dtype = draw.graph(math.prod(batch) * heads * width), draw.one_of("dtype", *FLOATS)
    a, b = (draw.tensor((*batch, n, heads, width), dtype) for n in graph.shape)
    w = draw.tensor((*batch, graph.nnz, heads), dtype)
    # Each product's gradients are the other two.
    if function is tg.sddmm:
        dots, by_row, by_col = gradients(partial(function, graph.pattern), [a, b], w)
    else:
        by_row, dots, by_col = gradients(partial(function, graph.pattern), [w, b], a)
    assert [(t.shape, t.dtype) for t in (by_row, by_col, dots)] == [
        (t.shape, dtype) for t in (a, b, w)
    ]
    for a1, b1, w1, *results in each_batch(batch, a, b, w, dots, by_row, by_col):
        expected = {
            "dots": attention_oracles.sddmm(graph, a1, b1),
            "rows": attention_oracles.spmm(graph, w1, b1),
            "columns": attention_oracles.spmm(graph, w1, a1, transpose=True),
        }
        assume_in_range(dtype, expected.values())
        for actual, (label, reference) in zip(results, expected.items(), strict=True):
            assert_close(actual, allow_for_the_oracle(reference, dtype, graph.nnz), label)


def edge_softmax(draw):
    batch, heads = draw.batch(), draw.extent(40)
    graph = draw.graph(math.prod(batch) * heads)
    scores = draw.tensor((*batch, graph.nnz, heads), draw.one_of("dtype", *FLOATS))
    grad, rows = draw.grad(scores), Groups(graph.row)
    function = partial(tg.edge_softmax, graph.pattern, safe=draw.flag("safe"))
    results = forward_backward(function, scores, grad)
    scores, grad, out, result = (t.movedim(-2, 0) for t in (scores, grad, *results))
    check(out, scores, lambda: oracles.softmax(scores, rows))
    check(result, scores, lambda: oracles.softmax_grad(grad, out, rows))


def attention(kind, through, draw):
    batch, heads = draw.batch(), draw.extent(9)
    width, value_width = (draw.extent(draw.one_of("widest", 40, 256, 300)) for _ in range(2))
    if through == "operator":
        width, value_width = (min(n, attention_oracles.WIDEST_FUSED) for n in (width, value_width))
    graph = draw.graph(math.prod(batch) * heads * max(width if kind is DOT else 1, value_width))
    dtype = draw.one_of("dtype", *FLOATS)
    operands = kind.operands(graph, heads, width, value_width, dtype, batch)
    operands = [draw.arrange(t) for t in operands[: 4 if draw.flag("bias") else 3]]
    a, b, v, bias = [*operands, None][:4]
    grad = draw.arrange(kind.upstream(graph, v))
    options = {kind.option: draw.one_of(kind.option, 0.05, -0.1)} if draw.flag("option") else {}
    if through == "operator":
        out, stats = kind.op(a, b, v, bias, graph.pattern.tensors, **options)
        grads = kind.grad_op(grad, a, b, v, bias, out, stats, graph.pattern.tensors, **options)
        results = [out, *(t for t in grads if t is not None)]
    else:
        results = gradients(kind.on(graph, **options), operands, grad)
    assert [t.shape for t in results] == [t.shape for t in (grad, *operands)]
    if graph.nnz == 0:
        assert not any(t.any() for t in results)
        return
    for grad1, *tensors in each_batch(batch, grad, *operands, *results):
        inputs = [*tensors[: len(operands)], None][:4]
        expected = attention_oracles.attention(kind, graph, inputs, grad1, **options)
        assume_in_range(dtype, expected)
        expected = [allow_for_the_oracle(e, dtype, graph.nnz) for e in expected]
        attention_oracles.assert_attention(kind, tensors[len(operands) :], expected, inputs)


PROPERTIES = {
    **{kind.name: partial(dense_softmax, kind) for kind in KINDS},
    "softmax_grad": partial(dense_softmax_grad, SOFTMAX),
    "log_softmax_grad": partial(dense_softmax_grad, LOG_SOFTMAX),
    **{f.__name__: f for f in (normalize, l2_normalize, norm_grad, trunc, mv, mv_grad)},
    "mv_coo": partial(sparse_mv, COO),
    "mv_csr": partial(sparse_mv, CSR),
    **{
        f"segment_{kind.name}_{by}": partial(segment_softmax, kind, by)
        for kind in KINDS
        for by in ("ptr", "index")
    },
    **{
        f"{kind.name}_{name}": partial(sparse_softmax, kind, layout)
        for kind in KINDS
        for name, layout in SPARSE_LAYOUTS.items()
    },
    **{f.__name__: f for f in (segment_softmax_grad, constructors, edge_softmax)},
    "sddmm": partial(product, tg.sddmm),
    "spmm": partial(product, tg.spmm),
    **{
        f"{kind.name}_{through}": partial(attention, kind, through)
        for kind in (DOT, GAT)
        for through in ("function", "operator")
    },
}


@pytest.mark.parametrize("name", PROPERTIES)
def test_matches_float64(device, name):
    @seed(name)  # or properties that draw alike would all get the same problems
    @SETTINGS
    @given(st.data())
    def holds(data):
        PROPERTIES[name](Draw(data, device))

    holds()


@pytest.mark.parametrize("name", [n for n in PROPERTIES if "seg" in n or n[-3:] in SPARSE_LAYOUTS])
def test_the_kernels_for_many_entries_match_float64(cuda_as_if_large, name):
    test_matches_float64(cuda_as_if_large, name)
