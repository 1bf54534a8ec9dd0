"""`aggregate` against a float64 formula."""

import itertools

import pytest
import torch
from helpers import LAYOUTS, ops, randn, threshold, upstream
from memory import peak_and_kept
from message_oracles import REDUCTIONS, aggregated, assert_rows_match, skewed_graph

import torch_gradops as tg

reductions = pytest.mark.parametrize("reduce", REDUCTIONS)
# Which operands a message has: its weights' shape, whether it has an edge, and its activation.
FORMS = list(itertools.product((None, "e", "ed"), (False, True), (None, "relu")))


def operands(pattern, width, dtype, form, reduce):
    weights, has_edge, _ = form

    def draw(*shape):
        # Eighths, whose sums and products are exact in float32, so ties are the oracle's ties.
        return (randn(shape, pattern.device, mean=0.3) * 8).round().div(8).to(dtype)

    given = {"x": draw(pattern.shape[1], width)}
    if weights:
        given["weights"] = draw(pattern.nnz, *[width] * (weights == "ed"))
    if has_edge:
        given["edge"] = draw(pattern.nnz, width)
    if reduce == "softmax" and weights:
        given["t"] = draw(width) if weights == "ed" else draw() + 1
    return given


def step(function, given, grad, wanted=None, **options):
    leaves = {n: t.detach().requires_grad_(wanted is None or n in wanted) for n, t in given.items()}
    out = function(**leaves, **options)
    needed = {name: t for name, t in leaves.items() if t.requires_grad}
    grads = torch.autograd.grad(out, list(needed.values()), grad.to(out.dtype))
    return {"out": out.detach(), **dict(zip(needed, grads, strict=True))}


def check(graph, given, wanted=None, grad=None, **options):
    row, col, pattern = graph
    x = given["x"]
    grad = upstream(x.new_empty(pattern.shape[0], x.shape[1])) if grad is None else grad
    ours = step(lambda **kw: tg.aggregate(pattern, **kw), given, grad, wanted, **options)
    exact = {name: t.double() for name, t in given.items()}
    right = step(
        lambda **kw: aggregated(row, col, pattern.shape[0], **kw), exact, grad, wanted, **options
    )
    for name, actual in ours.items():
        assert actual.dtype == given.get(name, x).dtype
        assert_rows_match(actual, right[name], f"{name} of {list(given)} {options}", floor=0.02)
    return ours


@reductions
@pytest.mark.parametrize("width", [1, 3, 8, 40, 136, 259])
def test_every_form(device, dtype, reduce, width):
    graph = skewed_graph(device, hub=300)
    for form in FORMS:
        given = operands(graph[2], width, dtype, form, reduce)
        check(graph, given, reduce=reduce, activation=form[2])


@reductions
def test_each_gradient_alone(device, reduce):
    graph = skewed_graph(device, hub=150)
    for form in FORMS:
        given = operands(graph[2], 16, torch.float32, form, reduce)
        for name in given:
            check(graph, given, {name}, reduce=reduce, activation=form[2])


@reductions
@pytest.mark.parametrize("layout", LAYOUTS[1:], ids=lambda layout: layout.__name__)
def test_any_strides(device, reduce, layout):
    graph = skewed_graph(device, hub=150)
    given = operands(graph[2], 8, torch.bfloat16, ("ed", True, "relu"), reduce)
    grad = layout(upstream(given["x"].new_empty(graph[2].shape[0], 8)))
    check(graph, {n: layout(t) for n, t in given.items()}, None, grad, reduce=reduce)
    check(graph, {"x": layout(given["x"])}, None, grad[:1].expand_as(grad), reduce=reduce)


@reductions
def test_a_row_with_most_of_the_entries(device, reduce):
    graph = skewed_graph(device, hub=40_000)
    for form in (FORMS[0], FORMS[-1]):
        given = operands(graph[2], 8, torch.float32, form, reduce)
        check(graph, given, reduce=reduce, activation=form[2])


@reductions
def test_entries_in_the_order_of_their_rows(device, reduce):
    row, col, pattern = skewed_graph(device)
    row = row.sort().values
    graph = row, col, tg.Pattern.from_coo(row, col, pattern.shape)
    check(graph, operands(pattern, 12, torch.float32, ("e", True, None), reduce), reduce=reduce)


@reductions
def test_wide_indices(cuda, reduce):
    graph = skewed_graph(cuda)
    with threshold("pattern_most_narrow", 0):
        given = operands(graph[2], 16, torch.float32, FORMS[-1], reduce)
        check(graph, given, reduce=reduce, activation="relu")


@reductions
def test_same_bits_on_every_run_and_any_number_of_threads(device, reduce):
    _, _, pattern = skewed_graph(device, rows=900, cols=800, hub=5000, others=20_000)
    given = {"x": randn((800, 48), device), "weights": randn(pattern.nnz, device)}
    grad, runs, usual = randn((900, 48), device), [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            runs.append(step(lambda **kw: tg.aggregate(pattern, **kw), given, grad, reduce=reduce))
    finally:
        torch.set_num_threads(usual)
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


def one_row(values, device, **options):
    x = torch.tensor(values, device=device)[:, None].requires_grad_()
    each = torch.arange(len(values), device=device)
    out = tg.aggregate(tg.Pattern.from_coo(each * 0, each, (2, len(values))), x, **options)
    assert out[1].item() == 0
    return out[0].item(), torch.autograd.grad(out.sum(), x)[0].flatten().tolist()


@pytest.mark.parametrize(
    ("values", "reduce", "result", "gradient"),
    [
        ([2.0, 2.0, 1.0], "max", 2, [0.5, 0.5, 0]),
        ([0.0, -1.0, -1.0], "max", 0, [1, 0, 0]),
        ([0.0, -1.0, -1.0], "min", -1, [0, 0.5, 0.5]),
        ([-torch.inf, -torch.inf], "max", -torch.inf, [0.5, 0.5]),
        ([1.0, torch.inf], "max", torch.inf, [0, 1]),
        ([0.0, 1.0], "softmax", 0.73106, [0.07233, 0.92767]),
        ([-1000.0, -999.0], "softmax", -999.26894, [0.07233, 0.92767]),
        ([1e30, -1e30], "softmax", 1e30, [1, 0]),
    ],
)
def test_known_rows(device, values, reduce, result, gradient):
    out, grad = one_row(values, device, reduce=reduce)
    assert out == pytest.approx(result, rel=1e-5)
    assert grad == pytest.approx(gradient, abs=1e-4)


@reductions
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("at", [0, 1, 299])
def test_nan_is_passed_on(device, reduce, activation, at):
    values = [float(i % 7) for i in range(300)]
    values[at] = torch.nan
    out, grad = one_row(values, device, reduce=reduce, activation=activation)
    assert out != out
    assert (grad[at] != grad[at]) == (reduce not in ("sum", "mean"))


@reductions
@pytest.mark.parametrize(("rows", "cols", "width"), [(3, 2, 4), (0, 2, 4), (3, 0, 4), (3, 2, 0)])
def test_no_entries(device, reduce, rows, cols, width):
    none = torch.zeros(0, dtype=torch.int64, device=device)
    pattern = tg.Pattern.from_coo(none, none, (rows, cols))
    given = operands(pattern, width, torch.float32, ("e", True, "relu"), reduce)
    grad = torch.ones(rows, width, device=device)
    results = step(lambda **kw: tg.aggregate(pattern, **kw), given, grad, reduce=reduce)
    assert results["out"].shape == (rows, width)
    assert not any(t.any() for t in results.values())


@reductions
@pytest.mark.parametrize("form", [FORMS[0], FORMS[3], FORMS[5], FORMS[-1]], ids=str)
def test_higher_derivatives_and_forward_mode(device, reduce, form):
    _, _, pattern = skewed_graph(device, rows=4, cols=5, hub=2, others=5)
    given = operands(pattern, 5, torch.float64, form, reduce)
    leaves = [(t + torch.rand_like(t)).requires_grad_() for t in given.values()]

    def function(*tensors):
        named = dict(zip(given, tensors, strict=True))
        return tg.aggregate(pattern, **named, reduce=reduce, activation=form[2])

    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, **options)


@reductions
def test_no_memory_for_the_messages(device, reduce):
    _, _, pattern = skewed_graph(device, rows=200, cols=200, hub=3000, others=40_000)
    given = operands(pattern, 64, torch.float32, ("e", True, "relu"), reduce)
    grad = randn((200, 64), device)

    def run():
        options = {"reduce": reduce, "activation": "relu"}
        return step(
            lambda **kw: tg.aggregate(pattern, **kw), given, grad, {"x", "weights"}, **options
        )

    run()
    assert peak_and_kept(run, device)[0] < given["edge"].nbytes / 6


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_sum_keeps_neither_x_nor_edge(device, reduce):
    _, _, pattern = skewed_graph(device)
    given = operands(pattern, 7, torch.float32, (None, True, "relu"), reduce)
    grad, options = randn((pattern.shape[0], 7), device), {"reduce": reduce, "activation": "relu"}

    def overwriting(x, edge, **options):
        x, edge = x.clone(), edge.clone()
        out = tg.aggregate(pattern, x, edge=edge, **options)
        x.neg_(), edge.neg_()
        return out

    expected = step(lambda **kw: tg.aggregate(pattern, **kw), given, grad, **options)
    torch.testing.assert_close(step(overwriting, given, grad, **options), expected, rtol=0, atol=0)


def test_autocast_promotes_as_the_formula_would(device):
    row, col, pattern = skewed_graph(device)
    x, weights = randn((19, 8), device, torch.bfloat16), randn(pattern.nnz, device)
    with torch.autocast(device.type, torch.bfloat16):
        mixed, low = tg.aggregate(pattern, x, weights), tg.aggregate(pattern, x)
    assert (mixed.dtype, low.dtype) == (torch.float32, torch.bfloat16)
    assert_rows_match(mixed, aggregated(row, col, 23, x.double(), weights.double()))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"reduce": "prod"}, ValueError, "reduce must be .* but is 'prod'"),
        ({"activation": "gelu"}, ValueError, "activation must be None or 'relu'"),
        ({"t": 2.0}, ValueError, "only reduce='softmax' takes a t"),
        ({"t": (4,)}, ValueError, "only reduce='softmax' takes a t"),
        ({"t": (3,), "reduce": "softmax"}, RuntimeError, r"t has shape \[3\]"),
        ({"x": (19,)}, ValueError, r"x must have shape \[cols, D\]"),
        ({"x": (18, 4)}, RuntimeError, r"x has shape \[18, 4\], but must have shape \[19, 4\]"),
        ({"weights": (8,)}, RuntimeError, r"weights has shape \[8\], but must have shape \[9\]"),
        ({"weights": (9, 2)}, RuntimeError, r"weights has shape \[9, 2\]"),
        ({"edge": (9, 3)}, RuntimeError, r"edge has shape \[9, 3\], but must have shape \[9, 4\]"),
    ],
)
def test_errors_name_the_argument(device, change, error, words):
    _, _, pattern = skewed_graph(device, hub=2, others=5)
    given = {"x": (19, 4), **change}
    given = {n: randn(v, device) if isinstance(v, tuple) else v for n, v in given.items()}
    with pytest.raises(error, match=f"aggregate: {words}"):
        tg.aggregate(pattern, **given)


@pytest.mark.parametrize("array", [0, 1, 2, 3, 4, 5])
def test_a_malformed_pattern_is_never_followed(array):
    _, _, pattern = skewed_graph("cpu")
    arrays = [t.clone() for t in pattern.tensors]
    arrays[array][3] = 1 << 30
    x, weights = randn((19, 4), "cpu"), randn(pattern.nnz, "cpu")
    with pytest.raises(RuntimeError, match="the indices of the pattern"):
        ops.aggregate_grad(randn((23, 4), "cpu"), x, weights, None, None, arrays, "max")
