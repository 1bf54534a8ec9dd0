"""The adapter for `GATConv`, `GATv2Conv`, `TransformerConv` and their subclasses."""

import inspect
from functools import partial

from torch.nn import Module
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import SumAggregation

from torch_gradops.conversion.adapter import FUSED, Outcome
from torch_gradops.conversion.pyg.obstacles import surroundings_of
from torch_gradops.conversion.pyg.passing import MARK, PassingLayers
from torch_gradops.conversion.pyg.state import FUSED_FORWARDS, Converted, is_wrapper, refusal_of


def _kind_of(layer: Module) -> type[MessagePassing]:
    return next(kind for kind in FUSED_FORWARDS if isinstance(layer, kind))


def _seems_to_reach_the_wrapper(layer: Module) -> bool:
    """A guess for before the layer's first call, since only a call can tell for sure."""
    function = getattr(layer.forward, "__func__", layer.forward)
    function = inspect.unwrap(function, stop=partial(is_wrapper, _kind_of(layer)))
    code = getattr(function, "__code__", None)
    return is_wrapper(_kind_of(layer), function) or code is None or "forward" in code.co_names


def _has_steps_of_its_own(layer: Module) -> bool:
    """If so, no call can be fused, and the layer is converted as any `MessagePassing` is."""
    below = type(layer).__mro__[: type(layer).__mro__.index(_kind_of(layer))]
    names = ("message", "edge_update", "aggregate", "update")
    is_sum = type(layer.aggr_module) is SumAggregation
    return not is_sum or any(name in vars(kind) for kind in below for name in names)


class AttentionLayers:
    def recognises(self, module: Module) -> bool:
        return isinstance(module, tuple(FUSED_FORWARDS))

    def put_in(self, module: Module) -> str | None:
        if refusal := refusal_of(_kind_of(module)):
            return refusal
        state = vars(module)["_gradops"] = vars(module).get("_gradops") or Converted()
        if _has_steps_of_its_own(module) or not (
            state.outcome or _seems_to_reach_the_wrapper(module)
        ):
            return PassingLayers().put_in(module)
        return None

    def take_out(self, module: Module) -> None:
        vars(module).pop("_gradops", None)
        PassingLayers().take_out(module)
        if type(module).__module__ == "torch_gradops.nn":
            module.__class__ = _kind_of(module)
        elif any(kind.__module__ == "torch_gradops.nn" for kind in type(module).__mro__):
            # Otherwise a copy of this subclass of ours would convert itself again.
            vars(module)["_gradops"] = None

    def outcome(self, module: Module) -> Outcome:
        kind = _kind_of(module)
        state: Converted | None = vars(module).get("_gradops")
        if state is not None and state.outcome is not None and state.outcome.status != "stock":
            return state.outcome
        if MARK in vars(module):
            return PassingLayers().outcome(module)
        if state is not None and state.outcome is not None:
            return state.outcome
        if state is None:
            return Outcome("stock", refusal_of(kind) or "it is not converted")
        reason = refusal_of(kind) or surroundings_of(module, kind).obstacle
        return FUSED if reason is None else Outcome("stock", reason)
