"""A layer's linear maps, which are merged or folded only where nobody could tell."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import Module, UninitializedParameter
from torch_geometric.nn import Linear

from torch_gradops._ordinary import EAGER_TYPES

# The graph layers stay fused while they are traced.
ORDINARY: tuple[type, ...] = (*EAGER_TYPES, FakeTensor, FunctionalTensor)
_WEIGHTS = (*ORDINARY, UninitializedParameter)


def child(layer: Module, name: str) -> Linear:
    """`layer.name`, which may be None, without the slow way through `Module.__getattr__`."""
    modules = layer._modules
    return modules[name] if name in modules else getattr(layer, name)


def is_plain(lin: Module) -> bool:
    """Whether a call would be `F.linear` and nothing else, once a lazy map has its weight."""
    own = lin.__dict__
    return (
        type(lin) is Linear
        and type(lin._parameters.get("weight")) in _WEIGHTS
        and "bias" in lin._parameters
        and len(lin._forward_pre_hooks) == int("_hook" in own)
        and not (lin._forward_hooks or lin._backward_hooks or lin._backward_pre_hooks)
        and "forward" not in own
    )


def weight_to_fold(lin: Module, x: Tensor) -> Tensor:
    """The weight for a fold to save. A copy if PyG would not save it, so that it may change."""
    weight = lin._parameters["weight"]
    assert weight is not None
    return weight if x.requires_grad or not torch.is_grad_enabled() else weight.clone()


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
