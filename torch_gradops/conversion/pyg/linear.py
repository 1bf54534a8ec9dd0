"""A layer's linear maps, which are merged or folded only where nobody could tell."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch_geometric.nn import Linear

_ORDINARY: tuple[type, ...] = (Parameter, Tensor)


def child(layer: Module, name: str) -> Linear:
    """`layer.name`, which may be None, without the slow way through `Module.__getattr__`."""
    modules = layer._modules
    return modules[name] if name in modules else getattr(layer, name)


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_plain(lin: Module) -> bool:
    """Whether a call would be `F.linear` and nothing else. A lazy map has a hook."""
    return (
        type(lin) is Linear
        and type(lin._parameters.get("weight")) in _ORDINARY
        and "bias" in lin._parameters
        and not has_hooks(lin)
        and "forward" not in lin.__dict__
    )


def can_fold(lin: Module) -> bool:
    return is_plain(lin) and lin._parameters["bias"] is None


def initialize_lazy(calls: Iterable[tuple[Linear, Tensor | None]]) -> None:
    """Gives lazy maps their weights, in the order of PyG's calls, before a route is chosen.

    Otherwise a checkpoint's recomputation would take another route than its forward pass.
    """
    for lin, x in calls:
        if type(lin) is Linear and x is not None and "_hook" in lin.__dict__:
            lin.initialize_parameters(lin, (x,))


def with_spare_row(x: Tensor) -> Tensor:
    # Unlike padding, this has a backward pass that copies nothing.
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])
