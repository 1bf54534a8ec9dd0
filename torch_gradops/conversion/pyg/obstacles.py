"""What about a layer, or about the code around it, the fused path can't express."""

import sys
from types import FunctionType
from typing import NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch.nn import Module
from torch_geometric.nn import GATConv, GATv2Conv, Linear, MessagePassing, TransformerConv
from torch_geometric.nn.aggr import SumAggregation
from torch_geometric.nn.aggr import base as aggregations

from torch_gradops._recording import is_exporting, is_recorded
from torch_gradops.conversion.interference import foreign_mode, global_hook, has_hooks
from torch_gradops.conversion.pyg.linear import is_plain

DRIVERS = ("propagate", "edge_updater")
_STEPS = ("message", "edge_update", "aggregate", "update", *DRIVERS, "_collect", "_lift")
_HELPERS = ("softmax", "add_self_loops", "remove_self_loops")
# The names of the functions that `_functions_of` lists.
_NAMES = (
    *_STEPS,
    *_HELPERS,
    "SumAggregation.forward",
    "Aggregation.reduce",
    "scatter",
    "F.leaky_relu",
    "F.dropout",
)
_MODULES = {kind: sys.modules[kind.__module__] for kind in (GATConv, GATv2Conv, TransformerConv)}


class Surroundings(NamedTuple):
    obstacle: str | None
    # Something that could alter any step of PyG's code, but seldom does.
    doubt: str | None
    # The layer's maps whose call is PyTorch's own `F.linear` and nothing else.
    plain_maps: list[Module]
    is_recorded: bool

    def is_plain(self, lin: Module) -> bool:
        return any([lin is each for each in self.plain_maps])

    def can_fold(self, lin: Module) -> bool:
        return self.is_plain(lin) and lin._parameters["bias"] is None


def is_defined_in(function: object, module: str) -> TypeGuard[FunctionType]:
    """`functools.wraps` copies a function's `__module__`, but not its globals."""
    return isinstance(function, FunctionType) and function.__globals__.get("__name__") == module


def _functions_of(layer: MessagePassing, kind: type[MessagePassing]) -> tuple[object, ...]:
    """All that PyG's `forward` would run in place of our kernels."""
    own, module = type(layer), _MODULES[kind]
    is_gat = kind is not TransformerConv
    return (
        *(own.message, own.edge_update, own.aggregate, own.update, own.propagate, own.edge_updater),
        *(own._collect, own._lift, module.softmax),
        *((module.add_self_loops, module.remove_self_loops) if is_gat else (None, None)),
        *(SumAggregation.forward, SumAggregation.reduce, aggregations.scatter),
        *(getattr(module.F, "leaky_relu", None), getattr(module.F, "dropout", None)),
    )


def _is_original(kind: type[MessagePassing], name: str, function: object) -> bool:
    if not isinstance(function, FunctionType):
        return function is None and kind is TransformerConv and name in _HELPERS[1:]
    home: str = function.__globals__.get("__name__", "")
    if name in ("message", "edge_update") and name in vars(kind):
        is_at_home = home == kind.__module__
    elif name in DRIVERS:
        # PyG generates a module for every class, with its own version of each driver.
        is_at_home = home.endswith(f"_{name}") or home == MessagePassing.__module__
    elif name in _STEPS:
        is_at_home = home == MessagePassing.__module__
    else:
        is_at_home = home.startswith("torch.nn." if name.startswith("F.") else "torch_geometric.")
    return is_at_home and function.__name__ == name.rpartition(".")[2]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _first_replaced(kind: type[MessagePassing], *functions: object) -> str:
    pairs = zip(_NAMES, functions, strict=True)
    return next((name for name, function in pairs if not _is_original(kind, name, function)), "")


# Comparing with these takes a tenth of the time of looking at each function.
_last_approved: dict[type[MessagePassing], tuple[object, ...]] = {}


def _replaced_function(layer: MessagePassing, kind: type[MessagePassing]) -> str:
    own = layer.__dict__
    for name in _STEPS:
        # PyG itself puts versions of its two drivers on a layer that it has explained.
        if name in own and not (
            name in DRIVERS and _is_original(kind, name, getattr(own[name], "__func__", None))
        ):
            return name
    functions = _functions_of(layer, kind)
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and functions == _last_approved.get(kind):
        return ""
    replaced: str = _first_replaced(kind, *functions)
    if not (replaced or is_compiling):
        _last_approved[kind] = functions
    return replaced


def has_passing_hooks(layer: MessagePassing) -> bool:
    return bool(
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._message_and_aggregate_forward_pre_hooks
        or layer._message_and_aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
    )


def _recorder() -> str | None:
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if is_traced or (is_exporting() and torch.onnx.is_in_onnx_export()):
        return "torch.jit.trace or an ONNX export is recording it"
    return None


def _obstacle(layer: MessagePassing, kind: type[MessagePassing]) -> str | None:
    aggregation = layer._modules.get("aggr_module")
    if type(aggregation) is not SumAggregation:
        return "its aggr is not a sum"
    if "forward" in aggregation.__dict__ or "reduce" in aggregation.__dict__:
        return "a method of its aggregation has been replaced"
    if layer._explain:
        return "it has an explainer's mask"
    if layer._decomposed_layers != 1:
        return "it has decomposed_layers"
    if layer.node_dim != 0 or layer.fuse:
        return "it has a node_dim or a message_and_aggregate of its own"
    if has_passing_hooks(layer) or has_hooks(aggregation):
        return "it has a hook on message passing"
    if replaced := _replaced_function(layer, kind):
        return f"{replaced} has been replaced"
    return _recorder()


def _doubt() -> str | None:
    return global_hook() or foreign_mode()


def reason_for_stock() -> str | None:
    """Why the hooks, modes or traces around a call keep every layer on PyG's code, if they do."""
    return _doubt() or _recorder()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_pygs_linear(forward: object) -> bool:
    return is_defined_in(forward, Linear.__module__)


def surroundings_of(layer: MessagePassing, kind: type[MessagePassing]) -> Surroundings:
    doubt = _doubt()
    is_stock = doubt is None and F.linear is torch._C._nn.linear and _is_pygs_linear(Linear.forward)
    children = layer._modules.values() if is_stock else ()
    plain_maps = [each for each in children if each is not None and is_plain(each)]
    return Surroundings(_obstacle(layer, kind), doubt, plain_maps, is_recorded())
