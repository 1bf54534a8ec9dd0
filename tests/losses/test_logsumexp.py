"""The edges of `logsumexp`, and `segment_logsumexp`."""

import math

import pytest
import torch
import torch.nn.functional as F
from errors import raises
from helpers import LAYOUTS, forward_backward, ops, randn, upstream
from loss_oracles import assert_within

import torch_gradops as tg

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("padding", [0, 3000])
def test_infinities_and_nan_are_pytorchs(device, padding):
    rows = [[-INF, -INF], [-INF, 1], [INF, 1], [INF, INF], [INF, -INF], [NAN, 1], [NAN, INF]]
    x = F.pad(torch.tensor(rows, device=device), (0, padding), value=-INF)
    for given, dim in ((x, 1), (x.T.contiguous(), 0)):
        ours, stock = (
            forward_backward(lambda t, f=f, dim=dim: f(t, dim), given, torch.ones_like(x[:, 0]))
            for f in (tg.logsumexp, torch.logsumexp)
        )
        torch.testing.assert_close(ours, stock, equal_nan=True)


def test_large_equal_values_share_the_gradient(device):
    x, one = torch.tensor([1e8, 1e8], device=device), torch.ones((), device=device)
    ptr = torch.tensor([0, 2], device=device)
    for function in (lambda t: tg.logsumexp(t, 0), lambda t: tg.segment_logsumexp(t, ptr=ptr)[0]):
        assert forward_backward(function, x, one)[1].tolist() == [0.5, 0.5]
    assert ops.logsumexp_grad(one, x, [0]).tolist() == [0.5, 0.5]


def test_empty_and_scalar_inputs_are_pytorchs(device):
    for shape, dim in (((0, 3), 0), ((0, 3), 1), ((), 0), ((), -1)):
        x = randn(shape, device)
        for keepdim in (False, True):
            torch.testing.assert_close(tg.logsumexp(x, dim, keepdim), x.logsumexp(dim, keepdim))


def test_bad_dims_are_named():
    x = torch.zeros(2, 3)
    with raises("logsumexp", "dim", "2", error=IndexError):
        tg.logsumexp(x, 2)
    with raises("logsumexp", "twice"):
        tg.logsumexp(x, (1, -1))
    with raises("logsumexp", "empty"):
        tg.logsumexp(x, ())


def exact_by_groups(src, index, groups):
    sums = src.new_zeros(groups, *src.shape[1:]).index_add(0, index, src.exp())
    return sums.where(sums > 0, 1).log().where(sums > 0, -INF)


def check_groups(src, lengths, shuffles=False):
    index = torch.repeat_interleave(lengths).to(src.device)
    grouping = {"ptr": F.pad(lengths.cumsum(0), (1, 0)).to(src.device)}
    if shuffles:
        index = index[torch.randperm(len(index))]
        grouping = {"index": index, "num_nodes": len(lengths)}
    grad = upstream(src.new_empty(len(lengths), *src.shape[1:]))
    result, gradient = forward_backward(lambda t: tg.segment_logsumexp(t, **grouping), src, grad)
    exact, exact_gradient = forward_backward(
        lambda t: exact_by_groups(t, index, len(lengths)), src.double(), grad.double()
    )
    assert result.dtype == src.dtype
    assert_within(result, exact, exact.abs().nan_to_num(0, 0) + 1, src.dtype, "result")
    # The oracle's own running sums are longer than ours.
    assert_within(gradient, exact_gradient, 4 * exact_gradient.abs(), src.dtype, "gradient")


LENGTHS = {
    "short": lambda: torch.randint(9, (3000,)),
    "medium": lambda: torch.randint(65, (400,)),
    "long": lambda: torch.randint(3000, (12,)),
    "skewed": lambda: (4 * torch.rand(2000) ** (-1 / 1.1) - 4).clamp_max(20000).long(),
    "around_powers_of_two": lambda: torch.tensor(
        [0, 4096, 4097, 0, 0, 4095, 8193, 1, 511, 513, 129, 0]
    ),
}


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("heads", [(), (3,), (8,), (5, 9)], ids=str)
@pytest.mark.parametrize("shuffles", [False, True])
def test_groups(device, dtype, lengths, heads, shuffles):
    counts = LENGTHS[lengths]()
    check_groups(randn((counts.sum(), *heads), device, dtype, mean=2.0), counts, shuffles)


@pytest.mark.parametrize("heads", [2, 34, 72])
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_even_heads_of_16_bits(device, heads, layout):
    """On a GPU the backward pass takes these heads in pairs, and the forward pass does not."""
    counts = LENGTHS["skewed"]()
    check_groups(layout(randn((counts.sum(), heads), device, torch.bfloat16, mean=2.0)), counts)


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("shuffles", [False, True])
def test_a_huge_group_among_many(device, heads, shuffles):
    counts = torch.cat([torch.randint(3, (5000,)), torch.tensor([600_000, 0, 5, 300_001, 0])])
    check_groups(randn((counts.sum(), heads), device), counts, shuffles)


@pytest.mark.parametrize("mean", [2, 32])
def test_millions_of_groups(cuda, mean):
    counts = torch.randint(2 * mean + 1, (3_000_000 // mean * 8,))
    check_groups(randn((counts.sum(),), cuda), counts)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_layouts_and_dims_of_groups(device, layout):
    counts = LENGTHS["skewed"]()
    src = randn((counts.sum(), 2, 3), device, torch.float64)
    check_groups(layout(src), counts)
    ptr = F.pad(counts.cumsum(0), (1, 0)).to(device, torch.int32)
    moved = tg.segment_logsumexp(layout(src.movedim(0, 1)), ptr=ptr, dim=-2)
    torch.testing.assert_close(moved.movedim(1, 0), tg.segment_logsumexp(src, ptr=ptr))


def test_empty_and_masked_groups(device, dtype):
    src = torch.tensor([-INF, -INF, 0, -INF], device=device, dtype=dtype).requires_grad_()
    result = tg.segment_logsumexp(src, torch.tensor([1, 1, 3, 3], device=device))
    (gradient,) = torch.autograd.grad(result, src, torch.ones_like(result), create_graph=True)
    assert result.tolist() == [-INF, -INF, -INF, 0] and gradient.tolist() == [0, 0, 1, 0]
    assert not torch.autograd.grad(gradient.square().sum(), src)[0].any()
    none, index = src[:0], torch.zeros(0, dtype=torch.int64, device=device)
    assert tg.segment_logsumexp(none, index, num_nodes=2).tolist() == [-INF, -INF]
    assert tg.segment_logsumexp(none, index).shape == (0,)


def test_higher_derivatives_of_groups(device):
    src = randn((7, 2), device, torch.float64).requires_grad_()
    index = torch.tensor([3, 0, 3, 1, 0, 3, 1], device=device)

    def function(t):
        return tg.segment_logsumexp(t, index, num_nodes=5)[[0, 1, 3]]

    assert torch.autograd.gradcheck(function, src, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, src, check_fwd_over_rev=True)


def test_vmap_over_groups(device):
    src = randn((3, 9, 2), device, torch.float64)
    index = torch.randint(4, (3, 9), device=device)
    ptr = torch.tensor([[0, 2, 9], [0, 0, 9], [0, 8, 9]], device=device)
    for name, groups, options in (("index", index, {"num_nodes": 4}), ("ptr", ptr, {})):

        def total(t, own, name=name, options=options):
            return tg.segment_logsumexp(t, **{name: own}, **options).exp().square().sum()

        step = torch.func.grad_and_value(total)
        each = zip(*map(step, src, groups), strict=True)
        torch.testing.assert_close(torch.vmap(step)(src, groups), tuple(map(torch.stack, each)))


@pytest.mark.parametrize("ptr", [[0], [0, 3], [1, 4], [0, 5], [0, 3, 2, 4]], ids=str)
def test_malformed_offsets_raise_on_the_cpu(ptr):
    with pytest.raises(RuntimeError, match="rise from 0"):
        tg.segment_logsumexp(torch.zeros(4), ptr=torch.tensor(ptr))


def test_an_index_out_of_range_raises_on_the_cpu():
    for index, num_nodes in (([0, 2], 2), ([0, -1], None)):
        with raises("segment_logsumexp", "index"):
            tg.segment_logsumexp(torch.zeros(2), torch.tensor(index), num_nodes=num_nodes)
