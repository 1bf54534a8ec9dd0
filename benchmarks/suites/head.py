"""A language model's head, and the scores and divergences of its logits."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness.case import Baseline, Case, Settings, Shape, Target, dtype_name, shape_name
from benchmarks.harness.peers import is_installed
from benchmarks.problems import head

# Tokens, width and vocabulary.
HEADS: list[Shape] = [
    (16384, 768, 50257),
    (16384, 896, 151936),
    (8192, 2304, 256000),
    (16384, 4096, 128256),
]
LOGITS, CPU_HEAD, CPU_LOGITS = (4096, 151936), (8192, 256, 16001), (256, 50257)
# The least percentage of the limit.
PERCENTAGES = {
    "token_log_probs": 92,
    "capped_cross_entropy": 85,
    "divergence_forward": 90,
    "divergence_reverse": 90,
}
MOST_OVER_COMPILED, LEAST_OVER_TRL, CPU_GAIN = 1.05, 1.05, 2.0
# The most time as a multiple of the mean loss's.
SHARES = {"ignored": 0.35, "frozen": 0.75}
LOG_PROBS_OVER_MEAN = 1.4
WORKSPACE_BYTES = 1_300_000_000


def _linear(
    settings: Settings, variant: str, shape: Shape, dtype: torch.dtype, target: Target, *peers: str
) -> Case:
    name = f"head/linear/{variant}/{shape_name(shape)}/{dtype_name(dtype)}"
    return Case(name, partial(head.linear, settings, variant, shape, dtype), target, peers)


def _from_logits(
    settings: Settings, kind: str, shape: Shape, dtype: torch.dtype, target: Target, *peers: str
) -> Case:
    name = f"head/logits/{kind}/{shape_name(shape)}/{dtype_name(dtype)}"
    return Case(name, partial(head.from_logits, settings, kind, shape, dtype), target, peers)


def gpu_cases(settings: Settings) -> Iterator[Case]:
    dtype = torch.bfloat16
    for shape in HEADS:
        tokens, width, classes = shape
        # The gradients, and the float32 sum of the weight's.
        peak = WORKSPACE_BYTES + (tokens + classes) * width * dtype.itemsize + classes * width * 4
        target = Target(peer_ratios={"compiled": 1 / MOST_OVER_COMPILED}, peak_bytes=peak)
        mean = _linear(settings, "mean", shape, dtype, target, "eager", "compiled", "liger", "trl")
        yield mean
        for variant, share in SHARES.items():
            yield _linear(
                settings, variant, shape, dtype, Target(baseline=Baseline(mean.name, share))
            )
        target = Target(baseline=Baseline(mean.name, LOG_PROBS_OVER_MEAN))
        if is_installed("trl"):
            target = Target(peer_ratios={"trl": LEAST_OVER_TRL})
        yield _linear(settings, "log_probs", shape, dtype, target, "trl")
    for kind in head.FROM_LOGITS:
        peers = "eager", "compiled", *["trl"] * (kind == "token_log_probs")
        target = Target(PERCENTAGES.get(kind))
        if kind == "divergence_mixed":
            target = Target(peer_ratios={"compiled": 1.0})
        yield _from_logits(settings, kind, LOGITS, dtype, target, *peers)


def cpu_cases(settings: Settings) -> Iterator[Case]:
    dtypes = torch.float32, torch.bfloat16
    for variant, dtype in itertools.product(("mean", "log_probs"), dtypes):
        target = Target(peer_ratios={"eager": 1.0})
        yield _linear(settings, variant, CPU_HEAD, dtype, target, "eager")
    for kind, dtype in itertools.product(head.FROM_LOGITS, dtypes):
        target = Target(peer_ratios={"eager": CPU_GAIN})
        yield _from_logits(settings, kind, CPU_LOGITS, dtype, target, "eager")
