"""From strided values to sparse tensors and back, twice differentiably and in O(nnz) memory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_gradops._library import ops

SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_sparse_like: Callable[..., Tensor] = ops._sparse_like.default
_values: Callable[..., Tensor] = ops._values.default

_INSTEAD = "use the segment functions, or a Pattern, on strided values"
NOT_BATCHABLE = f"vmap can't batch a sparse tensor; {_INSTEAD}"


def check_transforms(op: str, layout: torch.layout, values: Tensor | None = None) -> None:
    """Explains what `torch.func` would refuse before any operator of ours is reached."""
    if not torch._C._are_functorch_transforms_active():
        return
    functorch = torch._C._functorch
    kinds = {level.key() for level in functorch.get_interpreter_stack()}
    if layout is not torch.sparse_coo and kinds != {functorch.TransformType.Vmap}:
        raise NotImplementedError(f"{op}: torch.func can't differentiate with {layout}; {_INSTEAD}")
    # Each vmap hides a dim.
    if values is not None and torch.func.debug_unwrap(values).dim() > values.dim():
        raise NotImplementedError(f"{op}: {NOT_BATCHABLE}")


def sparse_csr_tensor(
    crow_indices: Tensor, col_indices: Tensor, values: Tensor, size: Sequence[int]
) -> Tensor:
    """`torch.sparse_csr_tensor`. The result shares the memory of its arguments."""
    values = torch.as_tensor(values)
    check_transforms("sparse_csr_tensor", torch.sparse_csr, values)
    pattern = torch.sparse_csr_tensor(
        crow_indices, col_indices, values.detach(), tuple(size), device=values.device
    )
    return _sparse_like(values, pattern)


def sparse_coo_tensor(
    indices: Tensor, values: Tensor, size: Sequence[int], *, is_coalesced: bool | None = None
) -> Tensor:
    """`torch.sparse_coo_tensor`. Repeated indices stand for the sum of their values.

    If the indices are sorted and unique, `is_coalesced=True` saves sorting them again.
    """
    values = torch.as_tensor(values)
    check_transforms("sparse_coo_tensor", torch.sparse_coo, values)
    pattern = torch.sparse_coo_tensor(
        indices, values.detach(), tuple(size), device=values.device, is_coalesced=is_coalesced
    )
    return _sparse_like(values, pattern)


def values(input: Tensor) -> Tensor:
    """`input.values()` for COO, CSR and CSC. An uncoalesced tensor is coalesced first."""
    check_transforms("values", input.layout)
    return _values(input)
