"""Higher derivatives and forward mode of every score and option, and the memory of each path."""

import pytest
import torch
from attention_options import FORMS, forms, leaves_of, main_forms, run
from attention_oracles import Graph, check_derivatives, hubs, memory_used, peak_bytes, tiny
from helpers import randn

import torch_gradops as tg


def positional(function, given):
    return lambda *tensors: function(dict(zip(given, tensors, strict=True)))


@main_forms
def test_against_finite_differences(device, form):
    graph = tiny(device)
    given = form.operands(graph, 2, 2, 3, torch.float64)
    check_derivatives(positional(form.on(graph, return_weights=True), given), given.values())


@forms()
def test_third_derivatives(device, form):
    graph = hubs(device)
    leaves = leaves_of(form.operands(graph, 2, 3, dtype=torch.float64))

    def derivatives(results):
        torch.manual_seed(1)
        for _ in range(3):
            loss = sum((t.sin() * randn(t.shape, device, t.dtype, 1)).sum() for t in results)
            results = torch.autograd.grad(loss / 50, list(leaves.values()), create_graph=True)
        return results

    actual = derivatives(form.on(graph, return_weights=True)(leaves))
    torch.testing.assert_close(actual, derivatives(form.reference(graph, leaves)))


@main_forms
@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorised_jacobians_and_hessians(device, form, strategy):
    graph, functional = tiny(device), torch.autograd.functional
    given = form.operands(graph, 2, 2, dtype=torch.float64)
    inputs = tuple(given.values())

    def derivatives(function, strategy):
        function = positional(function, given)
        jacobian = functional.jacobian(function, inputs, vectorize=True, strategy=strategy)
        return jacobian, functional.hessian(
            lambda *x: sum(t.sin().sum() for t in function(*x)),
            inputs,
            vectorize=True,
            outer_jacobian_strategy=strategy,
        )

    actual = derivatives(form.on(graph, return_weights=True), strategy)
    # PyTorch can't vectorise forward mode over the backward pass of indexing.
    expected = derivatives(lambda x: form.reference(graph, x), "reverse-mode")
    torch.testing.assert_close(actual, expected)


@forms("dot_all", "gatv2_edge")
def test_one_operand_requires_grad(device, form):
    graph = hubs(device)
    given = form.operands(graph, 4, 8)
    expected, grads = run(form, graph, given)
    for name in given:
        leaf = given[name].detach().requires_grad_()
        out, weights = form.on(graph, return_weights=True)(given | {name: leaf})
        (actual,) = torch.autograd.grad((out, weights), leaf, grads)
        torch.testing.assert_close(actual, expected[name])


@forms("dot_grouped", "gat", "gatv2")
@pytest.mark.parametrize("path", ["fused", "second", "tangent", "wide"])
def test_no_features_are_stored_per_entry(device, form, path):
    graph = Graph(*torch.randint(50, (2, 10_000)), (50, 50), device)
    heads, width = 2, 1028 if path == "wide" else 256
    given = form.operands(graph, heads, width)

    def step():
        if path == "tangent":
            return torch.func.jvp(form.on(graph), (given,), (given,))
        found, _ = run(form, graph, given, create_graph=path == "second", dropout_p=0.5)
        return path == "second" and found[next(iter(given))].square().sum().backward()

    assert 0 < memory_used(step, device) < graph.nnz * heads * width * 4 / 2


@forms("dot", "dot_all", "gatv2", "gatv2_edge")
def test_the_fused_passes_allocate_little_beside_their_results(cuda, form):
    each = torch.arange(2**18)
    graph = Graph(each // 128, each % 2048, (2048, 2048), cuda)
    leaves = leaves_of(form.operands(graph, 8, 16))
    grad = torch.randn_like(form.on(graph)(leaves))
    used = peak_bytes(
        lambda: torch.autograd.grad(form.on(graph)(leaves), list(leaves.values()), grad)
    )
    results = grad.nbytes + sum(t.nbytes for t in leaves.values())
    # For each entry and head. Beside edge vectors, the passes hand on a score and a dot product.
    floats = 3 if "edge_key" in leaves else 1
    assert used - results < graph.nnz * 8 * 4 * floats


def test_a_half_scale_sums_its_gradient_over_batches_before_rounding(device):
    pattern = Graph(torch.tensor([0, 0]), torch.tensor([0, 1]), (1, 2), device).pattern
    half = {"dtype": torch.float16, "device": device}
    k = torch.tensor([0.0, 1000.0], **half).view(2, 1, 1)
    scale = torch.zeros((), **half, requires_grad=True)
    out = tg.sparse_attention(k[1:] / 1000, k, k.expand(2, 2, 1, 1), pattern, scale=scale)
    out.backward(torch.tensor([1, -0.875], **half).view(2, 1, 1, 1))
    assert scale.grad.item() == pytest.approx(0.125 * 500**2, rel=1e-3)


def test_the_inputs_alone_are_saved(device):
    form, graph, saved = FORMS["dot_all"], tiny(device), []
    leaves = leaves_of(form.operands(graph, 2, 4))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda t: t):
        form.on(graph, return_weights=True)(leaves)
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in leaves.values()}
