"""Tells an ordinary eager call from one that something records."""

import torch

# The tracers that run above autograd are not on the stack of dispatch modes.
_BEFORE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_recorded() -> bool:
    """Whether a trace or a transform sees the calls, and so may wrap or fake their results."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(_BEFORE_DISPATCH)
    )


def is_exporting() -> bool:
    """Dynamo takes `torch.compiler.is_exporting()` to be true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def has_saved_tensor_hooks() -> bool:
    """Activation checkpointing works through such hooks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
