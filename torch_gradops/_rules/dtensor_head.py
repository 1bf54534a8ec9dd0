"""Sharding rules for a language model's scores. Only scalars for each row are exchanged."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_gradops._rules.dtensor import Outline, rule
from torch_gradops._rules.dtensor_rows import Logits, RowOperator, Scoring, rescale
from torch_gradops._rules.operators import Sharding

_SCORING = len(Scoring._fields)
# How many tensors with a number for each row the gradient of the scores takes.
_PER_ROW = 6


def _scoring_in(arguments: Sequence[object]) -> Scoring:
    return Scoring._make(arguments[:_SCORING])


def _upstream(logits: Logits, arguments: Sequence[object]) -> list[object]:
    per_row = (logits.beside(x) if isinstance(x, Tensor) else None for x in arguments[:_PER_ROW])
    return [*per_row, logits.first, logits.classes]


@rule(Sharding.SCORES)
def _token_scores(op: RowOperator, x: DTensor, *rest: object) -> tuple[DTensor, ...]:
    logits = Logits(x)
    scoring = logits.own_rows(_scoring_in(rest))
    return logits.whole_rows(logits.scores(op, [logits.local(x)], scoring))


@rule(Sharding.SCORES_GRAD)
def _token_scores_grad(op: Callable[..., Tensor], x: DTensor, *rest: object) -> DTensor:
    logits = Logits(x)
    scoring = logits.own_rows(_scoring_in(rest))
    return logits.whole(op(logits.local(x), *scoring, *_upstream(logits, rest[_SCORING:])))


class _Head(Logits):
    """A head's logits. A mesh dim that shards both classes and rows is kept for the classes."""

    def __init__(self, input: DTensor, weight: DTensor, bias: DTensor | None) -> None:
        last = input.dim() - 1
        placements = [
            Shard(last) if of_weight == Shard(0) else Replicate() if p.is_shard(last) else p
            for p, of_weight in zip(input.placements, weight.placements, strict=True)
        ]
        shape = torch.Size([*input.shape[:-1], weight.shape[0]])
        super().__init__(Outline(input.device_mesh, shape, placements))
        by_class = self._by_class(Replicate())
        self.operands = [
            self.local(input, self.per_slice),
            self.local(weight, by_class),
            None if bias is None else self.local(bias, by_class),
        ]

    def _by_class(self, across_rows: Placement) -> list[Placement]:
        return [
            Shard(0) if p.is_shard(self.dim) else across_rows if p.is_shard() else p
            for p in self.placements
        ]

    def gradient_placements(self) -> list[list[Placement]]:
        by_row: list[Placement] = [
            Partial() if p.is_shard(self.dim) else p for p in self.placements
        ]
        return [by_row, self._by_class(Partial()), self._by_class(Partial())]


@rule(Sharding.LINEAR_SCORES)
def _linear_scores(
    op: RowOperator, input: DTensor, weight: DTensor, bias: DTensor | None, *rest: object
) -> tuple[DTensor, ...]:
    head = _Head(input, weight, bias)
    return head.whole_rows(head.scores(op, head.operands, head.own_rows(_scoring_in(rest)), []))


@rule(Sharding.LINEAR_SCORES_GRAD)
def _linear_scores_grad(
    op: RowOperator, input: DTensor, weight: DTensor, bias: DTensor | None, *rest: object
) -> tuple[DTensor, ...]:
    head, wanted = _Head(input, weight, bias), rest[-1]
    assert isinstance(wanted, int)
    scoring, upstream = head.own_rows(_scoring_in(rest)), _upstream(head, rest[_SCORING + 1 :])
    gradients = op(*head.operands, *scoring, [], *upstream, wanted)
    parts = zip(gradients, (input, weight, bias), head.gradient_placements(), strict=True)
    return tuple(
        head.whole(gradient, placements, part.shape)
        if part is not None and wanted >> at & 1
        else head.whole(gradient, head.everywhere, gradient.shape)
        for at, (gradient, part, placements) in enumerate(parts)
    )


def _whole_divergence(
    op: RowOperator, logits: Logits, student: Tensor, teacher: Tensor, beta: float, heat: float
) -> list[Tensor]:
    if logits.count == 0:
        student = teacher = student.sum(-1, keepdim=True).fill_(-torch.inf)
    divergence, *sums, _ = op(student, teacher, float(beta == 1), heat, [])
    own_maxima, own_logs = torch.stack(sums[::2]), torch.stack(sums[1::2])
    maxima = logits.all_reduce(own_maxima, "max")
    masses = own_logs.exp() * rescale(own_maxima, maxima)
    totals = logits.all_reduce(masses, "sum")
    log_sums = totals.log()
    normalisers = [x.clone() for x in (maxima[0], log_sums[0], maxima[1], log_sums[1])]
    if 0 < beta < 1:
        divergence, *_, from_mixture = op(student, teacher, beta, heat, normalisers)
    else:
        # The chain rule of KL: the divergence over the ranks, plus that within each rank.
        log_shares = own_maxima - maxima + own_logs - log_sums
        first, second = (0, 1) if beta == 1 else (1, 0)
        within = divergence.where(own_logs[second] != -torch.inf, 0)
        gap = within + log_shares[first] - log_shares[second]
        share = masses[first] / totals[first]
        # An infinite gap counts however small its share is, unless the rank has no unmasked class.
        divergence = (share * gap).where(share != 0, 0).where(gap != torch.inf, gap)
        divergence = from_mixture = divergence.where(own_logs[first] != -torch.inf, 0 * share)
    divergence, from_mixture = logits.all_reduce(torch.stack([divergence, from_mixture]), "sum")
    return [divergence.clone(), *normalisers, from_mixture.clone()]


@rule(Sharding.DIVERGENCE)
def _divergence(
    op: RowOperator, student: DTensor, teacher: DTensor, beta: float, temperature: float, _: object
) -> tuple[DTensor, ...]:
    logits = Logits(student)
    arguments = logits.local(student), logits.local(teacher), beta, temperature
    if logits.cuts:
        return logits.whole_rows(_whole_divergence(op, logits, *arguments))
    return logits.whole_rows(op(*arguments, []))


@rule(Sharding.DIVERGENCE_GRAD)
def _divergence_grad(
    op: Callable[..., Tensor],
    student: DTensor,
    teacher: DTensor,
    beta: float,
    temperature: float,
    *per_row: DTensor,
) -> DTensor:
    logits = Logits(student)
    operands = logits.local(student), logits.local(teacher)
    return logits.whole(op(*operands, beta, temperature, *map(logits.beside, per_row)))
