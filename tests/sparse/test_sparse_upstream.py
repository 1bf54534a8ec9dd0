"""Every form in which a gradient can reach a sparse softmax."""

import math

import pytest
import torch
from helpers import LOG_SOFTMAX, SOFTMAX, kinds, ops, stepped, transposed, upstream
from patterns import (
    COO,
    CSR,
    SPARSE_LAYOUTS,
    assert_owns_equal_indices,
    layouts,
    random_mask,
    stored,
    to_sparse,
    uncoalesced,
    with_values,
)
from sparse_checks import Problem, grad_op

import torch_gradops as tg


def gradient_forms(problem):
    """Yields a name, a gradient, and the same gradient as a dense tensor."""
    dense, mask, x = upstream(problem.dense), problem.mask, problem.x
    values = problem.gather(dense)
    yield "strided", dense, dense
    yield "transposed", transposed(dense), dense
    for name, expanded in (("row", dense[:1]), ("scalar", dense.flatten()[0])):
        yield f"expanded {name}", expanded.expand_as(dense), expanded.expand_as(dense)
    ignored = problem.scatter(values, math.nan).to(dense)
    yield "NaN outside the pattern", ignored, dense
    yield "copied indices", with_values(x, values, share=False), dense
    yield "stepped values", with_values(x, stepped(values)), dense
    one = dense.new_ones(())
    yield "stride-0 values", with_values(x, one.expand_as(values)), one.expand_as(dense)
    patterns = {
        "same": mask,
        # As many entries, so that only the indices themselves tell it from the output's.
        "shifted": mask.roll(1, -1),
        "disjoint": ~mask,
        "full": torch.ones_like(mask),
        "empty": torch.zeros_like(mask),
    }
    for name, pattern in patterns.items():
        kept = dense.cpu().clone()
        kept[~pattern] = 0
        for layout in SPARSE_LAYOUTS.values():
            index = torch.int32 if name in ("same", "full") else torch.int64
            yield f"{name} {layout}", to_sparse(dense, pattern, layout, index), kept
        if pattern.any():
            yield f"{name} uncoalesced", uncoalesced(to_sparse(dense, pattern, COO)), kept


@layouts
@pytest.mark.parametrize(
    ("shape", "dense_shape"),
    [((6, 8), ()), ((6, 8), (3,)), ((2, 6, 8), ())],
    ids=["2d", "hybrid", "batched"],
)
@kinds
def test_gradient_forms(device, layout, shape, dense_shape, kind):
    problem = Problem(random_mask(shape), dense_shape, layout, device)
    outs = [kind.function(problem.x, dim) for dim in range(problem.x.dim())]
    for name, grad, dense in gradient_forms(problem):
        for dim, out in enumerate(outs):
            result = grad_op(kind, layout)(grad, out, dim)
            assert_owns_equal_indices(result, out)
            problem.check_backward(kind, result, dense, out, dim, name)


@layouts
@kinds
def test_gradient_forms_in_every_dtype(device, dtype, layout, kind):
    """A constant gradient vanishes in a softmax, but not in its logarithm."""
    problem = Problem(random_mask((6, 8)), (), layout, device, dtype, torch.int32)
    out = kind.function(problem.x, 1)
    for name, grad, dense in gradient_forms(problem):
        # Leaves `dim` at its default.
        problem.check_backward(kind, grad_op(kind, layout)(grad, out), dense, out, 1, name)


@layouts
def test_gradient_in_blocks_or_with_other_dense_dims(device, layout):
    problem = Problem(random_mask((6, 8)), (), layout, device)
    out, dense = tg.softmax(problem.x, 1), upstream(problem.dense)
    dense[:2] = 0
    host = dense.cpu()
    for grad in (host.to_sparse_bsr((2, 2)), host.to_sparse_bsc((2, 4)), host.to_sparse(1)):
        result = grad_op(SOFTMAX, layout)(grad.to(device), out, 1)
        problem.check_backward(SOFTMAX, result, dense, out, 1, grad.layout)


@layouts
def test_gradient_with_no_dense_dims_for_a_hybrid_output(device, layout):
    problem = Problem(random_mask((6, 8)), (3,), layout, device)
    out, dense = tg.softmax(problem.x, 1), upstream(problem.dense).relu()
    result = grad_op(SOFTMAX, layout)(to_sparse(dense, dense.cpu() != 0, COO), out, 1)
    problem.check_backward(SOFTMAX, result, dense, out, 1)


@pytest.mark.parametrize("layout", [COO, CSR], ids=["coo", "csr"])
@pytest.mark.parametrize("use", ["to_dense", "matmul", "values", "values_sum", "fan_out"])
def test_gradients_made_by_stock_ops(device, layout, use):
    problem = Problem(random_mask((6, 8)), (), layout, device)
    x = problem.x.detach().requires_grad_()
    kind = LOG_SOFTMAX  # unlike softmax, it has a gradient when its output is simply summed
    out, dense = kind.function(x, -1), upstream(problem.dense)
    if use == "to_dense":
        loss = (out.to_dense() * dense).sum()
    elif use == "matmul":
        loss = (out @ torch.eye(8, device=device) * dense).sum()
    elif use == "values":
        loss = (out.values() * problem.gather(dense)).sum()
    elif use == "values_sum":
        loss, dense = out.values().sum(), torch.ones_like(dense)
    else:
        extra = upstream(dense)
        loss = (out.values() * problem.gather(dense) + tg.values(out) * problem.gather(extra)).sum()
        dense = dense + extra
    (result,) = torch.autograd.grad(loss, x)
    assert stored(result).shape == stored(out).shape
    problem.check_backward(kind, result, dense, out, -1)


@pytest.mark.parametrize("columns", [64, 100, 5000])
def test_long_rows_out_of_order(device, columns):
    out = tg.softmax(torch.randn(3, columns, device=device).to_sparse_csr(), 1)
    col = torch.rand(3, columns, device=device).argsort()[:, 1:]
    values, crow = torch.randn(col.shape, device=device), torch.arange(4, device=device)
    grad = torch.sparse_csr_tensor(crow * (columns - 1), col.flatten(), values.flatten(), out.shape)
    dense = values.new_zeros(out.shape).scatter(1, col, values)
    actual, expected = (ops.softmax_csr_grad(g, out).values() for g in (grad, dense))
    assert torch.equal(actual, expected)
