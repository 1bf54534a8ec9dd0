"""Softmax over groups that offsets give, by the spread of their lengths."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness.case import Case, Settings, Target, dtype_name
from benchmarks.inputs.patterns import generated_pattern, pattern_of_mean
from benchmarks.problems import sparse

PASSES = {"grad": sparse.gradient, "forward": sparse.forward}
HEADS, MEAN_LENGTHS, DTYPES = (1, 4, 8), (7, 32, 100), (torch.bfloat16, torch.float32)
LARGE, SMALL, STAR = 48_000_000, 600_000, 1_000_000
# The least percentage of the limit for `LARGE` elements.
PERCENTAGES = {
    ("uniform", "grad", torch.bfloat16): 85,
    ("uniform", "forward", torch.bfloat16): 78,
    ("uniform", "forward", torch.float32): 90,
    ("powerlaw", "grad", torch.bfloat16): 75,
    ("powerlaw", "forward", torch.bfloat16): 62,
    ("powerlaw", "forward", torch.float32): 78,
}
SMALL_MOST_OVER_ADD, STAR_MOST_US = 1.3, 22


def cases(settings: Settings) -> Iterator[Case]:
    def entries(elements: int, heads: int) -> int:
        return max(elements // heads // settings.shrink, 256)

    sizes = ("uniform", LARGE), ("powerlaw", LARGE), ("uniform", SMALL)
    for (spread, elements), mean, heads in itertools.product(sizes, MEAN_LENGTHS, HEADS):
        source = partial(pattern_of_mean, spread, mean, entries(elements, heads), settings.device)
        for kind, dtype in itertools.product(PASSES, DTYPES):
            name = f"segments/{kind}/{spread}{mean}/{elements}/h{heads}/{dtype_name(dtype)}"
            build = partial(PASSES[kind], settings, source, "segment", heads, dtype)
            if elements == LARGE:
                yield Case(name, build, Target(PERCENTAGES.get((spread, kind, dtype))), ())
            else:
                build = partial(sparse.against_add, settings, source, heads, build)
                yield Case(name, build, Target(100 / SMALL_MOST_OVER_ADD), ())
    for heads, kind, dtype in itertools.product(HEADS, PASSES, DTYPES):
        source = partial(generated_pattern, "star", entries(STAR, heads), settings.device)
        yield Case(
            f"segments/{kind}/star/{STAR}/h{heads}/{dtype_name(dtype)}",
            partial(PASSES[kind], settings, source, "segment", heads, dtype),
            Target(most_us=STAR_MOST_US),
            (),
        )
