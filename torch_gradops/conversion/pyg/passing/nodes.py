"""The node features that one call of `propagate` gathers, and how many nodes they imply."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from torch_gradops._ordinary import is_ordinary
from torch_gradops.conversion.pyg.graph import is_adjacency
from torch_gradops.conversion.pyg.linear import ORDINARY

_UNUSUAL = "a node's features are not an ordinary tensor on the device of edge_index"
_MISMATCH = "the sizes of its arguments don't agree"


class Nodes(NamedTuple):
    features: dict[str, Tensor | None]  # by names like `x_j`
    sources: int
    targets: int
    # If False, `targets` is the number of sources, for want of a better number.
    are_targets_counted: bool


def _stated_size(edges: Tensor, size: object) -> list[int | None] | None:
    if isinstance(edges, EdgeIndex):
        return [edges.num_rows, edges.num_cols]
    if is_adjacency(edges):
        return [edges.shape[1], edges.shape[0]]
    if size is None:
        return [None, None]
    if not isinstance(size, (tuple, list)) or len(size) != 2:
        return None
    is_counted = all([each is None or isinstance(each, (int, torch.SymInt)) for each in size])
    return list(size) if is_counted else None


def nodes_of(
    layer: MessagePassing,
    lifted: tuple[str, ...],
    edges: Tensor,
    size: object,
    given: dict[str, object],
    is_generated: bool,
) -> Nodes | str:
    """The call's nodes, or the reason why PyG's code must run, if only to say what is wrong.

    Under a reversed flow, PyG's generated driver takes another half of a pair than its general one.
    """
    counts, dim = _stated_size(edges, size), layer.node_dim
    if counts is None:
        return "size is not a pair of numbers"
    target_side = 1 if layer.flow == "source_to_target" else 0
    features: dict[str, Tensor | None] = {}
    has_sources = False
    for name in lifted:
        if name[:-2] not in given:
            return f"{name[:-2]} is not given"
        data, is_source = given[name[:-2]], name[-1] == "j"
        side = 1 - target_side if is_source else target_side
        if not isinstance(data, (tuple, list)):
            data, taken = ((data, None) if side == 0 else (None, data)), side
        else:
            taken = int(not is_source) if is_generated else side
        if len(data) != 2:
            return _UNUSUAL
        for half, x in enumerate(data):
            if x is None:
                continue
            if not is_ordinary(x, ORDINARY):
                return _UNUSUAL
            if x.device != edges.device or not -x.dim() <= dim < x.dim():
                return _UNUSUAL
            if counts[half] is None:
                counts[half] = x.shape[dim]
            elif counts[half] != x.shape[dim]:
                return _MISMATCH
        features[name] = data[taken]
        if data[taken] is not None and taken != side and counts[0] != counts[1]:
            return _MISMATCH
        has_sources = has_sources or (is_source and data[taken] is not None)
    sources, targets = counts[1 - target_side], counts[target_side]
    if sources is None or not has_sources:
        return "it gathers nothing from the sources of its edges"
    return Nodes(features, sources, sources if targets is None else targets, targets is not None)
