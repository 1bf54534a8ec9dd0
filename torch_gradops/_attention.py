"""Sparse attention over a `Pattern`, fused and step by step. All take leading batch dims."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_gradops._arguments import checked
from torch_gradops._kinds import is_followed
from torch_gradops._library import ops
from torch_gradops._pattern import Pattern
from torch_gradops._seeds import draw_seeds
from torch_gradops._sparse import is_reordered

_sddmm: Callable[..., Tensor] = ops._sddmm.default
_edge_softmax: Callable[..., Tensor] = ops._edge_softmax.default
_spmm: Callable[..., Tensor] = ops._spmm.default
_attention: Callable[..., tuple[Tensor, Tensor]] = ops._attention.default

# The scores, as `_attention` numbers them.
DOT, GAT, GATV2 = range(3)
# How many dims follow the batch dims in an operand with features, and in one of scalars.
FEATURES, SCALARS = 3, 2


def arrays_for(op: str, pattern: Pattern, name: str, per_entry: Tensor | None) -> list[Tensor]:
    if (
        pattern._uncoalesced
        and per_entry is not None
        and not torch.compiler.is_compiling()
        and is_reordered(per_entry)
    ):
        raise ValueError(
            f"{op}: {name} is in coalesced order, as values() gives it, but pattern is in the "
            "stored order of an uncoalesced tensor. Call .coalesce() before Pattern.from_tensor"
        )
    return pattern._tensors


def _with_one_batch(*operands: tuple[Tensor | None, int]) -> list[Any]:
    """Broadcasts the batch dims. Shapes that don't allow it are left for the operator to name."""
    spare = [tensor.dim() - rank for tensor, rank in operands if tensor is not None]
    if any(spare) and min(spare) >= 0:
        batches = [t.shape[: t.dim() - rank] for t, rank in operands if t is not None]
        if any(b != batches[0] for b in batches):
            try:
                batch = torch.broadcast_shapes(*batches)
                return [
                    t if t is None else t.expand(*batch, *t.shape[t.dim() - rank :])
                    for t, rank in operands
                ]
            except (RuntimeError, ValueError):
                pass
    return [tensor for tensor, _ in operands]


def _ranked_bias(bias: Tensor | None) -> tuple[Tensor | None, int]:
    return bias, 1 if bias is not None and bias.dim() == 1 else SCALARS


def constant_or_learned(scale: Tensor, q: Tensor) -> tuple[float | None, Tensor | None]:
    """`scale` as a float if it is one number that needs no gradient and can't be an operand."""
    if scale.numel() != 1:
        return None, scale
    is_foreign = not scale.is_floating_point() or (scale.is_cpu and not q.is_cpu)
    if is_foreign and not is_followed(scale):
        return float(scale), None
    return None, scale.reshape(()) if scale.dim() > 1 else scale


@checked
def sddmm(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    """For each entry `(i, j)` and head, the dot product of `a[i]` and `b[j]`.

    `[rows, H, D]`, `[cols, H, D]` → `[nnz, H]`.
    """
    return _sddmm(*_with_one_batch((a, FEATURES), (b, FEATURES)), pattern._tensors)


@checked
def edge_softmax(pattern: Pattern, scores: Tensor, *, safe: bool = False) -> Tensor:
    """The softmax of `[nnz, H]` scores within each row. With `safe`, a row of `-inf` gives 0."""
    return _edge_softmax(scores, arrays_for("edge_softmax", pattern, "scores", scores), safe)


@checked
def spmm(pattern: Pattern, weights: Tensor, x: Tensor) -> Tensor:
    """For each row `i` and head, the sum of `weights[e] * x[j]` over its entries `e = (i, j)`.

    `[nnz, H]`, `[cols, H, D]` → `[rows, H, D]`. Without heads, `[nnz]`, `[cols, D]` → `[rows, D]`.
    """
    arrays = arrays_for("spmm", pattern, "weights", weights)
    # No batch dims here: `[batch, cols, D]` could not be told from `[cols, H, D]`.
    if weights.dim() == 1 and x.dim() == 2:
        return _spmm(weights.unsqueeze(1), x.unsqueeze(1), arrays).squeeze(1)
    return _spmm(*_with_one_batch((weights, SCALARS), (x, FEATURES)), arrays)


@checked
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern,
    *,
    scale: float | Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    edge_key: Tensor | None = None,
    edge_value: Tensor | None = None,
    return_weights: bool = False,
) -> Any:
    """Attention that scores `e = (i, j)` by `scale * q[i] · (k[j] + edge_key[e]) + bias[e]`.

    `[rows, H, D]`, `[cols, H, D]`, `[cols, H, Dv]` → `[rows, H, Dv]`, the weighted sums of
    `v[j] + edge_value[e]`. `k` and `v` may have `H / g` heads. `bias` is `[nnz, H]`, `[nnz, 1]` or
    `[nnz]`. `scale` defaults to `D ** -0.5`, and may be a 0-D or `[H]` tensor. A row that is empty,
    or whose scores are all `-inf`, gives zeros. With `return_weights` the result is
    `(out, weights)`, where the weights are `[nnz, H]`, before dropout.
    """
    op = "sparse_attention"
    arrays = arrays_for(op, pattern, "bias", bias)
    factor, learned = constant_or_learned(scale, q) if isinstance(scale, Tensor) else (scale, None)
    if pattern._uncoalesced:
        arrays_for(op, pattern, "edge_key", edge_key)
        arrays_for(op, pattern, "edge_value", edge_value)
    if learned is not None and learned.is_floating_point() and learned.element_size() < 4:
        # Otherwise each batch's share of the scale's gradient would be rounded before the sum.
        learned = learned.float()
    *operands, learned = _with_one_batch(
        (q, FEATURES),
        (k, FEATURES),
        (v, FEATURES),
        _ranked_bias(bias),
        (edge_key, FEATURES),
        (edge_value, FEATURES),
        (learned, 0 if learned is None else learned.dim()),
    )
    seeds = draw_seeds(operands[2], dropout_p)
    results = _attention(
        *operands, None, learned, arrays, DOT, factor, dropout_p, seeds, return_weights
    )
    return results if return_weights else results[0]


@checked
def gat_attention(
    row_score: Tensor,
    col_score: Tensor,
    v: Tensor,
    pattern: Pattern,
    *,
    negative_slope: float = 0.2,
    dropout_p: float = 0.0,
    bias: Tensor | None = None,
    return_weights: bool = False,
) -> Any:
    """Attention that scores `e = (i, j)` by `leaky_relu(row_score[i] + col_score[j] + bias[e])`.

    `[rows, H]`, `[cols, H]`, `[cols, H, D]` → `[rows, H, D]`. `bias` and `return_weights` are as in
    `sparse_attention`.
    """
    arrays = arrays_for("gat_attention", pattern, "bias", bias)
    operands = _with_one_batch(
        (row_score, SCALARS), (col_score, SCALARS), (v, FEATURES), _ranked_bias(bias)
    )
    options = GAT, negative_slope, dropout_p, draw_seeds(operands[2], dropout_p)
    results = _attention(*operands, None, None, None, None, arrays, *options, return_weights)
    return results if return_weights else results[0]


@checked
def gatv2_attention(
    row_x: Tensor,
    col_x: Tensor,
    att: Tensor,
    pattern: Pattern,
    *,
    edge: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout_p: float = 0.0,
    return_weights: bool = False,
) -> Any:
    """Attention that scores `e = (i, j)` by `att · leaky_relu(row_x[i] + col_x[j] + edge[e])`.

    `[rows, H, D]`, `[cols, H, D]`, `[H, D]` and `edge` `[nnz, H, D]` → `[rows, H, D]`, the weighted
    sums of `col_x[j]`. `return_weights` is as in `sparse_attention`.
    """
    arrays = arrays_for("gatv2_attention", pattern, "edge", edge)
    row_x, col_x, att, edge = _with_one_batch(
        (row_x, FEATURES), (col_x, FEATURES), (att, 2), (edge, FEATURES)
    )
    options = GATV2, negative_slope, dropout_p, draw_seeds(col_x, dropout_p)
    results = _attention(
        row_x, col_x, None, None, edge, None, att, None, arrays, *options, return_weights
    )
    return results if return_weights else results[0]
