"""Makes the methods of a converted layer's classes look for its mark."""

import functools
import threading
from collections.abc import Callable
from types import FunctionType, MethodType

import torch
from torch_geometric.nn import GATConv, GATv2Conv, MessagePassing, TransformerConv

from torch_gradops.conversion.marks import Mark, passing_for
from torch_gradops.conversion.pyg.obstacles import DRIVERS, is_defined_in
from torch_gradops.conversion.pyg.passing import utilities
from torch_gradops.conversion.pyg.passing.calls import run_as_call
from torch_gradops.conversion.pyg.passing.driver import Driver, drive
from torch_gradops.conversion.pyg.passing.selecting import SelectingInOrder, embeds_in_any_order
from torch_gradops.conversion.pyg.passing.signatures import are_pygs, signatures_of
from torch_gradops.conversion.pyg.versions import TOO_OLD

MARK = "_gradops_passing"

_lock = threading.RLock()
# Maps each stock function to its wrapper, and each wrapper to itself.
_wrappers: dict[object, Callable[..., object]] = {}


class Passing(Mark):
    # Pickles name the class by this module.
    __module__ = "torch_gradops.conversion.pyg.passing"

    def __init__(self) -> None:
        super().__init__()
        if TOO_OLD is None:
            with _lock:
                _prepare_pyg()


@functools.cache
def _prepare_pyg() -> None:
    restore = MessagePassing.__setstate__

    @functools.wraps(restore)
    def set_state(self: MessagePassing, state: dict[str, object]) -> None:
        restore(self, state)
        if MARK in state:
            adopt(self)

    setattr(MessagePassing, MARK, None)
    MessagePassing.__setstate__ = set_state
    utilities.add_routes()


def _forward_wrapper(stock: FunctionType) -> Callable[..., object]:
    is_pygs, is_compiling, run = are_pygs(stock), torch.compiler.is_compiling, run_as_call
    embeds, mode = embeds_in_any_order, SelectingInOrder

    def forward(self: MessagePassing, /, *arguments: object, **options: object) -> object:
        if self._gradops_passing is None or is_compiling():
            return stock(self, *arguments, **options)
        if not embeds(self):
            return run(self, stock, arguments, options, is_pygs)
        with mode():
            return run(self, stock, arguments, options, is_pygs)

    return forward


def _driver_wrapper(stock: FunctionType) -> Callable[..., object]:
    collected = stock.__globals__.get("CollectArgs")
    names = None if collected is None else tuple(sorted(collected._fields))
    driver, run = Driver(stock, stock.__name__ == "edge_updater", names), drive

    def propagate(self: MessagePassing, /, *arguments: object, **given: object) -> object:
        if self._gradops_passing is None:
            return stock(self, *arguments, **given)
        return run(self, driver, arguments, given)

    return propagate


def _wrapped(stock: FunctionType, make: Callable[[FunctionType], Callable[..., object]]) -> object:
    if stock not in _wrappers:
        wrapper = passing_for(stock, make(stock))
        _wrappers[stock] = _wrappers[wrapper] = wrapper
    return _wrappers[stock]


def _is_pygs_driver(function: object, name: str) -> bool:
    """PyG generates a module with a version of each driver for every class."""
    if not isinstance(function, FunctionType) or function.__name__ != name:
        return False
    is_generated = function.__globals__.get("__name__", "").endswith(f"_{name}")
    is_generated &= "CollectArgs" in function.__globals__
    return is_generated or is_defined_in(function, MessagePassing.__module__)


def adopt(layer: MessagePassing) -> None:
    """Wraps what the layer's classes define. PyG has generated its drivers by now."""
    with _lock:
        type(layer)._gradops_signatures = signatures_of(layer)
        for kind in type(layer).__mro__:
            if issubclass(kind, MessagePassing):
                _adopt_class(kind)
        for name in DRIVERS:
            # PyG leaves a bound driver on a layer that it has explained.
            own = vars(layer).get(name)
            if isinstance(own, MethodType) and own.__func__ in _wrappers:
                vars(layer)[name] = MethodType(_wrappers[own.__func__], own.__self__)


def _adopt_class(kind: type[MessagePassing]) -> None:
    forward = vars(kind).get("forward")
    # The attention layers have a wrapper of their own.
    is_taken = kind in (MessagePassing, GATConv, GATv2Conv, TransformerConv)
    if isinstance(forward, FunctionType) and not is_taken:
        kind.forward = _wrapped(forward, _forward_wrapper)
    for name in DRIVERS:
        for alias in (name, f"_orig_{name}", f"_jinja_{name}"):
            if _is_pygs_driver(vars(kind).get(alias), name):
                setattr(kind, alias, _wrapped(vars(kind)[alias], _driver_wrapper))
