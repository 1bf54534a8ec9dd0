"""Batching rules for the steps of a transformer's block."""

from collections.abc import Sequence

from torch import Tensor
from torch._ops import OpOverload

from torch_gradops._rules.operators import Batching
from torch_gradops._rules.vmap import Dims, leading, rule


def _against(x: Tensor, operand: Tensor, dim: int | None) -> Tensor:
    """Makes an operand that broadcasts against one member of the batch `x` do so against all."""
    if dim is None:
        return operand
    operand = operand.movedim(dim, 0)
    return operand[(slice(None), *[None] * (x.dim() - operand.dim()))]


@rule(Batching.NORM)
def _norm(
    op: OpOverload,
    size: int,
    dims: Dims,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float | None,
    offset: float,
    centres: bool,
) -> tuple[Tensor, int]:
    x = leading(x, dims[0], size)
    if len(shape) >= x.dim():
        raise RuntimeError(f"{op.name()}: input must end in normalized_shape, {list(shape)}")
    if dims[1] is None and dims[2] is None:
        return op(x, weight, bias, shape, eps, offset, centres), 0
    wide = x if x.element_size() > 2 else x.float()
    result = op(wide, None, None, shape, eps, offset, centres)
    if weight is not None:
        result = result * (_against(x, weight, dims[1]).to(wide.dtype) + offset)
    if bias is not None:
        result = result + _against(x, bias, dims[2])
    # Autocast may widen the result, which a call on no rows shows.
    return result.to(op(x[:0], None, None, shape, eps, offset, centres).dtype), 0


@rule(Batching.ROTARY)
def _rotary(
    op: OpOverload, size: int, dims: Dims, x: Tensor, cos: Tensor, sin: Tensor, *options: bool
) -> tuple[Tensor, int]:
    x = leading(x, dims[0], size)
    return op(x, _against(x, cos, dims[1]), _against(x, sin, dims[2]), *options), 0
