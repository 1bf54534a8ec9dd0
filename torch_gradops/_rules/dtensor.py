"""Sharding rules for the dense operators on `DTensor`.

Where each rank holds whole slices, it runs the usual kernel. Along a sharded dim, the ranks
all-reduce one scalar for each slice (two in a forward pass) and the tensor stays where it is.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torch_gradops._arguments import wide
from torch_gradops._library import omitted_defaults, ops
from torch_gradops._rules.operators import OPERATORS, Sharding

Rule = Callable[..., Any]

# A sharding strategy, which is the public way, can only redistribute whole operands.
_handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers


def _refuse(op: Any, arguments: Sequence[Any], options: dict[str, Any]) -> NoReturn:
    raise NotImplementedError(
        f"{op.name()}: the segment, sparse and Pattern functions don't take a DTensor. Pass "
        "`.to_local()` if each rank holds whole groups or heads, and `.full_tensor()` otherwise"
    )


def _register(sharding: Sharding, handler: Rule) -> None:
    _handlers.update({row.op: handler for row in OPERATORS if row.sharding is sharding})


_register(Sharding.REFUSED, _refuse)


def _on_meta(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return torch.empty(argument.shape, dtype=argument.dtype, device="meta")


def rule(sharding: Sharding) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        @torch.no_grad()
        def handle(op: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
            if any(isinstance(a, Tensor) and not isinstance(a, DTensor) for a in arguments):
                raise TypeError(f"{op.name()}: got both DTensor and plain tensor arguments")
            # Checks the whole shapes, so that every rank raises and none waits for the others.
            op(*map(_on_meta, arguments), **options)
            return function(op, *arguments, *omitted_defaults(op, len(arguments)), **options)

        _register(sharding, handle)
        return function

    return register


class Outline(NamedTuple):
    """Stands for a `DTensor` that is never made."""

    device_mesh: DeviceMesh
    shape: torch.Size
    placements: Sequence[Placement]


class _Layout:
    """How an operator's operands are spread over a mesh."""

    def __init__(self, model: DTensor | Outline) -> None:
        self.mesh, self.shape = model.device_mesh, model.shape
        self.placements = [
            Shard(p.dim % len(self.shape)) if type(p) is Shard else Replicate()
            for p in model.placements
        ]

    def local(self, tensor: DTensor, placements: Sequence[Placement] | None = None) -> Tensor:
        wanted = tuple(placements or self.placements)
        if (tensor.device_mesh, tensor.placements) != (self.mesh, wanted):
            # Without `detach`, autograd would call `detach_`, for which DTensor has no rule.
            tensor = cast(DTensor, tensor.detach()).redistribute(self.mesh, wanted)
        return tensor.to_local()

    def whole(
        self,
        local: Tensor,
        placements: Sequence[Placement] | None = None,
        shape: Sequence[int] | None = None,
    ) -> DTensor:
        model = torch.empty(self.shape if shape is None else shape, device="meta")
        return DTensor.from_local(
            local.contiguous(),
            self.mesh,
            placements or self.placements,
            shape=model.shape,
            stride=model.stride(),
        )


class Slices(_Layout):
    def __init__(self, model: DTensor | Outline, dim: int) -> None:
        super().__init__(model)
        self.dim = dim % max(len(self.shape), 1)
        # The dims of the mesh that cut the slices.
        self.cuts = [
            i
            for i, p in enumerate(self.placements)
            if p.is_shard(self.dim) and self.mesh.size(i) > 1
        ]
        self.per_slice = [Replicate() if p.is_shard(self.dim) else p for p in self.placements]
        self.per_slice_shape = [1 if d == self.dim else n for d, n in enumerate(self.shape)]

    def all_reduce(self, scalars: Tensor, how: str, cuts: Sequence[int] | None = None) -> Tensor:
        for cut in self.cuts if cuts is None else cuts:
            scalars = collectives.wait_tensor(
                collectives.all_reduce(scalars.contiguous(), how, (self.mesh, cut))
            )
        return scalars

    def sum(self, x: Tensor) -> Tensor:
        return self.all_reduce(x.sum(self.dim, keepdim=True), "sum")

    def peak(self, x: Tensor) -> Tensor:
        """Each slice's maximum. It is finite even for a slice of `-inf`, or an empty shard."""
        lowest = torch.finfo(x.dtype).min
        if x.shape[self.dim] == 0:
            return self.all_reduce(x.sum(self.dim, keepdim=True) + lowest, "max")
        return self.all_reduce(x.amax(self.dim, keepdim=True).clamp_min(lowest), "max")


@rule(Sharding.SOFTMAX)
def _softmax(op: Any, x: DTensor, dim: int, log: bool, safe: bool, dtype: Any) -> DTensor:
    slices = Slices(x, dim)
    local = slices.local(x)
    if not slices.cuts:
        return slices.whole(op(local, dim, log, safe, dtype))
    gaps = wide(local.to(dtype or x.dtype))
    gaps = gaps - slices.peak(gaps)
    terms = gaps.exp()
    total = slices.sum(terms).clamp_min(1 if safe else 0)
    return slices.whole((gaps - total.log() if log else terms / total).to(dtype or x.dtype))


@rule(Sharding.SOFTMAX_GRAD)
def _softmax_grad(op: Any, grad: DTensor, out: DTensor, dim: int, **options: Any) -> DTensor:
    slices = Slices(out, dim)
    g, y = slices.local(grad), slices.local(out)
    if not slices.cuts:
        return slices.whole(op(g, y, dim, **options))
    g, y = wide(g), wide(y)
    if op is ops.softmax_grad.default:
        result = y * (g - slices.sum(g * y))
    elif options.get("safe"):
        # A second scalar in the same message tells the slices that are all `-inf`.
        probability = y.exp()
        sums = torch.stack([t.sum(slices.dim, keepdim=True) for t in (g, probability)])
        total, mass = slices.all_reduce(sums, "sum")
        result = (g - probability * total).masked_fill(mass == 0, 0)
    else:
        result = g - y.exp() * slices.sum(g)
    return slices.whole(result.to(options.get("dtype") or out.dtype))


# A norm that overflows is stored negated and divided by this: `kOverflowUnit` in the kernels.
_OVERFLOW_UNIT = 2.0**64


def _overflowed(norm: Tensor) -> Tensor:
    return norm < -torch.finfo(norm.dtype).max / (2 * _OVERFLOW_UNIT)


def _over_norm(x: Tensor, norm: Tensor, min_norm: float) -> Tensor:
    """`x / max(norm, min_norm)` for a stored norm, without forming one that overflows."""
    overflowed = _overflowed(norm)
    quotient = x / norm.where(overflowed, norm.clamp_min(min_norm))
    return quotient.mul_(torch.ones_like(norm).masked_fill_(overflowed, -1 / _OVERFLOW_UNIT))


def _whole_norm(slices: Slices, own: Tensor, addend: float) -> Tensor:
    """`sqrt(sum(own²) + addend)` over the ranks, from stored norms to a stored norm."""
    info = torch.finfo(own.dtype)
    # In units of the largest of the ranks' norms, so that no square overflows.
    unit = slices.peak(own.masked_fill(_overflowed(own), info.max)).clamp_min(info.tiny)
    ratio = own / unit
    ratio = (ratio * _OVERFLOW_UNIT).where(_overflowed(own), ratio)
    length, floor = slices.sum(ratio.square()).sqrt(), own.new_tensor(addend**0.5)
    norm = (length * unit).hypot(floor)
    shrunk = (length * (unit / _OVERFLOW_UNIT)).hypot(floor / _OVERFLOW_UNIT)
    return (-shrunk).where(norm.isinf(), norm)


@rule(Sharding.NORMALIZE)
def _normalize(op: Any, x: DTensor, dim: int, eps: float, adds_eps: bool) -> tuple[Any, Any]:
    slices = Slices(x, dim)
    local = slices.local(x)
    if slices.cuts:
        norm = _whole_norm(slices, op(local, dim, 0.0)[1], eps if adds_eps else 0)
        result = _over_norm(local, norm, 0 if adds_eps else eps).to(x.dtype)
    else:
        result, norm = op(local, dim, eps, adds_eps)
    return slices.whole(result), slices.whole(norm, slices.per_slice, slices.per_slice_shape)


@rule(Sharding.NORM_GRAD)
def _norm_grad(
    op: Any, grad: DTensor, x: DTensor, norm: DTensor, dim: int, min_norm: float = 0.0
) -> DTensor:
    slices = Slices(x, dim)
    g, local, length = slices.local(grad), slices.local(x), slices.local(norm, slices.per_slice)
    if not slices.cuts:
        return slices.whole(op(g, local, length, dim, min_norm=min_norm))
    length = wide(length)
    unit = _over_norm(local, length, min_norm)
    projection = slices.sum(unit * g).masked_fill((length < min_norm) & ~_overflowed(length), 0)
    return slices.whole(_over_norm(g - unit * projection, length, min_norm).to(x.dtype))


@rule(Sharding.ELEMENTWISE)
def _elementwise(op: Any, x: DTensor) -> DTensor:
    layout = _Layout(x)
    return layout.whole(op(layout.local(x)))


class _Matrix(_Layout):
    def along(self, dim: int, summed: bool = False) -> list[Placement]:
        """The placements of a vector as long as `dim`. `summed`: it sums over the other dim."""
        other: Placement = Partial() if summed else Replicate()
        return [
            Shard(0) if p.is_shard(dim) else other if p.is_shard() else p for p in self.placements
        ]


@rule(Sharding.MV)
def _mv(op: Any, mat: DTensor, vec: DTensor) -> DTensor:
    matrix = _Matrix(mat)
    product = op(matrix.local(mat), matrix.local(vec, matrix.along(1)))
    return matrix.whole(product, matrix.along(0, summed=True), mat.shape[:1])


@rule(Sharding.MV_GRAD)
def _mv_grad(
    op: Any, grad: DTensor, mat: DTensor, vec: DTensor, wanted: Sequence[bool]
) -> tuple[Any, Any]:
    matrix = _Matrix(mat)
    local = matrix.local
    grad_mat, grad_vec = op(
        local(grad, matrix.along(0)), local(mat), local(vec, matrix.along(1)), wanted
    )
    return (
        matrix.whole(grad_mat) if wanted[0] else None,
        matrix.whole(grad_vec, matrix.along(1, summed=True), vec.shape) if wanted[1] else None,
    )
