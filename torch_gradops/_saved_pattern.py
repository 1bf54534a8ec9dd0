"""Checks the arrays of an unpickled `Pattern`, which the kernels trust. O(nnz), with no sort."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

# Line i holds the entries `offsets[i]:offsets[i + 1]`, and `partners` are their other coordinates.
# `order` gives each entry's position as the caller listed them; it is empty if no entry has moved.
ARRAYS = tuple(
    f"{side}_{name}" for side in ("row", "col") for name in ("offsets", "partners", "order")
)


def _require(holds: bool | Tensor, name: str, rule: str) -> None:
    if not holds:
        raise ValueError(f"this saved Pattern is damaged: {name} must {rule}")


def arrays_of(state: dict[str, Any]) -> list[Tensor]:
    """Checks all that can be checked without reading a tensor."""
    for name in ARRAYS:
        array = state.get(name)
        fits = isinstance(array, Tensor) and array.dtype in (torch.int32, torch.int64)
        _require(fits, name, "be an int32 or int64 tensor")
        array = state[name]
        is_vector = array.layout is torch.strided and array.dim() == 1 and array.is_contiguous()
        _require(is_vector, name, "be contiguous and 1-D")
        _require(array.device == state[ARRAYS[0]].device, name, f"be on the device of {ARRAYS[0]}")
    entries = len(state["row_partners"])
    _require(len(state["col_partners"]) == entries, "col_partners", f"have length {entries}")
    for side in ("row", "col"):
        _require(len(state[f"{side}_offsets"]) > 0, f"{side}_offsets", "not be empty")
        fits = len(state[f"{side}_order"]) in (0, entries)
        _require(fits, f"{side}_order", f"have length 0 or {entries}")
    return [state[name] for name in ARRAYS]


def _as_listed(side: str, arrays: Sequence[Tensor], partner_count: int) -> Tensor:
    """The line and the partner of each entry, in the caller's order."""
    offsets, partners, order = (array.long() for array in arrays)
    entries = len(partners)
    rises = (offsets[1:] >= offsets[:-1]).all() & (offsets[0] == 0) & (offsets[-1] == entries)
    _require(rises, f"{side}_offsets", f"rise from 0 to {entries}")
    inside = ((partners >= 0) & (partners < partner_count)).all()
    _require(inside, f"{side}_partners", f"be in [0, {partner_count})")
    lines = torch.repeat_interleave(offsets.diff(), output_size=entries)
    pairs = torch.stack([lines, partners])
    if len(order) == 0:
        return pairs
    _require(((order >= 0) & (order < entries)).all(), f"{side}_order", f"be in [0, {entries})")
    listed = torch.full_like(pairs, -1).index_copy_(1, order, pairs)
    _require((listed >= 0).all(), f"{side}_order", "not repeat a position")
    return listed


def check_contents(*arrays: Tensor) -> bool:
    if not (arrays[0].is_meta or isinstance(arrays[0], FakeTensor)):
        by_rows = _as_listed("row", arrays[:3], len(arrays[3]) - 1)
        by_cols = _as_listed("col", arrays[3:], len(arrays[0]) - 1)
        _require(torch.equal(by_rows, by_cols.flip(0)), "rows and columns", "hold the same entries")
    return True


# What `torch.compiler.assume_constant_result` sets, without importing Dynamo: where a pattern's
# first use is being compiled, the check runs on its real tensors and stays out of the graph.
vars(check_contents)["_dynamo_marked_constant"] = True


def contents_come_later() -> bool:
    """`torch.load` fills the tensors of its old, non-zip format only after unpickling them all."""
    loader = torch.serialization._legacy_load.__code__
    return any(frame.f_code is loader for frame, _ in traceback.walk_stack(None))
