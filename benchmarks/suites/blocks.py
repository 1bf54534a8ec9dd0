"""The steps of a transformer's block, and whole language models that are converted."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.harness.case import Case, Problem, Settings, Shape, Target, dtype_name, shape_name
from benchmarks.problems import blocks, converted_models

# The least percentage of the limit.
NORMS = {(262144, 128): 85, (65536, 896): 90, (16384, 4096): 90, (8192, 8192): 90}
GATES, GATE_PERCENT = ((16384, 3072), (16384, 8192)), 95
ROTATIONS, ROTATION_PERCENT = ((8, 2048, 16, 128), (8, 2048, 32, 64)), 90
# The least speed-up over stock and over Liger.
MODELS = {"qwen3_0.6b": (2.3, 1.4), "llama3.2_1b": (1.45, 1.03)}
MOST_OF_LIGER_MEMORY = 1.15
CPU_ROWS, CPU_ROTATION = (4096, 1024), (4, 1024, 16, 64)


def _step(
    settings: Settings,
    problem: Callable[[Settings, Shape, torch.dtype], Problem],
    shape: Shape,
    dtype: torch.dtype,
    percent: float | None,
    *peers: str,
) -> Case:
    name = f"blocks/{problem.__name__}/{shape_name(shape)}/{dtype_name(dtype)}"
    return Case(name, partial(problem, settings, shape, dtype), Target(percent), peers)


def gpu_cases(settings: Settings) -> Iterator[Case]:
    dtype, peers = torch.bfloat16, ("eager", "compiled", "liger")
    for shape, percent in NORMS.items():
        yield _step(settings, blocks.rms_norm, shape, dtype, percent, *peers, "hugging_face")
        yield _step(settings, blocks.layer_norm, shape, dtype, percent, *peers)
    for shape in GATES:
        yield _step(settings, blocks.gated_activation, shape, dtype, GATE_PERCENT, *peers)
    for sizes in ROTATIONS:
        yield _step(settings, blocks.rotary_embedding, sizes, dtype, ROTATION_PERCENT, *peers[:2])
    for model, (over_stock, over_liger) in MODELS.items():
        target = Target(
            peer_ratios={"hugging_face": over_stock, "liger": over_liger},
            peer_memory_ratios={"compiled": 1, "liger": 1 / MOST_OF_LIGER_MEMORY},
        )
        yield Case(
            f"transformer/{model}/bfloat16",
            partial(converted_models.step, settings, model),
            target,
            ("hugging_face", "liger", "compiled", "converted_compiled"),
        )


def cpu_cases(settings: Settings) -> Iterator[Case]:
    for dtype in torch.float32, torch.bfloat16:
        for problem in blocks.rms_norm, blocks.layer_norm, blocks.gated_activation:
            yield _step(settings, problem, CPU_ROWS, dtype, None, "eager")
        yield _step(settings, blocks.rotary_embedding, CPU_ROTATION, dtype, None, "eager")
