"""The stock calls that `patch()` routes to our kernels."""

import contextlib
from functools import partial

import oracles
import pytest
import torch
import torch.nn.functional as F
from helpers import KINDS, forward_backward, kinds, randn, transposed, upstream
from oracles import Along, Groups, assert_close
from patch_checks import layer_and_inputs, layer_results, watch
from patterns import COO, CSR, layouts, random_mask, rebuild, segments, stored, with_values
from sparse_checks import Problem
from torch.autograd import gradcheck, gradgradcheck

import torch_gradops as tg

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")


@pytest.fixture
def patched():
    with tg.patch():
        yield


def routed(op, function, *arguments):
    result, ran = watch(function, *arguments)
    assert op in ran
    return result


@kinds
@layouts
@pytest.mark.parametrize("dim", [-1, 0])
def test_sparse_softmax(device, patched, kind, layout, dim):
    problem = Problem(random_mask((6, 7)), (), layout, device)
    grad = upstream(problem.dense)
    function = partial(getattr(torch.sparse, kind.name), dim=dim)
    sparse_grad = with_values(problem.x, problem.gather(grad))
    out, result = routed(
        "_grouped_softmax_grad", forward_backward, function, problem.x, sparse_grad
    )
    assert out.layout == result.layout == layout
    problem.check_forward(kind, out, dim)
    problem.check_backward(kind, result, grad, out, dim)


@kinds
@layouts
def test_sparse_softmax_with_a_dtype(device, patched, kind, layout):
    problem = Problem(random_mask((6, 7)), (), layout, device, torch.float64)
    narrow = with_values(problem.x, stored(problem.x).half())
    problem.x = with_values(narrow, stored(narrow).double())
    function = partial(getattr(torch.sparse, kind.name), dim=-1, dtype=torch.float64)
    out, result = routed("_sparse_softmax", forward_backward, function, narrow, problem.x)
    problem.check_forward(kind, out, -1)
    _, exact = forward_backward(lambda t: kind.function(t, -1), problem.x, problem.x)
    torch.testing.assert_close(stored(result), stored(exact).half())


@kinds
@pytest.mark.parametrize("dim", [0, -1])
def test_dense_backward(device, dtype, patched, kind, dim):
    x = randn((5, 3, 40), device, dtype)
    grad = transposed(upstream(x))
    function = partial(getattr(torch, kind.name), dim=dim)
    out, result = routed(f"{kind.name}_grad", forward_backward, function, x, grad)
    assert result.dtype == dtype and result.is_contiguous()
    assert_close(result, kind.grad_oracle(grad, out, Along(dim)))


@kinds
@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_dense_backward_from_float_to_half(device, patched, kind, narrow):
    """For float16 on CUDA, ATen leaves the conversion to the backward kernel."""
    x, grad = randn((5, 40), device, narrow), randn((5, 40), device, mean=1.0)
    function = partial(getattr(torch, kind.name), dim=-1, dtype=torch.float32)
    out, result = routed(f"{kind.name}_grad", forward_backward, function, x, grad)
    assert (out.dtype, result.dtype) == (torch.float32, narrow)
    assert_close(result, kind.grad_oracle(grad, out, Along(-1)))


@kinds
@pytest.mark.parametrize(("width", "is_ours"), [(64, True), (65, False), (8193, True)])
def test_middling_rows_on_the_cpu_stay_with_stock(patched, kind, width, is_ours):
    x, grad = torch.randn(2, 3, width)
    function = partial(getattr(torch, kind.name), dim=-1)
    (out, result), ran = watch(forward_backward, function, x, grad)
    assert (f"{kind.name}_grad" in ran) == is_ours
    assert_close(result, kind.grad_oracle(grad, out, Along(-1)))


def test_small_losses_stay_with_stock(device, patched):
    x, labels = randn((9, 50), device), torch.arange(9, device=device)
    usual = torch.ops.gradops._exchange_least_rerouted(1 << 24)
    try:
        _, ran = watch(forward_backward, partial(F.cross_entropy, target=labels), x, None)
    finally:
        torch.ops.gradops._exchange_least_rerouted(usual)
    assert not any("entropy" in name for name in ran)


def test_cross_entropy(device, patched):
    x, labels = randn((9, 5), device), torch.arange(9, device=device) % 5
    loss = partial(F.cross_entropy, target=labels, reduction="sum")
    expected = (x.double().softmax(1) - F.one_hot(labels)).float()
    for function in (loss, partial(torch.nn.CrossEntropyLoss(reduction="sum"), target=labels)):
        _, result = routed("_cross_entropy_grad", forward_backward, function, x, None)
        torch.testing.assert_close(result, expected)
    with torch.inference_mode():
        routed("_cross_entropy", loss, x)
    # Probabilities stay with PyTorch's formula.
    loss = partial(F.cross_entropy, target=F.one_hot(labels).float(), reduction="sum")
    _, result = routed("log_softmax_grad", forward_backward, loss, x, None)
    torch.testing.assert_close(result, expected)


@pytest.mark.parametrize("patched_pass", ["forward", "backward"])
def test_a_checkpointed_loss_may_straddle_a_patch(device, patched_pass):
    x, labels = randn((4, 5), device).requires_grad_(), torch.arange(4, device=device)

    def loss(t):
        return t.logsumexp(1, keepdim=True).sum() + F.cross_entropy(t, labels)

    with tg.patch() if patched_pass == "forward" else contextlib.nullcontext():
        result = torch.utils.checkpoint.checkpoint(loss, x, use_reentrant=False)
    with tg.patch() if patched_pass == "backward" else contextlib.nullcontext():
        result.backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(loss(x), x)[0])


def test_named_tensors_stay_with_stock(patched):
    x = randn((4, 5), "cpu")
    if not hasattr(x, "refine_names"):
        pytest.skip("this PyTorch has no named tensors")
    result = x.refine_names("a", "b").logsumexp("b")
    assert result.names == ("a",)
    torch.testing.assert_close(result.rename(None), x.exp().sum(1).log())


@pytest.mark.parametrize("dim", [1, (0, 1)], ids=str)
def test_logsumexp(device, patched, dim):
    x = randn((4, 5, 3), device, torch.float64)
    exact = forward_backward(lambda t: t.exp().sum(dim).log().sum(), x, None)
    for function in (torch.logsumexp, torch.Tensor.logsumexp, torch.special.logsumexp):
        ours = routed(
            "_logsumexp_grad", forward_backward, lambda t, f=function: f(t, dim).sum(), x, None
        )
        torch.testing.assert_close(ours, exact)


@pytest.mark.parametrize("options", [{}, {"p": 2, "dim": -1}, {"dim": 0, "eps": 1e-6}], ids=str)
def test_normalize(device, dtype, patched, options):
    x, rows = randn((5, 3, 40), device, dtype), Along(options.get("dim", 1))
    grad = upstream(x)
    out, result = routed("norm_grad", forward_backward, partial(F.normalize, **options), x, grad)
    assert_close(out, oracles.normalize(x, rows))
    assert_close(result, oracles.norm_grad(grad, x, oracles.norm(x, rows), rows))


def test_normalize_under_a_default_device(device, patched):
    with device:
        out = routed("_normalize", F.normalize, torch.tensor([[3.0, 4.0]]))
    torch.testing.assert_close(out, out.new_tensor([[0.6, 0.8]]))


@pytest.mark.parametrize("grouping", ["index", "num_nodes", "ptr", "Index"])
@pytest.mark.parametrize("dim", [0, -1])
def test_pyg_softmax(device, dtype, pyg, patched, grouping, dim):
    ptr, index = segments([3, 0, 40, 1, 7], device)
    if grouping != "ptr":
        index = index[torch.randperm(len(index))]
    arguments = {
        "index": (index,),
        "num_nodes": (index, None, 9),
        "ptr": (index, ptr),
        "Index": (pyg.Index(index, dim_size=5),),
    }[grouping]
    src = randn((len(index), 4), device, dtype)
    grad = upstream(src)

    def function(t):
        return pyg.utils.softmax(t.movedim(0, dim), *arguments, dim=dim).movedim(dim, 0)

    out, result = routed("_grouped_softmax_grad", forward_backward, function, src, grad)
    assert_close(out, oracles.softmax(src, Groups(index)))
    assert_close(result, oracles.softmax_grad(grad, out, Groups(index)))


def test_pyg_softmax_of_a_masked_group_by_ptr(device, pyg, patched):
    src = torch.tensor([-torch.inf, -torch.inf, 1, 1], device=device)
    out = pyg.utils.softmax(src, ptr=torch.tensor([0, 2, 4], device=device))
    assert out.tolist() == [0, 0, 0.5, 0.5]


@layouts
def test_inference_mode(device, patched, layout):
    with torch.inference_mode():
        problem = Problem(random_mask((6, 7)), (), layout, device)
        for kind in KINDS:
            out = routed("_sparse_softmax", getattr(torch.sparse, kind.name), problem.x, -1)
            problem.check_forward(kind, out, -1)
        out = routed("_normalize", F.normalize, problem.dense)
    assert_close(out, oracles.normalize(problem.dense, Along(1)))


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_gives_the_stock_dtypes(device, pyg, narrow):
    x, index = randn((6, 4), device, narrow), torch.arange(6, device=device) % 2

    def results():
        with torch.autocast(device.type, narrow):
            return F.normalize(x), pyg.utils.softmax(x, index)

    expected = results()
    with tg.patch():
        actual = results()
    torch.testing.assert_close(actual, expected, rtol=0, atol=2 * torch.finfo(narrow).eps)


def test_second_derivatives_of_dense_routes(device, patched):
    x = randn((3, 4), device, torch.float64).requires_grad_()
    for op, function in {
        "softmax_grad": partial(torch.softmax, dim=1),
        "log_softmax_grad": partial(torch.log_softmax, dim=0),
        "norm_grad": F.normalize,
    }.items():
        assert gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
        assert routed(op, partial(gradgradcheck, check_fwd_over_rev=True), function, x)


@kinds
@pytest.mark.parametrize("layout", [COO, CSR], ids=["coo", "csr"])
def test_second_derivatives_of_sparse_softmax(device, patched, kind, layout):
    x = Problem(random_mask((4, 5)), (), layout, device, torch.float64).x

    def function(values):
        return tg.values(getattr(torch.sparse, kind.name)(rebuild(x, values), -1))

    assert gradgradcheck(function, stored(x).clone().requires_grad_())


def test_second_derivatives_of_pyg_softmax(device, pyg, patched):
    function = partial(pyg.utils.softmax, index=torch.tensor([2, 0, 2, 2, 0], device=device))
    src = randn((5, 2), device, torch.float64).requires_grad_()
    assert gradcheck(function, src, check_forward_ad=True, check_batched_grad=True)
    assert routed("_grouped_softmax_grad", gradgradcheck, function, src)


@kinds
@layouts
def test_backward_after_undo(device, kind, layout):
    problem = Problem(random_mask((6, 7)), (), layout, device)
    x, dense = problem.x.detach().requires_grad_(), problem.dense.detach().requires_grad_()
    with tg.patch():
        out = getattr(torch.sparse, kind.name)(x, -1)
        unit, weights = F.normalize(dense), getattr(torch, kind.name)(dense, 1)
    grad, rows = upstream(dense), Along(1)
    (result,) = torch.autograd.grad(out, x, with_values(out, problem.gather(grad)))
    problem.check_backward(kind, result, grad, out, -1)
    (result,) = routed("norm_grad", torch.autograd.grad, unit, dense, grad)
    assert_close(result, oracles.norm_grad(grad, dense, oracles.norm(dense, rows), rows))
    (result,), ran = watch(torch.autograd.grad, weights, dense, grad)
    assert not ran
    assert_close(result, kind.grad_oracle(grad, weights, rows))


def test_graph_breaks_reach_the_kernels_uncompiled(device, patched, recwarn):
    graphs = []

    def step(x, sparse):
        (result,) = torch.autograd.grad(x.softmax(1), x, x.detach())
        return result, torch.sparse.softmax(sparse, -1)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    problem = Problem(random_mask((6, 7)), (), CSR, device)
    x = problem.dense.detach().requires_grad_()
    torch.compiler.reset()
    result, out = routed("softmax_grad", torch.compile(step, backend=backend), x, problem.x)
    assert_close(result, oracles.softmax_grad(x, x.softmax(1), Along(1)))
    problem.check_forward(KINDS[0], out, -1)
    assert graphs and not any("gradops" in code for code in graphs)
    assert not [warning for warning in recwarn if "Dynamo" in str(warning.message)]


@pytest.mark.parametrize("name", ["GATConv", "TransformerConv"])
@pytest.mark.parametrize("form", ["unsorted", "EdgeIndex", "sorted EdgeIndex", "csr", "no edges"])
def test_unmodified_pyg_layer(device, pyg, name, form):
    layer, x, graph = layer_and_inputs(pyg, name, device, 0 if form == "no edges" else 300)
    if "EdgeIndex" in form:
        graph = pyg.EdgeIndex(graph, sparse_size=(40, 40))
    if form == "sorted EdgeIndex":
        graph = graph.sort_by("col")[0].fill_cache_()
    if form == "csr":
        graph = pyg.utils.to_torch_csr_tensor(graph, size=(40, 40))
    expected = layer_results(layer, x, graph)
    with tg.patch():
        actual, ran = watch(layer_results, layer, x, graph)
    assert form == "no edges" or {"_grouped_softmax", "_grouped_softmax_grad"} <= ran
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)
