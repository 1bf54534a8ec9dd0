"""The edge features of a GAT's entries, among which are the self-loops that it adds."""

import torch
from torch import Tensor

from torch_gradops._attention import spmm
from torch_gradops._pattern import Pattern
from torch_gradops.conversion.pyg.graph import Graph, is_adjacency

SUMS = ("mean", "sum", "add")
REDUCTIONS = (*SUMS, "mul", "min", "max", "amin", "amax")


def _loop_owners(graph: Graph) -> Tensor:
    """The node whose self-loop each edge fills. PyG takes `edge_index[1]`, whatever the flow."""
    return graph.index[0 if is_adjacency(graph.given) else 1]


def _with_summed_loops(graph: Graph, features: Tensor, mean: bool) -> Tensor:
    """One sparse product copies each edge's features, and adds them to those of its self-loop."""
    edges = features.shape[0]
    spare = edges + max(graph.sources, graph.targets)

    def build() -> tuple[Pattern, Tensor]:
        each = torch.arange(edges, device=features.device)
        both = torch.stack([each, _loop_owners(graph).long() + edges])
        rows = torch.where(graph.is_kept().squeeze(1), both, spare).flatten()
        pattern = Pattern.from_coo(rows, each.repeat(2), (spare + 1, edges), check=False)
        if not mean:
            return pattern, features.new_ones(2 * edges)
        wide = torch.promote_types(features.dtype, torch.float32)
        shares = pattern._tensors[0].diff().to(wide).reciprocal()
        return pattern, shares.index_select(0, rows).to(features.dtype)

    pattern, weights = graph.shared(("loop sums", mean, features.dtype), build)
    return spmm(pattern, weights, features)[: edges + graph.loops]


def _reduced(graph: Graph, features: Tensor, reduction: str) -> Tensor:
    """Reduces the features of each node's edges, without float atomics that could reorder a sum."""
    spare = max(graph.sources, graph.targets)
    owners = torch.where(graph.is_kept().squeeze(1), _loop_owners(graph), spare)
    edges, width = features.shape
    if reduction == "mul":
        ordered, order = owners.sort(stable=True)
        offsets = torch.searchsorted(ordered, torch.arange(spare + 2, device=ordered.device))
        grouped = features.index_select(0, order)
        return torch.segment_reduce(grouped, "prod", offsets=offsets, unsafe=True, initial=1)
    return features.new_zeros(spare + 1, width).scatter_reduce(
        0,
        owners.long().unsqueeze(1).expand(edges, width),
        features,
        "amin" if reduction in ("min", "amin") else "amax",
        include_self=False,
    )


def entry_features(graph: Graph, given: Tensor, fill: str | float | Tensor | None) -> Tensor:
    """`[entries, width]`, from the `[edges]` or `[edges, width]` features of the given edges."""
    features = given.unsqueeze(1) if given.dim() == 1 else given
    if not graph.has_spare:
        return features
    if not features.is_floating_point():
        features = features.to(torch.get_default_dtype())
    # A replaced loop may hold an infinity, such as 1 / distance, which must reach no gradient.
    if isinstance(fill, str) and fill in SUMS:
        return _with_summed_loops(graph, features, fill == "mean")
    features = torch.where(graph.is_kept(), features, 0)
    shape = graph.loops, features.shape[1]
    if isinstance(fill, str):
        added = _reduced(graph, features, fill)[: graph.loops]
    elif isinstance(fill, Tensor):
        added = fill.to(features).expand(graph.loops, *given.shape[1:]).reshape(shape)
    else:
        added = features.new_full(shape, 1 if fill is None else fill)
    return torch.cat([features, added])
