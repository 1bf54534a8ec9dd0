"""16-bit results are accurate far from zero, and sums keep their small terms at any length."""

import pytest
import torch
from interface import CALLS, over
from operands import Draw, LongDraw, assert_near
from table_case import Case

import torch_gradops as tg

half_dtypes = pytest.mark.parametrize("dtype", ["float16", "bfloat16"], indirect=True)


def is_attention(entry):
    return "attention" in entry.name


def far_from_zero(entry, device, dtype):
    return Case(entry, device, draw=Draw(entry.form, device, dtype, mean=5.0))


@half_dtypes
@over(CALLS)
def test_results_are_rounded_once(entry, device, dtype):
    case = far_from_zero(entry, device, dtype)
    results = case.run({})
    assert {result.dtype for result in results} == {torch.float32 if entry.scores_rows else dtype}
    # PyTorch's forward pass, which the patch leaves alone, rounds the logarithm as well.
    roundings = 4 if entry.name == "torch.log_softmax" else 1
    assert_near(results, case.formula({}), roundings * torch.finfo(dtype).eps)


@half_dtypes
@over(CALLS)
def test_gradients_far_from_zero(entry, device, dtype):
    case = far_from_zero(entry, device, dtype)
    assert_near(case.step(), case.expected(), 4 * torch.finfo(dtype).eps)


def has_sums(entry):
    adds = not (entry.is_view or entry.is_class or entry.is_patched or "trunc" in entry.name)
    return adds and entry.form in ("strided", "coo", "csr")


@pytest.mark.parametrize("long", ["rows", "columns"])
@over(CALLS, has_sums)
def test_long_sums_keep_their_terms(entry, device, long):
    """Added one by one in float32, these terms are 5e-4 off."""
    case = Case(entry, device, draw=LongDraw(entry.form, device, long))
    assert_near(case.step(), case.expected(), 5e-5, floor=1e-6 if is_attention(entry) else 1e-12)


def test_a_very_long_row_of_mv(device):
    mat = torch.full((2, 2**21), 0.1, device=device)
    assert_near([tg.mv(mat, mat[0])], [mat.double() @ mat[0].double()], 5e-5)
