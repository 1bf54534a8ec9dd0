"""Edge lists, as graph networks hold them: in any order, with repeated pairs kept."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

import torch_gradops
from benchmarks.inputs.files import file_pattern
from benchmarks.inputs.patterns import Sparsity

# The size of ogbn-arxiv, made undirected.
NODES, ENTRIES = 169_343, 2_332_486


@dataclass(frozen=True)
class Edges:
    """A row is a target and a column a source. Indices are int64."""

    row: Tensor
    col: Tensor
    rows: int
    cols: int

    @staticmethod
    def of(pattern: Sparsity) -> "Edges":
        return Edges(pattern.row, pattern.indices[1], pattern.rows, pattern.cols)

    @property
    def nnz(self) -> int:
        return len(self.row)

    @property
    def transposed(self) -> "Edges":
        return Edges(self.col, self.row, self.cols, self.rows)

    @property
    def csr_bytes(self) -> int:
        """With int32 indices."""
        return 4 * (self.rows + 1 + self.nnz)

    def coalesced(self) -> Sparsity:
        return Sparsity.from_keys(self.row * self.cols + self.col, self.rows, self.cols)

    def prepared(self) -> "torch_gradops.Pattern":
        return torch_gradops.Pattern.from_coo(self.row, self.col, (self.rows, self.cols))


@cache
def generated_edges(name: str, shrink: int, device: torch.device) -> Edges:
    """`ENTRIES` edges between `NODES` nodes, both divided by `shrink`.

    `skewed` has uniform sources, and targets `nodes * u^3` for uniform u. `star_row` and
    `star_column` are uniform, but for one row or column that holds half of all entries.
    """
    nodes, entries = max(NODES // shrink, 8), max(ENTRIES // shrink, 64)
    generator = torch.Generator(device).manual_seed(0)
    row, col = (
        torch.randint(nodes, (entries,), device=device, generator=generator) for _ in range(2)
    )
    if name == "skewed":
        uniform = torch.rand(entries, dtype=torch.float64, device=device, generator=generator)
        row = (nodes * uniform**3).long().clamp_max_(nodes - 1)
    else:
        {"star_row": row, "star_column": col}[name][::2] = nodes // 2
    return Edges(row, col, nodes, nodes)


def uniform_edges(nodes: int, entries: int, device: torch.device) -> Edges:
    generator = torch.Generator(device).manual_seed(0)
    row, col = torch.randint(nodes, (2, entries), device=device, generator=generator)
    return Edges(row, col, nodes, nodes)


def window_edges(tokens: int, reach: int, device: torch.device) -> Edges:
    """A sliding window: each token attends to those at most `reach` places away."""
    band = torch.ones(tokens, tokens, dtype=torch.bool, device=device).triu_(-reach).tril_(reach)
    row, col = band.nonzero(as_tuple=True)
    return Edges(row, col, tokens, tokens)


def file_edges(path: Path, device: torch.device) -> Edges:
    return Edges.of(file_pattern(path, device))


def molecule_edges(device: torch.device, molecules: int = 32, atoms: int = 25) -> Edges:
    """A batch of trees, with each bond in both directions."""
    generator = torch.Generator().manual_seed(0)
    atom = torch.arange(molecules * atoms).view(molecules, atoms)[:, 1:]
    back = torch.randint(1, 4, atom.shape, generator=generator).minimum(atom % atoms)
    bonds = torch.stack([atom, atom - back])
    row, col = torch.cat([bonds, bonds.flip(0)], 2).flatten(1).to(device)
    return Edges(row, col, molecules * atoms, molecules * atoms)


def sampled_edges(shrink: int, device: torch.device) -> Edges:
    """As from a neighbour sampler: the first nodes have ten sources each, and the rest none."""
    nodes, targets = max(78_000 // shrink, 8), max(13_600 // shrink, 2)
    row = torch.arange(10 * targets, device=device) // 10
    generator = torch.Generator(device).manual_seed(0)
    col = torch.randint(nodes, row.shape, device=device, generator=generator)
    return Edges(row, col, nodes, nodes)
