"""Finds cases by name."""

import re
from collections.abc import Iterator, Sequence

import torch

from benchmarks.harness.case import Case, Settings, dtype_name
from benchmarks.suites import (
    attention,
    blocks,
    building,
    cpu,
    everyday,
    gpu_dense,
    gpu_sparse,
    head,
    layers,
    losses,
    passing,
    segments,
    small,
    sweeps,
    whole_models,
)

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
DTYPE_NAMES = tuple(map(dtype_name, DTYPES))
USUAL_DTYPE_NAMES = ("float32", "bfloat16")


def all_cases(settings: Settings) -> Iterator[Case]:
    """The sweeps come last, so that a time budget cuts them first."""
    if settings.suite == "cpu":
        yield from cpu.cases(settings)
        yield from attention.cpu_cases(settings)
        yield from small.cases(settings)
        yield from losses.cpu_cases(settings)
        yield from head.cpu_cases(settings)
        yield from blocks.cpu_cases(settings)
        yield from everyday.cases(settings)
        yield from passing.cases(settings)
        yield from whole_models.cases(settings)
        yield from layers.sweep_cases(settings)
        return
    yield from gpu_dense.gradient_cases(settings, DTYPES)
    yield from gpu_sparse.cases(settings, DTYPES)
    yield from segments.cases(settings)
    yield from small.cases(settings)
    yield from gpu_dense.strided_cases(settings, DTYPES)
    yield from gpu_dense.drop_in_cases(settings, DTYPES)
    yield from attention.gpu_cases(settings, DTYPES)
    yield from building.cases(settings)
    yield from layers.cases(settings)
    yield from passing.cases(settings)
    yield from whole_models.cases(settings)
    yield from losses.gpu_cases(settings)
    yield from head.gpu_cases(settings)
    yield from blocks.gpu_cases(settings)
    yield from everyday.cases(settings)
    yield from layers.sweep_cases(settings)
    yield from sweeps.cases(settings, DTYPES)


def list_cases(
    settings: Settings,
    filters: Sequence[str] = (),
    excludes: Sequence[str] = (),
    dtypes: Sequence[str] | None = None,
) -> list[Case]:
    """The cases that match any filter (or all, without one) and no exclusion.

    `dtypes` defaults to float32, bfloat16 and any dtype that a filter spells out.
    """
    if dtypes is None:
        dtypes = [*USUAL_DTYPE_NAMES, *re.findall(r"b?float\d+", " ".join(filters))]
    return [
        case
        for case in all_cases(settings)
        if case.name.rpartition("/")[2] in dtypes
        and (not filters or any(re.search(regex, case.name) for regex in filters))
        and not any(re.search(regex, case.name) for regex in excludes)
    ]
