"""Building a `Pattern` from an `edge_index`, in wall time."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.harness.case import Problem
from benchmarks.inputs.edges import Edges
from torch_gradops import Pattern


def build(source: Callable[[], Edges], check: bool) -> Problem:
    edges = source()
    edge_index = torch.stack([edges.col, edges.row])

    def error(built: Pattern) -> float:
        """1 if any array differs from a stable sort's."""
        arrays = built.tensors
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
        peers={},
        wall_clock=True,
    )
