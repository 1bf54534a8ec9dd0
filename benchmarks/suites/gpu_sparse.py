"""Sparse softmax cases on the GPU."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from benchmarks.harness.case import Case, Settings, Target, dtype_name
from benchmarks.inputs.files import file_pattern, graph_files
from benchmarks.inputs.patterns import generated_pattern
from benchmarks.problems import sparse

# Percentages of the limit in float32 and in half precision: the gradient's, then the forward's.
TARGETS = {
    "deg4": ((82, 82), (78, 62)),
    "deg32": ((85, 82), (78, 62)),
    "deg512": ((82, 82), (78, 62)),
    "powerlaw": ((70, 72), (68, 60)),
    "star": ((55, 50), (40, 40)),
}
COO_ALLOWANCE = 10
ENTRIES_BY_HEADS = {1: 1 << 25, 8: 1 << 23}
PYG = ("pyg_ptr", "pyg_index")
BEAT_STOCK_COO = Target(peer_ratios={"stock_coo": 5.0})


def _pattern_cases(
    settings: Settings, pattern: str, heads: int, dtype: torch.dtype
) -> Iterator[Case]:
    entries = max(ENTRIES_BY_HEADS[heads] // settings.shrink, 64)
    source = partial(generated_pattern, pattern, entries, settings.device)
    tail = f"{pattern}/h{heads}/{dtype_name(dtype)}"
    half = dtype.itemsize == 2
    percent, forward_percent = (by_precision[half] for by_precision in TARGETS[pattern])
    # Stock COO has no half precision, and walks star's long row with a single thread.
    stock = () if half or pattern == "star" else ("stock_coo",)
    # So does PyG's `ptr` path with several heads, which leaves `index` as its better one.
    on_request: tuple[str, ...] = ("pyg_ptr",) if pattern == "star" and heads > 1 else ()
    # A thousand times slower than the other peers there, at seconds a call.
    on_request += stock if pattern == "powerlaw" else ()
    row_peers = tuple(peer for peer in (*PYG, "compiled", *stock) if peer not in on_request)
    row_case = partial(Case, peers=row_peers, peers_on_request=on_request)

    gradient = partial(sparse.gradient, settings, source, heads=heads, dtype=dtype)
    gradient_case = partial(row_case, shared_peers_key=f"grad/{tail}")
    for layout in ("csr", "segment", "coo"):
        target = Target(percent - COO_ALLOWANCE if layout == "coo" else percent)
        yield gradient_case(f"sparse/grad/{layout}/{tail}", partial(gradient, layout), target)
    yield gradient_case(
        f"sparse/grad/csr_int32/{tail}",
        partial(gradient, "csr", index_dtype=torch.int32),
        Target(percent),
    )
    for layout in ("csr", "coo"):
        yield gradient_case(
            f"sparse/equal_indices/{layout}/{tail}",
            partial(gradient, layout, separate_indices=True),
            Target(),
        )
    for layout in ("csr", "segment", "coo"):
        yield row_case(
            f"sparse/forward/{layout}/{tail}",
            partial(sparse.forward, settings, source, layout, heads, dtype),
            Target(forward_percent),
            shared_peers_key=f"forward/{tail}",
        )
    yield Case(
        f"sparse/unsorted/index/{tail}",
        partial(sparse.forward_backward, settings, source, heads, dtype, index_order="shuffled"),
        Target(peer_ratios={"pyg": 1.1}),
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
        yield Case(
            f"sparse/{kind}/{layout}/{tail}",
            partial(build, settings, source, layout, heads, dtype),
            BEAT_STOCK_COO,
            peers,
            shared_peers_key=f"{kind}/{tail}",
        )


def cases(settings: Settings, dtypes: Sequence[torch.dtype]) -> Iterator[Case]:
    for pattern, heads, dtype in itertools.product(TARGETS, ENTRIES_BY_HEADS, dtypes):
        yield from _pattern_cases(settings, pattern, heads, dtype)
    for path, heads in itertools.product(graph_files(settings.graphs), ENTRIES_BY_HEADS):
        source = partial(file_pattern, path, settings.device)
        yield Case(
            f"graph/{path.stem}/h{heads}/float32",
            partial(
                sparse.forward_backward, settings, source, heads, torch.float32, wall_clock=True
            ),
            Target(peer_ratios={"pyg": 3.0}),
            PYG,
        )
