"""Sparse softmax cases on the GPU."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.harness.case import Case, Problem, Settings, dtype_name
from benchmarks.inputs.files import file_pattern, graph_files
from benchmarks.inputs.patterns import generated_pattern
from benchmarks.problems import sparse
from benchmarks.suites.shares import released_share

PATTERNS = ("deg4", "deg32", "deg512", "powerlaw", "star")
ENTRIES_BY_HEADS = {1: 1 << 25, 8: 1 << 23}
PYG = ("pyg_ptr", "pyg_index")


def _case(name: str, build: Callable[[], Problem], peers: tuple[str, ...], **options: Any) -> Case:
    return Case(name, build, released_share(name), peers, **options)


def _pattern_cases(
    settings: Settings, pattern: str, heads: int, dtype: torch.dtype
) -> Iterator[Case]:
    entries = max(ENTRIES_BY_HEADS[heads] // settings.shrink, 64)
    source = partial(generated_pattern, pattern, entries, settings.device)
    tail = f"{pattern}/h{heads}/{dtype_name(dtype)}"
    half = dtype.itemsize == 2
    # Stock COO has no half precision, and walks star's long row with a single thread.
    stock = () if half or pattern == "star" else ("stock_coo",)
    # So does PyG's `ptr` path with several heads, which leaves `index` as its better one.
    on_request: tuple[str, ...] = ("pyg_ptr",) if pattern == "star" and heads > 1 else ()
    # A thousand times slower than the other peers there, at seconds a call.
    on_request += stock if pattern == "powerlaw" else ()
    row_peers = tuple(peer for peer in (*PYG, "compiled", *stock) if peer not in on_request)
    row_case = partial(_case, peers=row_peers, peers_on_request=on_request)

    gradient = partial(sparse.gradient, settings, source, heads=heads, dtype=dtype)
    gradient_case = partial(row_case, shared_peers_key=f"grad/{tail}")
    for layout in ("csr", "segment", "coo"):
        yield gradient_case(f"sparse/grad/{layout}/{tail}", partial(gradient, layout))
    yield gradient_case(
        f"sparse/grad/csr_int32/{tail}",
        partial(gradient, "csr", index_dtype=torch.int32),
    )
    for layout in ("csr", "coo"):
        yield gradient_case(
            f"sparse/equal_indices/{layout}/{tail}",
            partial(gradient, layout, separate_indices=True),
        )
    for layout in ("csr", "segment", "coo"):
        yield row_case(
            f"sparse/forward/{layout}/{tail}",
            partial(sparse.forward, settings, source, layout, heads, dtype),
            shared_peers_key=f"forward/{tail}",
        )
    yield _case(
        f"sparse/unsorted/index/{tail}",
        partial(sparse.forward_backward, settings, source, heads, dtype, index_order="shuffled"),
        ("pyg_index",),
    )
    if half:
        return
    for (kind, build, peers), layout in itertools.product(
        (
            ("columns", sparse.column_gradient, ("stock_coo",)),
            ("other_pattern", sparse.other_pattern_gradient, stock),
        ),
        ("csr", "coo"),
    ):
        yield _case(
            f"sparse/{kind}/{layout}/{tail}",
            partial(build, settings, source, layout, heads, dtype),
            peers,
            shared_peers_key=f"{kind}/{tail}",
        )


def cases(settings: Settings, dtypes: Sequence[torch.dtype]) -> Iterator[Case]:
    for pattern, heads, dtype in itertools.product(PATTERNS, ENTRIES_BY_HEADS, dtypes):
        yield from _pattern_cases(settings, pattern, heads, dtype)
    for path, heads in itertools.product(graph_files(settings.graphs), ENTRIES_BY_HEADS):
        source = partial(file_pattern, path, settings.device)
        yield _case(
            f"graph/{path.stem}/h{heads}/float32",
            partial(
                sparse.forward_backward, settings, source, heads, torch.float32, wall_clock=True
            ),
            PYG,
        )
