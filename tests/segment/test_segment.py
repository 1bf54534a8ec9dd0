"""The interface of `segment_softmax`, its log form and `segment_softmax_grad`."""

import itertools
import math
from functools import partial

import oracles
import pytest
import torch
from helpers import (
    LAYOUTS,
    SOFTMAX,
    check_segments,
    forward_backward,
    kinds,
    ops,
    randn,
    upstream,
    with_every_segment_kernel,
)
from oracles import Expected, Groups, assert_close
from patterns import index_dtypes, segments, uniform_lengths

import torch_gradops as tg

LENGTHS = [0, 3, 1, 0, 0, 40, 2, 17, 5, 0]


@index_dtypes
@with_every_segment_kernel
def test_ptr_and_index(device, dtype, index_dtype):
    ptr, index = segments(LENGTHS, device, index_dtype)
    shuffled = index[torch.randperm(len(index), device=device)]
    for heads in [(), (1,), (3,), (2, 4)]:
        src = randn((len(index), *heads), device, dtype)
        check_segments(src, index, "ptr", ptr=ptr)
        check_segments(src, index, "sorted")
        check_segments(src, shuffled, "unsorted")
        check_segments(src, shuffled, "spare nodes", num_nodes=1000)


@index_dtypes
@with_every_segment_kernel
def test_operator(device, dtype, index_dtype):
    ptr, index = segments(uniform_lengths(1500, 4), device, index_dtype)
    for heads in [(), (8,), (3, 2)]:
        out = oracles.softmax(randn((len(index), *heads), device), Groups(index)).value.to(dtype)
        grad = upstream(out)
        result = ops.segment_softmax_grad(grad, out, ptr)
        assert result.dtype == dtype
        assert_close(result, oracles.softmax_grad(grad, out, Groups(index)))


@with_every_segment_kernel
def test_ptr_wins_over_index(device):
    ptr, index = segments(LENGTHS, device)
    src = randn((len(index),), device)
    out = tg.segment_softmax(src, torch.zeros_like(index), ptr)
    assert_close(out, oracles.softmax(src, Groups(index)))


@kinds
@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2])
@with_every_segment_kernel
def test_any_dim(device, kind, dim):
    ptr, index = segments(LENGTHS, device)
    shuffled = index[torch.randperm(len(index), device=device)]
    src = randn((len(index), 3, 4), device)
    grad = upstream(src)
    for by, grouping in ((index, {"ptr": ptr}), (shuffled, {"index": shuffled})):
        out, result = forward_backward(
            lambda t, g=grouping: kind.segment(t, dim=dim, **g),
            src.movedim(0, dim).contiguous(),
            grad.movedim(0, dim).contiguous(),
        )
        out, result = out.movedim(dim, 0), result.movedim(dim, 0)
        assert_close(out, kind.oracle(src, Groups(by)))
        assert_close(result, kind.grad_oracle(grad, out, Groups(by)))


@pytest.mark.parametrize("heads", [(), (8,), (2, 3)], ids=str)
@with_every_segment_kernel
def test_strided_operands(device, heads):
    ptr, index = segments(uniform_lengths(1200, 4), device)
    rows = Groups(index)
    src = randn((len(index), *heads), device)
    grad, out = upstream(src), oracles.softmax(src, rows).value.float()
    expected = oracles.softmax_grad(grad, out, rows)
    for first, second in itertools.product(LAYOUTS, repeat=2):
        result = ops.segment_softmax_grad(first(grad), second(out), first(ptr))
        assert_close(result, expected, f"{first.__name__} {second.__name__}")
    for arrange in LAYOUTS:
        check_segments(arrange(src), index, arrange.__name__, arrange(grad), ptr=arrange(ptr))
        check_segments(arrange(src), arrange(index.flip(0)), arrange.__name__, arrange(grad))
    for part in (grad[:1], grad[..., :1], grad.flatten()[0]):
        check_segments(src, index, "stride 0", part.expand_as(src), ptr=ptr)


@kinds
def test_nothing_to_do(device, kind):
    for lengths, shape in [([], (0,)), ([0, 0, 0], (0,)), ([0, 0], (0, 4)), ([2, 1], (3, 0))]:
        ptr, index = segments(lengths, device)
        src = torch.empty(shape, device=device)
        assert ops.segment_softmax_grad(src, src, ptr).shape == shape
        for grouping in ({"ptr": ptr}, {"index": index}, {"index": index, "num_nodes": 3}):
            out, result = forward_backward(lambda t, g=grouping: kind.segment(t, **g), src, src)
            assert out.shape == result.shape == shape


def mixed_rows(device):
    """Rows inside a tile, across a few and across many, with short ones between them."""
    return segments([3, 2, 5, 0, 9000, 4, 1, 30, 70_000, 6, 2000, 2], device)


@kinds
@pytest.mark.parametrize("safe", [False, True], ids=["plain", "safe"])
@pytest.mark.parametrize("by", ["ptr", "index"])
@with_every_segment_kernel
def test_masked_scores(device, kind, safe, by):
    ptr, index = mixed_rows(device)
    src = randn((len(index), 5), device)
    # Head 0 has rows with nothing but -inf; in head 1 only each row's last score is finite.
    dead = torch.zeros_like(src, dtype=torch.bool)
    dead[:, 0] = index % 2 == 0
    src[dead] = -math.inf
    src[:-1, 1][index[:-1] == index[1:]] = -math.inf
    grad, rows = upstream(src), Groups(index)
    grouping = {"ptr": ptr} if by == "ptr" else {"index": index}
    out, result = forward_backward(lambda t: kind.segment(t, safe=safe, **grouping), src, grad)
    assert_close(out[~dead], kind.oracle(src, rows)[~dead])
    assert_close(result[~dead], kind.grad_oracle(grad, out, rows)[~dead])
    if safe:
        assert (out[dead] == (0 if kind is SOFTMAX else -math.inf)).all()
        assert (result[dead] == 0).all()
    else:
        assert out[dead].isnan().all()


@pytest.mark.parametrize("by", ["ptr", "index"])
@pytest.mark.parametrize("heads", [1, 3, 8])
@with_every_segment_kernel
def test_the_safe_log_form_and_sums_in_every_layout(device, dtype, heads, by):
    """Each is a formula with kernels of its own. Second derivatives are built on the sums."""
    ptr, index = segments([3, 2, 5, 0, 9000, 4, 1, 30, 2000, 2], device)
    grouping, groups = {"ptr": ptr}, (ptr, None)
    if by == "index":
        index = index[torch.randperm(len(index), device=device)]
        grouping, groups = {"index": index, "num_nodes": len(ptr)}, (index, [len(ptr)])
    src, rows = randn((len(index), heads), device, dtype), Groups(index)
    dead, grad = index % 4 == 1, upstream(src)
    src[dead] = -math.inf
    out, result = forward_backward(
        partial(tg.segment_log_softmax, safe=True, **grouping), src, grad
    )
    assert_close(out, oracles.log_softmax(src, rows))
    assert_close(result[~dead], oracles.log_softmax_grad(grad, out, rows)[~dead])
    assert not result[dead].any()

    total, terms = rows.sum(grad.double()), rows.sum(grad.double().abs())
    assert_close(ops._grouped_sum(grad, *groups, None, 0), Expected(total, total.abs(), terms))


@kinds
@with_every_segment_kernel
def test_neighbouring_rows_of_very_different_size(device, kind):
    """Catches a shared maximum, and a sum taken as the difference of two running totals."""
    ptr, index = mixed_rows(device)
    odd = index % 2 == 1
    src = randn((len(index),), device) + torch.where(odd, 1e4, -1e4)
    grad = upstream(src) * torch.where(odd, 1e12, 1e-12)
    out, result = forward_backward(lambda t: kind.segment(t, ptr=ptr), src, grad)
    assert_close(out, kind.oracle(src, Groups(index)))
    assert_close(result, kind.grad_oracle(grad, out, Groups(index)))


@kinds
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("heads", [1, 5])
@with_every_segment_kernel
def test_non_finite_values_stay_in_their_row(device, kind, poison, heads):
    ptr, index = mixed_rows(device)
    src, rows = randn((len(index), heads), device), Groups(index)
    grad = upstream(src)
    hit = torch.zeros_like(src, dtype=torch.bool)
    for row in (1, 4, 8):
        hit[ptr[row], 0] = hit[ptr[row + 1] - 1, 0] = True
    inside = rows.sum(hit.double()) > 0
    bad_out = kind.segment(src.masked_fill(hit, poison), ptr=ptr)
    out, bad_result = forward_backward(
        lambda t: kind.segment(t, ptr=ptr), src, grad.masked_fill(hit, poison)
    )
    assert_close(bad_out[~inside], kind.oracle(src, rows)[~inside])
    assert_close(bad_result[~inside], kind.grad_oracle(grad, out, rows)[~inside])
    assert not bad_out[inside].isfinite().any()
    assert not bad_result[inside].isfinite().any()


def test_takes_the_arguments_of_pyg(pyg):
    pyg_softmax = pyg.utils.softmax
    ptr, index = segments(LENGTHS, "cpu")
    src = randn((len(index), len(index)), "cpu", torch.float64)
    for arguments in [(index.flip(0),), (None, ptr), (index, None, 20), (index, None, None, -1)]:
        torch.testing.assert_close(
            tg.segment_softmax(src, *arguments), pyg_softmax(src, *arguments), rtol=1e-12, atol=0
        )
