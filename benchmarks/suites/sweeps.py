"""Sweeps over row width and inner extent, to show cliffs between kernel strategies."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from benchmarks.harness.case import NO_TARGET, Case, Settings, Shape, dtype_name, shape_name
from benchmarks.problems import slices

ELEMENTS = 1 << 26
# Each power of two, the odd width just past it, and the width halfway to the next.
WIDTHS = sorted({w for k in range(1, 20) for w in (1 << k, (1 << k) + 1, 3 << k - 1, 2 << k)})
INNER_EXTENTS = sorted({n for k in range(1, 12) for n in (1 << k, (1 << k) + 1, 2 << k)})
INNER_SWEEP_LENGTHS = (32, 1024)


def cases(settings: Settings, dtypes: Sequence[torch.dtype]) -> Iterator[Case]:
    slice_shapes: list[tuple[str, Shape]] = [("width", (width,)) for width in WIDTHS]
    slice_shapes += [("inner", s) for s in itertools.product(INNER_SWEEP_LENGTHS, INNER_EXTENTS)]
    for op, (axis, extents) in itertools.product(slices.OPS, slice_shapes):
        shape = (round(ELEMENTS / math.prod(extents)), *extents)
        for dtype in dtypes:
            yield Case(
                f"sweep/{axis}/{op}/{shape_name(shape, 1)}/{dtype_name(dtype)}",
                partial(slices.gradient, settings, op, shape, 1, dtype),
                NO_TARGET,
                peers=("eager",),
                peers_on_request=("compiled",),
            )
