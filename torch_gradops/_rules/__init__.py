"""Importing this registers the operators' rules for autocast, `vmap` and `DTensor`."""

from typing import Any

import torch

from torch_gradops._rules import autocast, vmap, vmap_blocks, vmap_losses  # noqa: F401

if torch.distributed.is_available():
    from torch_gradops._rules import dtensor_head  # noqa: F401
    from torch_gradops._rules.dtensor_losses import is_distributed as is_distributed
    from torch_gradops._rules.dtensor_losses import replicated_beside as replicated_beside
else:

    def is_distributed(tensor: torch.Tensor) -> bool:
        return False

    def replicated_beside(model: torch.Tensor, tensor: Any) -> Any:
        return tensor
