"""The losses on `DTensor`s, against the same calls on plain tensors."""

import itertools
import math
import sys

import pytest
import torch
from loss_oracles import class_weights, targets_for
from ranks import Checks, assert_same, draw

import torch_gradops as tg

if not torch.distributed.is_available():
    pytest.skip("this PyTorch has no distributed package", allow_module_level=True)

from sharding import Messages, spread
from torch.distributed.tensor import DTensor, Replicate, Shard

check = Checks(__file__)


def derivatives(function, x, second):
    x = x.detach().requires_grad_()
    result = function(x)
    (first,) = torch.autograd.grad(result, x, torch.ones_like(result), create_graph=second)
    return result, first, *(torch.autograd.grad(first, x, first.detach()) if second else ())


def compare(mesh, function, x, placement, second=False, floor=1):
    results = derivatives(function, spread(mesh, x, placement), second)
    for number, pair in enumerate(zip(results, derivatives(function, x, second), strict=True)):
        assert_same(*pair, f"result {number} with {placement}", floor)
    assert results[1].placements == (placement,)


@check
def every_option_and_placement(mesh):
    # Over two ranks the classes are even, uneven, and leave one rank nothing.
    for shape in ((6, 4), (5, 7, 3), (3, 1), (5,)):
        x = draw(mesh, shape)
        target = targets_for(x.cpu()).to(x.device)
        for placement, weight, reduction, smoothing in itertools.product(
            (Replicate(), *map(Shard, range(x.dim()))),
            (None, class_weights(x.cpu()).to(x.device)),
            ("none", "mean"),
            (0.0, 0.1),
        ):

            def loss(t, weight=weight, reduction=reduction, smoothing=smoothing, target=target):
                return tg.cross_entropy(
                    t, target, weight, reduction=reduction, label_smoothing=smoothing
                )

            compare(mesh, loss, x, placement, second=smoothing > 0)


@check
def sharded_targets_and_16_bits(mesh):
    x = draw(mesh, (6, 8), torch.bfloat16)
    target = targets_for(x.cpu()).to(x.device)

    def loss(t):
        given = spread(mesh, target, Shard(0)) if isinstance(t, DTensor) else target
        return tg.cross_entropy(t, given, reduction="sum", inplace_backward=False)

    for placement in (Shard(0), Shard(1)):
        compare(mesh, loss, x, placement)


@check
def edges(mesh):
    def row(values, target, **options):
        x = torch.tensor([values], device=mesh.device_type)
        given = torch.tensor([target], device=x.device)
        compare(mesh, lambda t: tg.cross_entropy(t, given, **options), x, Shard(1), floor=0)

    row([0.0, 0.0, 16.0, 0.0], 2)
    row([1e8, 0.0, 1e8, 0.0], 1)
    row([math.nan, 0.0, 1.0, 0.0], -100, reduction="sum")
    for smoothing in (0.0, 0.1):
        row([0.0, 1.0, -math.inf, -math.inf], 1, label_smoothing=smoothing)


@check
def a_bad_target_raises_on_every_rank(mesh):
    if mesh.device_type == "cpu":
        with pytest.raises(IndexError, match="Target 4 is out of bounds"):
            tg.cross_entropy(spread(mesh, draw(mesh, (2, 4)), Shard(1)), torch.tensor([0, 4]))


@check
def logsumexp(mesh):
    x = draw(mesh, (4, 5, 1))
    for placement, dim in itertools.product((Replicate(), *map(Shard, range(3))), range(3)):
        compare(mesh, lambda t, dim=dim: tg.logsumexp(t, dim), x, placement, second=True)


@check
def several_dims(mesh):
    x = draw(mesh, (3, 4, 7))
    labels = torch.randint(7, (3, 4)).to(x.device)
    for placement in map(Shard, range(3)):
        compare(mesh, lambda t: tg.logsumexp(t, (0, -1)), x, placement)
        compare(
            mesh, lambda t: tg.causal_lm_loss(t, labels, 7, inplace_backward=False), x, placement
        )


@check
def only_scalars_for_each_row_are_exchanged(mesh):
    x = draw(mesh, (6, 1000))
    target, logits = targets_for(x.cpu()).to(x.device), spread(mesh, x, Shard(1))
    with Messages() as messages:
        derivatives(lambda t: tg.cross_entropy(t, target, label_smoothing=0.1), logits, False)
        derivatives(lambda t: tg.logsumexp(t, 1), logits, False)
    assert messages.largest == (4 * 6 if mesh.size() > 1 else 0)


@pytest.mark.parametrize("name", check.functions)
def test_on_ranks(name, device):
    check.assert_passed(name, device)


if __name__ == "__main__":
    check.run_rank(*sys.argv[1:])
