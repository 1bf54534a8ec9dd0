"""The adapter for a model that has an output layer and takes `labels`.

The model's own `forward` runs. Hooks on the model tell when a call has labels, and a hook on its
output layer then defers the logits. A wrapper on its class does the same for a program that calls
`forward` directly, as many releases of PEFT do.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from torch_gradops.conversion.adapter import UNREACHED, Outcome
from torch_gradops.conversion.blocks.steps import WrappingMark, stock_forward
from torch_gradops.conversion.marks import note
from torch_gradops.conversion.transformers.history import History
from torch_gradops.conversion.transformers.output_layer import (
    HiddenStates,
    obstacle_around,
    obstacle_in,
)

MARK = "_gradops_head"


class ConvertedHead(WrappingMark):
    # What became of the logits in the last call that was not compiled.
    history: History | None = None

    def __init__(self, kind: type[Module]) -> None:
        super().__init__(kind, _wrapper)


class _Call(NamedTuple):
    layer: Module
    history: History


class _Calls(threading.local):
    """The calls with labels that this thread is inside, for each model."""

    def __init__(self) -> None:
        self.running = weakref.WeakKeyDictionary[Module, _Call]()


_calls = _Calls()


@functools.cache
def _place_of_labels(forward: Callable[..., object]) -> int | None:
    """The position of `labels` among the positional arguments of a call."""
    names = list(inspect.signature(forward).parameters)[1:]
    return names.index("labels") if "labels" in names else None


def _output_layer(model: Module) -> Module | None:
    try:
        layer = model.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        # A wrapper may pass the question on to a part that has no such layer.
        return None
    return layer if isinstance(layer, Module) else None


def _before_model(model: Module, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
    mark: ConvertedHead = getattr(model, MARK)
    if torch.compiler.is_compiling():
        note(mark, "stock", "it is compiled, and a compiled model returns real logits")
        return
    _calls.running.pop(model, None)
    place = _place_of_labels(type(model).forward)
    labels = args[place] if place is not None and place < len(args) else kwargs.get("labels")
    layer = _output_layer(model)
    if labels is None:
        obstacle = "it was called without labels"
    elif layer is None:
        obstacle = "it has no output layer"
    else:
        obstacle = obstacle_in(layer, _before_layer)
    history = History(obstacle or "its output layer was not called, or was compiled")
    mark.outcome, mark.history = None, history
    if layer is not None and not obstacle:
        # Hooked at call time, because resizing the vocabulary replaces the layer.
        if _before_layer not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_before_layer)
        _calls.running[model] = _Call(layer, history)


def _after_model(model: Module, args: tuple[object, ...], result: object) -> None:
    if not torch.compiler.is_compiling():
        _calls.running.pop(model, None)


def _run(
    model: Module, stock: FunctionType, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    # A subclass that has its own `forward` need not pass its labels on to `stock`.
    if model in _calls.running or stock_forward(type(model)) is not stock:
        return stock(model, *args, **kwargs)
    _before_model(model, args, kwargs)
    try:
        return stock(model, *args, **kwargs)
    finally:
        _calls.running.pop(model, None)


def _wrapper(stock: FunctionType) -> Callable[..., object]:
    mark, run, before, is_compiling = MARK, _run, _before_model, torch.compiler.is_compiling

    def forward(self: Module, /, *args: object, **kwargs: object) -> object:
        if mark in self.__dict__:
            if not is_compiling():
                return run(self, stock, args, kwargs)
            before(self, args, kwargs)
        return stock(self, *args, **kwargs)

    return forward


def _before_layer(layer: Module, args: tuple[object, ...]) -> tuple[HiddenStates] | None:
    if torch.compiler.is_compiling() or len(args) != 1 or not isinstance(args[0], Tensor):
        return None
    models = [model for model, call in _calls.running.items() if call.layer is layer]
    if not models:
        return None
    history = _calls.running[models[0]].history
    # One model may hold another, and pass the labels on to it.
    for model in models:
        getattr(model, MARK).history = history
    history.obstacle = obstacle_in(layer, _before_layer) or obstacle_around(layer, args[0])
    return None if history.obstacle else (HiddenStates(args[0], history),)


def _remove_hooks(module: Module, *hooks: object) -> None:
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if hook in hooks]:
            del table[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)


class LanguageModelHeads:
    def recognises(self, module: Module) -> bool:
        return MARK in vars(module) or (
            isinstance(module, PreTrainedModel)
            and _place_of_labels(type(module).forward) is not None
            and _output_layer(module) is not None
        )

    def put_in(self, module: Module) -> str | None:
        if MARK not in vars(module):
            vars(module)[MARK] = ConvertedHead(type(module))
            module.register_forward_pre_hook(_before_model, with_kwargs=True)
            module.register_forward_hook(_after_model, always_call=True)
        return None

    def take_out(self, module: Module) -> None:
        vars(module).pop(MARK, None)
        _remove_hooks(module, _before_model, _after_model)
        # An adapter may have wrapped or copied the output layer since it got its hook.
        for each in module.modules():
            _remove_hooks(each, _before_layer)

    def outcome(self, module: Module) -> Outcome:
        mark: ConvertedHead | None = vars(module).get(MARK)
        if mark is None:
            return Outcome("stock", "it is not converted")
        if mark.outcome is not None:
            return mark.outcome
        if mark.history is not None:
            return mark.history.outcome()
        layer = _output_layer(module)
        obstacle = "it has no output layer" if layer is None else obstacle_in(layer, _before_layer)
        return Outcome("stock", obstacle) if obstacle else UNREACHED
