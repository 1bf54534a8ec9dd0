"""Dense cases on the GPU."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from benchmarks.harness.case import (
    NO_TARGET,
    Case,
    Problem,
    Settings,
    Shape,
    dtype_name,
    shape_name,
)
from benchmarks.problems import drop_ins, mv_trunc, slices

# Shapes, and the dim along which their slices lie.
SLICES: list[tuple[Shape, int]] = [
    ((1 << 24, 8), 1),
    ((1 << 19, 197), 1),
    ((131072, 1024), 1),
    ((32768, 4096), 1),
    ((4096, 32768), 1),
    ((2048, 50257), 1),
    ((512, 262144), 1),
    ((16, 21, 1 << 18), 1),
    ((16384, 1024, 8), 1),
    ((64, 4096, 512), 1),
    ((65536, 2048), 0),
    ((8, 1 << 24), 1),
]
MV_SHAPES: list[Shape] = [
    (16384, 16384),
    (1 << 22, 64),
    (64, 1 << 22),
    (50257, 4097),
]
TRUNC_SHAPE = (32768, 4096)
STRIDED: list[tuple[str, Shape, int]] = [
    ("transposed", (32768, 4096), 1),
    ("transposed", (4096, 32768), 0),
    ("transposed_grad", (32768, 4096), 1),
    ("channels_last", (16, 21, 512, 512), 1),
    ("channels_last", (32, 256, 128, 128), 1),
    ("scalar_grad", (32768, 4096), 1),
    ("row_grad", (32768, 4096), 1),
]
HALF_DTYPES = (torch.bfloat16, torch.float16)


def _gradient_case(
    name: str, build: Callable[[], Problem], dtype: torch.dtype, *jit_peers: str
) -> Case:
    """Peers that must first be compiled run by default only in float32 and bfloat16."""
    case = partial(Case, f"dense/{name}/{dtype_name(dtype)}", build, NO_TARGET)
    if dtype in (torch.float32, torch.bfloat16):
        return case(("eager", *jit_peers))
    return case(("eager",), jit_peers)


def gradient_cases(settings: Settings, dtypes: Sequence[torch.dtype]) -> Iterator[Case]:
    for op, (shape, dim), dtype in itertools.product(slices.OPS, SLICES, dtypes):
        liger = op == "softmax_grad" and dim == len(shape) - 1
        yield _gradient_case(
            f"{op}/{shape_name(shape, dim)}",
            partial(slices.gradient, settings, op, shape, dim, dtype),
            dtype,
            *(("compiled", "liger") if liger else ("compiled",)),
        )
    for order, shape, dtype in itertools.product(("row", "column"), MV_SHAPES, dtypes):
        yield _gradient_case(
            f"mv_grad/{shape_name(shape)}/{order}_major",
            partial(mv_trunc.mv_grad, settings, shape, dtype, order == "column"),
            dtype,
            "compiled",
        )
    for dtype in dtypes:
        yield Case(
            f"dense/trunc_grad/{shape_name(TRUNC_SHAPE)}/{dtype_name(dtype)}",
            partial(mv_trunc.trunc_grad, settings, TRUNC_SHAPE, dtype),
            NO_TARGET,
            ("eager",),
        )


def strided_cases(settings: Settings, dtypes: Sequence[torch.dtype]) -> Iterator[Case]:
    for op, (layout, shape, dim), dtype in itertools.product(slices.OPS, STRIDED, dtypes):
        yield Case(
            f"strided/{op}/{shape_name(shape, dim)}/{layout}/{dtype_name(dtype)}",
            partial(slices.gradient, settings, op, shape, dim, dtype, layout),
            NO_TARGET,
            ("eager", "compiled"),
        )


def drop_in_cases(settings: Settings, dtypes: Sequence[torch.dtype]) -> Iterator[Case]:
    """`autograd/` is forward + backward, and `forward/` is forward alone."""
    functions: list[tuple[str, torch.dtype | None]] = [(name, None) for name in drop_ins.STOCK]
    functions += [("softmax", torch.float32), ("log_softmax", torch.float32)]
    case = partial(Case, target=NO_TARGET, peers=("eager",))
    for family, backward in (("autograd", True), ("forward", False)):
        for (name, out_dtype), (shape, dim), dtype in itertools.product(functions, SLICES, dtypes):
            if out_dtype and dtype not in HALF_DTYPES:
                continue
            label = f"{name}_widened" if out_dtype else name
            yield case(
                f"{family}/{label}/{shape_name(shape, dim)}/{dtype_name(dtype)}",
                partial(drop_ins.drop_in, settings, name, shape, dim, dtype, backward, out_dtype),
            )
        for shape, dtype in itertools.product(MV_SHAPES, dtypes):
            yield case(
                f"{family}/mv/{shape_name(shape)}/{dtype_name(dtype)}",
                partial(mv_trunc.mv, settings, shape, dtype, backward),
            )
        for dtype in dtypes:
            yield case(
                f"{family}/trunc/{shape_name(TRUNC_SHAPE)}/{dtype_name(dtype)}",
                partial(mv_trunc.trunc, settings, TRUNC_SHAPE, dtype, backward),
            )
