"""Building a `Pattern` from an `edge_index`, in wall time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness.case import Problem
from benchmarks.inputs.edges import Edges
from torch_gradops import Pattern

PEER = "side_by_side"


def _side_by_side(edges: Edges) -> list[Tensor]:
    """The work of release 0.2.0: each side is checked and sorted alone, with waits between."""
    arrays = []
    for side in (edges, edges.transposed):
        lines = side.row
        if not ((lines >= 0) & (lines < side.rows)).all():
            raise ValueError("an index is out of range")
        offsets, partners, order = torch.ops.gradops._group_entries(
            lines, side.col.int(), side.rows
        )
        arrays += [offsets, partners, order if (lines[1:] < lines[:-1]).any() else order[:0]]
    return arrays


def build(source: Callable[[], Edges], check: bool) -> Problem:
    edges = source()
    edge_index = torch.stack([edges.col, edges.row])

    def error(built: Pattern | list[Tensor]) -> float:
        """1 if any array differs from a stable sort's."""
        arrays = built.tensors if isinstance(built, Pattern) else built
        for side, found in ((edges, arrays[:3]), (edges.transposed, arrays[3:])):
            keys, order = side.row.sort(stable=True)
            offsets = torch.searchsorted(keys, torch.arange(side.rows + 1, device=keys.device))
            omitted = len(found[2]) == 0 and torch.equal(keys, side.row)
            right = offsets, side.col[order], order[:0] if omitted else order
            if not all(torch.equal(a.long(), b) for a, b in zip(found, right, strict=True)):
                return 1.0
        return 0.0

    return Problem(
        ours=partial(Pattern.from_edge_index, edge_index, (edges.cols, edges.rows), check=check),
        error=error,
        dtype=torch.float32,
        min_bytes=edge_index.nbytes + 4 * (4 * edges.nnz + edges.rows + edges.cols),
        cpu_limit=edge_index.clone,
        peers={PEER: lambda: partial(_side_by_side, edges)},
        wall_clock=True,
    )
