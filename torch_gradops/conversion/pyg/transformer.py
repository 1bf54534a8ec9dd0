"""The fused `forward` of `TransformerConv`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import TransformerConv

from torch_gradops._attention import DOT, sparse_attention, spmm
from torch_gradops._library import ops
from torch_gradops._seeds import draw_seeds
from torch_gradops.conversion.pyg import packed
from torch_gradops.conversion.pyg.folding import Folded, folding_pays
from torch_gradops.conversion.pyg.graph import Edges, Graph, Result
from torch_gradops.conversion.pyg.inputs import (
    Nodes,
    dropout_of,
    features_of,
    graph_of,
    has_row_for_each_edge,
    sides_of,
)
from torch_gradops.conversion.pyg.linear import child, initialize_lazy
from torch_gradops.conversion.pyg.obstacles import Surroundings

_attention: Callable[..., tuple[Tensor, Tensor]] = ops._attention.default


def _takes_features(
    layer: TransformerConv, x: Tensor, edges: Edges, features: Tensor | None
) -> bool:
    if features is None:
        return child(layer, "lin_edge") is None
    if layer.lin_edge is not None:
        return has_row_for_each_edge(layer, features, edges, 2) and features.is_floating_point()
    # Without `edge_dim`, the edge features are added to the values as they are.
    return (
        has_row_for_each_edge(layer, features, edges, 3)
        and features.shape[1] in (1, layer.heads)
        and features.shape[2] in (1, layer.out_channels)
        and features.dtype == x.dtype
    )


def _dtype_of_sums(values: Tensor) -> torch.dtype:
    """Under CUDA's autocast, the sum in PyG's scores widens the result."""
    widens = values.dtype.itemsize == 2 and values.is_cuda and torch.is_autocast_enabled("cuda")
    return torch.float32 if widens else values.dtype


def forward(
    layer: TransformerConv,
    around: Surroundings,
    x: Nodes,
    edges: Edges,
    edge_attr: Tensor | None = None,
    return_attention_weights: bool | None = None,
) -> Result | str:
    source, target = sides_of(x)
    if target is None:
        return "x has no targets"
    graph = graph_of(layer, source, target, edges, False)
    if isinstance(graph, str):
        return graph
    features = features_of(edges, edge_attr)
    if not _takes_features(layer, source, edges, features):
        return "edge_attr is not an ordinary floating-point tensor with a row for each edge"
    lin_edge = child(layer, "lin_edge")
    lin_skip = child(layer, "lin_skip") if layer.root_weight else None
    lins = [child(layer, "lin_query"), child(layer, "lin_key"), child(layer, "lin_value")]
    inputs = target, source, source, features, target
    initialize_lazy(zip([*lins, lin_edge, lin_skip], inputs, strict=True))
    folds = (
        features is not None
        and around.can_fold(lin_edge)
        and folding_pays(layer, graph.targets, features)
    )

    # PyG returns the weights for `return_attention_weights=False` too.
    return_weights = isinstance(return_attention_weights, bool)
    stacks_skip = lin_skip is not None and layer.concat and child(layer, "lin_beta") is None
    stacked = [*lins, child(layer, "lin_skip")] if stacks_skip else lins
    if (
        target is source
        and not return_weights
        and (features is None or lin_edge is not None)
        and packed.can_pack(layer, around, source, stacked)
    ):
        out = _packed(layer, graph, source, stacked, features, folds)
        lin_skip = None if stacks_skip else lin_skip
    else:
        if target is source and packed.can_stack(around, stacked):
            maps = packed.stacked(source, stacked)
        else:
            maps = lins[0](target), lins[1](source), lins[2](source)
        out, weights = _composed(layer, graph, maps, features, folds, return_weights)
        if len(maps) > len(lins):
            out, lin_skip = out + maps[-1], None
    if not layer.concat:
        out = out.view(-1, layer.heads, layer.out_channels).mean(1)
    if lin_skip is not None:
        out = _with_skip(layer, out, lin_skip(target))
    return (out, (edges, weights)) if return_weights else out


def _packed(
    layer: TransformerConv,
    graph: Graph,
    x: Tensor,
    lins: list[Module],
    features: Tensor | None,
    folds: bool,
) -> Tensor:
    matrix, queries = packed.project(x, lins, returns_first=folds)
    seeds = draw_seeds(matrix, dropout_of(layer))
    operands = layer, graph, DOT, matrix, _dtype_of_sums(matrix), seeds, len(lins) > 3
    if features is None or not folds:
        edge = None if features is None else layer.lin_edge(features).to(matrix.dtype)
        return packed.attend(*operands, edge=edge)[0]
    folded = Folded(layer, graph, features)
    out, weights = packed.attend(*operands, bias=folded.scores(queries), return_weights=True)
    return folded.add_values(out, weights, seeds)


def _composed(
    layer: TransformerConv,
    graph: Graph,
    maps: tuple[Tensor, ...],
    features: Tensor | None,
    folds: bool,
    return_weights: bool,
) -> tuple[Tensor, Tensor]:
    """The `[targets, H * C]` sums, and the weights if they are wanted."""
    by_head = -1, layer.heads, layer.out_channels
    q, k, v = (each.view(by_head) for each in maps[:3])
    folded = bias = edge_key = edge_value = None
    if features is not None and folds:
        folded = Folded(layer, graph, features)
        bias = folded.scores(q.flatten(1))
    elif features is not None and layer.lin_edge is None:
        edge_value = features.expand(by_head)
    elif features is not None:
        edge_key = edge_value = layer.lin_edge(features).view(by_head)
    dropout, dtype = dropout_of(layer), _dtype_of_sums(v)
    if not return_weights:
        seeds = draw_seeds(v, dropout)
        out, weights = _attention(
            *(q, k, v, bias, edge_key, edge_value, None, None, graph.pattern._tensors),
            *(DOT, None, dropout, seeds, folded is not None),
        )
        out = out.flatten(1).to(dtype)
        return out if folded is None else folded.add_values(out, weights, seeds), weights
    # As in PyG, the result's gradient passes through the very tensor that is returned.
    operands = q, k, v.detach()[..., :0], graph.pattern
    weights = sparse_attention(*operands, bias=bias, edge_key=edge_key, return_weights=True)[1]
    weights = weights.to(dtype)
    used = F.dropout(weights, dropout).to(v.dtype)
    out = spmm(graph.pattern, used, v).to(dtype)
    if edge_value is not None:
        out = out + graph.sum_at_targets(used, edge_value.to(v.dtype))
    out = out.flatten(1)
    return out if folded is None else folded.add_values(out, used, None), weights


def _with_skip(layer: TransformerConv, out: Tensor, skip: Tensor) -> Tensor:
    if layer.lin_beta is None:
        return out + skip
    gate = layer.lin_beta(torch.cat([out, skip, out - skip], 1)).sigmoid()
    return torch.addcmul(out, gate, skip - out).to(out.dtype)
