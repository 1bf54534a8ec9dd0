"""Rows of sharded logits, and how the ranks' scores of their parts merge into those of a row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, overload

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from torch_gradops._rules.dtensor import Outline, Slices

RowOperator = Callable[..., Sequence[Tensor]]


class Scoring(NamedTuple):
    """The arguments that follow the differentiable ones in an operator that scores rows."""

    target: Tensor
    weight: Tensor | None
    ignore_index: int
    scale: float
    cap: float
    smooths: bool
    caller: str


def rescale(own: Tensor, maximum: Tensor) -> Tensor:
    return (own - maximum).exp().where(own != maximum, 1)


def _check_classes(caller: str, target: Tensor, classes: int) -> None:
    inside = (target >= 0) & (target < classes)
    if target.is_cpu and not torch._guards.detect_fake_mode(target) and not inside.all():
        raise IndexError(f"{caller}: Target {target[~inside][0]} is out of bounds")
    torch._assert_async(inside.all(), "a target must be a class, or ignore_index")


class Logits(Slices):
    def __init__(self, model: DTensor | Outline, dim: int = -1) -> None:
        super().__init__(model, dim)
        self.classes = self.shape[self.dim]
        # Each cut is that of `torch.chunk`. DTensor's own helper can't be traced.
        self.first, self.count = 0, self.classes
        for cut in self.cuts:
            size = (self.count + self.mesh.size(cut) - 1) // self.mesh.size(cut)
            before = min(size * self.mesh.get_local_rank(cut), self.count)
            self.first, self.count = self.first + before, min(size, self.count - before)
        self.everywhere: list[Placement] = [Replicate()] * self.mesh.ndim
        self.like_target = [
            Shard(p.dim - (p.dim > self.dim)) if isinstance(p, Shard) else p for p in self.per_slice
        ]

    @overload
    def beside(self, tensor: Tensor, is_weight: bool = False) -> Tensor: ...
    @overload
    def beside(self, tensor: None, is_weight: bool = False) -> None: ...
    def beside(self, tensor: Tensor | None, is_weight: bool = False) -> Tensor | None:
        """This rank's part of class weights, of a scalar or of a tensor shaped like the targets."""
        if not isinstance(tensor, DTensor):
            return tensor
        is_whole = is_weight or tensor.dim() == 0
        return self.local(tensor, self.everywhere if is_whole else self.like_target)

    def own_rows(self, scoring: Scoring) -> Scoring:
        weight = self.beside(scoring.weight, True)
        return scoring._replace(target=self.beside(scoring.target), weight=weight)

    def whole_rows(self, parts: Sequence[Tensor]) -> tuple[DTensor, ...]:
        shape = self.shape[: self.dim] + self.shape[self.dim + 1 :]
        return tuple(self.whole(part, self.like_target, shape) for part in parts)

    def scores(
        self, op: RowOperator, operands: Sequence[Tensor | None], scoring: Scoring, *rest: object
    ) -> Sequence[Tensor]:
        """What `op` would give for this rank's rows if it held all their classes."""
        if not self.cuts:
            return op(*operands, *scoring, *rest)
        counts = scoring.target.long() != scoring.ignore_index
        target = scoring.target.long() * counts
        _check_classes(scoring.caller, target, self.classes)
        owns = (target >= self.first) & (target < self.first + self.count)
        weights = scoring.weight
        own_weights = None if weights is None else weights.narrow(0, self.first, self.count)
        if self.count > 0:
            # A row whose target is elsewhere takes this rank's first class in its place.
            own = Scoring((target - self.first) * owns, own_weights, -1, *scoring[3:])
            log_prob, _, spread, own_maximum, own_excess, weight = op(*operands, *own, *rest)
        else:
            assert operands[0] is not None
            wide = torch.promote_types(operands[0].dtype, torch.float32)
            own_maximum = torch.full_like(target, torch.finfo(wide).min, dtype=wide)
            log_prob = spread = weight = torch.zeros_like(own_maximum)
            own_excess = weight - 1
        maximum = self.all_reduce(own_maximum, "max")
        # This rank's sum of exponentials, against the whole row's maximum.
        mass = (1 + own_excess) * rescale(own_maximum, maximum)
        log_mass, is_masked = own_maximum - maximum + own_excess.log1p(), own_excess == -1
        if not scoring.smooths:
            spread = (mass * (spread - log_mass)).where(mass != 0, 0)
        elif self.count > 0:
            share = self.count if own_weights is None else own_weights.sum(dtype=mass.dtype)
            spread = (spread + share * log_mass).where(~is_masked, -torch.inf)
        parts = [
            # The target's term of 1 is never added and subtracted, which would lose a small excess.
            own_excess.where(owns & (own_maximum == maximum), mass - owns.to(mass.dtype)),
            (log_prob + weight * log_mass).where(~is_masked, -torch.inf).where(owns, 0),
            weight.where(owns, 0),
            spread,
        ]
        excess, gap, weight, spread = self.all_reduce(torch.stack(parts), "sum")
        log_sum = excess.log1p()
        if scoring.smooths:
            share = self.classes if weights is None else weights.sum(dtype=mass.dtype)
            spread = spread - share * log_sum
        else:
            spread = log_sum + spread / (1 + excess)
        learned = gap - weight * log_sum, maximum + log_sum, spread
        return [*(x.where(counts, 0) for x in learned), maximum, excess.clone(), weight * counts]
