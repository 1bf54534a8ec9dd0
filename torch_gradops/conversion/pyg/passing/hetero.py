"""The messages of `HANConv` and `HGTConv`, which are attention over one graph."""

import math
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import HANConv, HGTConv, MessagePassing

from torch_gradops._attention import edge_softmax, gat_attention, sddmm, spmm
from torch_gradops._pattern import Pattern
from torch_gradops.conversion.pyg.inputs import dropout_of, is_floating
from torch_gradops.conversion.pyg.obstacles import is_defined_in
from torch_gradops.conversion.pyg.passing.signatures import are_pygs

# An Attention takes the arguments of `message`, of which those like `x_j` are not gathered yet. It
# returns the sums of the messages, or None if the arguments are not the usual ones.
Attention = Callable[[MessagePassing, Pattern, dict[str, object]], Tensor | None]

_HAN, _HGT = (sys.modules[kind.__module__] for kind in (HANConv, HGTConv))
_STOCK_STEPS = F.leaky_relu, F.dropout
# Every name that the two layers' `message` methods refer to, from PyG 2.6 to 2.8.
_KNOWN_NAMES = frozenset(
    """
    F dropout heads leaky_relu math negative_slope out_channels size softmax sqrt sum training view
    """.split()
)


def _in_one_dtype(*operands: object) -> list[Tensor]:
    """Promoted as PyG's products promote them. Empty unless all are floating-point tensors."""
    tensors = [each for each in operands if is_floating(each)]
    if len(tensors) < len(operands):
        return []
    dtype = tensors[0].dtype
    for each in tensors:
        dtype = torch.promote_types(dtype, each.dtype)
    if tensors[0].is_cuda and torch.is_autocast_enabled("cuda"):
        dtype = torch.promote_types(dtype, torch.float32)
    return [each.to(dtype) for each in tensors]


def _has_the_layers_heads(layer: MessagePassing, values: Tensor) -> bool:
    if values.dim() != 3:
        return False
    return bool(values.shape[1] == layer.heads and values[:1].numel() == layer.out_channels)


def _han(layer: MessagePassing, pattern: Pattern, given: dict[str, object]) -> Tensor | None:
    operands = _in_one_dtype(given["alpha_i"], given["alpha_j"], given["x_j"])
    if not operands or not _has_the_layers_heads(layer, operands[2]):
        return None
    row_score, col_score, values = operands
    if not row_score.shape[1:] == col_score.shape[1:] == values.shape[1:2]:
        return None
    with torch.autocast(values.device.type, enabled=False):
        return gat_attention(  # type: ignore[no-any-return]
            row_score,
            col_score,
            values,
            pattern,
            negative_slope=layer.negative_slope,
            dropout_p=dropout_of(layer),
        ).flatten(1)


def _hgt(layer: MessagePassing, pattern: Pattern, given: dict[str, object]) -> Tensor | None:
    operands = _in_one_dtype(given["q_i"], given["k_j"], given["v_j"], given["edge_attr"])
    if not operands or not _has_the_layers_heads(layer, operands[2]):
        return None
    q, k, v, prior = operands
    if not q.shape[1:] == k.shape[1:] == v.shape[1:] or prior.shape != (pattern.nnz, layer.heads):
        return None
    with torch.autocast(v.device.type, enabled=False):
        scores = sddmm(pattern, q, k) * prior / math.sqrt(q.shape[-1])
        return spmm(pattern, edge_softmax(pattern, scores), v).flatten(1)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _home_of(message: object) -> str:
    for module in (_HAN, _HGT):
        if is_defined_in(message, module.__name__) and message.__name__ == "message":
            is_stock = are_pygs(module.softmax) and (F.leaky_relu, F.dropout) == _STOCK_STEPS
            is_known = _KNOWN_NAMES.issuperset(message.__code__.co_names)
            return module.__name__ if is_stock and is_known else ""
    return ""


_ATTENTIONS: dict[str, Attention] = {_HAN.__name__: _han, _HGT.__name__: _hgt}


def attention_of(layer: MessagePassing) -> Attention | None:
    return _ATTENTIONS.get(_home_of(type(layer).message)) if layer.node_dim == 0 else None
