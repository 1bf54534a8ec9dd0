"""Batching rules for the losses, and for log-sum-exp within groups."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_gradops._arguments import wide
from torch_gradops._library import ops
from torch_gradops._rules.operators import Batching, Reduction
from torch_gradops._rules.vmap import Dims, all_leading, leading, rule


def _classes_second(logits: Tensor) -> Tensor:
    """A batch of `(N, C, ...)` as the operator's `(batch, C, N, ...)`, or back again."""
    return logits if logits.dim() == 2 else logits.transpose(1, 2)


class _Targets:
    """A batch of targets whose members have class weights of their own, which no kernel takes."""

    def __init__(self, target: Tensor, weights: Tensor, ignore_index: int) -> None:
        self.counts = (target.long() != ignore_index).unsqueeze(1)
        self.classes = target.long().unsqueeze(1) * self.counts
        self.weights = weights.view(*weights.shape, *[1] * (target.dim() - 1)) * self.counts

    def own_weights(self) -> Tensor:
        return self.weights.gather(1, self.classes)

    def shares(self, smoothing: float) -> Tensor:
        """What each class's negative log-probability counts for."""
        spread = self.weights * (smoothing / self.weights.shape[1])
        return spread.scatter_add(1, self.classes, self.own_weights() * (1 - smoothing))

    def counted(self, logits: Tensor) -> Tensor:
        return wide(logits).where(self.counts, 0)


@rule(Batching.CROSS_ENTROPY)
def _cross_entropy(op: Any, size: int, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
    input, target = all_leading(arguments[:2], dims, size)
    weight, ignore_index, reduction, smoothing, widens, _ = arguments[2:]
    logits, shared = _classes_second(input), weight if dims[2] is None else None
    options = ignore_index, Reduction.NONE, smoothing, True, False
    loss, maximum, excess, _ = op(logits, target, shared, *options)
    if weight is None:
        counts = (target.long() != ignore_index).to(loss.dtype)
    else:
        targets = _Targets(target, leading(weight, dims[2], size).to(loss.dtype), ignore_index)
        counts = targets.own_weights().squeeze(1)
        if shared is None:
            shares = targets.shares(smoothing)
            logs = ops._softmax(targets.counted(logits), 1, True)
            loss = -(shares * logs.where(shares != 0, 0)).sum(1)
    total = loss.new_empty(size, 0)
    if reduction != Reduction.NONE:
        loss, total = (x.unsqueeze(-1).flatten(1).sum(1) for x in (loss, counts))
        loss = loss / total if reduction == Reduction.MEAN else loss
    # Autocast comes after this rule, and so saw only the call above.
    widens = widens or torch.is_autocast_enabled(input.device.type)
    return (loss if widens else loss.to(input.dtype), maximum, excess, total), (0, 0, 0, 0)


@rule(Batching.CROSS_ENTROPY_GRAD)
def _cross_entropy_grad(op: Any, size: int, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
    grad, input, target, weight, maximum, excess, divisor = all_leading(arguments[:7], dims, size)
    ignore_index, smoothing = arguments[7:9]

    def per_slice(x: Tensor) -> Tensor:
        return x.view(*x.shape, *[1] * (target.dim() - x.dim())).expand(target.shape)

    logits, grad = _classes_second(input), per_slice(grad)
    divisor = None if divisor is None else per_slice(divisor)
    if dims[3] is None:
        result = op(grad, logits, target, arguments[3], maximum, excess, divisor, *arguments[7:])
    else:
        targets = _Targets(target, weight.to(maximum.dtype), ignore_index)
        shares = targets.shares(smoothing)
        unit = ops._softmax(targets.counted(logits), 1) * shares.sum(1, keepdim=True) - shares
        scale = (grad if divisor is None else grad / divisor).unsqueeze(1)
        result = (unit * scale.where(targets.counts, 0)).to(input.dtype)
    return _classes_second(result), 0


@rule(Batching.ROWS)
def _rows(op: OpOverload, size: int, dims: Dims, *arguments: object) -> tuple[object, object]:
    """Any dims may come before the classes. Members with weights of their own take a call each."""
    weights = [
        at for at, a in enumerate(op._schema.arguments) if a.name.endswith(("weight", "bias"))
    ]
    given = all_leading(arguments, dims, size)
    if size > 0 and any(dims[at] is not None for at in weights):
        members = (op(*(x[i] if isinstance(x, Tensor) else x for x in given)) for i in range(size))
        results = tuple(map(torch.stack, zip(*members, strict=True)))
    else:
        for at in weights:
            # Zeros, for an empty batch.
            given[at] = arguments[at] if dims[at] is None else given[at].sum(0)
        results = op(*given)
    return results, (0,) * len(results)


@rule(Batching.UNTRANSFORMED)
def _untransformed(op: OpOverload, *_: object) -> NoReturn:
    """Under a transform the functions call other operators, so only a trace can lead here."""
    raise NotImplementedError(f"{op.name()}: apply vmap to the function before it is traced")


@rule(Batching.GROUPS)
def _groups(op: Any, size: int, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
    """The values come first, and then the offsets, the order and `dim`."""
    values = all_leading(arguments[:-3], dims, size)
    (offsets, order, dim), (offsets_dim, order_dim, _) = arguments[-3:], dims[-3:]
    is_forward = op is ops._grouped_logsumexp.default
    if offsets_dim is None and order_dim is None:
        return op(*values, offsets, order, dim + 1), (0, 0, 0) if is_forward else 0

    # Each member has groups of its own, so the members' entries are laid end to end.
    entries = values[0 if is_forward else 1].shape[dim + 1]
    offsets = leading(offsets, offsets_dim, size)
    firsts = torch.arange(size, device=offsets.device).unsqueeze(1) * entries
    whole = (offsets[:, 0] == 0).all() & (offsets[:, -1] == entries).all()
    torch._assert_async(whole, "offsets must rise from 0 to the number of entries")
    if order is not None:
        order = (leading(order, order_dim, size) + firsts).flatten()
    bounds = torch.cat([firsts[0], (offsets[:, 1:] + firsts).flatten()])
    joined = [tensor.movedim(0, dim).flatten(dim, dim + 1) for tensor in values]
    results = op(*joined, bounds, order, dim)
    if not is_forward:
        return results.unflatten(dim, (size, entries)), dim
    return tuple(x.unflatten(dim, (size, offsets.shape[1] - 1)) for x in results), (dim,) * 3
