"""`mv` and `mv_grad` with a sparse matrix."""

import itertools

import oracles
import pytest
import torch
from attention_oracles import check_derivatives, gradients, memory_used, tiny
from errors import DOUBLE, FLOAT, raises
from helpers import LAYOUTS, ops, randn
from oracles import assert_close
from patterns import (
    COO,
    CSC,
    CSR,
    SPARSE_LAYOUTS,
    assert_owns_equal_indices,
    assert_same_pattern,
    index_tensors,
    random_mask,
    rebuild,
    stored,
    to_sparse,
    uncoalesced,
    with_values,
)

import torch_gradops as tg
from torch_gradops import functions

layouts = pytest.mark.parametrize("layout", [COO, CSR], ids=["coo", "csr"])
wide_dtypes = pytest.mark.parametrize("wide", [torch.float64, torch.complex128], ids=str)


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64", "complex64", "complex128"])
def dtype(request):
    return getattr(torch, request.param)


class Problem:
    def __init__(self, mask, layout, device, dtype=torch.float32, index_dtype=torch.int64):
        shape = mask.shape
        self.grad, dense, self.vec = (
            randn(s, device, dtype) for s in (shape[:1], shape, shape[1:])
        )
        self.dense = dense.masked_fill(~mask.to(device), 0)
        self.mat = to_sparse(dense, mask, layout, index_dtype)
        places = mask.T.nonzero().flip(1) if layout == CSC else mask.nonzero()
        self.at = tuple(places.to(device).T)

    def check_gradients(self, grad_mat, grad_vec):
        outer, adjoint = oracles.mv_grad(self.grad, self.dense, self.vec)
        assert grad_mat.dtype == grad_vec.dtype == self.dense.dtype
        assert_same_pattern(grad_mat, self.mat)
        assert_close(stored(grad_mat), outer[self.at], "grad_mat")
        assert_close(grad_vec, adjoint, "grad_vec")

    def check(self, function=tg.mv, mat=None):
        mat = self.mat if mat is None else mat
        out, *results = gradients(function, [mat, self.vec], self.grad)
        assert (out.layout, out.dtype) == (torch.strided, mat.dtype)
        # mat @ vec is the vector's gradient in the product with mat's adjoint.
        assert_close(out, oracles.mv_grad(self.vec, self.dense.mH, self.grad)[1], "out")
        self.check_gradients(*results)
        self.check_gradients(*ops.mv_grad(self.grad, mat, self.vec))


@layouts
def test_dtypes(device, dtype, layout):
    for index_dtype in (torch.int32, torch.int64):
        for shape in [(7, 5), (40, 301)]:
            Problem(random_mask(shape), layout, device, dtype, index_dtype).check()


@layouts
@pytest.mark.parametrize("transpose", [False, True], ids=["rows", "columns"])
def test_line_lengths(device, layout, transpose):
    for lengths in ([128, 129, 0, 256, 257, 300, 1, 0], [2, 33_000, 0]):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        for dtype in (torch.float32, torch.float64):
            Problem(mask.T if transpose else mask, layout, device, dtype).check()


def test_the_operator_takes_csc(device, dtype):
    problem = Problem(random_mask((40, 301)), CSC, device, dtype)
    problem.check_gradients(*ops.mv_grad(problem.grad, problem.mat, problem.vec))


def test_a_csc_leaf_gets_the_gradient_that_torch_gives(device):
    problem = Problem(random_mask((9, 12)), CSC, device)
    mat = problem.mat.requires_grad_()
    tg.mv(mat, problem.vec).backward(problem.grad)
    torch.testing.assert_close(mat.grad.to_dense(), problem.grad.outer(problem.vec))


def test_uncoalesced_coo(device, dtype):
    problem = Problem(random_mask((9, 12)), COO, device, dtype)
    problem.check(mat=uncoalesced(problem.mat))


def test_each_duplicate_value_gets_the_whole_gradient(device):
    graph = tiny(device)
    indices = torch.stack([graph.row, graph.col])
    values, vec, grad = (randn((n,), device) for n in (graph.nnz, 4, 3))
    actual = gradients(
        lambda w, x: tg.mv(tg.sparse_coo_tensor(indices, w, (3, 4)), x), [values, vec], grad
    )
    expected = gradients(lambda w, x: graph.sum_rows(w * x[graph.col]), [values, vec], grad)
    torch.testing.assert_close(actual, expected)


@layouts
def test_output_masks(device, layout):
    problem = Problem(random_mask((9, 12)), layout, device)
    arguments = problem.grad, problem.mat, problem.vec
    grad_mat, unwanted = ops.mv_grad(*arguments, [True, False])
    also_unwanted, grad_vec = ops.mv_grad(*arguments, [False, True])
    assert unwanted is None and also_unwanted is None
    assert ops.mv_grad(*arguments, [False, False]) == (None, None)
    assert_owns_equal_indices(grad_mat, problem.mat)
    problem.check_gradients(grad_mat, grad_vec)


@layouts
def test_strides(device, layout):
    problem = Problem(random_mask((9, 12)), layout, device)
    grad, vec = problem.grad, problem.vec
    for arrange in LAYOUTS[2:]:
        problem.grad, problem.vec = arrange(grad), arrange(vec)
        problem.check(mat=with_values(problem.mat, arrange(stored(problem.mat))))
    problem.grad, problem.vec = grad[:1].expand(9), vec[:1].expand(12)
    problem.check()


@layouts
def test_lazily_conjugated_vectors(device, layout):
    problem = Problem(random_mask((9, 12)), layout, device, torch.complex64)
    problem.grad, problem.vec = problem.grad.conj(), problem.vec.conj()
    problem.check()


@layouts
@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (3, 0), (0, 0)], ids=str)
def test_no_stored_entries(device, layout, shape):
    grad, dense, vec = (randn(s, device) for s in (shape[:1], shape, shape[1:]))
    mat = to_sparse(dense, torch.zeros(shape, dtype=torch.bool), layout)
    out, grad_mat, grad_vec = gradients(tg.mv, [mat, vec], grad)
    assert (out.tolist(), grad_vec.tolist()) == ([0] * shape[0], [0] * shape[1])
    assert (grad_mat.layout, grad_mat.shape, grad_mat._nnz()) == (layout, shape, 0)


@layouts
def test_a_huge_matrix_takes_memory_for_its_entries_only(device, layout):
    n = 200_000
    line = torch.arange(n, device=device)
    mirrored, values = line.flip(0), randn((n,), device)
    if layout == COO:
        mat = torch.sparse_coo_tensor(torch.stack([line, mirrored]), values, (n, n))
    else:
        offsets = torch.arange(n + 1, device=device)
        mat = torch.sparse_compressed_tensor(offsets, mirrored, values, (n, n), layout=layout)
    vec, grad, results = randn((n,), device), randn((n,), device), []
    assert memory_used(lambda: results.extend(gradients(tg.mv, [mat, vec], grad)), device) < 400 * n
    torch.testing.assert_close(results[0], values * vec.flip(0))
    torch.testing.assert_close(stored(results[1]), grad * vec.flip(0))
    torch.testing.assert_close(results[2], (values * grad).flip(0))


@layouts
def test_a_matrix_used_twice(device, layout):
    problem = Problem(random_mask((8, 8)), layout, device, torch.float64)
    expected = gradients(lambda m, x: m @ (m @ x), [problem.dense, problem.vec], problem.grad)
    actual = gradients(lambda m, x: tg.mv(m, tg.mv(m, x)), [problem.mat, problem.vec], problem.grad)
    assert actual[1].layout == layout
    actual[1] = stored(actual[1].coalesce() if layout == COO else actual[1])
    torch.testing.assert_close(actual, [expected[0], expected[1][problem.at], expected[2]])


@layouts
def test_a_leaf_accumulates_its_gradient(device, layout):
    problem = Problem(random_mask((9, 12)), layout, device)
    mat, vec = problem.mat.requires_grad_(), problem.vec.requires_grad_()
    for _ in range(2):
        tg.mv(mat, vec).backward(problem.grad / 2)
    assert mat.grad.layout == layout
    expected = problem.grad.outer(vec.detach()) * (problem.dense != 0), problem.grad @ problem.dense
    torch.testing.assert_close((mat.grad.to_dense(), vec.grad), expected)


@layouts
def test_function_class(device, layout):
    for dtype in (torch.bfloat16, torch.float32, torch.complex128):
        Problem(random_mask((9, 12)), layout, device, dtype).check(functions.Mv.apply)


@layouts
@wide_dtypes
def test_derivatives_in_the_vectors(device, layout, wide):
    problem = Problem(random_mask((4, 5)), layout, device, wide)
    mat, vec = problem.mat, problem.vec
    check_derivatives(lambda x: tg.mv(mat, x).square(), [vec])
    check_derivatives(lambda g: ops.mv_grad(g, mat, vec, [False, True])[1].square(), [problem.grad])


@pytest.mark.parametrize("form", ["coo", "uncoalesced", "csr"])
@wide_dtypes
def test_derivatives_in_the_values(device, form, wide):
    problem = Problem(random_mask((4, 5)), CSR if form == "csr" else COO, device, wide)
    like = uncoalesced(problem.mat) if form == "uncoalesced" else problem.mat

    def backward(grad, values, vec):
        grad_mat, grad_vec = ops.mv_grad(grad, rebuild(like, values), vec)
        return torch.cat([tg.values(grad_mat), grad_vec])

    for function, operands in [
        (lambda values, vec: tg.mv(rebuild(like, values), vec), [stored(like), problem.vec]),
        (backward, [problem.grad, stored(like), problem.vec]),
    ]:
        # No forward mode: PyTorch's sparse tensors cannot carry a tangent.
        inputs = [t.clone().requires_grad_() for t in operands]
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_block_and_integer_matrices_go_to_torch(monkeypatch):
    dense, vec = torch.randint(5, (4, 6)), torch.randint(5, (6,))
    monkeypatch.setattr(torch, "mv", lambda *operands: operands)
    cases = [(dense.float().to_sparse_bsr((2, 2)), vec.float())]
    cases += [(dense.to_sparse(layout=layout), vec) for layout in SPARSE_LAYOUTS.values()]
    for operands in cases:
        assert all(a is b for a, b in zip(tg.mv(*operands), operands, strict=True))


@layouts
def test_bad_operands(device, layout):
    problem = Problem(random_mask((4, 5)), layout, device)
    grad, mat, vec = problem.grad, problem.mat, problem.vec
    for name, argument, call, good in [
        ("mv", "vec", lambda t: tg.mv(mat, t), vec),
        ("mv_grad", "vec", lambda t: ops.mv_grad(grad, mat, t), vec),
        ("mv_grad", "grad", lambda t: ops.mv_grad(t, mat, vec), grad),
    ]:
        with raises(name, argument, r"\[3\]", rf"\[{len(good)}\]"):
            call(good[:3])
        with raises(name, argument, DOUBLE, FLOAT):
            call(good.double())
        if good.is_cuda:
            with raises(name, argument, "cpu", "cuda"):
                call(good.cpu())
    for shape, sparse_dims in [((2, 4, 5), slice(3)), ((4, 5, 2), slice(2))]:
        bad = to_sparse(randn(shape, device), random_mask(shape[sparse_dims]), layout)
        with raises("mv_grad", "mat"):
            ops.mv_grad(grad, bad, vec)


@pytest.mark.parametrize("layout", SPARSE_LAYOUTS.values(), ids=list(SPARSE_LAYOUTS))
def test_an_index_out_of_range_raises_on_the_cpu(layout):
    for which, value in itertools.product((0, -1), (-1, 1000)):
        problem = Problem(random_mask((4, 5)), layout, torch.device("cpu"))
        indices = index_tensors(problem.mat)
        (indices[0] if layout == COO else indices)[which][2] = value
        if layout != CSC:
            with pytest.raises(RuntimeError, match="mv"):
                tg.mv(problem.mat, problem.vec)
        for mask in ([True, False], [False, True]):
            with pytest.raises(RuntimeError, match="mv_grad"):
                ops.mv_grad(problem.grad, problem.mat, problem.vec, mask)


@pytest.mark.parametrize("used", [(0, 200_000), (0, 3), (199_990, 200_000), (70_000, 130_000)])
def test_coo_rows_between_long_runs_of_empty_ones(device, used):
    """Large enough for several threads. Whole numbers make every sum exact."""
    row, col = torch.randint(*used, (300_000,)), torch.randint(50, (300_000,))
    places = (row * 50 + col).unique()
    strided = torch.stack([places // 50, places % 50], 1).to(device).T
    values, vec = (torch.randint(-9, 9, (n,), device=device).float() for n in (len(places), 50))
    mat = torch.sparse_coo_tensor(strided, values, (200_000, 50), is_coalesced=True)
    expected = vec.new_zeros(200_000).index_add(0, strided[0], values * vec[strided[1]])
    assert torch.equal(tg.mv(mat, vec), expected)


def test_an_unsorted_row_is_named_on_the_cpu():
    indices, options = torch.tensor([[0, 2, 1, 3], [0, 0, 0, 0]]), {"check_invariants": False}
    mat = torch.sparse_coo_tensor(indices, torch.ones(4), (4, 1), is_coalesced=True, **options)
    with pytest.raises(RuntimeError, match="mv: the indices of .* sorted, but entry 2 is not"):
        tg.mv(mat, torch.ones(1))
