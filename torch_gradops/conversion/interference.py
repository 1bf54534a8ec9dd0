"""The hooks and modes through which a program may see or replace a module's steps."""

import torch
from torch.nn import Module
from torch.nn.modules import module as all_modules
from torch.utils._device import DeviceContext

from torch_gradops._recording import is_exporting


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def global_hook() -> str | None:
    if (
        all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    ):
        return "there is a hook on all modules"
    return None


def foreign_mode() -> str | None:
    if torch._C._len_torch_function_stack() > 0:
        for mode in torch.overrides._get_current_function_mode_stack():
            is_exports_own = is_exporting() and type(mode).__module__.startswith("torch.")
            is_ours = type(mode).__module__.startswith("torch_gradops.")
            if not (isinstance(mode, DeviceContext) or is_exports_own or is_ours):
                return f"the mode {type(mode).__name__} may replace any function"
    return None
