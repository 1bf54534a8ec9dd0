"""Makes one call of an `nn.Linear` return deferred logits, where nothing else could notice."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Linear, Module

from torch_gradops._library import stands_in_on
from torch_gradops._ordinary import is_ordinary_float
from torch_gradops._recording import has_saved_tensor_hooks, is_recorded
from torch_gradops.conversion.interference import foreign_mode, global_hook
from torch_gradops.conversion.transformers.deferred import DeferredLinear
from torch_gradops.conversion.transformers.history import History, is_from_fsdp


def obstacle_in(layer: Module, own_hook: object) -> str:
    """Why a call of `layer` may be more than `F.linear`. It is empty if there is no such reason."""
    forward = getattr(layer.forward, "__func__", None)
    is_linear = forward is Linear.forward and forward.__globals__ is vars(torch.nn.modules.linear)
    if not is_linear or F.linear is not torch._C._nn.linear:
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        return f"its output layer, a {kind}, does not run the forward of nn.Linear"
    hooks = (
        *layer._forward_pre_hooks.values(),
        *layer._forward_hooks.values(),
        *layer._backward_pre_hooks.values(),
        *layer._backward_hooks.values(),
    )
    if not all(hook is own_hook or is_from_fsdp(hook) for hook in hooks):
        return "its output layer has a hook"
    if "weight" not in layer._parameters and "weight" not in vars(layer):
        return "its output layer computes its weight at each call"
    return ""


def obstacle_around(layer: Module, hidden: Tensor) -> str:
    """What in this call's tensors, or in the modes that are on, needs real logits."""
    tensors = [each for each in (hidden, layer.weight, layer.bias) if isinstance(each, Tensor)]
    if not all(map(is_ordinary_float, tensors)):
        return "its output layer has a quantised, sharded or otherwise special tensor"
    if not stands_in_on(hidden.device):
        return f"there are no kernels for {hidden.device.type}"
    weight = tensors[1]
    if (
        len({(_dtype_for_linear(each), each.device) for each in tensors}) > 1
        or (weight.dim(), hidden.shape[-1:]) != (2, weight.shape[1:])
        or any(bias.shape != weight.shape[:1] for bias in tensors[2:])
        or 0 in (hidden.numel(), weight.numel())
    ):
        return "its output layer's tensors are empty, or do not match"
    if getattr(F.cross_entropy, "__globals__", None) is not vars(F):
        return "F.cross_entropy has been replaced"
    if is_recorded() or forward_ad._current_level >= 0:
        return "a trace, a transform or a dispatch mode is recording it"
    if torch.is_inference_mode_enabled():
        return "inference mode is on"
    if hidden.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured, whose replays must write the logits"
    if has_saved_tensor_hooks():
        return "its output layer runs inside a checkpoint, or under hooks on saved tensors"
    return global_hook() or foreign_mode() or ""


def _dtype_for_linear(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    is_cast = tensor.dtype is not torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def _own_copy(tensor: Tensor) -> Tensor:
    """A copy: the logits may be read after an optimizer or FSDP2 changes or frees `tensor`."""
    return tensor.to(_dtype_for_linear(tensor), copy=True, memory_format=torch.contiguous_format)


class HiddenStates:
    """Given to `Linear.forward` in place of a tensor, so that its `F.linear` comes here."""

    def __init__(self, tensor: Tensor, history: History) -> None:
        self.tensor, self.history = tensor, history

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: tuple["HiddenStates", Tensor, Tensor | None],
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is not F.linear:
            return NotImplemented
        self, weight, bias = args
        copies = (each if each is None else _own_copy(each) for each in (self.tensor, weight, bias))
        return DeferredLinear.apply(*copies, self.history)  # type: ignore[no-untyped-call]
