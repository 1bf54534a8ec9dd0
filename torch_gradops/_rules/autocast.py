"""Autocast as stock does it.

On CUDA, `mv` runs in low precision, and the softmaxes, normalisations and log-sum-exps in float32.
On both devices, cross-entropy gives float32, while `mm`, attention and its products run in low
precision, as `matmul` and dense attention do. A float32 `bias` or `scale` is not rounded: its error
would go straight into the scores. `aggregate` takes the widest dtype of its messages' operands, as
their sums and products would.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_gradops._library import ops
from torch_gradops._rules.operators import OPERATORS, Cast, Operator
from torch_gradops._sparse import SPARSE_LAYOUTS

Kernel = Callable[..., Any]

_kernels = torch.library.Library("gradops", "IMPL")


def _key_of(device: str) -> str:
    return f"Autocast{device.upper()}"


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    if not eligible or tensor.dtype == dtype:
        return tensor
    if tensor.layout not in SPARSE_LAYOUTS:
        return tensor.to(dtype)
    cast: Tensor = ops._cast_values(tensor, dtype)
    return cast


def _in_low_precision(row: Operator, device: str) -> Kernel:
    op = row.op
    names = [argument.name for argument in op._schema.arguments]
    kept = {names.index(name) for name in row.keeps_float32}

    def kernel(*arguments: Any, **options: Any) -> Any:
        dtype = torch.get_autocast_dtype(device)
        cast = (
            _cast(a, dtype)
            if isinstance(a, Tensor) and not (i in kept and a.dtype == torch.float32)
            else a
            for i, a in enumerate(arguments)
        )
        with torch.autocast(device, enabled=False):
            return op(*cast, **options)

    return kernel


def _in_float32(row: Operator, device: str) -> Kernel:
    op = row.op

    def kernel(input: Tensor, *rest: Any, **options: Any) -> Any:
        with torch.autocast(device, enabled=False):
            return op(_cast(input, torch.float32), *rest, **options)

    return kernel


def _in_float32_if_centred(row: Operator, device: str) -> Kernel:
    """Autocast widens a layer norm's input, and leaves that of an RMS norm alone."""
    op = row.op

    def kernel(input: Tensor, *rest: object) -> object:
        with torch.autocast(device, enabled=False):
            return op(_cast(input, torch.float32) if rest[-1] else input, *rest)

    return kernel


def _with_float32_result(row: Operator, device: str) -> Kernel:
    """For a softmax, whose kernel widens as it reads, which saves a pass."""
    op = row.op

    def kernel(
        input: Tensor,
        dim: int,
        log: bool = False,
        safe: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Any:
        if dtype is None and input.dtype in (torch.float16, torch.bfloat16):
            dtype = torch.float32
        with torch.autocast(device, enabled=False):
            return op(input, dim, log, safe, dtype)

    return kernel


def _promoting(row: Operator, device: str) -> Kernel:
    op, keys = row.op, torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _key_of(device)))

    def kernel(x: Tensor, weights: Tensor | None, edge: Tensor | None, *rest: object) -> object:
        operands, dtype = (x, weights, edge), x.dtype
        for each in operands:
            dtype = dtype if each is None else torch.promote_types(dtype, each.dtype)
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return op(*(each if each is None else _cast(each, dtype) for each in operands), *rest)

    return kernel


def _widening(row: Operator, device: str) -> Kernel:
    """For a loss, which is summed in float32 anyway, and then just not rounded."""
    op = row.op
    at = [argument.name for argument in op._schema.arguments].index("widens")

    def kernel(*arguments: Any) -> Any:
        with torch.autocast(device, enabled=False):
            return op(*arguments[:at], True, *arguments[at + 1 :])

    return kernel


_RULES = {
    Cast.LOW: (_in_low_precision, ("cpu", "cuda")),
    Cast.LOW_ON_CUDA: (_in_low_precision, ("cuda",)),
    Cast.FLOAT32_ON_CUDA: (_in_float32, ("cuda",)),
    Cast.FLOAT32_ON_CUDA_IF_CENTRED: (_in_float32_if_centred, ("cuda",)),
    Cast.FLOAT32_RESULT_ON_CUDA: (_with_float32_result, ("cuda",)),
    Cast.PROMOTES: (_promoting, ("cpu", "cuda")),
    Cast.WIDENS: (_widening, ("cpu", "cuda")),
    Cast.WIDENS_ON_CUDA: (_widening, ("cuda",)),
}

for _row in OPERATORS:
    if _row.cast is not None:
        _make_kernel, _devices = _RULES[_row.cast]
        for _device in _devices:
            _kernels.impl(_row.name, _make_kernel(_row, _device), _key_of(_device))
