"""The graph of one call of a layer, as a `Pattern`, from whichever form it came in."""

from collections.abc import Callable, Hashable
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import add_self_loops, remove_self_loops
from torch_geometric.utils.sparse import set_sparse_value

from torch_gradops._attention import spmm
from torch_gradops._pattern import Pattern
from torch_gradops.conversion.pyg.cache import Memo

Derived = TypeVar("Derived")
Edges: TypeAlias = Tensor | Pattern
# A layer's result, alone or with the edges that took part and their weights.
Result: TypeAlias = Tensor | tuple[Tensor, tuple[Edges, Tensor]]


def is_adjacency(edges: object) -> bool:
    return isinstance(edges, Tensor) and edges.layout is not torch.strided


def edge_count(edges: Edges) -> int:
    if isinstance(edges, Pattern):
        return edges.nnz
    return int(edges._nnz()) if is_adjacency(edges) else edges.shape[1]


def targets_and_sources(adjacency: Tensor) -> Tensor:
    if adjacency.is_sparse:
        return adjacency.indices()
    return torch._convert_indices_from_csr_to_coo(adjacency.crow_indices(), adjacency.col_indices())


class Graph:
    """With self-loops, the pattern has a spare last row and column, which hold the given loops.

    Its entries are then the given edges, followed by the `loops` added ones.
    The pattern is kept for as long as `owner` lives, which by default is `edges`.
    """

    def __init__(
        self,
        edges: Edges,
        sources: int,
        targets: int,
        flip: bool,
        loops: bool,
        owner: Tensor | None = None,
    ) -> None:
        self.given, self.sources, self.targets = edges, sources, targets
        self.has_spare = loops
        self.loops = min(sources, targets) if loops else 0
        self._pattern: Pattern | None = None
        self._memo: Memo | None = None
        if isinstance(edges, Pattern):
            self._pattern = edges
            return
        if is_adjacency(edges):
            self.index, self.flip = targets_and_sources(edges), True
        else:
            self.index = edges.as_tensor() if isinstance(edges, EdgeIndex) else edges
            self.flip = flip
        if not torch.compiler.is_compiling():
            owner = edges if owner is None else owner
            derived = None if owner is edges else self.index.shape
            self._memo = Memo(owner, self.index, (sources, targets, self.flip, loops, derived))

    @property
    def pattern(self) -> Pattern:
        """The first use may wait for the GPU, so it should come after the linear maps."""
        if self._pattern is None:
            self._pattern = self.shared("pattern", self.build)
        return self._pattern

    def shared(self, name: Hashable, build: Callable[[], Derived]) -> Derived:
        """The result of `build`, which other layers on the same graph get too."""
        return build() if self._memo is None else self._memo.get(name, build)

    def build(self) -> Pattern:
        index, sources, targets = self.index, self.sources, self.targets
        check = index.is_cpu and not torch.compiler.is_compiling()
        try:
            if self.has_spare:
                return Pattern._with_self_loops(
                    index, sources, targets, self.loops, self.flip, check
                )
            if self.flip:
                return Pattern.from_coo(index[0], index[1], (targets, sources), check=check)
            return Pattern.from_edge_index(index, (sources, targets), check=check)
        except ValueError as error:
            # PyG raises an IndexError here too.
            raise IndexError(
                f"edge_index does not fit {sources} source and {targets} target nodes: {error}"
            ) from None

    def edge_targets(self) -> Tensor:
        if isinstance(self.given, Pattern):
            return self.given.indices()[0]
        return self.index[0 if self.flip else 1]

    def is_kept(self) -> Tensor:
        """`[edges, 1]`: false for the given self-loops, which the added ones replace."""
        return self.shared("is_kept", lambda: (self.index[0] != self.index[1]).unsqueeze(1))

    def shown_entries(self) -> Tensor | None:
        """The entries whose weights PyG's GATs return, in their order. None means all of them."""
        if not self.has_spare:
            return None
        kept = self.is_kept().squeeze(1).nonzero().squeeze(1)
        added = torch.arange(self.loops, device=kept.device)
        entries = torch.cat([kept, added + self.index.shape[1]])
        if not is_adjacency(self.given):
            return entries
        row, col = (torch.cat([side[kept], added]) for side in self.index)
        return entries[(row * self.sources + col).argsort()]

    def with_weights(self, shown: Tensor) -> tuple[Edges, Tensor]:
        """The edges that took part and their weights, in the form of PyG's GATs."""
        edges = self.given
        if self.has_spare:
            edges = add_self_loops(remove_self_loops(edges)[0], num_nodes=self.loops)[0]
        return set_sparse_value(edges, shown) if is_adjacency(edges) else edges, shown

    def sum_at_targets(self, weights: Tensor, values: Tensor) -> Tensor:
        """The weighted sums of `values`, which has a row for each edge."""

        def build() -> Pattern:
            targets = self.edge_targets()
            each = torch.arange(targets.shape[0], dtype=targets.dtype, device=targets.device)
            return Pattern.from_coo(targets, each, (self.targets, each.shape[0]), check=False)

        return spmm(self.shared("edges of each target", build), weights, values)
