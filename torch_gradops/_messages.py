"""Message passing: reductions over the rows of a `Pattern` or over groups, with no atomic sum."""

from collections.abc import Callable

from torch import Tensor

from torch_gradops import _scripted
from torch_gradops._arguments import checked, scripts_as
from torch_gradops._attention import arrays_for, constant_or_learned
from torch_gradops._library import ops
from torch_gradops._pattern import Pattern

_aggregate: Callable[..., tuple[Tensor, Tensor, Tensor]] = ops._aggregate.default
_gather: Callable[..., Tensor] = ops._gather.default
_segment_reduce: Callable[..., Tensor] = ops._segment_reduce.default

# The reductions, as `_aggregate` numbers them.
SUM, MEAN, MAX, MIN, SOFTMAX, CONSTANT_SOFTMAX = range(6)
_REDUCTIONS = {"sum": SUM, "mean": MEAN, "max": MAX, "min": MIN, "softmax": SOFTMAX}


@checked
def aggregate(
    pattern: Pattern,
    x: Tensor,
    weights: Tensor | None = None,
    *,
    reduce: str = "sum",
    edge: Tensor | None = None,
    activation: str | None = None,
    t: float | Tensor = 1.0,
) -> Tensor:
    """For each row `i`, reduces `weights[e] * activation(x[j] + edge[e])` over `e = (i, j)`.

    `[cols, D]` → `[rows, D]`. `edge` is `[nnz, D]`, and `weights` is `[nnz]` or `[nnz, D]`.
    `activation` is `None` or `"relu"`. `reduce` is `"sum"`, `"mean"`, `"max"`, `"min"` or
    `"softmax"`, which sums `softmax(t * m) * m` for each channel; `t` may be a 0-D or `[D]` tensor.
    An empty row gives 0, and the ties of a maximum share its gradient evenly.
    """
    if reduce not in _REDUCTIONS:
        raise ValueError(
            f"aggregate: reduce must be 'sum', 'mean', 'max', 'min' or 'softmax', but is {reduce!r}"
        )
    if activation not in (None, "relu"):
        raise ValueError(f"aggregate: activation must be None or 'relu', but is {activation!r}")
    if x.dim() != 2:
        raise ValueError(f"aggregate: x must have shape [cols, D], but has {list(x.shape)}")
    arrays_for("aggregate", pattern, "edge", edge)
    arrays = arrays_for("aggregate", pattern, "weights", weights)
    constant, learned = constant_or_learned(t, x) if isinstance(t, Tensor) else (t, None)
    if reduce != "softmax" and constant != 1:
        raise ValueError(f"aggregate: only reduce='softmax' takes a t, but reduce is {reduce!r}")
    if learned is not None and learned.dim() == 0:
        learned = learned.to(x.device).unsqueeze(0)
    options = False, activation is not None, 0.0, constant if learned is None else 1.0
    return _aggregate(x, weights, edge, learned, arrays, _REDUCTIONS[reduce], *options)[0]


@checked
def gather(pattern: Pattern, x: Tensor, side: str = "col") -> Tensor:
    """`x[j]` for each entry `(i, j)`, or `x[i]` if `side` is `"row"`. `[n, ...]` → `[nnz, ...]`."""
    return _gather(x, pattern._tensors, side)


@scripts_as(_scripted.segment_reduce)
@checked
def segment_reduce(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
    *,
    reduce: str = "sum",
) -> Tensor:
    """PyG's `scatter` and `segment`: one value for each group of `segment_softmax`, along `dim`.

    `reduce` is `"sum"`, `"mean"`, `"max"` or `"min"`. An empty group gives 0, and the ties of a
    maximum share its gradient evenly. With `index` alone, finding the number of groups waits for
    the device.
    """
    return _segment_reduce(src, index, _scripted.usable_ptr(index, ptr), num_nodes, dim, reduce)
