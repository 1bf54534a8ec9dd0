"""What PyG's utilities do while a converted layer calls them. Anyone else gets PyG's own code."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch_geometric import Index

from torch_gradops._detours import add_route
from torch_gradops._library import ops
from torch_gradops._messages import MAX, MEAN, MIN, SUM
from torch_gradops._pattern import Pattern
from torch_gradops._recording import is_recorded
from torch_gradops._softmax import as_pygs
from torch_gradops._sparse import values
from torch_gradops.conversion.pyg.cache import Memo
from torch_gradops.conversion.pyg.graph import Graph, is_adjacency
from torch_gradops.conversion.pyg.inputs import has_kernels, is_floating, refusal_of_edges
from torch_gradops.conversion.pyg.passing.calls import Call, current_call, run_outside
from torch_gradops.conversion.pyg.passing.lazy import Form, LazyMessage
from torch_gradops.conversion.pyg.passing.reducing import Reducer, fuse, reduce_entries

Stock = Callable[..., Tensor]

_grouped_softmax: Callable[..., Tensor] = ops._grouped_softmax.default
_REDUCTIONS = {"sum": SUM, "add": SUM, "mean": MEAN, "max": MAX, "amax": MAX}
_REDUCTIONS |= {"min": MIN, "amin": MIN}


def acting_call() -> Call | None:
    call = current_call()
    return None if call is None or call.reason_for_stock else call


def adds_in_any_order(tensor: Tensor) -> bool:
    """Whether PyTorch's sums by an index vary from run to run. On the CPU they repeat exactly."""
    return tensor.is_cuda


def version_of(index: Tensor) -> int:
    """A version that tells whether a layer's own step has changed the graph in place."""
    return 0 if torch.compiler.is_compiling() or index.is_inference() else index._version


def group_by(index: Tensor, pattern: Pattern, call: Call | None) -> None:
    """Tells the utilities that `index` holds the rows of the pattern's entries."""
    if call is not None:
        call.targets = index, pattern, version_of(index)
    else:
        index._gradops_pattern = pattern  # type: ignore[attr-defined]


def _groups(src: object, index: object, dim: object, count: object) -> Pattern | None:
    """A pattern with `count` rows, which are the groups of `src` along `dim`."""
    call, known = acting_call(), None
    if torch.compiler.is_compiling():
        known = getattr(index, "_gradops_pattern", None)
    elif call is not None and call.targets is not None and call.targets[0] is index:
        known = call.targets[1] if call.targets[2] == version_of(index) else None
    if (call is None and known is None) or not (is_floating(src) and isinstance(index, Tensor)):
        return None
    if type(dim) is not int or not -src.dim() <= dim < src.dim() or src.device != index.device:
        return None
    if index.dim() != 1 or index.shape[0] != src.shape[dim]:
        return None
    if known is None or not isinstance(count, (int, torch.SymInt)) or known.shape[0] != count:
        known = None if call is None else sorted_groups(index, count)
    if call is not None and known is not None:
        call.reductions += 1
    return known


def sorted_groups(index: Tensor, count: object) -> Pattern | None:
    index = index.as_tensor() if isinstance(index, Index) else index
    if not adds_in_any_order(index) or not has_kernels(index.device) or index.numel() == 0:
        return None
    if refusal_of_edges(index.expand(2, -1), False):
        return None
    count = int(index.max()) + 1 if count is None else count
    if type(count) is not int or count <= 0:
        return None
    return Pattern.from_coo(index, index, (count, count), check=False)


def _scatter(
    stock: Stock, src: Tensor, index: Tensor, dim: int, dim_size: int | None, reduce: str
) -> Tensor:
    groups = _groups(src, index, dim, dim_size) if reduce in _REDUCTIONS else None
    if groups is None:
        return stock(src, index, dim, dim_size, reduce)
    return reduce_entries(groups, src, dim % src.dim(), Reducer(_REDUCTIONS[reduce]))


def _softmax(
    stock: Stock,
    src: Tensor,
    index: Tensor | None,
    ptr: Tensor | None,
    num_nodes: int | None,
    dim: int,
) -> Tensor:
    groups = _groups(src, index, dim, num_nodes)
    if groups is None:
        return stock(src, index, ptr, num_nodes, dim)
    offsets, _, order = groups._tensors[:3]
    # By `ptr`, PyG gives zeros for a group of `-inf`.
    options = dim % src.dim(), False, ptr is not None
    # A compiled pattern always has an order, whose length may depend on data.
    is_ordered = torch.compiler.is_compiling() or len(order) > 0
    result = _grouped_softmax(src, offsets, None, order if is_ordered else None, *options)
    return as_pygs(result, src)


def _spmm(stock: Stock, src: Tensor, other: Tensor, reduce: str) -> Tensor:
    """A maximum is left to PyG, whose `spmm` gives the whole gradient to the first of any ties."""
    call = acting_call()
    if call is None or reduce not in ("sum", "add", "mean") or not is_adjacency(src):
        return stock(src, other, reduce)
    is_usual = is_floating(other) and other.dim() == src.dim() == 2 and not src.dense_dim()
    if not is_usual or refusal_of_edges(src, False) or torch.is_autocast_enabled(other.device.type):
        return stock(src, other, reduce)
    if (src.dtype, src.device, src.shape[1]) != (other.dtype, other.device, other.shape[0]):
        return stock(src, other, reduce)
    pattern = call.pattern_of(src, src.shape[1], src.shape[0], False)
    call.products += 1
    # A copy, because PyG marks a COO adjacency as coalesced, which counts as changing it.
    form = Form(other.dtype, weights=values(src).unsqueeze(1).clone())
    return fuse(LazyMessage(pattern, other, 0, True, form), Reducer(_REDUCTIONS[reduce]))


def _gcn_norm(
    stock: Callable[..., tuple[Tensor, Tensor]],
    edge_index: Tensor,
    edge_weight: Tensor | None,
    num_nodes: int | None,
    improved: bool,
    add_self_loops: bool,
    flow: str,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """Without weights, the result follows from the graph alone, and is kept with it."""
    options, call = (num_nodes, improved, add_self_loops, flow, dtype), acting_call()
    if call is None or edge_weight is not None or type(num_nodes) is not int or is_recorded():
        return stock(edge_index, edge_weight, *options)
    is_plain = type(edge_index) is Tensor and not is_adjacency(edge_index)
    if not is_plain or refusal_of_edges(edge_index, False):
        return stock(edge_index, edge_weight, *options)

    def normalise() -> tuple[Tensor, ...]:
        # Outside the call, because sums of ones need no fixed order.
        index, weights = run_outside(lambda: stock(edge_index, None, *options))
        return (weights,) if index is edge_index else (weights, index)

    memo = Memo(edge_index, edge_index, ("gcn_norm", options, torch.get_default_dtype()))
    weights, *derived = memo.get("result", normalise)
    # The layer gets copies, which it may keep or change.
    index = derived[0].clone() if derived else edge_index
    if call.is_pygs:
        flip = flow != "source_to_target"
        with contextlib.suppress(IndexError):
            pattern = memo.get("pattern", Graph(index, num_nodes, num_nodes, flip, False).build)
            call.remember(index, flip, pattern)
    return index, weights.clone()


def _add_remaining_self_loops(
    stock: Callable[..., tuple[Tensor, Tensor | None]],
    edge_index: Tensor,
    edge_attr: Tensor | None,
    fill_value: float | Tensor | str | None,
    num_nodes: int | None,
) -> tuple[Tensor, Tensor | None]:
    """Of a node's repeated self-loops, PyG keeps the last one's value on the CPU, any on a GPU."""
    if is_floating(edge_attr) and adds_in_any_order(edge_attr) and acting_call() is not None:
        is_plain = isinstance(edge_index, Tensor) and not is_adjacency(edge_index)
        if is_plain and not (is_recorded() or refusal_of_edges(edge_index, False)):
            edge_attr = _with_last_loops(edge_index, edge_attr)
    return stock(edge_index, edge_attr, fill_value, num_nodes)


def _with_last_loops(edge_index: Tensor, edge_attr: Tensor) -> Tensor:
    loops = (edge_index[0] == edge_index[1]).nonzero().squeeze(1)
    if len(loops) < 2 or edge_attr.shape[:1] != edge_index.shape[1:]:
        return edge_attr
    nodes, order = edge_index[0][loops].sort(stable=True)
    loops, result = loops[order], edge_attr.clone()
    # Writing through `detach` leaves each repeated loop its gradient, as in PyG.
    result.detach()[loops] = edge_attr.detach()[
        loops[torch.searchsorted(nodes, nodes, right=True) - 1]
    ]
    return result


def add_routes() -> None:
    add_route("torch_geometric.utils", "scatter", _scatter)
    add_route("torch_geometric.utils", "softmax", _softmax)
    add_route("torch_geometric.utils", "spmm", _spmm)
    add_route("torch_geometric.utils", "add_remaining_self_loops", _add_remaining_self_loops)
    add_route("torch_geometric.nn.conv.gcn_conv", "gcn_norm", _gcn_norm)
