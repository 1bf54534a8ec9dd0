"""The sparse constructors and `values`: results, accumulation and memory."""

import oracles
import pytest
import torch
from helpers import KINDS, forward_backward, randn, upstream
from oracles import Along, Groups, assert_close
from patterns import (
    COO,
    CSR,
    assert_same_pattern,
    layouts,
    random_mask,
    rebuild,
    segments,
    stored,
    to_sparse,
    uncoalesced,
)
from sparse_checks import Problem

import torch_gradops as tg

constructible = pytest.mark.parametrize("layout", [COO, CSR], ids=["coo", "csr"])
shapes = pytest.mark.parametrize(
    ("shape", "dense_shape"),
    [((5, 6), ()), ((5, 6), (3,)), ((2, 5, 6), ()), ((2, 5, 6), (3,))],
    ids=["2d", "hybrid", "batched", "batched_hybrid"],
)


@constructible
@shapes
def test_round_trip(device, dtype, layout, shape, dense_shape):
    like = Problem(random_mask(shape), dense_shape, layout, device, dtype, torch.int32).x
    v, grad = stored(like), upstream(stored(like))
    built = rebuild(like, v)
    assert_same_pattern(built.coalesce() if layout == COO else built, like)
    out, result = forward_backward(lambda t: tg.values(rebuild(like, t)), v, grad)
    assert torch.equal(out, v) and torch.equal(result, grad)


@layouts
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.complex128], ids=str)
def test_entries_of_any_size_are_looked_up(device, layout, dtype):
    problem = Problem(random_mask((5, 6)), (3,), layout, device)
    dense = torch.randint(100, problem.dense.shape, device=device).to(dtype)
    assert torch.equal(torch.ops.gradops._values_at(dense, problem.x), problem.gather(dense))


@constructible
@shapes
def test_constructor_picks_its_entries_from_any_gradient(device, layout, shape, dense_shape):
    problem = Problem(random_mask(shape), dense_shape, layout, device)
    dense, other = upstream(problem.dense), problem.mask.roll(1, -1)
    dense[~other.to(device)] = 0
    # Autograd itself admits only strided, COO and the output's own layout.
    grads = [to_sparse(dense, other, to) for to in (COO, layout)]
    for grad in (dense, uncoalesced(grads[0]), *grads):
        _, result = forward_backward(lambda t: rebuild(problem.x, t), stored(problem.x), grad)
        assert torch.equal(result, problem.gather(dense)), grad.layout


@layouts
@shapes
def test_values_of_a_sparse_leaf(device, layout, shape, dense_shape):
    problem = Problem(random_mask(shape), dense_shape, layout, device)
    grad = upstream(stored(problem.x))
    out, result = forward_backward(tg.values, problem.x, grad)
    assert torch.equal(out, stored(problem.x))
    assert stored(result).numel() == grad.numel()
    assert torch.equal(result.cpu().to_dense().double(), problem.scatter(grad, 0))


def test_duplicates_are_kept_until_values_sums_them(device):
    indices = torch.tensor([[1, 0, 1, 0], [2, 1, 2, 0]], device=device)
    v = torch.tensor([1.0, 2, 4, 8], device=device, requires_grad=True)
    x = tg.sparse_coo_tensor(indices, v, (2, 3))
    assert not x.is_coalesced() and torch.equal(x._indices(), indices)
    out = tg.values(x)
    out.backward(v.new_tensor([10, 20, 30]))
    assert out.tolist() == [8, 2, 5]
    assert v.grad.tolist() == [30, 20, 30, 10]


@constructible
@shapes
@pytest.mark.parametrize("shared", ["values", "output", "input", "leaf"])
def test_gradients_accumulate(device, layout, shape, dense_shape, shared):
    """Torch's own sum of two batched or hybrid CSR tensors is wrong, and raises nothing."""
    problem = Problem(random_mask(shape), dense_shape, layout, device, torch.float64)
    dim = len(shape) - 1
    v = stored(problem.x).clone().requires_grad_()
    weights = upstream(v), upstream(v)
    x = rebuild(problem.x, v)
    out = tg.softmax(x, dim)
    first = tg.values(out)
    second = {
        "values": lambda: first,
        "output": lambda: tg.values(out),
        "input": lambda: tg.values(tg.softmax(x, dim)),
        "leaf": lambda: tg.values(tg.softmax(rebuild(problem.x, v), dim)),
    }[shared]()
    (first * weights[0] + second * weights[1]).sum().backward()
    grad, y = problem.scatter(sum(weights), 0), problem.scatter(first, 0)
    expected = problem.gather(oracles.softmax_grad(grad, y, Along(dim)).value)
    torch.testing.assert_close(v.grad.cpu(), expected, rtol=1e-10, atol=1e-13)


@constructible
@pytest.mark.parametrize("dim", [0, 1])
def test_memory_on_a_million_squared(device, layout, dim):
    """Anything of size rows x cols would be terabytes, so on the CPU finishing is the proof."""
    n = 10**6
    ptr, row = segments((torch.arange(n) % 50 == 49) * 4, device)
    col = torch.arange(len(row), device=device) % 4 * (n // 4) + row % 1000
    v = randn((len(row),), device).requires_grad_()
    grad, rows = upstream(v), Groups(row if dim == 1 else col)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    for kind in KINDS:
        if layout == COO:
            x = tg.sparse_coo_tensor(torch.stack([row, col]), v, (n, n))
        else:
            x = tg.sparse_csr_tensor(ptr, col, v, (n, n))
        out = tg.values(kind.function(x, dim))
        (first,) = torch.autograd.grad(out, v, grad, create_graph=True)
        (second,) = torch.autograd.grad(first, v, grad)
        assert_close(out, kind.oracle(v, rows))
        assert_close(first, kind.grad_oracle(grad, out, rows))
        leaf = v.detach().double().requires_grad_()
        groups = (row if dim == 1 else col).unique(return_inverse=True)[1]
        plain = leaf.exp() / leaf.new_zeros(len(leaf)).index_add(0, groups, leaf.exp())[groups]
        plain = plain.log() if kind.name == "log_softmax" else plain
        (expected,) = torch.autograd.grad(plain, leaf, grad.double(), create_graph=True)
        (expected,) = torch.autograd.grad(expected, leaf, grad.double())
        torch.testing.assert_close(second, expected.float(), rtol=1e-4, atol=1e-4)
    if device.type == "cuda":
        assert torch.cuda.max_memory_allocated() - before < 128 * (n + len(row))
