"""Message passing: `aggregate`, and converted layers on large, new and small graphs."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness.case import Baseline, Case, Settings, Target, dtype_name
from benchmarks.harness.peers import is_installed
from benchmarks.inputs.edges import generated_edges, molecule_edges, uniform_edges
from benchmarks.problems.layers import PEER
from benchmarks.problems.passing import CSR_PEER, LINEAR_LAYERS, SPMM_PEER, aggregate, layers
from benchmarks.suites.layers import LEAST_GAIN, large_graph

OWN_MESSAGE_GAIN, MOLECULE_GAIN, CPU_GAIN, GCN_MEMORY_GAIN, MOST_OVER_SUM = 1.1, 1.2, 4.0, 8.0, 1.5
# The least speed-ups over PyG on a GPU: on musae_github, and on the larger generated graph.
GAINS = {
    "GCNConv": (4.0, 6.0),
    "SAGEConv": (2.7, 3.5),
    "GINConv": (2.3, 2.9),
    "SAGEConv+max": (5.0, 6.0),
    "GINEConv": (2.0, 2.5),
    "GENConv": (5.0, 6.0),
    "HGTConv": (2.0, 2.0),
    "HANConv": (2.2, 3.2),
    **dict.fromkeys(("EdgeConv", "PNAConv", "RGCNConv"), (OWN_MESSAGE_GAIN,) * 2),
}
# The sweep's width, nodes and edges.
SWEPT = ((4, 18, 40), (16, 3000, 30_000), (128, 30, 900), (128, 2000, 200), (1024, 300, 1500))


def _layer_cases(settings: Settings) -> Iterator[Case]:
    is_gpu = settings.suite == "gpu"
    skewed = "skewed", partial(generated_edges, "skewed", settings.shrink, settings.device)
    graphs = [large_graph(settings)]
    if is_gpu:
        graphs.append(skewed)
    for (name, gains), (at, (graph, source)) in itertools.product(GAINS.items(), enumerate(graphs)):
        is_linear = name in LINEAR_LAYERS
        gain = gains[at] if is_gpu else CPU_GAIN if is_linear else LEAST_GAIN
        memory = {PEER: GCN_MEMORY_GAIN} if name == "GCNConv" else {}
        yield Case(
            f"passing/layer/{name}/{graph}/float32",
            partial(layers, settings, name, source),
            Target(peer_ratios={PEER: gain}, peer_memory_ratios=memory),
            (PEER, *[CSR_PEER] * is_linear, *["compiled"] * is_gpu),
        )
    molecules = partial(molecule_edges, settings.device, 128)
    for name in (*LINEAR_LAYERS, "GINEConv"):
        yield Case(
            f"passing/step/{name}/molecules/float32",
            partial(layers, settings, name, molecules, depth=3, is_new_graph=True),
            Target(peer_ratios={PEER: MOLECULE_GAIN if is_gpu else LEAST_GAIN}),
            (PEER,),
        )
    for name, (width, nodes, entries) in itertools.product(GAINS, SWEPT):
        sizes = max(nodes // settings.shrink, 4), max(entries // settings.shrink, 4)
        yield Case(
            f"passing/sizes/{name}/{width}/{nodes}_{entries}/float32",
            partial(layers, settings, name, partial(uniform_edges, *sizes, settings.device), width),
            Target(peer_ratios={PEER: LEAST_GAIN}),
            (PEER,),
        )


def cases(settings: Settings) -> Iterator[Case]:
    graph, source = large_graph(settings)
    for width, dtype in itertools.product((16, 128, 256), (torch.float32, torch.bfloat16)):
        named = f"passing/aggregate/{{}}/{graph}/{width}/{dtype_name(dtype)}".format
        build = partial(aggregate, settings, source=source, width=width, dtype=dtype)
        target = Target(peer_ratios={SPMM_PEER: 1.0})
        yield Case(named("sum"), partial(build, "sum"), target, (SPMM_PEER, "scatter"))
        target = Target(baseline=Baseline(named("sum"), MOST_OVER_SUM))
        yield Case(named("max"), partial(build, "max"), target, ("scatter",))
    if is_installed(PEER):
        yield from _layer_cases(settings)
