"""`mv_grad` and the strided `mv`."""

import itertools

import oracles
import pytest
import torch
from helpers import LAYOUTS, check_mv_grad, ops, randn, threshold, transposed, unchanged
from oracles import assert_close

import torch_gradops as tg

BOTH = [(True, True)]


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64", "complex64", "complex128"])
def dtype(request):
    return getattr(torch, request.param)


def operands(shape, device, dtype):
    return [randn(s, device, dtype) for s in (shape[:1], shape, shape[1:])]


@pytest.mark.parametrize("arrange", [unchanged, transposed], ids=["row_major", "column_major"])
def test_shapes(device, dtype, arrange):
    widths = [*range(1, 10), 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257]
    shapes = [(67, width) for width in widths] + [(1, 1), (1, 300), (2, 1023), (33, 1024)]
    shapes += [(9, 4097), (20_001, 3), (3, 20_001), (1025, 64), (301, 197)]
    if device.type == "cuda":
        shapes += [(70_001, 64), (64, 70_001), (2049, 2048), (1031, 4097), (2**20 + 1, 2)]
    for shape in shapes:
        grad, mat, vec = operands(shape, device, dtype)
        check_mv_grad(grad, arrange(mat), vec, BOTH)


def test_blocks_that_take_many_rows(cuda, dtype):
    with threshold("mv_least_blocks", 1):
        for shape in [(3001, 4096), (9001, 2049)]:
            check_mv_grad(*operands(shape, cuda, dtype), BOTH)


def test_each_output_mask(device, dtype):
    for shape in [(1, 1), (5, 1), (1, 5), (37, 64), (130, 33), (3, 1031)]:
        grad, mat, vec = operands(shape, device, dtype)
        masks = list(itertools.product([True, False], repeat=2))
        check_mv_grad(grad, mat, vec, masks)
        check_mv_grad(grad, transposed(mat), vec, masks)


def test_strided_operands(device, dtype):
    grad, mat, vec = operands((45, 72), device, dtype)
    for arrange_mat, arrange in itertools.product(LAYOUTS, LAYOUTS[1:4]):
        check_mv_grad(arrange(grad), arrange_mat(mat), arrange(vec))
    check_mv_grad(grad, LAYOUTS[-1](mat.T).T, vec)


def test_stride_zero(device, dtype):
    grad, mat, vec = operands((45, 72), device, dtype)
    check_mv_grad(grad[:1].expand(45), mat, vec)
    check_mv_grad(grad, mat, vec[:1].expand(72))
    for part in (mat[:1], mat[:, :1], mat[:1, :1]):
        check_mv_grad(grad, part.expand(45, 72), vec)


def test_lazily_conjugated_and_negated_operands(device):
    tensors = operands((9, 12), device, torch.complex64)
    for flags in itertools.product([False, True], repeat=3):
        check_mv_grad(*(t.conj() if flag else t for t, flag in zip(tensors, flags, strict=True)))
    check_mv_grad(*(t.conj().imag for t in tensors))


def test_nan_stays_in_its_column(device):
    grad, mat, vec = operands((70, 37), device, torch.float32)
    expected_mat, expected_vec = oracles.mv_grad(grad, mat, vec)
    mat[3, 0] = torch.nan
    grad_mat, grad_vec = ops.mv_grad(grad, mat, vec)
    assert_close(grad_mat, expected_mat)
    assert_close(grad_vec[1:], expected_vec[1:])
    assert grad_vec[0].isnan()


@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)], ids=str)
def test_drop_in(device, dtype, needs):
    grad, mat, vec = operands((37, 50), device, dtype)
    out = tg.mv(mat.requires_grad_(needs[0]), vec.requires_grad_(needs[1]))
    # mat @ vec is the vector's gradient in the product with mat's adjoint.
    assert_close(out, oracles.mv_grad(vec, mat.mH, grad)[1], saved_roundings=1)
    out.backward(grad)
    for t, expected in zip((mat, vec), oracles.mv_grad(grad, mat, vec), strict=True):
        if t.requires_grad:
            assert_close(t.grad, expected)
        else:
            assert t.grad is None
