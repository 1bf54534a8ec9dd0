"""A language model's losses on `DTensor`s, against the same calls on plain tensors."""

import itertools
import math
import sys
from functools import partial

import pytest
import torch
from head_oracles import tokens_for
from ranks import Checks, assert_same, draw

import torch_gradops as tg

if not torch.distributed.is_available():
    pytest.skip("this PyTorch has no distributed package", allow_module_level=True)

from sharding import Messages, spread
from torch.distributed.tensor import DTensor, Replicate, Shard

check = Checks(__file__)
# Over two ranks the classes are even, uneven, and leave one rank nothing.
SHAPES = (6, 4), (3, 2, 7), (3, 1), (5,)


def derivatives(function, operands):
    operands = [x.detach().requires_grad_() for x in operands]
    results = function(*operands)
    results = results if isinstance(results, tuple) else (results,)
    # Each row gets another upstream gradient.
    grads = [result.detach().clamp(-9, 9).cos() + 2 for result in results]
    return *results, *torch.autograd.grad(results, operands, grads)


def compare(mesh, function, operands, placements, floor=1):
    sharded = [spread(mesh, x, p) for x, p in zip(operands, placements, strict=True)]
    pairs = zip(derivatives(function, sharded), derivatives(function, operands), strict=True)
    for number, pair in enumerate(pairs):
        assert_same(*pair, f"result {number} of {operands[0].shape} with {placements}", floor)


def placements_of(x):
    return Replicate(), *map(Shard, range(x.dim()))


def targets(x, classes):
    return tokens_for(x.cpu(), classes, ignored=0.3).to(x.device)


@check
def token_log_probs(mesh):
    for x in (draw(mesh, shape) for shape in SHAPES):
        options = {"target": targets(x, x.shape[-1]), "temperature": 0.7, "return_entropy": True}
        for placement in placements_of(x):
            compare(mesh, partial(tg.token_log_probs, **options), [x], [placement])


@check
def the_options_of_cross_entropy(mesh):
    for shape, reduction, smoothing in itertools.product(SHAPES, ("none", "mean"), (0.0, 0.1)):
        x = draw(mesh, shape)
        rows = x.movedim(min(x.dim() - 1, 1), -1)
        loss = partial(
            tg.cross_entropy,
            target=targets(rows, rows.shape[-1]),
            weight=draw(mesh, rows.shape[-1:]).exp(),
            **dict(reduction=reduction, label_smoothing=smoothing, softcap=2.0, z_loss=0.1),
        )
        for placement in placements_of(x):
            compare(mesh, loss, [x], [placement])


def divergence_from(mesh, teacher, placement, **options):
    def function(student):
        given = spread(mesh, teacher, placement) if isinstance(student, DTensor) else teacher
        return tg.softmax_divergence(student, given, **options)

    return function


@check
def divergences(mesh):
    for shape, beta in itertools.product(SHAPES, (0.0, 0.3, 1.0)):
        x, teacher = draw(mesh, shape), draw(mesh, shape)
        for own, other in itertools.product(placements_of(x), (Replicate(), Shard(x.dim() - 1))):
            function = divergence_from(mesh, teacher, other, beta=beta, temperature=2.0)
            compare(mesh, function, [x], [own])


@check
def a_rank_whose_classes_are_masked(mesh):
    def row(*values):
        return torch.tensor([values], device=mesh.device_type, dtype=torch.float64)

    target = torch.tensor([1], device=mesh.device_type)
    for mask in (-math.inf, torch.finfo(torch.float64).min):
        x = row(0, 1, mask, mask)
        scores = partial(tg.token_log_probs, target=target, return_entropy=True)
        compare(mesh, scores, [x], [Shard(1)])
        for teacher, beta in ((row(0, 0, mask, mask), 0.0), (row(0, 0, 1, 2), 1.0), (x, 0.5)):
            compare(mesh, divergence_from(mesh, teacher, Shard(1), beta=beta), [x], [Shard(1)])
    infinite = divergence_from(mesh, row(0, 0, -900, -900), Shard(1))
    compare(mesh, infinite, [row(0, 1, -math.inf, -math.inf)], [Shard(1)])
    compare(mesh, partial(tg.token_log_probs, target=target), [row(0, 40, 0, 0)], [Shard(1)], 0)


@check
def linear_heads(mesh):
    x = draw(mesh, (3, 5, 4))
    for classes in (1, 7, 130):
        operands = x, draw(mesh, (classes, 4)), draw(mesh, (classes,))
        given = {"target": targets(x, classes), "softcap": 3.0}
        weighted = {"weight": draw(mesh, (classes,)).exp(), "label_smoothing": 0.1, "z_loss": 0.1}
        for function, of_input, of_weight in itertools.product(
            (
                partial(tg.linear_cross_entropy, **given),
                partial(tg.linear_cross_entropy, **given, **weighted, reduction="none"),
                partial(tg.linear_token_log_probs, **given, return_entropy=True),
            ),
            placements_of(x),
            placements_of(operands[1]),
        ):
            compare(
                mesh,
                lambda x, w, b, function=function: function(x, w, linear_bias=b),
                operands,
                (of_input, of_weight, Shard(0) if of_weight.is_shard() else of_weight),
            )


@check
def a_frozen_weight_without_a_bias(mesh):
    x, weight = draw(mesh, (6, 4)), draw(mesh, (9, 4))
    target = targets(x, 9)

    def loss(t):
        given = spread(mesh, weight, Shard(0)) if isinstance(t, DTensor) else weight
        return tg.linear_cross_entropy(t, given, target)

    compare(mesh, loss, [x], [Replicate()])


@check
def compiled(mesh):
    x, teacher, weight = draw(mesh, (6, 7)), draw(mesh, (6, 7)), draw(mesh, (7, 7))
    target = targets(x, 7)

    def losses(x, weight, teacher):
        return (
            *tg.token_log_probs(x, target, return_entropy=True),
            tg.cross_entropy(x, target),
            tg.cross_entropy(x, target, softcap=2.0),
            tg.softmax_divergence(x, teacher, beta=0.5),
            tg.linear_cross_entropy(x, weight, target),
        )

    expected = derivatives(partial(losses, teacher=teacher), [x, weight])
    for of_x, of_weight in ((Shard(1), Shard(0)), (Shard(0), Replicate())):
        whole = torch.compile(losses, backend="aot_eager", fullgraph=True)
        function = partial(whole, teacher=spread(mesh, teacher, of_x))
        actual = derivatives(function, [spread(mesh, x, of_x), spread(mesh, weight, of_weight)])
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)


@check
def a_sharded_weight_beside_plain_rows_is_refused(mesh):
    x, weight = draw(mesh, (2, 3)).requires_grad_(), spread(mesh, draw(mesh, (4, 3)), Shard(0))
    with pytest.raises(TypeError, match="both DTensor and plain"):
        tg.linear_cross_entropy(x, weight, targets(x, 4))


@check
def a_bad_target_raises_on_every_rank(mesh):
    if mesh.device_type == "cpu":
        x, weight = draw(mesh, (2, 3)), draw(mesh, (4, 3))
        with pytest.raises(IndexError, match="linear_cross_entropy: Target 4 is out of bounds"):
            sharded = spread(mesh, x, Replicate()), spread(mesh, weight, Shard(0))
            tg.linear_cross_entropy(*sharded, torch.tensor([0, 4]))


@check
def only_scalars_for_each_row_are_exchanged(mesh):
    x, hidden, weight = draw(mesh, (6, 1000)), draw(mesh, (6, 50)), draw(mesh, (1000, 50))
    target, logits = targets(x, 1000), spread(mesh, x, Shard(1))
    head = spread(mesh, hidden, Replicate()), spread(mesh, weight, Shard(0))
    with Messages() as messages:
        derivatives(partial(tg.token_log_probs, target=target, return_entropy=True), [logits])
        derivatives(partial(tg.softmax_divergence, teacher=2 * logits, beta=0.5), [logits])
        derivatives(partial(tg.linear_cross_entropy, target=target), head)
    assert messages.largest == (4 * 6 if mesh.size() > 1 else 0)


@pytest.mark.parametrize("name", check.functions)
def test_on_ranks(name, device):
    check.assert_passed(name, device)


if __name__ == "__main__":
    check.run_rank(*sys.argv[1:])
