"""Calls of the sizes that most users have, where fixed costs count for as much as bandwidth."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness.case import NO_TARGET, Baseline, Case, Settings, Target, dtype_name
from benchmarks.inputs.patterns import generated_pattern
from benchmarks.problems import rerouted, sparse

ENTRIES = (10**4, 10**5, 10**6)
REROUTED_ELEMENTS = (10, 10**3, 10**5, 10**6)
LEAST_ELEMENTS_TO_MATCH_STOCK = 10**5


def _source(settings: Settings, pattern: str, entries: int) -> sparse.PatternSource:
    return partial(generated_pattern, pattern, max(entries // settings.shrink, 64), settings.device)


def _ptr_cases(settings: Settings) -> Iterator[Case]:
    for (kind, build), pattern, entries, dtype in itertools.product(
        (("grad", sparse.gradient), ("forward", sparse.forward)),
        ("deg4", "deg32", "powerlaw"),
        ENTRIES,
        (torch.float32, torch.bfloat16),
    ):
        source = _source(settings, pattern, entries)
        problem = partial(build, settings, source, "segment", 1, dtype)
        yield Case(
            f"everyday/{kind}/{pattern}/{entries}/{dtype_name(dtype)}",
            partial(sparse.against_add, settings, source, 1, problem),
            NO_TARGET,
            (),
        )


def _index_cases(settings: Settings) -> Iterator[Case]:
    for entries, heads in itertools.product(ENTRIES, (1, 2, 8)):
        source = _source(settings, "deg32", entries)
        build = partial(
            sparse.forward_backward, settings, source, heads, torch.float32, wall_clock=True
        )
        tail = f"{entries}/h{heads}/float32"
        by_ptr = Baseline(f"everyday/ptr/{tail}")
        yield Case(by_ptr.case, build, NO_TARGET, ())
        for order, count in itertools.product(("sorted", "shuffled"), ("counted", "uncounted")):
            yield Case(
                f"everyday/index/{order}/{count}/{tail}",
                partial(build, index_order=order, counted=count == "counted"),
                Target(baseline=by_ptr) if order == "sorted" else NO_TARGET,
                ("pyg_index",),
            )


def _rerouted_cases(settings: Settings) -> Iterator[Case]:
    for name, elements in itertools.product(rerouted.CALLS, REROUTED_ELEMENTS):
        peer = "pyg_unpatched" if name.startswith("pyg") else "eager"
        target = NO_TARGET
        if elements >= LEAST_ELEMENTS_TO_MATCH_STOCK:
            target = Target(peer_ratios={peer: 1.0}, peer_memory_ratios={peer: 1.0})
        yield Case(
            f"everyday/rerouted/{name}/{elements}/float32",
            partial(rerouted.stock_call, settings, name, elements, peer),
            target,
            (peer,),
        )


def cases(settings: Settings) -> Iterator[Case]:
    if settings.suite == "gpu":
        yield from _ptr_cases(settings)
    yield from _index_cases(settings)
    yield from _rerouted_cases(settings)
