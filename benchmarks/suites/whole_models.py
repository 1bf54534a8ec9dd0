"""Whole training steps of published PyG models, converted and not."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.harness.case import NO_TARGET, Case, Settings
from benchmarks.harness.peers import is_installed
from benchmarks.inputs.edges import Edges, generated_edges, uniform_edges
from benchmarks.problems.layers import PEER
from benchmarks.problems.whole_models import MOLECULE_MODELS, Sizes, molecule_step, node_step
from benchmarks.suites.layers import large_graph

NODE_MODELS = ("GCN", "GraphSAGE", "GIN", "GAT", "GATv2", "PNA", "EdgeCNN")
CORA_NODES, CORA_EDGES = 2708, 10_556
# The features and classes are those of Cora, of musae_github as PyG has it, and of ogbn-arxiv.
CORA = Sizes(features=1433, width=64, depth=2, classes=7)
GITHUB = Sizes(features=128, width=128, depth=2, classes=2)
ARXIV = Sizes(features=128, width=256, depth=3, classes=40)


def _graphs(settings: Settings) -> Iterator[tuple[str, Callable[[], Edges], Sizes]]:
    nodes, entries = (max(count // settings.shrink, 8) for count in (CORA_NODES, CORA_EDGES))
    yield "cora_sized", partial(uniform_edges, nodes, entries, settings.device), CORA
    yield *large_graph(settings), GITHUB
    if settings.suite == "gpu":
        yield "skewed", partial(generated_edges, "skewed", settings.shrink, settings.device), ARXIV


def cases(settings: Settings) -> Iterator[Case]:
    if not is_installed(PEER):
        return
    for graph, source, sizes in _graphs(settings):
        for name in NODE_MODELS:
            build = partial(node_step, settings, name, source, sizes)
            yield Case(f"models/{name}/{graph}/float32", build, NO_TARGET, (PEER,))
    for name in MOLECULE_MODELS:
        build = partial(molecule_step, settings, name)
        yield Case(f"models/{name}/molecules/float32", build, NO_TARGET, (PEER,))
