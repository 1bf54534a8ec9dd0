"""Caches what is derived from an index tensor, while the tensor lives and keeps its contents.

A version counter would miss a write through `.data`, by a collective or by a replayed CUDA graph,
so each use compares the tensor with a copy.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import torch
from torch import Tensor

from torch_gradops._library import ops
from torch_gradops._pattern import Pattern
from torch_gradops._recording import is_recorded

Derived = TypeVar("Derived")

# There is room for the edge types of one model, while a data set of graphs can't fill the memory.
MOST_ENTRIES = 64
LEAST_BYTES, LARGEST_GRAPHS = 32 << 20, 16

_start_comparison: Callable[[Tensor, Tensor], Tensor] = ops._start_comparison.default
_are_equal: Callable[[Tensor], bool] = ops._are_equal.default


def _bytes_of(derived: object) -> int:
    if isinstance(derived, tuple):
        return sum(map(_bytes_of, derived))
    if not isinstance(derived, Pattern):
        return cast(Tensor, derived).nbytes
    arrays = sum([array.nbytes for array in derived._tensors])
    # A GPU's plans take about this much.
    return arrays + (0 if derived._tensors[0].is_cpu else 16 * (sum(derived.shape) + derived.nnz))


class _Entry:
    def __init__(self, key: Hashable, owner: object, indices: Tensor) -> None:
        forget = _entries.pop
        self.watcher = weakref.ref(owner, lambda _: forget(key, None))
        self.contents = indices.clone(memory_format=torch.contiguous_format)
        self.bytes = self.graph_bytes = indices.nbytes
        self.results: dict[Hashable, object] = {}


# The least recently used comes first.
_entries: dict[Hashable, _Entry] = {}


def _make_room() -> None:
    """The newest entry stays, whatever its size."""
    listed = list(_entries.copy().items())
    if len(listed) < 2:
        return
    room = max(LEAST_BYTES, LARGEST_GRAPHS * max([entry.graph_bytes for _, entry in listed]))
    excess = sum([entry.bytes for _, entry in listed]) - room
    for evicted, (key, entry) in enumerate(listed[:-1]):
        if excess <= 0 and len(listed) - evicted <= MOST_ENTRIES:
            return
        _entries.pop(key, None)
        excess -= entry.bytes


class Memo:
    """One call's access to what was derived from `indices`, which `owner` holds.

    On a GPU the comparison is queued at once and awaited by the first `get`. So a caller that
    queues other work between the two keeps the device busy.
    """

    def __init__(self, owner: object, indices: Tensor, variant: Hashable) -> None:
        self._owner, self._indices = owner, indices
        self._key: Hashable = None
        self._entry: _Entry | None = None
        self._comparison: Tensor | None = None
        if is_recorded() or (indices.is_cuda and torch._C._cuda_isCurrentStreamCapturing()):
            return
        stream = 0 if indices.is_cpu else torch._C._cuda_getCurrentRawStream(indices.get_device())
        # What inference mode made can't be saved for a backward pass.
        self._key = id(owner), variant, stream, torch.is_inference_mode_enabled()
        entry = _entries.pop(self._key, None)
        if entry is None:
            return
        _entries[self._key] = entry
        kept = entry.contents
        if (kept.shape, kept.dtype, kept.device) != (indices.shape, indices.dtype, indices.device):
            return
        if indices.is_cuda:
            self._entry, self._comparison = entry, _start_comparison(indices, kept)
        elif kept.equal(indices):
            self._entry = entry

    def get(self, name: Hashable, build: Callable[[], Derived]) -> Derived:
        """The result of `build`: tensors or patterns, which must not refer to the owner."""
        if self._key is None:
            return build()
        if self._comparison is not None:
            self._entry = self._entry if _are_equal(self._comparison) else None
            self._comparison = None
        entry = self._entry
        if entry is not None and name in entry.results:
            return cast(Derived, entry.results[name])
        result = build()
        # `build` may have called `get` for another name, and so made the entry.
        if self._entry is None:
            self._entry = _entries[self._key] = _Entry(self._key, self._owner, self._indices)
        self._entry.results[name] = result
        self._entry.bytes += _bytes_of(result)
        _make_room()
        return result
