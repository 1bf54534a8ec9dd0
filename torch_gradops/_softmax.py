"""Drop-in softmax and log-softmax for strided tensors, sparse tensors and groups of entries."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_gradops import _scripted
from torch_gradops._arguments import checked, scripts_as
from torch_gradops._library import ops
from torch_gradops._sparse import check_transforms

_dense: Callable[..., Tensor] = ops._softmax.default
_sparse_softmax: Callable[..., Tensor] = ops._sparse_softmax.default
_segment: Callable[..., Tensor] = ops._segment_softmax.default


def _sparse(input: Tensor, dim: int, log: bool, safe: bool, dtype: torch.dtype | None) -> Tensor:
    check_transforms("log_softmax" if log else "softmax", input.layout)
    return _sparse_softmax(input, dim, log, safe, dtype)


@scripts_as(_scripted.softmax)
@checked
def softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, *, safe: bool = False
) -> Tensor:
    """`torch.softmax` and `torch.sparse.softmax`, for strided, COO, CSR and CSC tensors.

    Entries that a sparse tensor does not store take no part. With `safe`, a slice that is all
    `-inf` gives probability 0 and gradient 0 instead of NaN.
    """
    op = _dense if input.layout is torch.strided else _sparse
    return op(input, dim, False, safe, dtype)


@scripts_as(_scripted.log_softmax)
@checked
def log_softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, *, safe: bool = False
) -> Tensor:
    """The logarithm of `softmax`. With `safe`, a slice that is all `-inf` stays `-inf`."""
    op = _dense if input.layout is torch.strided else _sparse
    return op(input, dim, True, safe, dtype)


@scripts_as(_scripted.segment_softmax)
@checked
def segment_softmax(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
    *,
    safe: bool = False,
) -> Tensor:
    """`torch_geometric.utils.softmax`: a softmax along `dim` within each group of entries.

    Group `i` is `ptr[i]:ptr[i + 1]` or, without `ptr`, the entries whose `index` is `i`. `ptr` is
    much faster, because `index` is grouped anew on every call. Without `num_nodes`, `index` must
    be below 2³¹. As in PyG, a `ptr` of more than one dim gives way to `index`.
    """
    return _segment(src, index, _scripted.usable_ptr(index, ptr), num_nodes, dim, False, safe)


@scripts_as(_scripted.segment_log_softmax)
@checked
def segment_log_softmax(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
    *,
    safe: bool = False,
) -> Tensor:
    """The logarithm of `segment_softmax`."""
    return _segment(src, index, _scripted.usable_ptr(index, ptr), num_nodes, dim, True, safe)


def as_pygs(weights: Tensor, src: Tensor) -> Tensor:
    """`weights` as PyG returns them: laid out like `src`, and free to be changed in place."""
    if not src.is_contiguous():
        return torch.empty_like(src).copy_(weights)
    return weights.clone() if weights.requires_grad else weights
