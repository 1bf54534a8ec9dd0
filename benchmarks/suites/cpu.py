"""Cases on the CPU, in float32."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness.case import NO_TARGET, Case, Settings, Shape, shape_name
from benchmarks.inputs.files import file_pattern, graph_files
from benchmarks.inputs.patterns import generated_pattern
from benchmarks.problems import mv_trunc, products, slices, sparse

DTYPE = torch.float32
LAST_DIM_SHAPES: list[Shape] = [(65536, 64), (21000, 197), (4096, 1024), (84, 50257)]
INNER_DIM_SHAPE = (64, 1024, 64)
MV_SHAPES: list[Shape] = [(2048, 2048), (65536, 64), (64, 65536)]
# Of about the size of a mid-sized real graph, so that the suite needs no files.
GENERATED_PATTERNS = ("deg4", "powerlaw")
GENERATED_ENTRIES = 1 << 19


def _dense_cases(settings: Settings) -> Iterator[Case]:
    case = partial(Case, target=NO_TARGET, peers=("eager",), peers_on_request=("compiled",))
    for op, shape in itertools.product(slices.OPS, [*LAST_DIM_SHAPES, INNER_DIM_SHAPE]):
        yield case(
            f"dense/{op}/{shape_name(shape, 1)}/float32",
            partial(slices.gradient, settings, op, shape, 1, DTYPE),
        )
    yield case(
        "dense/norm_grad/4096x1024:0/float32",
        partial(slices.gradient, settings, "norm_grad", (4096, 1024), 0, DTYPE),
    )
    for order, shape in itertools.product(("row", "column"), MV_SHAPES):
        yield case(
            f"dense/mv_grad/{shape_name(shape)}/{order}_major/float32",
            partial(mv_trunc.mv_grad, settings, shape, DTYPE, order == "column"),
        )
    yield Case(
        "dense/trunc_grad/4096x1024/float32",
        partial(mv_trunc.trunc_grad, settings, (4096, 1024), DTYPE),
        NO_TARGET,
        ("eager",),
    )


def _sparse_cases(settings: Settings) -> Iterator[Case]:
    entries = max(GENERATED_ENTRIES // settings.shrink, 64)
    sources: dict[str, sparse.PatternSource] = {
        name: partial(generated_pattern, name, entries, settings.device)
        for name in GENERATED_PATTERNS
    }
    for path in graph_files(settings.graphs):
        sources[path.stem] = partial(file_pattern, path, settings.device)
    for (kind, build), name, heads, layout in itertools.product(
        (("grad", sparse.gradient), ("forward", sparse.forward)),
        sources,
        (1, 8),
        ("csr", "segment"),
    ):
        yield Case(
            f"sparse/{kind}/{layout}/{name}/h{heads}/float32",
            partial(build, settings, sources[name], layout, heads, DTYPE),
            NO_TARGET,
            peers=("pyg_ptr", "pyg_index", "stock_coo"),
            peers_on_request=("compiled",),
        )
    for name, source in sources.items():
        for kind, product in (
            ("mv", partial(products.matrix_product, settings, source, None)),
            ("mm_step", partial(products.mm_forward_backward, settings, source, 32)),
        ):
            yield Case(f"sparse/{kind}/csr/{name}/float32", product, NO_TARGET, ("eager",))


def cases(settings: Settings) -> Iterator[Case]:
    yield from _dense_cases(settings)
    yield from _sparse_cases(settings)
