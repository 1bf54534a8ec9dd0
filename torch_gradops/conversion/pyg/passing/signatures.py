"""Which arguments the steps of a layer's message passing take."""

import inspect
from types import FunctionType
from typing import NamedTuple

import torch
from torch_geometric.nn import MessagePassing


class Signature(NamedTuple):
    """The parameters of the steps that `propagate` or `edge_updater` calls."""

    # The parameters of `message`, `aggregate` and `update`, or of `edge_update` alone.
    steps: tuple[tuple[str, ...], ...]
    names: tuple[str, ...]  # all the steps' parameters, sorted
    lifted: tuple[str, ...]  # those like `x_j`, which are gathered from nodes
    passed: tuple[str, ...]  # those that the caller gives as they are
    defaults: dict[str, object]


def _signature(layer: MessagePassing, *steps: str) -> Signature:
    parameters = [layer.inspector.get_params(step) for step in steps]
    by_name = {each.name: each for listed in parameters for each in listed}
    own = [name for name in by_name if name not in layer.special_args]
    lifted = tuple(name for name in own if name.endswith(("_i", "_j")))
    return Signature(
        tuple(tuple(each.name for each in listed) for listed in parameters),
        tuple(sorted(by_name)),
        lifted,
        tuple(name for name in own if name not in lifted),
        {n: by_name[n].default for n in own if by_name[n].default is not inspect.Parameter.empty},
    )


def signatures_of(layer: MessagePassing) -> tuple[Signature, Signature]:
    return _signature(layer, "message", "aggregate", "update"), _signature(layer, "edge_update")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def are_pygs(*functions: object) -> bool:
    """Goes by the globals, because `functools.wraps` copies a function's `__module__`."""
    for function in functions:
        if type(function) is not FunctionType:
            return False
        if not function.__globals__.get("__name__", "").startswith("torch_geometric."):
            return False
    return True
