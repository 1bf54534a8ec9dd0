"""Cross-entropy and log-sum-exp, alone and in a language model."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness.case import NO_TARGET, Case, Settings, Shape, dtype_name, shape_name
from benchmarks.harness.peers import is_installed
from benchmarks.inputs.patterns import generated_pattern
from benchmarks.problems import language_model, losses
from benchmarks.suites.gpu_sparse import ENTRIES_BY_HEADS, PATTERNS

DTYPES = (torch.bfloat16, torch.float32)
VOCABULARIES: list[Shape] = [(8192, 50257), (8192, 128256), (4096, 262144)]
IMAGENET, SEGMENTATION = (1 << 20, 1000), (16, 21, 512, 512)
CPU_SHAPES: list[Shape] = [(256, 50257), (16384, 1000), (4, 21, 256, 256)]


def _cross_entropy(
    settings: Settings, shape: Shape, dtype: torch.dtype, *peers: str
) -> Iterator[Case]:
    for channels_last in (False, True)[: 1 + (len(shape) == 4)]:
        name = f"{shape_name(shape)}{'/channels_last' * channels_last}/{dtype_name(dtype)}"
        build = partial(losses.cross_entropy, settings, shape, dtype, channels_last)
        yield Case(f"loss/cross_entropy/{name}", build, NO_TARGET, peers)


def gpu_cases(settings: Settings) -> Iterator[Case]:
    for shape, dtype in itertools.product([*VOCABULARIES, IMAGENET, SEGMENTATION], DTYPES):
        peers = ["eager", "compiled", *["eager_float32"] * (dtype.itemsize == 2)]
        peers += ["liger"] * (len(shape) == 2)
        yield from _cross_entropy(settings, shape, dtype, *peers)
    for shape, dtype in itertools.product([*VOCABULARIES, IMAGENET], DTYPES):
        build = partial(losses.logsumexp, settings, shape, dtype)
        name = f"loss/logsumexp/{shape_name(shape)}/{dtype_name(dtype)}"
        yield Case(name, build, NO_TARGET, ("eager",), ("compiled",))
    for pattern, heads, dtype in itertools.product(PATTERNS, ENTRIES_BY_HEADS, DTYPES):
        entries = max(ENTRIES_BY_HEADS[heads] // settings.shrink, 64)
        source = partial(generated_pattern, pattern, entries, settings.device)
        # Atomics on the long rows take seconds.
        usual, slow = (("scatter",), ()) if pattern.startswith("deg") else ((), ("scatter",))
        yield Case(
            f"loss/segment_logsumexp/{pattern}/h{heads}/{dtype_name(dtype)}",
            partial(losses.segment_logsumexp, settings, source, heads, dtype),
            NO_TARGET,
            usual,
            slow,
        )
    if is_installed(language_model.PEER):
        build = partial(language_model.gpt2_step, settings)
        yield Case("loss/gpt2/bfloat16", build, NO_TARGET, (language_model.PEER, "liger"))


def cpu_cases(settings: Settings) -> Iterator[Case]:
    for shape, dtype in itertools.product(CPU_SHAPES, DTYPES):
        yield from _cross_entropy(settings, shape, dtype, "eager")
