"""Sparsity patterns, and how to generate them on the device."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import torch
from torch import Tensor

from benchmarks.harness.case import Shape
from benchmarks.inputs.groups import Groups

POWERLAW_MAX_LENGTH = 1 << 20


@contextmanager
def quietly_sparse() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        yield


@dataclass(frozen=True)
class Sparsity:
    """Entries in row order, with sorted and distinct columns in each row. Indices are int64."""

    ptr: Tensor
    # `[2, nnz]`: rows, then columns.
    indices: Tensor
    cols: int

    @staticmethod
    def from_keys(keys: Tensor, rows: int, cols: int) -> "Sparsity":
        """`keys` holds `row * cols + col`, in any order and with repeats."""
        keys = keys.unique()
        row = keys // cols
        ptr = torch.searchsorted(row, torch.arange(rows + 1, device=keys.device))
        return Sparsity(ptr, torch.stack([row, keys % cols]), cols)

    @staticmethod
    def from_lengths(lengths: Tensor, generator: torch.Generator | None = None) -> "Sparsity":
        ptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        cols = max(len(lengths), int(lengths.max()))
        position = torch.arange(int(ptr[-1]), device=ptr.device)
        row = torch.searchsorted(ptr, position, right=True) - 1
        # One column from each of a row's equal strata is sorted and distinct with no sort.
        stratum_width = (cols // lengths.clamp_min(1))[row]
        draw = torch.randint(1 << 30, row.shape, device=ptr.device, generator=generator)
        col = (position - ptr[row]) * stratum_width + draw % stratum_width
        return Sparsity(ptr, torch.stack([row, col]), cols)

    @property
    def rows(self) -> int:
        return len(self.ptr) - 1

    @property
    def nnz(self) -> int:
        return self.indices.shape[1]

    @property
    def row(self) -> Tensor:
        return self.indices[0]

    @property
    def keys(self) -> Tensor:
        return self.row * self.cols + self.indices[1]

    @cached_property
    def by_row(self) -> Groups:
        return Groups(self.row, self.rows)

    @cached_property
    def by_column(self) -> Groups:
        return Groups(self.indices[1], self.cols)

    def values_shape(self, heads: int) -> Shape:
        return (self.nnz,) if heads == 1 else (self.nnz, heads)

    def copy(self, index_dtype: torch.dtype = torch.int64) -> "Sparsity":
        ptr, indices = (t.to(index_dtype, copy=True) for t in (self.ptr, self.indices))
        return Sparsity(ptr, indices, self.cols)

    def tensor(self, layout: str, values: Tensor) -> Tensor:
        """A `"csr"` or `"coo"` tensor that shares this pattern's index tensors."""
        size = (self.rows, self.cols, *values.shape[1:])
        with quietly_sparse():
            if layout == "csr":
                return torch.sparse_csr_tensor(self.ptr, self.indices[1], values, size)
            return torch.sparse_coo_tensor(self.indices, values, size, is_coalesced=True)


def _row_lengths(name: str, entries: int, generator: torch.Generator) -> Tensor:
    device = generator.device
    if name == "star":
        lengths = torch.full((entries // 8 + 1,), 4, device=device)
        lengths[len(lengths) // 2] = entries // 2
        return lengths
    if name == "powerlaw":
        # No row is shorter than 4, so these are more than enough.
        uniform = torch.rand(entries // 4 + 1, device=device, generator=generator)
        lengths = (4 * uniform ** (-1 / 1.2)).clamp_max(min(POWERLAW_MAX_LENGTH, entries)).long()
        return lengths[: int((lengths.cumsum(0) < entries).sum()) + 1]
    degree = int(name.removeprefix("deg"))
    rows = max(entries // degree, 2)
    return torch.randint(2 * degree + 1, (rows,), device=device, generator=generator)


@cache
def generated_pattern(name: str, entries: int, device: torch.device) -> Sparsity:
    """About `entries` entries.

    `degK` has row lengths uniform in 0..2K; `powerlaw` has lengths `4 u^(-1/1.2)` for uniform u,
    capped at 2^20; `star` has rows of 4 and one row with half of all entries.
    """
    generator = torch.Generator(device).manual_seed(0)
    return Sparsity.from_lengths(_row_lengths(name, entries, generator), generator)


# These are too large to keep more than one.
@lru_cache(maxsize=1)
def pattern_of_mean(spread: str, mean: int, entries: int, device: torch.device) -> Sparsity:
    """About `entries` entries, in rows whose lengths average about `mean`.

    They are `uniform` in 0..2 `mean`, or follow a `powerlaw` that stops at 200 times `mean`.
    """
    generator, rows = torch.Generator(device).manual_seed(0), entries // mean
    if spread == "uniform":
        lengths = torch.randint(2 * mean + 1, (rows,), device=device, generator=generator)
    else:
        uniform = torch.rand(rows, device=device, generator=generator).clamp_min(1e-7)
        lengths = (mean / 3.6 * uniform ** (-1 / 1.3)).clamp_max(200 * mean).long()
    return Sparsity.from_lengths(lengths, generator)
