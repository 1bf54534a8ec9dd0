"""Which arguments of a layer's call the fused path takes."""

from typing import TypeAlias, TypeGuard

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from torch_gradops._library import stands_in_on
from torch_gradops._ordinary import FLOATS, is_ordinary_float
from torch_gradops._pattern import Pattern
from torch_gradops.conversion.pyg.graph import Edges, Graph, edge_count, is_adjacency
from torch_gradops.conversion.pyg.linear import ORDINARY

Nodes: TypeAlias = Tensor | tuple[Tensor, Tensor | None]


def sides_of(x: Nodes) -> tuple[Tensor, Tensor | None]:
    if isinstance(x, (tuple, list)):
        return (x[0], x[1]) if len(x) == 2 else (x, None)
    return x, x


def features_of(edges: Edges, edge_attr: Tensor | None) -> Tensor | None:
    """The vectors that a sparse adjacency holds are its edge features."""
    if (
        edge_attr is None
        and isinstance(edges, Tensor)
        and is_adjacency(edges)
        and edges.dense_dim()
    ):
        return edges._values() if edges.is_sparse and not edges.is_coalesced() else edges.values()
    return edge_attr


def dropout_of(layer: MessagePassing) -> float:
    return float(layer.dropout) if layer.training else 0.0


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_kernels(device: torch.device) -> bool:
    return stands_in_on(device)


def is_floating(x: object) -> TypeGuard[Tensor]:
    """Whether it is an ordinary strided tensor of a dtype that the kernels take."""
    return is_ordinary_float(x, ORDINARY)


def _is_matrix(x: Tensor) -> bool:
    return type(x) in ORDINARY and not x.is_nested and x.dim() == 2 and x.dtype in FLOATS


def has_row_for_each_edge(layer: MessagePassing, features: Tensor, edges: Edges, dims: int) -> bool:
    """Other ranks, and a single row, are left to PyG, which may reshape or broadcast them."""
    if type(features) not in ORDINARY or features.layout is not torch.strided:
        return False
    if features.dim() != dims:
        return False
    rows, count = features.shape[0], edge_count(edges)
    if rows != count and rows != 1 and count != 1 and dims < 3:
        raise ValueError(
            f"{type(layer).__name__}: edge_attr has shape {list(features.shape)}, but must have a "
            f"row for each of the {count} edges"
        )
    return rows == count


def _is_batched(edges: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return torch._C._functorch.is_batchedtensor(edges)
    is_transformed = torch._C._are_functorch_transforms_active()
    return is_transformed and torch.func.debug_unwrap(edges).dim() > edges.dim()


def _has_known_form(edges: Tensor, flip: bool) -> bool:
    if type(edges) not in ORDINARY and type(edges) is not EdgeIndex:
        return False
    if is_adjacency(edges):
        ordered = edges.is_coalesced() if edges.is_sparse else edges.layout is torch.sparse_csr
        return ordered and not flip and edges.dim() - edges.dense_dim() == 2
    return edges.dim() == 2 and edges.shape[0] == 2 and edges.dtype in (torch.int64, torch.int32)


def refusal_of_edges(edges: Tensor, flip: bool) -> str | None:
    """The reason why `Graph` does not take `edges`, or None if it does."""
    if not _has_known_form(edges, flip):
        return "edge_index has a form that the kernels don't take"
    if _is_batched(edges):
        return "each member of a vmap has an edge_index of its own"
    return None if has_kernels(edges.device) else f"this build has no kernels for {edges.device}"


def _states_another_size(edges: Tensor, sources: int, targets: int, flip: bool) -> bool:
    if isinstance(edges, EdgeIndex):
        first, second = (targets, sources) if flip else (sources, targets)
        return edges.num_rows not in (None, first) or edges.num_cols not in (None, second)
    return is_adjacency(edges) and edges.shape[:2] != (targets, sources)


def graph_of(
    layer: MessagePassing,
    source: Tensor,
    target: Tensor | None,
    edges: Edges,
    loops: bool,
    size: tuple[int, int] | None = None,
) -> Graph | str:
    """The graph for the fused path, or why PyG's code must run, if only to say what is wrong."""
    if not (_is_matrix(source) and (target is source or target is None or _is_matrix(target))):
        return "x is not an ordinary floating-point matrix"
    if not has_kernels(source.device):
        return f"this build has no kernels for {source.device}"
    sources = source.shape[0]
    if target is not None:
        targets = target.shape[0]
    elif size is not None:
        targets = size[1]
    else:
        targets = edges.shape[0] if isinstance(edges, Pattern) or is_adjacency(edges) else sources
    if targets is None or (size is not None and (size[0] != sources or size[1] != targets)):
        return "size does not match x"
    flip = layer.flow != "source_to_target"
    if isinstance(edges, Pattern):
        if edges.shape != (targets, sources):
            raise ValueError(
                f"{type(layer).__name__}: the pattern has shape {edges.shape}, but x has "
                f"{targets} targets and {sources} sources"
            )
        loops = False
    elif refusal := refusal_of_edges(edges, flip):
        return refusal
    elif _states_another_size(edges, sources, targets, flip):
        return "edge_index states another size than x has"
    elif target is None and isinstance(edges, EdgeIndex) and edges.num_cols is None:
        return "PyG disregards size beside this EdgeIndex"
    if edges.device != source.device:
        raise RuntimeError(
            f"{type(layer).__name__}: edge_index is on {edges.device}, but x on {source.device}"
        )
    return Graph(edges, sources, targets, flip, loops)
