"""The mark of a converted attention layer, and the wrappers of `forward` that look for it."""

from collections.abc import Callable
from types import FunctionType

import torch
from torch import Tensor
from torch_geometric.nn import GATConv, GATv2Conv, MessagePassing, TransformerConv

from torch_gradops._pattern import Pattern
from torch_gradops.conversion.marks import Mark, note, passing_for, recalled
from torch_gradops.conversion.pyg import gat, transformer
from torch_gradops.conversion.pyg.graph import Edges, Result, is_adjacency
from torch_gradops.conversion.pyg.obstacles import is_defined_in, surroundings_of
from torch_gradops.conversion.pyg.packed import outcome_of
from torch_gradops.conversion.pyg.versions import TOO_OLD, unknown_name

# Each returns the reason if PyG's own code must run.
FUSED_FORWARDS: dict[type[MessagePassing], Callable[..., Result | str]] = {
    GATConv: gat.gat_forward,
    GATv2Conv: gat.gatv2_forward,
    TransformerConv: transformer.forward,
}


class Converted(Mark):
    """A layer's `_gradops`."""

    def __init__(self) -> None:
        super().__init__()
        for kind in FUSED_FORWARDS:
            wrap_forward(kind)


def _widened(edges: Edges) -> Edges:
    """For PyG's code, whose `scatter_add` has a wrong gradient with int32 indices on the CPU."""
    is_narrow = isinstance(edges, Tensor) and edges.dtype is torch.int32 and not is_adjacency(edges)
    return edges.long() if is_narrow else edges  # type: ignore[union-attr]


def _stand_in(kind: type[MessagePassing], stock: FunctionType) -> Callable[..., Result]:
    fused = FUSED_FORWARDS[kind]

    def converted(
        layer: MessagePassing, x: Tensor, edge_index: Edges, *rest: object, **options: object
    ) -> Result:
        around = recalled(layer._gradops, surroundings_of, layer, kind)
        is_pattern = isinstance(edge_index, Pattern)
        # PyG's code takes no Pattern, so a mere `doubt` does not stop a call with a Pattern.
        result: Result | str | None = around.obstacle or (None if is_pattern else around.doubt)
        if result is None:
            result = fused(layer, around, x, edge_index, *rest, **options)
        if not isinstance(result, str):
            note(layer._gradops, *outcome_of(layer, result))
            return result
        note(layer._gradops, "stock", result)
        if is_pattern:
            raise ValueError(
                f"{type(layer).__name__}: {result}, so PyG's own code must run, which takes no "
                "Pattern. Pass edge_index"
            )
        return stock(layer, x, _widened(edge_index), *rest, **options)  # type: ignore[no-any-return]

    def forward(self: MessagePassing, *arguments: object, **options: object) -> object:
        if getattr(self, "_gradops", None) is None:
            return stock(self, *arguments, **options)
        return converted(self, *arguments, **options)  # type: ignore[arg-type]

    return passing_for(stock, forward)  # type: ignore[arg-type]


_wrappers: dict[type[MessagePassing], Callable[..., Result]] = {}


def refusal_of(kind: type[MessagePassing]) -> str | None:
    """Why no layer of this class can be converted, if none can."""
    if TOO_OLD or kind in _wrappers:
        return TOO_OLD
    functions = [vars(kind).get(name) for name in ("forward", "message", "edge_update")]
    if not is_defined_in(functions[0], kind.__module__):
        return f"{kind.__name__}.forward has been replaced"
    for function in functions:
        if is_defined_in(function, kind.__module__) and (name := unknown_name(function)):
            return f"this PyG's {kind.__name__} uses {name}, which torch_gradops does not know"
    return None


def wrap_forward(kind: type[MessagePassing]) -> None:
    """Makes PyG's `forward` look for `_gradops`."""
    if kind not in _wrappers and refusal_of(kind) is None:
        kind._gradops = None
        kind.forward = _wrappers[kind] = _stand_in(kind, kind.forward)


def is_wrapper(kind: type[MessagePassing], function: object) -> bool:
    return function is _wrappers.get(kind)
