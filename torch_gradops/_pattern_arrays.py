"""Turns the indices that a user gives into the six arrays of a `Pattern`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_gradops._kinds import is_array
from torch_gradops._library import ops
from torch_gradops._recording import is_exporting, is_recorded

_build = ops._build_pattern.default
# Bits of the findings in csrc/core/index/grouping.h. `_REORDERED` maps the place of each side's
# order among the six arrays to the bit that says the side was reordered.
_MALFORMED, _REORDERED = 1, {2: 2, 5: 4}


def plain(indices: Any) -> Tensor:
    """A plain tensor: a subclass would spread to the arrays, and be needed to unpickle them."""
    if type(indices) is Tensor:
        return indices
    if is_array(indices):
        return torch.as_tensor(indices.copy())
    copy = torch.empty(indices.shape, dtype=indices.dtype, device=indices.device)
    copy.copy_(indices)
    return copy


def _extent(value: Any) -> Any:
    """`operator.index`, except for a symbolic size, which it would fix at its present value."""
    return value if type(value) is int or isinstance(value, torch.SymInt) else operator.index(value)


def _checked_shape(op: str, shape: Sequence[int]) -> tuple[int, int]:
    try:
        rows, cols = shape
        rows, cols = _extent(rows), _extent(cols)
    except (TypeError, ValueError):
        raise ValueError(f"{op}: shape must be (rows, cols), but is {shape!r}") from None
    if rows < 0 or cols < 0:
        raise ValueError(f"{op}: shape must not be negative, but is {(rows, cols)}")
    return rows, cols


def _check_vector(op: str, name: str, vector: Tensor) -> None:
    if vector.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{op}: {name} must be an int32 or int64 tensor, but is {vector.dtype}")
    if vector.dim() != 1 or vector.layout is not torch.strided:
        raise ValueError(
            f"{op}: {name} must be strided and 1-D, but has layout {vector.layout} and shape "
            f"{list(vector.shape)}"
        )


def _offsets_on_gpu(tensors: list[Tensor]) -> list[Tensor]:
    return [offsets for offsets in tensors[::3] if offsets.is_cuda and type(offsets) is Tensor]


def seal(tensors: list[Tensor]) -> None:
    """Lets the GPU keep its plans for arrays that nobody else holds. See ops/attention/seal.h."""
    if not is_recorded():
        for offsets in _offsets_on_gpu(tensors):
            ops._seal(offsets)


def unseal(tensors: list[Tensor]) -> None:
    """Ends the caching of plans for arrays that are about to be handed out."""
    if not torch.compiler.is_compiling():
        for offsets in _offsets_on_gpu(tensors):
            # Not through a mode, which would see a call that the user did not make.
            with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
                ops._unseal(offsets)


def prepare_plans(tensors: list[Tensor]) -> None:
    """Plans the GPU's work on both sides, and waits for it. Traced tensors have nothing to plan."""
    if not is_recorded():
        for offsets in _offsets_on_gpu(tensors):
            ops._prepare_plan(offsets, len(tensors[1]))


def may_exceed_int32(size: int) -> bool:
    """True unless `size` is sure to fit: under export at any size, and compiled for any data."""
    if not torch.compiler.is_compiling():
        return size >= 1 << 31
    from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true

    if is_exporting():
        return not statically_known_true(size < 1 << 31)
    return guard_or_true(size >= 1 << 31)


def build_arrays(
    op: str,
    named: dict[str, Any],
    shape: Sequence[int],
    check: bool,
    compressed: bool = False,
    loops: int | None = None,
) -> list[Tensor]:
    """`named` holds the rows, or their offsets if `compressed`, and then the columns."""
    if check and torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg="only a Pattern with check=False can be built in a graph")
        eager: Callable[..., list[Tensor]] = torch.compiler.disable(build_arrays)
        return eager(op, named, shape, check, compressed, loops)
    (row_name, row), (col_name, col) = named.items()
    row, col = plain(row), plain(col)
    _check_vector(op, row_name, row)
    _check_vector(op, col_name, col)
    if col.device != row.device:
        raise ValueError(
            f"{op}: {col_name} is on {col.device}, but must be on {row.device} like {row_name}"
        )
    rows, cols = _checked_shape(op, shape)
    if compressed and row.shape[0] != rows + 1:
        raise ValueError(f"{op}: {row_name} has length {len(row)}, but must have {rows + 1}")
    if not compressed and row.shape[0] != col.shape[0]:
        raise ValueError(
            f"{op}: {col_name} has length {len(col)}, but must have {len(row)} like {row_name}"
        )
    options = rows, cols, compressed, loops, check, op, row_name, col_name
    added = 1 if loops is None else loops + 1
    wide = torch.compiler.is_compiling() and may_exceed_int32(col.shape[0] + rows + cols + added)
    arrays: list[Tensor] = _build(row, col, *options, not is_recorded(), wide)
    if not check:
        return arrays
    findings = int(arrays.pop())
    if findings & _MALFORMED:
        _build(row.cpu(), col.cpu(), *options)  # which raises, with the position and the value
        raise ValueError(f"{op}: {row_name} or {col_name} changed while it was being read")
    with torch.inference_mode(False):
        for place, reordered in _REORDERED.items():
            if not findings & reordered:
                arrays[place] = arrays[place].new_empty(0)
        prepare_plans(arrays)
    return arrays
