"""`mm` and `mm_grad`, and the stock products that `patch()` sends to them."""

import operator

import pytest
import torch
from attention_oracles import check_derivatives, gradients, memory_used
from errors import DOUBLE, FLOAT, raises
from helpers import ops, randn, transposed
from patch_checks import watch
from patterns import (
    COO,
    CSC,
    CSR,
    SPARSE_LAYOUTS,
    assert_same_pattern,
    index_tensors,
    random_mask,
    rebuild,
    stored,
    to_sparse,
    uncoalesced,
)

import torch_gradops as tg

layouts = pytest.mark.parametrize("layout", SPARSE_LAYOUTS.values(), ids=list(SPARSE_LAYOUTS))
DTYPES = [torch.half, torch.bfloat16, torch.float32, torch.float64, torch.cfloat, torch.cdouble]
STOCK_PRODUCTS = {"at": operator.matmul, "matmul": torch.matmul, "mm": torch.mm}


def exact(tensor):
    return tensor.to(torch.cdouble if tensor.is_complex() else torch.double)


def assert_near(actual, expected, roundings=1):
    """A sum in float32 adds a few errors to that of rounding the result."""
    epsilon = torch.finfo(actual.dtype).eps * roundings * (1 if actual.element_size() == 2 else 8)
    size = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(exact(actual), expected, rtol=0, atol=epsilon * size)


class Problem:
    def __init__(self, mask, width, layout, device, dtype=torch.float32, index_dtype=torch.int64):
        rows, cols = mask.shape
        self.grad, dense, self.other = (
            randn(shape, device, dtype) + 1 for shape in ((rows, width), mask.shape, (cols, width))
        )
        self.dense = dense.masked_fill(~mask.to(device), 0)
        self.mat = to_sparse(dense, mask, layout, index_dtype)
        places = mask.T.nonzero().flip(1) if layout == CSC else mask.nonzero()
        self.at = tuple(places.to(device).T)

    def check(self, function=tg.mm, mat=None):
        mat = self.mat if mat is None else mat
        grad, dense, other = map(exact, (self.grad, self.dense, self.other))
        out, *results = gradients(function, [mat, self.other], self.grad)
        assert (out.layout, out.dtype, out.is_contiguous()) == (torch.strided, mat.dtype, True)
        assert_near(out, dense @ other)
        for grad_mat, grad_other in (results, ops.mm_grad(self.grad, mat, self.other)):
            assert_same_pattern(grad_mat, self.mat)
            assert_near(stored(grad_mat), (grad @ other.mH)[self.at])
            assert_near(grad_other, dense.mH @ grad)


@layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_and_widths(device, layout, dtype):
    for index_dtype, width in [(torch.int32, 1), (torch.int64, 3), (torch.int32, 70)]:
        Problem(random_mask((40, 301)), width, layout, device, dtype, index_dtype).check()


def test_uncoalesced_coo(device):
    problem = Problem(random_mask((9, 12)), 3, COO, device)
    problem.check(mat=uncoalesced(problem.mat))


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.cfloat], ids=str)
def test_strides_and_lazy_conjugates(device, layout, dtype):
    problem = Problem(random_mask((9, 12)), 4, layout, device, dtype)
    grad, other = problem.grad, problem.other
    for arrange in (transposed, torch.conj, lambda t: t[:1, :1].expand_as(t), lambda t: t[:, 1:2]):
        problem.grad, problem.other = arrange(grad), arrange(other)
        problem.check()


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.cfloat], ids=str)
def test_empty_extents(device, layout, dtype):
    for shape in [(3, 4), (0, 4), (3, 0), (0, 0)]:
        Problem(torch.zeros(shape, dtype=torch.bool), 2, layout, device, dtype).check()
    Problem(random_mask((3, 4)), 0, layout, device, dtype).check()


@layouts
def test_output_masks(device, layout):
    problem = Problem(random_mask((9, 12)), 3, layout, device)
    arguments = problem.grad, problem.mat, problem.other
    grad_mat, grad_other = ops.mm_grad(*arguments)
    first, second = ops.mm_grad(*arguments, [True, False]), ops.mm_grad(*arguments, [False, True])
    assert first[1] is None and torch.equal(stored(first[0]), stored(grad_mat))
    assert second[0] is None and torch.equal(second[1], grad_other)
    assert ops.mm_grad(*arguments, [False, False]) == (None, None)


@pytest.mark.parametrize("layout", [COO, CSR], ids=["coo", "csr"])
@pytest.mark.parametrize("dtype", [torch.double, torch.cdouble], ids=str)
def test_derivatives(device, layout, dtype):
    problem = Problem(random_mask((4, 5)), 2, layout, device, dtype)
    like = problem.mat

    def backward(grad, values, other):
        grad_mat, grad_other = ops.mm_grad(grad, rebuild(like, values), other)
        return torch.cat([tg.values(grad_mat), grad_other.flatten()])

    check_derivatives(lambda other: tg.mm(like, other).square(), [problem.other])
    for function, operands in [
        (lambda values, other: tg.mm(rebuild(like, values), other), [stored(like), problem.other]),
        (backward, [problem.grad, stored(like), problem.other]),
    ]:
        inputs = [t.clone().requires_grad_() for t in operands]
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@layouts
def test_vmap_over_the_strided_operand(device, layout):
    problem = Problem(random_mask((4, 5)), 3, layout, device, torch.double)
    batch = randn((5, 2, 3), device, torch.double)
    actual = torch.vmap(lambda other: tg.mm(problem.mat, other), in_dims=1)(batch)
    assert_near(actual, problem.dense @ batch.transpose(0, 1))


@layouts
def test_autocast(device, layout):
    problem = Problem(random_mask((9, 12)), 3, layout, device)
    mat, other = problem.mat.requires_grad_(), problem.other.requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        out = tg.mm(mat, other) + tg.mm(mat, other.bfloat16())
    assert out.dtype == torch.bfloat16
    out.backward(problem.grad.bfloat16())
    grad, dense, other = map(exact, (problem.grad, problem.dense, other.detach()))
    assert_near(out.detach(), 2 * dense @ other, 2)
    assert_near(mat.grad.to_dense().bfloat16(), 2 * grad @ other.T * (dense != 0), 2)


def test_other_operands_go_to_torch(monkeypatch):
    dense, other = torch.rand(4, 6), torch.rand(6, 2)
    monkeypatch.setattr(torch, "mm", lambda *operands: operands)
    for operands in [
        (dense, other),
        (dense.to_sparse_bsr((2, 2)), other),
        (dense.to_sparse(), other.to_sparse()),
        (dense.long().to_sparse(), other.long()),
    ]:
        assert all(a is b for a, b in zip(tg.mm(*operands), operands, strict=True))


@layouts
def test_bad_operands(device, layout):
    problem = Problem(random_mask((4, 5)), 2, layout, device)
    grad, mat, other = problem.grad, problem.mat, problem.other
    for name, argument, call, good in [
        ("mm", "other", lambda t: tg.mm(mat, t), other),
        ("mm_grad", "other", lambda t: ops.mm_grad(grad, mat, t), other),
        ("mm_grad", "grad", lambda t: ops.mm_grad(t, mat, other), grad),
    ]:
        with raises(name, argument, r"\[3, 2\]", rf"\[{len(good)}, 2\]"):
            call(good[:3])
        with raises(name, argument, "2-D"):
            call(good[:, 0])
        with raises(name, argument, DOUBLE, FLOAT):
            call(good.double())
    with raises("mm_grad", "mat", "sparse"):
        ops.mm_grad(grad, problem.dense, other)


@layouts
@pytest.mark.parametrize("width", [1, 3])
def test_an_index_out_of_range_raises_on_the_cpu(layout, width):
    for which in (0, -1):
        for value in (-1, 1000):
            problem = Problem(random_mask((4, 5)), width, layout, torch.device("cpu"))
            indices = index_tensors(problem.mat)
            (indices[0] if layout == COO else indices)[which][2] = value
            with pytest.raises(RuntimeError, match="mm: the indices of input must"):
                tg.mm(problem.mat, problem.other)
            for mask in ([True, False], [False, True]):
                with pytest.raises(RuntimeError, match="mm_grad: .*mat"):
                    ops.mm_grad(problem.grad, problem.mat, problem.other, mask)


@pytest.mark.parametrize("width", [1, 40])
def test_a_bad_column_is_named_with_its_position(width):
    crow, col = torch.tensor([0, 1, 3]), torch.tensor([0, 1, 7])
    mat = torch.sparse_csr_tensor(crow, col, torch.ones(3), (2, 5), check_invariants=False)
    with raises("mm", "input", r"below \(5\), but has \(7\) at position 2"):
        tg.mm(mat, torch.ones(5, width))


@layouts
@pytest.mark.parametrize("name", STOCK_PRODUCTS)
@pytest.mark.parametrize("columns", [(3,), ()], ids=["matrix", "vector"])
def test_a_patched_product_of_our_result(device, layout, name, columns):
    product = STOCK_PRODUCTS[name] if columns or name != "mm" else torch.mv
    problem = Problem(random_mask((9, 12)), 1, layout, device, torch.double)
    other, grad = (randn((n, *columns), device, torch.double) + 1 for n in (12, 9))
    with tg.patch():
        (out, grad_mat, grad_other), used = watch(
            gradients, lambda a, x: product(tg.softmax(a, 1), x), [problem.mat, other], grad
        )

    def formula(a, x):
        weights = a.exp() * (problem.dense != 0)
        return weights / weights.sum(1, keepdim=True).clamp_min(1e-100) @ x

    assert ("_mm" if columns else "_mv") in used
    expected = gradients(formula, [problem.dense, other], grad)
    torch.testing.assert_close([out, grad_mat.to_dense(), grad_other], expected)


@layouts
def test_a_patched_product_under_autocast(device, layout):
    problem = Problem(random_mask((9, 12)), 3, layout, device)

    def step(product):
        with tg.patch(), torch.autocast(device.type, torch.bfloat16):
            out, grad_mat, grad_other = gradients(
                lambda a, x: product(tg.softmax(a, 1), x).float(),
                [problem.mat, problem.other],
                problem.grad,
            )
        return out, grad_mat.to_dense(), grad_other

    torch.testing.assert_close(step(operator.matmul), step(tg.mm))


@pytest.mark.parametrize("layout", [COO, CSR], ids=["coo", "csr"])
def test_other_patched_products_keep_the_stock_gradient(device, layout):
    problem = Problem(random_mask((9, 12)), 3, layout, device)
    for mat in (problem.mat, problem.dense):
        with tg.patch():
            (_, grad_mat, _), used = watch(
                gradients, operator.matmul, [mat, problem.other], problem.grad
            )
        assert not used
        torch.testing.assert_close(grad_mat, problem.grad @ problem.other.T)


def test_undoing_the_patch_restores_the_products():
    problem = Problem(random_mask((9, 12)), 3, CSR, torch.device("cpu"))
    operands = [problem.dense, problem.other]
    expected = gradients(torch.mm, operands, problem.grad)

    def compiled():
        torch.compiler.reset()
        function = torch.compile(lambda a, x: a @ x, backend="aot_eager", fullgraph=True)
        return gradients(function, operands, problem.grad)

    torch.ops.aten.mm.default._dispatch_cache.clear()
    with tg.patch():
        torch.testing.assert_close(compiled(), expected)
    torch.testing.assert_close(compiled(), expected)
    weights = tg.softmax(problem.mat.requires_grad_(), 1)
    assert not watch(lambda: (weights @ problem.other, torch.sparse.mm(weights, problem.other)))[1]


@layouts
@pytest.mark.parametrize(
    "product", [operator.matmul, torch.sparse.mm, tg.mm], ids=["at", "sparse", "ours"]
)
def test_a_product_of_a_softmax_takes_memory_for_its_entries_only(device, layout, product):
    n = 20_000
    line = torch.arange(n, device=device)
    columns = torch.stack([line // 2, n - 1 - line // 2], 1).flatten()
    indices = torch.stack([line.repeat_interleave(2), columns])
    scores = torch.sparse_coo_tensor(indices, torch.ones(2 * n, device=device), (n, n)).coalesce()
    operands = [scores.to_sparse(layout=layout), randn((n, 4), device) + 1]
    grad, results = randn((n, 4), device), []

    def step():
        results.extend(gradients(lambda a, x: product(tg.softmax(a, 1), x), operands, grad))

    with tg.patch():
        assert memory_used(step, device) < 1000 * n
    torch.testing.assert_close(results[0], operands[1][columns].view(n, 2, 4).mean(1))
    assert (results[1].layout, results[1]._nnz()) == (layout, 2 * n)
