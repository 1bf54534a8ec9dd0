"""PyG's aggregation modules, as calls of our kernels."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import aggr
from torch_geometric.nn.aggr import base, basic

from torch_gradops._library import ops
from torch_gradops._messages import CONSTANT_SOFTMAX, MAX, MEAN, MIN, SOFTMAX, SUM
from torch_gradops._pattern import Pattern
from torch_gradops.conversion.interference import has_hooks
from torch_gradops.conversion.pyg.inputs import is_floating
from torch_gradops.conversion.pyg.passing.lazy import LazyMessage, as_matrices, with_dims_of
from torch_gradops.conversion.pyg.passing.signatures import are_pygs

_aggregate: Callable[..., tuple[Tensor, Tensor, Tensor]] = ops._aggregate.default
_own_copy: Callable[[Tensor], Tensor] = ops._own_copy.default
_spmm: Callable[..., Tensor] = ops._spmm.default


def _for_saving(operand: Tensor) -> Tensor:
    """PyG saves only what it computed, so a program may change an operand between the passes."""
    return _own_copy(operand) if torch.is_grad_enabled() else operand


class Reducer(NamedTuple):
    reduction: int
    constant_t: float = 1.0
    t: Tensor | None = None

    def fits(self, x: Tensor, dim: int) -> bool:
        t = self.t
        if t is None or t.device != x.device:
            return t is None
        return t.shape == (1,) or (x.dim() == 2 and dim == 0 and t.shape == x.shape[1:])

    def dtype_for(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        if self.t is not None:
            dtype = torch.promote_types(dtype, self.t.dtype)
        # Autocast runs PyG's `exp` in float32.
        if (
            self.reduction >= SOFTMAX
            and device.type == "cuda"
            and torch.is_autocast_enabled("cuda")
        ):
            return torch.promote_types(dtype, torch.float32)
        return dtype

    def t_for(self, matrices: Tensor) -> Tensor | None:
        if self.t is None:
            return None
        t = _for_saving(self.t)
        return t if matrices.dim() == 2 else t.expand(*matrices.shape[:-2], -1)


_REDUCERS = {
    aggr.SumAggregation: Reducer(SUM),
    aggr.MeanAggregation: Reducer(MEAN),
    aggr.MaxAggregation: Reducer(MAX),
    aggr.MinAggregation: Reducer(MIN),
    aggr.SoftmaxAggregation: Reducer(SOFTMAX),
}


def _runs_pygs_code(module: aggr.Aggregation) -> bool:
    kind, own = type(module), module.__dict__
    if has_hooks(module) or "forward" in own or "reduce" in own or "combine" in own:
        return False
    return bool(are_pygs(kind.forward, kind.reduce, base.scatter, basic.softmax))


def is_fusable(module: aggr.Aggregation) -> bool:
    """Whether `reducers_of` describes all that a call of this aggregation would do."""
    if type(module) is aggr.MultiAggregation:
        helper = module.fused_aggr
        if not _runs_pygs_code(module) or (helper is not None and not _runs_pygs_code(helper)):
            return False
        return all([type(each) in _REDUCERS and is_fusable(each) for each in module.aggrs])
    if type(module) not in _REDUCERS or not _runs_pygs_code(module):
        return False
    if type(module) is not aggr.SoftmaxAggregation or type(module.t) in (int, float):
        return True
    return is_floating(module.t) and module.t.dim() == 1 and not module.semi_grad


def reducers_of(module: aggr.Aggregation) -> list[Reducer]:
    if type(module) is aggr.MultiAggregation:
        return [reducers_of(each)[0] for each in module.aggrs]
    if type(module) is not aggr.SoftmaxAggregation:
        return [_REDUCERS[type(module)]]
    if isinstance(module.t, Tensor):
        return [Reducer(SOFTMAX, t=module.t)]
    is_constant = module.semi_grad and not module.learn
    return [Reducer(CONSTANT_SOFTMAX if is_constant else SOFTMAX, float(module.t))]


def reduce_entries(lines: Pattern, src: Tensor, dim: int, reducer: Reducer) -> Tensor:
    """Over the entries of each row. `src` has one value for each entry along `dim`."""
    matrices = as_matrices(src, dim)
    if reducer.reduction >= SOFTMAX:
        matrices = matrices.to(reducer.dtype_for(src.dtype, src.device))
    options = reducer.reduction, True, False, 0.0, reducer.constant_t
    out = _aggregate(matrices, None, None, reducer.t_for(matrices), lines._tensors, *options)[0]
    return with_dims_of(out, src, dim)


def _has_weights_by_head(message: LazyMessage) -> bool:
    weights, dim = message.form.weights, message.node_dim
    if weights is None or weights.dim() <= dim + 2:
        return False
    trailing = weights.shape[dim + 1 :]
    return trailing.numel() != 1 and trailing != message.x.shape[dim + 1 :]


def can_fuse(message: LazyMessage, reducer: Reducer) -> bool:
    if not _has_weights_by_head(message):
        return reducer.fits(message.x, message.node_dim)
    _, edge, relu, shift, weights = message.form
    assert weights is not None
    has_heads = weights.dim() == message.node_dim + 3 and weights.shape[-1] == 1
    return has_heads and reducer.reduction == SUM and edge is None and not relu and not shift


def fuse(message: LazyMessage, reducer: Reducer) -> Tensor:
    """Reduces the messages without computing them."""
    x, dim, arrays = message.x, message.node_dim, message.pattern._tensors
    dtype, edge, relu, shift, weights = message.form
    dtype = reducer.dtype_for(dtype, x.device) if reducer.reduction >= SOFTMAX else dtype
    is_linear = reducer.reduction <= MEAN
    rereads_inputs = not is_linear or (weights is not None and weights.requires_grad)
    if rereads_inputs or (relu and edge is None):
        x, edge = _for_saving(x), None if edge is None else _for_saving(edge)
    if weights is not None and not is_linear:
        weights = _for_saving(weights)
    x = x if x.dtype is dtype else x.to(dtype)

    def batched(operand: Tensor) -> Tensor:
        operand = operand if operand.dtype is dtype else operand.to(dtype)
        return operand if dim == 0 else operand.expand(*x.shape[:dim], *operand.shape[dim:])

    if weights is not None and _has_weights_by_head(message):
        with torch.autocast(x.device.type, enabled=False):
            return _spmm(batched(weights).squeeze(-1), x, arrays)
    matrices = as_matrices(x, dim)
    out = _aggregate(
        matrices,
        None if weights is None else as_matrices(batched(weights), dim),
        None if edge is None else as_matrices(batched(edge), dim),
        reducer.t_for(matrices),
        arrays,
        *(reducer.reduction, False, relu, shift, reducer.constant_t),
    )[0]
    return with_dims_of(out, x, dim)
