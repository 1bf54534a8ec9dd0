"""The call of a converted layer that is running in this thread. Compiled code has none."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from torch_gradops._pattern import Pattern
from torch_gradops.conversion.adapter import FUSED, Outcome
from torch_gradops.conversion.marks import recalled
from torch_gradops.conversion.pyg.graph import Graph
from torch_gradops.conversion.pyg.obstacles import reason_for_stock

Result = TypeVar("Result")

_NO_MESSAGES = Outcome("stock", "it passed no messages")
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def _graphs_among(arguments: Iterable[object]) -> Iterator[Tensor]:
    for each in arguments:
        if isinstance(each, dict):
            yield from _graphs_among(each.values())
        elif isinstance(each, Tensor) and (
            each.layout is not torch.strided or (each.dim() == 2 and not each.is_floating_point())
        ):
            yield each


class Call:
    # The targets of the edges whose messages are being passed, their pattern and their version.
    targets: tuple[Tensor, Pattern, int] | None = None
    # How many calls of PyG's utilities have run our kernels, on messages and on an adjacency.
    reductions = products = 0

    def __init__(self, layer: MessagePassing, arguments: Iterable[object], is_pygs: bool) -> None:
        self.layer, self.arguments = layer, arguments
        # PyG's own `forward` changes no graph in place, so one check of the cache serves a call.
        self.is_pygs = is_pygs
        self.reason_for_stock = recalled(layer._gradops_passing, reason_for_stock)
        self.saved_tensor_hooks = _saved_tensor_hooks(True)
        self.outcomes: list[Outcome] = []
        self._patterns: dict[Hashable, tuple[Tensor, Pattern]] = {}

    def pattern_of(self, edges: Tensor, sources: int, targets: int, flip: bool) -> Pattern:
        known = self._patterns.get((id(edges), sources, targets, flip))
        if known is not None:
            return known[1]
        pattern = Graph(edges, sources, targets, flip, False, self._owner_of(edges)).pattern
        self.remember(edges, flip, pattern)
        return pattern

    def remember(self, edges: Tensor, flip: bool, pattern: Pattern) -> None:
        if self.is_pygs:
            targets, sources = pattern.shape
            self._patterns[id(edges), sources, targets, flip] = edges, pattern

    def forget_patterns(self) -> None:
        """For when a hook may have changed a graph."""
        self._patterns.clear()

    def _owner_of(self, edges: Tensor) -> Tensor:
        """Whose lifetime the cached pattern follows: a given graph, if `edges` is derived anew."""
        for each in self.arguments:
            if each is edges:
                return edges
        given = list(_graphs_among(self.arguments))
        return edges if not given or any(each is edges for each in given) else given[0]


class _Running(threading.local):
    call: Call | None = None


_running = _Running()


def current_call() -> Call | None:
    """The running call, or None in a checkpoint that began inside it and will recompute outside."""
    if torch.compiler.is_compiling():
        return None
    call = _running.call
    is_current = call is not None and call.saved_tensor_hooks == _saved_tensor_hooks(True)
    return call if is_current else None


def run_outside(function: Callable[[], Result]) -> Result:
    outer, _running.call = _running.call, None
    try:
        return function()
    finally:
        _running.call = outer


def _merged(outcomes: list[Outcome]) -> Outcome:
    if outcomes.count(outcomes[0]) == len(outcomes):
        return outcomes[0]
    reasons = "; ".join(dict.fromkeys(each.reason for each in outcomes if each != FUSED))
    is_stock = all(each.status == "stock" for each in outcomes)
    return Outcome("stock" if is_stock else "partly fused", reasons)


def run_as_call(
    layer: MessagePassing,
    method: Callable[..., Result],
    arguments: tuple[object, ...],
    options: dict[str, object],
    is_pygs: bool,
) -> Result:
    if torch.compiler.is_compiling():
        return method(layer, *arguments, **options)
    outer, call = _running.call, Call(layer, (*arguments, *options.values()), is_pygs)
    if outer is not None and outer.layer is layer:
        call.outcomes = outer.outcomes
    _running.call = call
    try:
        result = method(layer, *arguments, **options)
    finally:
        _running.call = outer
    mark = layer._gradops_passing
    if mark is not None:
        # A compiled part of this call has left an outcome of its own.
        mark.outcome = _merged(call.outcomes or [mark.compiled or _NO_MESSAGES])
    return result
