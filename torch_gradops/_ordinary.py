"""Which tensors our kernels may take in place of stock code."""

from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_gradops._library import stands_in_on

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# A subclass, such as a quantised weight or a `DTensor`, may give operators a meaning of its own.
EAGER_TYPES: tuple[type, ...] = (Tensor, Parameter)


def is_ordinary(x: object, types: tuple[type, ...] = EAGER_TYPES) -> TypeGuard[Tensor]:
    """Whether it is a strided tensor of exactly one of these types."""
    if type(x) not in types or not isinstance(x, Tensor):
        return False
    return x.layout is torch.strided and not x.is_nested


def is_ordinary_float(x: object, types: tuple[type, ...] = EAGER_TYPES) -> TypeGuard[Tensor]:
    return is_ordinary(x, types) and x.dtype in FLOATS


def suits_kernels(x: object) -> TypeGuard[Tensor]:
    return is_ordinary_float(x) and stands_in_on(x.device)
