"""`sddmm`, `edge_softmax` and `spmm`."""

import itertools
import math
from functools import partial

import oracles
import pytest
import torch
from attention_oracles import (
    DOT,
    Graph,
    check_derivatives,
    dense_attention,
    gradients,
    hubs,
    line_lengths,
    lines,
    memory_used,
    mixed,
    sddmm,
    sides,
    spmm,
    tiny,
    without_entries,
)
from errors import DOUBLE, FLOAT, LONG, raises
from helpers import LAYOUTS, randn, upstream
from oracles import Groups, assert_close

import torch_gradops as tg

# Each function's arguments, then its result, by which of `tensors` has that shape.
SIGNATURES = {
    "sddmm": ({"a": 0, "b": 1}, 2),
    "edge_softmax": ({"scores": 2}, 2),
    "spmm": ({"weights": 2, "x": 1}, 0),
}
functions = pytest.mark.parametrize("name", SIGNATURES)


def tensors(graph, heads, width, dtype=torch.float32, batch=()):
    """One for the rows, one for the columns and one for the entries."""
    shapes = [*((n, heads, width) for n in graph.shape), (graph.nnz, heads)]
    return [randn((*batch, *shape), graph.device, dtype) for shape in shapes]


def problem(name, graph, *sizes, **options):
    """The function, its operands and an upstream gradient."""
    drawn, (arguments, result) = tensors(graph, *sizes, **options), SIGNATURES[name]
    function = partial(getattr(tg, name), graph.pattern)
    return function, [drawn[i] for i in arguments.values()], upstream(drawn[result])


def check_products(graph, a, b, w):
    """Each product's gradients are the other two products, so three references serve both."""
    label = f"{[(tuple(t.shape), t.stride()) for t in (a, b, w)]}"
    dots, by_row, by_col = sddmm(graph, a, b), spmm(graph, w, b), spmm(graph, w, a, transpose=True)
    for function, operands, grad, expected in [
        (tg.sddmm, [a, b], w, [dots, by_row, by_col]),
        (tg.spmm, [w, b], a, [by_row, dots, by_col]),
    ]:
        results = gradients(partial(function, graph.pattern), operands, grad)
        for i, (actual, reference) in enumerate(zip(results, expected, strict=True)):
            assert (actual.dtype, actual.device) == (a.dtype, a.device)
            assert_close(actual, reference, f"{function.__name__} result {i} {label}")


def check_softmax(graph, scores, grad=None, **options):
    grad, rows = upstream(scores) if grad is None else grad, Groups(graph.row)
    out, result = gradients(partial(tg.edge_softmax, graph.pattern, **options), [scores], grad)
    assert out.dtype == result.dtype == scores.dtype
    label = f"{tuple(scores.shape)} strides={scores.stride()} grad strides={grad.stride()}"
    assert_close(out, oracles.softmax(scores, rows), f"edge_softmax {label}")
    assert_close(result, oracles.softmax_grad(grad, out, rows), f"edge_softmax backward {label}")
    return out, result


def test_the_chain_is_dense_masked_attention(device):
    graph = mixed(device)
    operands = DOT.operands(graph, 2, 4, 3, torch.float64)
    grad = DOT.upstream(graph, operands[2])

    def chain(q, k, v, bias):
        scores = tg.sddmm(graph.pattern, q, k) / 2 + bias
        return tg.spmm(graph.pattern, tg.edge_softmax(graph.pattern, scores), v)

    expected = gradients(partial(dense_attention, DOT, graph), operands, grad)
    torch.testing.assert_close(gradients(chain, operands, grad), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("make", [mixed, hubs])
def test_widths(device, dtype, make):
    graph = make(device)
    for i, width in enumerate([0, 1, 2, 3, 4, 5, 7, 8, 32, 100, 256, 257, 600]):
        check_products(graph, *tensors(graph, 1 + i % 3, width, dtype))


@pytest.mark.parametrize("width", [2**14 + 8, 2**15 + 5])
def test_dots_that_are_summed_in_runs(device, dtype, width):
    graph = tiny(device)
    check_products(graph, *tensors(graph, 2, width, dtype))


def test_head_counts(device, dtype):
    graph = hubs(device)
    for heads in (1, 2, 3, 8, 33, 70):
        for width in (1, 8):
            check_products(graph, *tensors(graph, heads, width, dtype))
        check_softmax(graph, randn((graph.nnz, heads), device, dtype))


@sides
@line_lengths
def test_line_lengths(device, side, lengths):
    # Float64 shows a single lost entry in the longest line.
    for dtype, heads, width, shuffle in [
        (torch.float64, 1, 1, True),
        (torch.float64, 1, 5, False),
        (torch.float32, 2, 4, False),
        (torch.bfloat16, 1, 8, True),
    ]:
        graph = lines(lengths, side, device, shuffle)
        a, b, w = tensors(graph, heads, width, dtype)
        check_products(graph, a, b, w)
        check_softmax(graph, w)


@pytest.mark.parametrize("width", [4, 16])
def test_strides(device, dtype, width):
    graph = hubs(device)
    drawn = tensors(graph, 2, width, dtype)
    for arrange, chosen in itertools.product(LAYOUTS[1:], [(0, 1, 2), (0,), (1,)]):
        check_products(graph, *(arrange(t) if i in chosen else t for i, t in enumerate(drawn)))


def test_softmax_strides(device, dtype):
    for shuffle in (True, False):
        graph = lines([3, 0, 200, 17], "rows", device, shuffle)
        scores = randn((graph.nnz, 4), device, dtype)
        for arrange in LAYOUTS[1:]:
            check_softmax(graph, arrange(scores))
            check_softmax(graph, scores, arrange(upstream(scores)))


@pytest.mark.parametrize("width", [4, 16])
def test_stride_zero(device, width):
    graph = hubs(device)
    drawn = tensors(graph, 2, width)
    for dim in (0, 1, -1):
        repeated = [t.narrow(dim, 0, 1).expand_as(t) for t in drawn]
        for i in range(3):
            check_products(graph, *drawn[:i], repeated[i], *drawn[i + 1 :])
        check_softmax(graph, repeated[2])
        check_softmax(graph, drawn[2], repeated[2])


def test_softmax_of_minus_infinity(device, dtype):
    graph = hubs(device)
    scores = randn((graph.nnz, 2), device, dtype)
    scores[(graph.row == 7) & (graph.col < 30)] = -math.inf
    check_softmax(graph, scores)
    dead = (graph.row == 7) | (graph.row == 3)
    scores[dead] = -math.inf
    for t in check_softmax(graph, scores, safe=True):
        assert not t[dead].any()
    assert torch.equal(tg.edge_softmax(graph.pattern, scores).isnan().all(1), dead)


@functions
def test_batch_dims_broadcast(device, name):
    function, full, grad = problem(name, hubs(device), 2, 5, torch.float64, (2, 3))
    ranks = [t.dim() - 2 for t in full]

    def one_by_one(*operands):
        pairs = zip(operands, ranks, strict=True)
        flat = [t.expand(2, 3, *t.shape[-rank:]).flatten(0, 1) for t, rank in pairs]
        outs = [function(*each) for each in zip(*flat, strict=True)]
        return torch.stack(outs).unflatten(0, (2, 3))

    cases = [full, [t.transpose(0, 1).contiguous().transpose(0, 1) for t in full]]
    if len(full) == 2:
        cases += [[full[0][:, :1], full[1][0]], [full[0], full[1][0, 0]], [full[0][0, 0], full[1]]]
    for operands in cases:
        actual = gradients(function, operands, grad)
        torch.testing.assert_close(actual, gradients(one_by_one, operands, grad))


@functions
def test_empty_extents(device, name):
    cases = [(graph, 2, ()) for graph in without_entries(device)]
    cases += [(tiny(device), 0, ()), (tiny(device), 2, (0,)), (tiny(device), 2, (3, 0))]
    for (graph, heads, batch), width in itertools.product(cases, (1, 8)):
        function, operands, grad = problem(name, graph, heads, width, batch=batch)
        results = gradients(function, operands, grad)
        assert [t.shape for t in results] == [t.shape for t in (grad, *operands)]
        assert not any(t.any() for t in results)


@functions
@pytest.mark.parametrize("batch", [(), (2,)], ids=["single", "batched"])
def test_derivatives(device, name, batch):
    function, operands, _ = problem(name, tiny(device), 2, 2, torch.float64, batch)
    check_derivatives(function, operands)


@pytest.mark.parametrize("name", ["sddmm", "spmm"])
def test_no_features_are_stored_per_entry(device, name):
    graph = Graph(*torch.randint(100, (2, 20_000)), (100, 100), device)
    function, operands, grad = problem(name, graph, 2, 128)
    used = memory_used(lambda: gradients(function, operands, grad), device)
    assert 0 < used < graph.nnz * 2 * 128 * 4 / 4


@functions
def test_bad_operands(device, name):
    function, operands, _ = problem(name, tiny(device), 2, 5)
    arguments = list(SIGNATURES[name][0])
    for i, (argument, t) in enumerate(zip(arguments, operands, strict=True)):
        before, after = operands[:i], operands[i + 1 :]
        with raises(name, argument, rf"\b{2 * len(t)}\b", rf"\b{len(t)}\b"):
            function(*before, torch.cat([t, t]), *after)
        for bad in (t.flatten(), t.to_sparse()):
            with raises(name, argument):
                function(*before, bad, *after)
    with raises(name, "|".join(arguments), LONG):
        function(*(t.long() for t in operands))
    with raises(name, "pattern", "Pattern", "Tensor", error=TypeError):
        getattr(tg, name)(operands[0], *operands)
    if len(operands) == 2:
        first, second = operands
        with raises(name, "|".join(arguments), DOUBLE, FLOAT):
            function(first, second.double())
        with raises(name, "|".join(arguments)):
            function(first, second[:, :1])
        with raises(name, "|".join(arguments)):
            function(first.expand(2, *first.shape), second.expand(3, *second.shape))


@functions
def test_mixed_devices(cuda, name):
    graph = tiny(cuda)
    function, operands, _ = problem(name, graph, 2, 5)
    for i, argument in enumerate(SIGNATURES[name][0]):
        with raises(name, argument, "cpu", "cuda"):
            function(*operands[:i], operands[i].cpu(), *operands[i + 1 :])
    with raises(name, "pattern", "cpu", "cuda"):
        getattr(tg, name)(graph.pattern.to("cpu"), *operands)
