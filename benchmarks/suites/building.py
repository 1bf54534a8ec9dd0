"""Building a `Pattern`, which a model pays for at every step if its graph changes."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness.case import NO_TARGET, Case, Settings
from benchmarks.inputs.edges import Edges, file_edges
from benchmarks.inputs.files import graph_files
from benchmarks.problems import building

ENTRIES = (2_000, 10_000, 20_000, 200_000)


def _random_edges(entries: int, device: torch.device) -> Edges:
    """Two edges for each node, as in molecules and sampled subgraphs."""
    nodes = entries // 2
    row, col = torch.randint(nodes, (2, entries), device=device)
    return Edges(row, col, nodes, nodes)


def cases(settings: Settings) -> Iterator[Case]:
    sources = {
        str(entries): partial(_random_edges, max(entries // settings.shrink, 8), settings.device)
        for entries in ENTRIES
    }
    for path in graph_files(settings.graphs):
        sources[path.stem] = partial(file_edges, path, settings.device)
    for name, source in sources.items():
        for mode, check in (("unchecked", False), ("checked", True)):
            # Cases are selected by a floating dtype, though none takes part in these.
            yield Case(
                f"building/{name}/{mode}/float32",
                partial(building.build, source, check),
                NO_TARGET,
                (),
            )
