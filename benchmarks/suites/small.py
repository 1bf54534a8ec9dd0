"""Forward + backward on a 4 x 8 tensor, where all that counts is the cost of a call."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.harness.case import NO_TARGET, Case, Problem, Settings
from benchmarks.inputs.patterns import Sparsity
from benchmarks.problems import drop_ins, mv_trunc, sparse

SHAPE = (4, 8)


def _in_wall_time(build: Callable[[], Problem]) -> Problem:
    return replace(build(), wall_clock=True)


def cases(settings: Settings) -> Iterator[Case]:
    settings, dtype = replace(settings, shrink=1), torch.float32
    builders: dict[str, Callable[[], Problem]] = {
        name: partial(drop_ins.drop_in, settings, name, SHAPE, 1, dtype, backward=True)
        for name in drop_ins.STOCK
    }
    builders["mv"] = partial(mv_trunc.mv, settings, SHAPE, dtype, backward=True)
    builders["trunc"] = partial(mv_trunc.trunc, settings, SHAPE, dtype, backward=True)
    for name, build in builders.items():
        yield Case(
            f"small/{name}/4x8/float32", partial(_in_wall_time, build), NO_TARGET, ("eager",)
        )

    def two_groups() -> Sparsity:
        return Sparsity.from_lengths(torch.tensor([2, 2], device=settings.device))

    yield Case(
        "small/segment_softmax/4x8/float32",
        partial(sparse.forward_backward, settings, two_groups, SHAPE[1], dtype, wall_clock=True),
        NO_TARGET,
        ("pyg_ptr", "pyg_index"),
    )
