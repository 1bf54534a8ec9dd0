"""Every score with edge features, returned weights, grouped heads and learned scales."""

import math

import pytest
import torch
from attention_options import FORMS, check, check_with_dropout, forms, leaves_of, main_forms, run
from attention_oracles import Graph, hubs, lines, mixed, sides, tiny, with_lengths, without_entries
from helpers import LAYOUTS, offset, randn, threshold

import torch_gradops as tg

OUT, BOTH = ("out",), ("out", "weights")
# A GPU has kernels for heads of whole 16-byte packs, for multiples of 4 elements, and for the rest.
WIDTHS = [(n, n) for n in (1, 3, 4, 8, 24, 28, 32, 40, 96, 128, 200, 256, 300)]
UNEQUAL_WIDTHS = [(8, 32), (128, 24), (4, 28), (3, 8), (256, 1), (8, 300), (0, 8), (8, 0)]
paths = pytest.mark.parametrize("width", [8, 257], ids=["fused", "composed"])


@main_forms
def test_widths(device, dtype, form):
    graph = hubs(device)
    pairs = WIDTHS + ([(0, 0)] if form.name == "gatv2_attention" else UNEQUAL_WIDTHS)
    for i, pair in enumerate(pairs):
        given = form.operands(graph, 2 + i % 2, *pair, dtype)
        check(form, graph, given, BOTH if i % 3 else OUT)


@forms()
def test_each_form(device, dtype, form):
    graph = mixed(device)
    for width in (3, 12, 16):
        check(form, graph, form.operands(graph, 4, width, dtype=dtype), OUT)
    check(form, graph, form.operands(graph, 4, 16, dtype=dtype), create_graph=True)


@main_forms
def test_the_kernels_with_wide_indices(cuda, dtype, form):
    graph = hubs(cuda)
    with threshold("pattern_most_narrow", 0):
        check(form, graph, form.operands(graph, 4, 8, dtype=dtype))


@main_forms
def test_head_counts(device, form):
    graph = hubs(device)
    for heads in (1, 3, 8, 12, 40):
        for width, dtype in ((5, torch.float32), (16, torch.bfloat16)):
            check(form, graph, form.operands(graph, heads, width, dtype=dtype))


@pytest.mark.parametrize("shared", [1, 2, 5, 20])
def test_group_sizes(device, shared):
    form, graph = FORMS["dot"], hubs(device)
    given = form.operands(graph, 40, 8)
    check(form, graph, given | {name: given[name][:, :shared] for name in "kv"})


@main_forms
@sides
def test_heavy_lines(device, form, side):
    # Float64 shows a single lost entry in the longest line.
    for lengths, width, dtype, shuffle in [
        ([3, 41_000, 0, 130, 1], 3, torch.float64, True),
        ([0, 2, 40_500, 700], 4, torch.float32, False),
        ([300, 129, 0, 2100, 33, 64, 65, 513], 32, torch.bfloat16, True),
    ]:
        graph = lines(lengths, side, device, shuffle)
        check(form, graph, form.operands(graph, 2, width, dtype=dtype))


@forms()
@paths
def test_either_upstream_gradient_may_be_missing(device, form, width):
    graph = mixed(device)
    given = form.operands(graph, 2, width, dtype=torch.float64)
    for create_graph in (False, True):
        check(form, graph, given, ("weights",), create_graph=create_graph)
    leaves = leaves_of(given)
    out, _ = form.on(graph, return_weights=True)(leaves)
    grad, inputs = torch.randn_like(out), list(leaves.values())
    expected = torch.autograd.grad(form.reference(graph, leaves)[0], inputs, grad)
    torch.testing.assert_close(torch.autograd.grad(out, inputs, grad), expected)


@forms("dot_key", "dot_grouped", "dot_all", "gat")
@paths
def test_fully_masked_rows(device, dtype, form, width):
    graph = with_lengths([5, 4, 1, 700, 600, 0, 40], 30, device)
    given = form.operands(graph, 2, width, dtype=dtype)
    dead = (torch.rand(graph.nnz, device=device) < 0.3) | ((graph.row >= 1) & (graph.row <= 3))
    given["bias"][dead] = -math.inf
    found = check(form, graph, given)
    by_entry = [found[name][dead] for name in ("weights", "bias", *form.edges)]
    assert not any(t.any() for t in (found["out"][1:4], *by_entry))


@forms("gatv2", "gatv2_edge")
@paths
def test_negative_slopes_and_the_kink(device, form, width):
    graph = mixed(device)
    given = form.operands(graph, 2, width, dtype=torch.float64)
    given = {name: t if name == "att" else t.round() for name, t in given.items()}
    for slope in (0.0, 0.2, 1.0, -0.5):
        check(form, graph, given, negative_slope=slope)


@main_forms
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"], indirect=True)
def test_strides(device, dtype, form):
    graph = mixed(device)
    given = form.operands(graph, 4, 16, dtype=dtype)
    for arrange in (*LAYOUTS[1:], lambda t: offset(t, 4)):
        check(form, graph, {name: arrange(t) for name, t in given.items()}, arrange=arrange)
    # One at a time, since any single operand must be able to rule out wide loads.
    for name, t in given.items():
        check(form, graph, given | {name: offset(t)})
    check(form, graph, given, arrange=offset)


@main_forms
@pytest.mark.parametrize("dims", [(0,), (-1,), (0, 1, -1)], ids=str)
def test_stride_zero(device, form, dims):
    def repeated(t):
        part = t
        for dim in dims:
            part = part.narrow(dim, 0, 1) if -t.dim() <= dim < t.dim() else part
        return part.expand_as(t)

    graph = mixed(device)
    given = form.operands(graph, 4, 8)
    for name, t in given.items():
        check(form, graph, given | {name: repeated(t)}, arrange=repeated)


@main_forms
@pytest.mark.parametrize("count", [3, 6])
def test_int64_arrays_with_and_without_the_columns(device, form, count):
    graph = hubs(device)
    graph.pattern = tg.Pattern._of(t.long() for t in graph.pattern.tensors[:count])
    for create_graph in (False, True):
        check(form, graph, form.operands(graph, 4, 8), create_graph=create_graph)


@forms()
@paths
def test_batch_dims_broadcast(device, form, width):
    graph = mixed(device)
    full = form.operands(graph, 2, width, dtype=torch.float64, batch=(2, 3))
    ranks = {name: t.dim() for name, t in form.operands(graph, 2, width).items()}

    def one_by_one(given):
        flat = {
            name: t.expand(2, 3, *t.shape[t.dim() - ranks[name] :]).flatten(0, 1)
            for name, t in given.items()
        }
        each = [form.reference(graph, {n: t[i] for n, t in flat.items()}) for i in range(6)]
        return [torch.stack(results).unflatten(0, (2, 3)) for results in zip(*each, strict=True)]

    first = next(iter(full))
    partly = {n: t[0, 0] if t.dim() > ranks[n] and n != first else t for n, t in full.items()}
    for given in (full, partly):
        leaves = leaves_of(given)
        ours, right = form.on(graph, return_weights=True)(leaves), one_by_one(leaves)
        grads = [randn(t.shape, device, t.dtype, mean=1.0) for t in right]
        actual, expected = (
            [*results, *torch.autograd.grad(results, list(leaves.values()), grads)]
            for results in (ours, right)
        )
        torch.testing.assert_close(actual, expected)


@main_forms
@paths
def test_nothing_to_attend_to(device, form, width):
    cases = [(graph, 4, ()) for graph in without_entries(device)]
    for graph, heads, batch in [*cases, (tiny(device), 0, ()), (tiny(device), 4, (3, 0))]:
        given = form.operands(graph, heads, width, batch=batch)
        found, _ = run(form, graph, given, dropout_p=0.5)
        assert found["weights"].shape == (*batch, graph.nnz, heads)
        assert all(found[name].shape == t.shape for name, t in given.items())
        assert not any(t.any() for t in found.values())


@main_forms
@pytest.mark.parametrize("width", [3, 8, 12, 257])
def test_dropout_spares_the_returned_weights(device, form, width):
    graph = hubs(device)
    given = form.operands(graph, 4, width)
    for create_graph in (False, True):
        check_with_dropout(form, graph, given, create_graph=create_graph)


@main_forms
def test_results_may_be_changed_in_place(device, form):
    graph = mixed(device)
    leaves = leaves_of(form.operands(graph, 2, 4, dtype=torch.float64))
    right = [t.clone() for t in form.reference(graph, leaves)]
    actual, expected = (
        torch.autograd.grad(out.sin_().sum() + weights.exp_().sum(), list(leaves.values()))
        for out, weights in (form.on(graph, return_weights=True)(leaves), right)
    )
    torch.testing.assert_close(actual, expected)


@main_forms
def test_the_same_bits_on_every_run(device, form):
    graph = lines([5000, 3, 900], "columns", device)
    given = form.operands(graph, 4, 8)
    for create_graph in (False, True):
        runs = []
        for _ in range(2):
            torch.manual_seed(1)
            runs.append(run(form, graph, given, create_graph=create_graph)[0])
        torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_a_shared_bias_sums_its_heads_before_rounding(device):
    """The two heads' gradients are 64.25 and -64, which bfloat16 would round to a sum of 0."""
    pattern = Graph([0, 0], [0, 1], (1, 2), device).pattern
    v = torch.tensor([[256.0, -256], [-1, 0]], device=device, dtype=torch.bfloat16)[..., None]
    bias = v.new_zeros(2).requires_grad_()
    tg.sparse_attention(0 * v[:1], v, v, pattern, bias=bias).sum().backward()
    assert bias.grad.tolist() == [0.25, -0.25]


def test_a_scale_of_any_kind_that_holds_one_number(device):
    form, graph = FORMS["dot"], mixed(device)
    given = form.operands(graph, 2, 4)
    expected = form.on(graph, scale=2.0)(given)
    two = torch.tensor(2)
    for scale in (two, two.double(), two.half().to(device), two.float().view(1, 1).to(device)):
        torch.testing.assert_close(form.on(graph, scale=scale)(given), expected)


@forms("gatv2", "gatv2_edge")
@paths
def test_the_gatv2_operators(device, form, width):
    graph, ops = hubs(device), torch.ops.gradops
    given = form.operands(graph, 2, width)
    right, (grad, weights_grad) = run(form, graph, given, negative_slope=0.1)
    names = ("row_x", "col_x", "att", "edge")
    arguments = *map(given.get, names), graph.pattern.tensors, 0.1
    torch.testing.assert_close(ops.gatv2_attention(*arguments), (right["out"], None))
    weights = ops.gatv2_attention(*arguments, return_weights=True)[1]
    torch.testing.assert_close(weights, right["weights"])
    for mask in [[True] * 4, *torch.eye(4, dtype=torch.bool).tolist()]:
        found = ops.gatv2_attention_grad(
            grad, *arguments, weights_grad=weights_grad, output_mask=mask
        )
        wanted = [right.get(n) if on else None for n, on in zip(names, mask, strict=True)]
        torch.testing.assert_close(list(found), wanted)


def test_spmm_without_heads(device, dtype):
    graph = hubs(device)
    weights, x = randn(graph.nnz, device, dtype, 1), randn((graph.shape[1], 5), device, dtype, 1)
    leaves = [t.requires_grad_() for t in (weights, x)]
    plain = tg.spmm(graph.pattern, weights, x)
    one_head = tg.spmm(graph.pattern, weights[:, None], x[:, None])[:, 0]
    grad = torch.randn_like(plain)
    actual, expected = ([t, *torch.autograd.grad(t, leaves, grad)] for t in (plain, one_head))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
