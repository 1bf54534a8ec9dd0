"""The fused `forward` of `GATConv` and of `GATv2Conv`."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import GATConv, GATv2Conv

from torch_gradops._attention import GAT, GATV2, gat_attention, gatv2_attention, spmm
from torch_gradops._pattern import Pattern
from torch_gradops._seeds import draw_seeds
from torch_gradops.conversion.pyg import packed
from torch_gradops.conversion.pyg.edge_features import REDUCTIONS, entry_features
from torch_gradops.conversion.pyg.graph import Edges, Graph, Result, edge_count
from torch_gradops.conversion.pyg.inputs import (
    Nodes,
    dropout_of,
    features_of,
    graph_of,
    has_row_for_each_edge,
    sides_of,
)
from torch_gradops.conversion.pyg.linear import (
    child,
    initialize_lazy,
    weight_to_fold,
    with_spare_row,
)
from torch_gradops.conversion.pyg.obstacles import Surroundings
from torch_gradops.conversion.pyg.versions import FALSE_RETURNS_WEIGHTS

_ATTS = ("att_src", "att_dst", "att_edge")


def _wants_weights(argument: bool | None) -> bool:
    return isinstance(argument, bool) if FALSE_RETURNS_WEIGHTS else bool(argument)


def _feature_obstacle(
    layer: GATConv | GATv2Conv, around: Surroundings, graph: Graph, features: Tensor
) -> str | None:
    lin, fill = layer.lin_edge, layer.fill_value
    dims = 1 if isinstance(features, Tensor) and features.dim() == 1 else 2
    if lin is None or not has_row_for_each_edge(layer, features, graph.given, dims):
        return "edge_attr is not an ordinary matrix with a row for each edge"
    # The mean that fills the self-loops turns whole numbers into floats.
    is_widened = graph.has_spare and isinstance(fill, str) and fill == "mean"
    if not (features.is_floating_point() or (is_widened and features.dtype is torch.int64)):
        return f"edge_attr is {features.dtype}"
    if edge_count(graph.given) + graph.loops == 0:
        return "there are no edges, so lin_edge gets no gradient"
    if not graph.has_spare:
        return None
    if not around.is_plain(lin):
        return "a changed lin_edge could notice the rows of the self-loops that are replaced"
    if isinstance(fill, str):
        if fill == "mul" and features.requires_grad and torch.is_grad_enabled():
            return 'fill_value="mul" has no second derivative here'
        return None if fill in REDUCTIONS else f"fill_value is {fill!r}"
    is_value = fill is None or isinstance(fill, (int, float, Tensor))
    return None if is_value else "fill_value is neither a reduction nor a number"


def _has_usual_shapes(layer: GATConv | GATv2Conv) -> bool:
    """Whether the parameters have their usual shapes. PyG would broadcast other shapes."""
    heads, channels, parameters = layer.heads, layer.out_channels, layer._parameters
    usual = dict.fromkeys(_ATTS if isinstance(layer, GATConv) else ("att",), (1, heads, channels))
    for name, shape in (
        *usual.items(),
        ("bias", (heads * channels if layer.concat else channels,)),
    ):
        parameter = parameters[name] if name in parameters else getattr(layer, name)
        if parameter is not None and parameter.shape != shape:
            return False
    return True


def _obstacle(
    layer: GATConv | GATv2Conv, around: Surroundings, graph: Graph, features: Tensor | None
) -> str | None:
    is_reversed = layer.flow != "source_to_target" and not isinstance(graph.given, Pattern)
    if is_reversed and graph.sources != graph.targets:
        return "against the usual flow, PyG gives a row for each source"
    if not _has_usual_shapes(layer):
        return "a parameter has another shape than PyG gives it"
    return None if features is None else _feature_obstacle(layer, around, graph, features)


def gat_forward(
    layer: GATConv,
    around: Surroundings,
    x: Nodes,
    edges: Edges,
    edge_attr: Tensor | None = None,
    size: tuple[int, int] | None = None,
    return_attention_weights: bool | None = None,
) -> Result | str:
    source, target = sides_of(x)
    graph = graph_of(layer, source, target, edges, layer.add_self_loops, size)
    if isinstance(graph, str):
        return graph
    lin, res, lin_edge = child(layer, "lin"), child(layer, "res"), child(layer, "lin_edge")
    lin_src, lin_dst = (layer.lin_src, layer.lin_dst) if lin is None else (lin, lin)
    features = None if lin_edge is None else features_of(edges, edge_attr)
    initialize_lazy(
        [(res, target), (lin_src, source), (lin_dst, target), (lin_edge, _as_matrix(features))]
    )
    if obstacle := _obstacle(layer, around, graph, features):
        return obstacle
    att_src, att_dst = layer.att_src, layer.att_dst
    return_weights = _wants_weights(return_attention_weights)
    folds_edges = features is not None and around.can_fold(lin_edge)

    lins = [lin, res] if res is not None and layer.concat else [lin]
    if (
        target is source
        and not return_weights
        and (features is None or folds_edges)
        and packed.can_pack(layer, around, source, lins)
        and all([around.can_fold(each) for each in lins])
    ):
        matrix, _ = packed.project(source, lins, (att_src, att_dst), graph.has_spare)
        bias = None
        if features is not None:
            features = entry_features(graph, features, layer.fill_value)
            bias, _ = packed.project(features, [lin_edge], (layer.att_edge, None), scores_only=True)
        return _packed_result(layer, graph, GAT, source, matrix, att_src.dtype, bias=bias)

    residual = None if res is None or target is None else res(target)
    if lin is not None and isinstance(x, Tensor):
        values, col_score, row_score = _scored(around, graph, lin, source, att_src, att_dst)
    else:
        values, col_score = _scored(around, graph, lin_src, source, att_src)
        if target is None:
            row_score = col_score.new_zeros(graph.pattern.shape[0], layer.heads)
        else:
            row_score = _scored(around, graph, lin_dst, target, att_dst)[1].to(values.dtype)
    bias = None
    if features is not None:
        features, att = entry_features(graph, features, layer.fill_value), layer.att_edge
        if folds_edges:
            bias = F.linear(features, _folded(weight_to_fold(lin_edge, features), att))
        else:
            bias = _scores(lin_edge(features).view(-1, *att.shape[1:]), att).to(values.dtype)
    operands = row_score, col_score, values, graph.pattern
    attend = partial(gat_attention, *operands, negative_slope=layer.negative_slope, bias=bias)
    return _composed_result(layer, graph, attend, values, residual, att_src.dtype, return_weights)


def gatv2_forward(
    layer: GATv2Conv,
    around: Surroundings,
    x: Nodes,
    edges: Edges,
    edge_attr: Tensor | None = None,
    return_attention_weights: bool | None = None,
) -> Result | str:
    source, target = sides_of(x)
    if target is None:
        return "x has no targets"
    graph = graph_of(layer, source, target, edges, layer.add_self_loops)
    if isinstance(graph, str):
        return graph
    lin_l, lin_r = child(layer, "lin_l"), child(layer, "lin_r")
    res, lin_edge = child(layer, "res"), child(layer, "lin_edge")
    is_shared = layer.share_weights and isinstance(x, Tensor)
    features = features_of(edges, edge_attr)
    initialize_lazy(
        [(res, target), (lin_l, source), (lin_r, target), (lin_edge, _as_matrix(features))]
    )
    if obstacle := _obstacle(layer, around, graph, features):
        return obstacle
    att, return_weights = layer.att, _wants_weights(return_attention_weights)

    lins = [lin_l] if is_shared or lin_r is lin_l else [lin_l, lin_r]
    lins += [res] if res is not None and layer.concat else []
    if target is source and not return_weights and packed.can_pack(layer, around, source, lins):
        matrix, _ = packed.project(source, lins, spare=graph.has_spare)
        edge = None
        if features is not None:
            edge = lin_edge(entry_features(graph, features, layer.fill_value)).to(matrix.dtype)
        return _packed_result(layer, graph, GATV2, source, matrix, att.dtype, edge=edge, att=att)

    residual = None if res is None else res(target)
    col_x = _by_head(layer, graph, lin_l, source)
    row_x = col_x if is_shared else _by_head(layer, graph, lin_r, target).to(col_x.dtype)
    edge = None
    if features is not None:
        edge = lin_edge(entry_features(graph, features, layer.fill_value))
        edge = edge.view(-1, *att.shape[1:]).to(col_x.dtype)
    operands = row_x, col_x, att.squeeze(0).to(col_x.dtype), graph.pattern
    attend = partial(gatv2_attention, *operands, edge=edge, negative_slope=layer.negative_slope)
    return _composed_result(layer, graph, attend, col_x, residual, att.dtype, return_weights)


def _as_matrix(features: Tensor | None) -> Tensor | None:
    is_vector = isinstance(features, Tensor) and features.dim() == 1
    return features.unsqueeze(1) if features is not None and is_vector else features


def _folded(weight: Tensor, att: Tensor) -> Tensor:
    """The map that gives each head's score at once."""
    return (att[0].unsqueeze(2) * weight.view(*att.shape[1:], -1)).sum(1).to(weight.dtype)


def _scores(values: Tensor, att: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        # Triton 3.6 faults at some sizes on the reduction that is the other form's gradient.
        return torch.einsum("nhc,hc->nh", values, att[0].to(values.dtype))
    return (values * att).sum(2).to(values.dtype)


def _scored(
    around: Surroundings, graph: Graph, lin: Module, x: Tensor, *atts: Tensor
) -> list[Tensor]:
    """The values by head, and then their scores for each of `atts`."""
    _, heads, channels = atts[0].shape
    if torch.compiler.is_compiling() and around.can_fold(lin):
        # One product, as in the packed route.
        weight = weight_to_fold(lin, x)
        stacked = torch.cat([weight, *[_folded(weight, att) for att in atts]])
        blocks = F.linear(with_spare_row(x) if graph.has_spare else x, stacked)
        values, *scores = blocks.split([heads * channels, *[heads] * len(atts)], 1)
        return [values.view(-1, heads, channels), *scores]
    values = lin(x).view(-1, heads, channels)
    results = [values, *[_scores(values, att) for att in atts]]
    return [with_spare_row(each) for each in results] if graph.has_spare else results


def _by_head(layer: GATConv | GATv2Conv, graph: Graph, lin: Module, x: Tensor) -> Tensor:
    projected: Tensor = lin(x).view(-1, layer.heads, layer.out_channels)
    return with_spare_row(projected) if graph.has_spare else projected


def _composed_result(
    layer: GATConv | GATv2Conv,
    graph: Graph,
    attend: Callable[..., Tensor],
    values: Tensor,
    residual: Tensor | None,
    att_dtype: torch.dtype,
    return_weights: bool,
) -> Result:
    """Runs either GAT's attention, and all that follows it."""
    dropout = dropout_of(layer)
    if not return_weights:
        out = attend(dropout_p=dropout)
    else:
        out, weights = attend(return_weights=True)
        # The kernels don't return their dropout mask, and the returned weights must show it.
        weights, entries = F.dropout(weights, dropout), graph.shown_entries()
        shown = weights if entries is None else weights.index_select(0, entries)
        shown = shown.to(torch.promote_types(shown.dtype, att_dtype))
        if dropout > 0 or shown.requires_grad:
            # As in PyG, the result's gradient passes through the very tensor that is returned.
            used = shown.to(values.dtype)
            if entries is not None:
                used = used.new_zeros(weights.shape).index_copy(0, entries, used)
            out = spmm(graph.pattern, used, values)
    out = out.flatten(1) if layer.concat else out.mean(1)
    if graph.has_spare:
        out = out[:-1]
    if residual is not None:
        out = out + residual
    if (bias := layer.bias) is not None:
        out = out + bias
    if out.dtype != att_dtype:
        # Under autocast, PyG's product with `att` widens all that comes after it.
        out = out.to(torch.promote_types(out.dtype, att_dtype))
    return (out, graph.with_weights(shown)) if return_weights else out


def _packed_result(
    layer: GATConv | GATv2Conv,
    graph: Graph,
    score: int,
    x: Tensor,
    matrix: Tensor,
    att_dtype: torch.dtype,
    bias: Tensor | None = None,
    edge: Tensor | None = None,
    att: Tensor | None = None,
) -> Tensor:
    """All that follows either GAT's linear maps."""
    res, out_bias, concat = child(layer, "res"), layer.bias, layer.concat
    dtype = att_dtype if matrix.dtype is att_dtype else torch.promote_types(matrix.dtype, att_dtype)
    out, _ = packed.attend(
        *(layer, graph, score, matrix, dtype, draw_seeds(matrix, dropout_of(layer))),
        *(concat and res is not None, layer.negative_slope, bias, edge, att),
        out_bias if concat else None,
    )
    if concat:
        return out
    out = out.view(-1, layer.heads, layer.out_channels).mean(1)
    out = out if res is None else out + res(x)
    return out if out_bias is None else out + out_bias
