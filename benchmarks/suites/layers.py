"""Converted layers: on a large graph that stays, on a new one at every step, and at every size."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmarks.harness.case import Case, Settings, Target
from benchmarks.harness.peers import is_installed
from benchmarks.inputs.edges import (
    Edges,
    file_edges,
    generated_edges,
    molecule_edges,
    sampled_edges,
    uniform_edges,
)
from benchmarks.inputs.files import graph_files
from benchmarks.problems.layers import EAGER_PEER, PEER, Model, forward_backward

GRAPH = "musae_github"
MODELS = [
    Model(layer, has_edge_features)
    for has_edge_features in (False, True)
    for layer in ("GATConv", "GATv2Conv", "TransformerConv")
]
# The least speed-ups over PyG.
GAINS = {Model("TransformerConv", True): 5.0}
WIDE_HEAD_GAIN, LEAST_GAIN = 4.3, 0.95
# The sweep's inputs, heads, width of a head and edge features.
SWEPT_SHAPES = ((16, 1, 16, 4), (128, 8, 32, 16), (1024, 16, 64, 128), (1024, 2, 512, 16))
# Its nodes and edges. The last graph has far fewer edges than nodes.
SWEPT_GRAPHS = {
    "gpu": ((18, 40), (30, 900), (3000, 30_000), (30_000, 3000)),
    "cpu": ((18, 40), (30, 900), (500, 5000), (2000, 200)),
}


def large_graph(settings: Settings) -> tuple[str, Callable[[], Edges]]:
    for path in graph_files(settings.graphs):
        if path.stem == GRAPH:
            return GRAPH, partial(file_edges, path, settings.device)
    # This has about the same size.
    return "skewed_quarter", partial(
        generated_edges, "skewed", 4 * settings.shrink, settings.device
    )


def cases(settings: Settings) -> Iterator[Case]:
    # Our side is PyG's layer too.
    if not is_installed(PEER):
        return

    def case(
        kind: str,
        model: Model,
        graph: str,
        source: Callable[[], Edges],
        goal: Target,
        **options: bool,
    ) -> Case:
        build = partial(forward_backward, settings, model, source, **options)
        named = partial(Case, f"{kind}/{model.name}/{graph}/float32", build, goal)
        if kind == "compiled":
            return named((EAGER_PEER,))
        return named((PEER, "compiled")) if kind == "layer" else named((PEER,), ("compiled",))

    large = large_graph(settings)
    for model in MODELS:
        is_plain = not model.has_edge_features
        target = Target(100 if is_plain else None, peer_ratios={PEER: GAINS.get(model, LEAST_GAIN)})
        yield case("layer", model, *large, target, is_limited_by_host=is_plain)
    skewed = partial(generated_edges, "skewed", settings.shrink, settings.device)
    for width in (256, 512):
        model = Model("GATConv", False, head_width=width, heads=1)
        yield case(
            "wide", model, f"skewed/1x{width}", skewed, Target(peer_ratios={PEER: WIDE_HEAD_GAIN})
        )
    target = Target(peer_ratios={EAGER_PEER: 1.0})
    for model in MODELS[:3]:
        yield case("compiled", replace(model, depth=3), *large, target, is_compiled=True)
    target = Target(peer_ratios={PEER: LEAST_GAIN})
    molecules = partial(molecule_edges, settings.device)
    sampled = partial(sampled_edges, settings.shrink, settings.device)
    for model in MODELS:
        deep = replace(model, depth=3, head_width=16)
        yield case("step", deep, "molecules", molecules, target, is_new_graph=True)
    for model in MODELS:
        yield case("step", replace(model, depth=2), "sampled", sampled, target, is_new_graph=True)


def sweep_cases(settings: Settings) -> Iterator[Case]:
    if not is_installed(PEER):
        return
    for model, (inputs, heads, width, edge_dim), (nodes, entries) in itertools.product(
        MODELS, SWEPT_SHAPES, SWEPT_GRAPHS[settings.suite]
    ):
        shaped = replace(model, inputs=inputs, heads=heads, head_width=width, edge_dim=edge_dim)
        sizes = max(nodes // settings.shrink, 4), max(entries // settings.shrink, 4)
        yield Case(
            f"sizes/{model.name}/{inputs}_{heads}x{width}/{nodes}_{entries}/float32",
            partial(
                forward_backward, settings, shaped, partial(uniform_edges, *sizes, settings.device)
            ),
            Target(peer_ratios={PEER: LEAST_GAIN}),
            (PEER,),
        )
