"""Sharding rules for cross-entropy and log-sum-exp. Only scalars for each slice are exchanged."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from torch_gradops._library import ops
from torch_gradops._rules.dtensor import Slices, rule
from torch_gradops._rules.dtensor_rows import Logits, Scoring, rescale
from torch_gradops._rules.operators import Reduction, Sharding


def is_distributed(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def replicated_beside(model: Tensor, tensor: Any) -> Any:
    """If `model` is a `DTensor`, takes a plain target or weight as replicated on its mesh."""
    if isinstance(model, DTensor) and type(tensor) is Tensor:
        return DTensor.from_local(tensor, model.device_mesh, [Replicate()] * model.device_mesh.ndim)
    return tensor


@rule(Sharding.LOGSUMEXP)
def _logsumexp(op: Any, x: DTensor, dim: int, widens: bool) -> tuple[Any, ...]:
    slices = Slices(x, dim)
    result, maximum, total = op(slices.local(x), dim, widens)
    if slices.cuts:
        own, maximum = maximum, slices.all_reduce(maximum, "max")
        total = slices.all_reduce(total * rescale(own, maximum), "sum")
        result = (maximum + total.log()).to(result.dtype)
    return tuple(
        slices.whole(part, slices.per_slice, slices.per_slice_shape)
        for part in (result, maximum, total)
    )


@rule(Sharding.LOGSUMEXP_GRAD)
def _logsumexp_grad(
    op: Any, grad: DTensor, x: DTensor, maximum: DTensor, total: DTensor, dim: int
) -> DTensor:
    slices = Slices(x, dim)
    upstream, *sums = (slices.local(part, slices.per_slice) for part in (grad, maximum, total))
    return slices.whole(op(upstream, slices.local(x), *sums, dim))


@rule(Sharding.CROSS_ENTROPY)
def _cross_entropy(
    op: Any,
    input: DTensor,
    targets: DTensor,
    weights: DTensor | None,
    ignore_index: int,
    reduction: int,
    smoothing: float,
    widens: bool,
    _inplace_backward: bool,
) -> tuple[Any, ...]:
    logits = Logits(input, min(input.dim() - 1, 1))
    x, target = logits.local(input), logits.beside(targets).long()
    wide = torch.promote_types(x.dtype, torch.float32)
    weight = logits.beside(weights, True)
    weight = x.new_ones(logits.classes, dtype=wide) if weight is None else weight.to(wide)
    counts = target != ignore_index
    if logits.cuts:
        scoring = Scoring(target, weight, ignore_index, 1, 0, smoothing > 0, "cross_entropy")
        own, _, spread, maximum, excess, _ = logits.scores(
            ops._token_scores, [x.movedim(logits.dim, -1)], scoring
        )
        loss = (smoothing - 1) * own if smoothing < 1 else torch.zeros_like(own)
        loss = loss - smoothing / logits.classes * spread if smoothing > 0 else loss
    else:
        options = ignore_index, Reduction.NONE, smoothing, True, False
        loss, maximum, excess, _ = op(x, target, weight, *options)
    total = loss.new_empty(0)
    if reduction != Reduction.NONE:
        sums = torch.stack([loss.sum(), (weight.take(target * counts) * counts).sum()])
        sharing = [i for i, p in enumerate(logits.like_target) if p.is_shard()]
        loss, total = logits.all_reduce(sums, "sum", sharing).unbind()
        loss, total = loss / total if reduction == Reduction.MEAN else loss.clone(), total.clone()
    loss = loss if widens else loss.to(x.dtype)

    def whole(part: Tensor, is_per_slice: bool) -> DTensor:
        if is_per_slice:
            return logits.whole(part, logits.like_target, targets.shape)
        return logits.whole(part, logits.everywhere, part.shape)

    is_per_slice = reduction == Reduction.NONE, True, True, False
    return tuple(map(whole, (loss, maximum, excess, total), is_per_slice))


@rule(Sharding.CROSS_ENTROPY_GRAD)
def _cross_entropy_grad(op: Any, grad: DTensor, input: DTensor, *rest: Any) -> DTensor:
    target, weight, maximum, excess, divisor, ignore_index, smoothing, *_ = rest
    logits = Logits(input, min(input.dim() - 1, 1))
    beside = logits.beside
    operands = beside(grad), logits.local(input), beside(target), beside(weight, True)
    sums = map(beside, (maximum, excess, divisor))
    return logits.whole(op(*operands, *sums, ignore_index, smoothing, logits.first, logits.classes))
