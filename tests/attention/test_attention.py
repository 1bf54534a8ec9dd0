"""`sparse_attention`, `gat_attention` and their operators, without dropout."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_oracles import (
    DOT,
    GAT,
    Graph,
    assert_attention,
    attention,
    attentions,
    check_attention,
    check_derivatives,
    dense_attention,
    gradients,
    hubs,
    line_lengths,
    lines,
    listed_attention,
    memory_used,
    mixed,
    sddmm,
    sides,
    spmm,
    tiny,
    with_lengths,
    without_entries,
)
from helpers import LAYOUTS, randn, threshold
from oracles import assert_close

# (D, Dv). GAT has only the second.
WIDTHS = [(1, 1), (3, 4), (4, 3), (7, 8), (8, 7), (16, 16), (32, 32), (8, 64), (100, 32), (32, 100)]
WIDTHS += [(128, 128), (255, 129), (256, 256), (256, 1), (1, 256), (0, 8), (8, 0)]
# Float64 takes the composed path for these too.
WIDE_WIDTHS = [(257, 8), (8, 257), (260, 512), (512, 512), (512, 300), (600, 600), (1024, 1024)]
COMPOSED_WIDTHS = [(1025, 8), (8, 1025)]


@attentions
def test_the_two_oracles_agree(kind):
    graph = mixed(torch.device("cpu"))
    operands = kind.operands(graph, 2, 3, 4, torch.float64)
    operands[3][graph.row == 1] = -math.inf
    grad, keep = kind.upstream(graph, operands[2]), 2.0 * (torch.rand(graph.nnz, 2) < 0.5).double()
    dense, listed = (
        gradients(partial(reference, kind, graph, keep=keep), operands, grad)
        for reference in (dense_attention, listed_attention)
    )
    torch.testing.assert_close(dense, listed, rtol=1e-12, atol=1e-12)


def test_a_causal_pattern_matches_stock_attention(device):
    graph = Graph(*torch.tril_indices(9, 9), (9, 9), device)
    operands = DOT.operands(graph, 2, 8, 4, torch.float64)[:3]
    grad = DOT.upstream(graph, operands[2])

    def stock(*tensors):
        by_head = (t.transpose(0, 1) for t in tensors)
        return F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(0, 1)

    actual = gradients(DOT.on(graph), operands, grad)
    torch.testing.assert_close(actual, gradients(stock, operands, grad))


@attentions
@pytest.mark.parametrize(
    "widths", [WIDTHS, WIDE_WIDTHS, COMPOSED_WIDTHS], ids=["fused", "wide", "composed"]
)
def test_widths(device, dtype, kind, widths):
    graph = mixed(device)
    for i, pair in enumerate(widths):
        a, b, v, bias = kind.operands(graph, 1 + i % 3, *pair, dtype)
        check_attention(kind, graph, [a, b, v, None if i % 2 else bias])


@attentions
def test_the_kernels_with_wide_indices(cuda, dtype, kind):
    graph = hubs(cuda)
    with threshold("pattern_most_narrow", 0):
        check_attention(kind, graph, kind.operands(graph, 2, 8, 8, dtype))


@attentions
def test_head_counts(device, kind):
    graph = hubs(device)
    for heads in (1, 2, 5, 8, 33, 70):
        check_attention(kind, graph, kind.operands(graph, heads, 4, 8))


@attentions
def test_heavy_lines_at_each_width(device, dtype, kind):
    graph = hubs(device)
    for pair in [(1, 1), (7, 3), (32, 32), (32, 100), (256, 256), (8, 257), (512, 512), (8, 1025)]:
        check_attention(kind, graph, kind.operands(graph, 2, *pair, dtype))


@attentions
@sides
@line_lengths
def test_line_lengths(device, kind, side, lengths):
    # Float64 shows a single lost entry in the longest line.
    for dtype, heads, widths, shuffle in [
        (torch.float64, 1, (3, 2), True),
        (torch.float32, 2, (4, 4), False),
        (torch.bfloat16, 1, (8, 8), True),
    ]:
        graph = lines(lengths, side, device, shuffle)
        check_attention(kind, graph, kind.operands(graph, heads, *widths, dtype))


@attentions
@pytest.mark.parametrize("width", [8, 1025])
def test_scale_and_negative_slope(device, kind, width):
    graph = mixed(device)
    operands = kind.operands(graph, 2, 4, width, torch.float64)
    for value in (0.0, 0.01, 1.0, 1.7, -0.5):
        check_attention(kind, graph, operands, **{kind.option: value})


@pytest.mark.parametrize("width", [4, 1025])
def test_the_kink_has_the_slope_that_leaky_relu_gives_it(device, width):
    graph = mixed(device)
    a, b, v, bias = GAT.operands(graph, 2, 0, width)
    check_attention(GAT, graph, [a.zero_(), b.zero_(), v, bias.zero_()])


@attentions
@pytest.mark.parametrize("width", [8, 1025])
def test_minus_infinity_in_the_bias(device, dtype, kind, width):
    graph = with_lengths([5, 4, 1, 300, 400, 400, 0, 40], 30, device, shuffle=False)
    operands = kind.operands(graph, 2, 8, width, dtype)
    dead = torch.rand(graph.nnz, 2, device=device) < 0.3
    dead[(graph.row >= 1) & (graph.row <= 3)] = True
    dead[graph.row == 7, 0] = True
    # Whole pieces of a live row: the first two of row 4, and the last three of row 5.
    dead[310:600] = dead[800:1110] = True
    operands[3].masked_fill_(dead, -math.inf)
    out, grad_a, _, _, grad_bias = check_attention(kind, graph, operands)
    for zeros in (out[1:4], out[7, 0], grad_a[1:4], grad_a[7, 0], grad_bias[dead]):
        assert not zeros.any()


@attentions
def test_scores_whose_exponentials_overflow(device, kind):
    graph = hubs(device)
    a, b, v, bias = kind.operands(graph, 2, 4, 4, torch.float64)
    grad = kind.upstream(graph, v)
    # Rising and falling scores, so that the largest comes in the last piece and in the first.
    ramp = torch.linspace(-5000, 5000, graph.nnz, device=device)[:, None]
    for shift in (ramp, -ramp, 5000, -5000):
        operands = [a, b, v, bias + shift]
        expected = gradients(partial(listed_attention, kind, graph), operands, grad)
        actual = gradients(kind.on(graph), operands, grad)
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@attentions
def test_a_huge_finite_bias_still_gives_weights_that_sum_to_one(device, dtype, kind):
    graph = hubs(device)
    a, b, v, bias = kind.operands(graph, 2, 4, 4, dtype)
    # A common way to mask. The bias absorbs the rest of each score, so a row's weights are equal,
    # and log(sum) vanishes beside them.
    bias = bias.to(torch.promote_types(dtype, torch.float32)).fill_(-1e30)
    grad = kind.upstream(graph, v)
    out, _, _, grad_v, grad_bias = gradients(kind.on(graph), [a, b, v, bias], grad)
    weights = 1 / graph.row.bincount()[graph.row, None].double().expand(-1, 2)
    assert_close(out, spmm(graph, weights, v))
    assert_close(grad_v, spmm(graph, weights, grad, transpose=True))
    changes = weights * sddmm(graph, grad, v).value
    changes -= weights * graph.sum_rows(changes)[graph.row]
    torch.testing.assert_close(grad_bias, (changes * (0.2 if kind is GAT else 1)).to(bias.dtype))


@attentions
def test_nan_stays_in_the_rows_that_read_it(device, kind):
    graph = mixed(device)
    a, b, v, bias = kind.operands(graph, 2, 4, 4)
    expected = kind.on(graph)(a, b, v, bias)
    b[1] = v[1] = a[0] = math.nan  # an empty column and an empty row
    a[6, 1] = expected[6, 1] = math.nan
    torch.testing.assert_close(kind.on(graph)(a, b, v, bias), expected, equal_nan=True)


@attentions
def test_strides(device, dtype, kind):
    graph = hubs(device)
    tensors = kind.operands(graph, 2, 8, 16, dtype)
    tensors.append(kind.upstream(graph, tensors[2]))
    expected = attention(kind, graph, tensors[:4], tensors[4])
    # One at a time, since any single operand must be able to rule out wide loads.
    for i, arrange in enumerate(LAYOUTS[1:]):
        for chosen in ([0, 1, 2, 3, 4], [i], [(i + 2) % 5], [4]):
            *operands, grad = (arrange(t) if j in chosen else t for j, t in enumerate(tensors))
            results = gradients(kind.on(graph), operands, grad)
            assert_attention(kind, results, expected, operands, f"{arrange.__name__} {chosen}")


def test_slices_of_one_projection(device, dtype):
    graph = with_lengths([3, 0, 9, 140, 1, 2], 6, device)
    for dim, shape in [(1, (6, 3, 2, 8)), (2, (6, 2, 3, 8))]:
        check_attention(DOT, graph, [*randn(shape, device, dtype).unbind(dim), None])


@attentions
@pytest.mark.parametrize("dims", [(0,), (1,), (-1,), (0, 1, -1)], ids=str)
def test_stride_zero(device, kind, dims):
    def repeated(t):
        part = t
        for dim in dims:
            part = part.narrow(dim, 0, 1)
        return part.expand_as(t)

    graph = hubs(device)
    tensors = kind.operands(graph, 2, 8, 8)
    tensors.append(kind.upstream(graph, tensors[2]))
    for chosen in range(5):
        *operands, grad = (repeated(t) if i == chosen else t for i, t in enumerate(tensors))
        check_attention(kind, graph, operands, grad)


@attentions
@pytest.mark.parametrize("width", [4, 1025])
def test_batch_dims_broadcast(device, kind, width):
    graph = hubs(device)
    full = kind.operands(graph, 2, 3, width, torch.float64, (2, 2))
    grad = kind.upstream(graph, full[2])
    ranks = [t.dim() - 2 for t in full]

    def one_by_one(*operands):
        pairs = zip(operands, ranks, strict=True)
        flat = [t.expand(2, 2, *t.shape[-rank:]).flatten(0, 1) for t, rank in pairs]
        outs = [listed_attention(kind, graph, *each) for each in zip(*flat, strict=True)]
        return torch.stack(outs).unflatten(0, (2, 2))

    a, b, v, bias = full
    for operands in (
        full,
        [t.transpose(0, 1) for t in full],
        [a[:, :1], b[0], v[0, 0], bias[:1, :1]],
        [a[0, 0], b[0, 0], v[0, 0], bias],
    ):
        actual = gradients(kind.on(graph), operands, grad)
        torch.testing.assert_close(actual, gradients(one_by_one, operands, grad))


@attentions
@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
@pytest.mark.parametrize("width", [4, 1025])
def test_nothing_to_attend_to(device, kind, width, dropout_p):
    cases = [(graph, 2, ()) for graph in without_entries(device)]
    cases += [(tiny(device), 0, ()), (tiny(device), 2, (0,)), (tiny(device), 2, (3, 0))]
    for graph, heads, batch in cases:
        operands = kind.operands(graph, heads, 3, width, batch=batch)
        grad = kind.upstream(graph, operands[2])
        results = gradients(kind.on(graph, dropout_p=dropout_p), operands, grad)
        assert [t.shape for t in results] == [t.shape for t in (grad, *operands)]
        assert not any(t.any() for t in results)


@attentions
@pytest.mark.parametrize("width", [8, 1025])
def test_operators_and_output_masks(device, kind, width):
    graph = hubs(device)
    a, b, v, bias = kind.operands(graph, 2, 4, width)
    grad, pattern = kind.upstream(graph, v), graph.pattern.tensors
    for operands in ([a, b, v, bias], [a, b, v, None]):
        out, stats = kind.op(*operands, pattern)
        assert not stats.any()
        full = kind.grad_op(grad, *operands, out * math.nan, stats * math.nan, pattern)
        results = [out, *(t for t in full if t is not None)]
        assert_attention(kind, results, attention(kind, graph, operands, grad), operands)
        for mask in itertools.product([True, False], repeat=4):
            some = kind.grad_op(grad, *operands, out, stats, pattern, output_mask=list(mask))
            for wanted, actual, expected in zip(mask, some, full, strict=True):
                torch.testing.assert_close(actual, expected if wanted else None)


@attentions
def test_one_operand_requires_grad(device, kind):
    graph = hubs(device)
    operands = kind.operands(graph, 2, 4, 8)
    grad = kind.upstream(graph, operands[2])
    expected = gradients(kind.on(graph), operands, grad)[1:]
    for chosen in range(4):
        leaves = [t.detach().requires_grad_(i == chosen) for i, t in enumerate(operands)]
        kind.on(graph)(*leaves).backward(grad)
        torch.testing.assert_close(leaves[chosen].grad, expected[chosen])


@attentions
@pytest.mark.parametrize("count", [3, 4], ids=["plain", "bias"])
def test_derivatives(device, kind, count):
    graph = tiny(device)
    operands = kind.operands(graph, 2, 2, 3, torch.float64)[:count]
    check_derivatives(kind.on(graph, **{kind.option: 0.3}), operands)


@attentions
def test_create_graph_gives_the_same_gradient(device, dtype, kind):
    graph = hubs(device)
    operands = kind.operands(graph, 2, 8, 4, dtype)
    grad = kind.upstream(graph, operands[2])
    results = gradients(kind.on(graph), operands, grad, create_graph=True)
    assert all(t.requires_grad for t in results[1:])
    assert_attention(kind, results, attention(kind, graph, operands, grad), operands)


@attentions
@pytest.mark.parametrize("width", [3, 1025])
def test_gradient_penalty_with_a_dead_row(device, kind, width):
    graph = hubs(device)
    operands = kind.operands(graph, 2, 3, width, torch.float64, (1,))
    operands[3][:, graph.row == 3] = -math.inf
    grad = kind.upstream(graph, operands[2])

    def penalty(function, *leaves):
        # Squared, so that the upstream gradient depends on the leaves too.
        first = torch.autograd.grad(function(*leaves).square(), leaves, grad, create_graph=True)
        return sum(t.square().sum() for t in first)

    def reference(*leaves):
        return listed_attention(kind, graph, *(t[0] for t in leaves))[None]

    actual, expected = (
        gradients(partial(penalty, f), operands, None) for f in (kind.on(graph), reference)
    )
    torch.testing.assert_close(actual, expected)


@attentions
@pytest.mark.parametrize("form", ["fused", "dropout", "create_graph", "composed"])
def test_no_features_are_stored_per_entry(device, kind, form):
    graph = Graph(*torch.randint(100, (2, 20_000)), (100, 100), device)
    heads, width = 2, 260 if form == "composed" else 256
    operands = kind.operands(graph, heads, width, width)
    grad = kind.upstream(graph, operands[2])
    function = kind.on(graph, dropout_p=0.5 if form == "dropout" else 0.0)
    used = memory_used(lambda: gradients(function, operands, grad, form == "create_graph"), device)
    assert 0 < used < graph.nnz * heads * width * 4 / 4
