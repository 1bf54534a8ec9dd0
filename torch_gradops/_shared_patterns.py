"""Lets the layers of a compiled model build the pattern of their graph only once."""

import operator
from collections.abc import Hashable
from typing import cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_slot

from torch_gradops._library import ops


def _origin(value: object) -> Hashable:
    """Equal for two nodes that compute the same indices from the same nodes."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_origin, value))
    if not isinstance(value, Node):
        return repr(value)
    example = value.meta.get("val")
    if isinstance(example, torch.SymInt):
        return repr(example)
    target = value.target
    is_pure = target is operator.getitem or (
        isinstance(target, OpOverload)
        and target.namespace in ("aten", "prims")
        and torch.Tag.nondeterministic_seeded not in target.tags
        and "empty" not in target.name()
    )
    if not is_pure or (isinstance(example, Tensor) and example.is_floating_point()):
        return value
    # Cached, or a chain in which each node uses the last one twice would take exponential time.
    if "gradops_origin" not in vars(value):
        parts = target, _origin(value.args), _origin(list(value.kwargs.items()))
        numbers = vars(value.graph).setdefault("gradops_origins", {})
        vars(value)["gradops_origin"] = numbers.setdefault(parts, len(numbers))
    number: int = vars(value)["gradops_origin"]
    return number


def _writes(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _trace(
    mode: ProxyTorchDispatchMode,
    op: OpOverload,
    types: "tuple[torch._C._TensorMeta, ...]",
    arguments: tuple[object, ...],
    options: dict[str, object],
) -> object:
    slots = [get_proxy_slot(cast(Tensor, index), mode.tracer, None) for index in arguments[:2]]
    # A graph that is not functional may change the indices between two calls.
    if None in slots or any(map(_writes, mode.tracer.graph.nodes)):
        return mode.__torch_dispatch__(op, types, arguments, options)
    key = _origin([slot.proxy.node for slot in slots if slot]), repr((arguments[2:], options))
    built = vars(mode.tracer).setdefault("gradops_patterns", {})
    if key not in built:
        built[key] = mode.__torch_dispatch__(op, types, arguments, options)
    return list(built[key])


torch.library.register_torch_dispatch(ops._build_pattern.default, ProxyTorchDispatchMode, _trace)
