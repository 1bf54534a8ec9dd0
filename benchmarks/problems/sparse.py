"""Softmax over stored entries. A layout is "csr", "coo" or "segment" (plain values and `ptr`)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import torch_gradops
from benchmarks.harness import peers
from benchmarks.harness.accuracy import Reference, worst
from benchmarks.harness.case import Call, Problem, Settings
from benchmarks.inputs.data import random, stored_bytes
from benchmarks.inputs.groups import Groups
from benchmarks.inputs.patterns import Sparsity
from benchmarks.problems import formulas

MOVED_FRACTION = 0.25
# Called only when a case is prepared, so that listing cases builds nothing.
PatternSource = Callable[[], Sparsity]


def _checker(reference: Callable[[], Reference]) -> Callable[[Tensor], float]:
    cached = cache(reference)
    return lambda result: cached().error(_values(result))


def _values(tensor: Tensor) -> Tensor:
    if tensor.layout == torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def _row_bytes(pattern: Sparsity, layout: str) -> int:
    return (pattern.row if layout == "coo" else pattern.ptr).nbytes


def _index_bytes(pattern: Sparsity, layout: str) -> int:
    return _row_bytes(pattern, layout) + pattern.indices[1].nbytes


def _copy_bytes(pattern: Sparsity, layout: str) -> int:
    """A sparse result owns its indices, which are read and written for it."""
    return 0 if layout == "segment" else 2 * _index_bytes(pattern, layout)


def _with_copies(limit: Call, pattern: Sparsity, layout: str) -> Call:
    """The CPU's limit, with the copy of a sparse result's indices."""
    arrays = {"segment": [], "csr": [pattern.ptr, pattern.indices[1]], "coo": [pattern.indices]}
    return lambda: (limit(), [array.clone() for array in arrays[layout]])


def _pyg_peers(
    pattern: Sparsity, index: Tensor, wrap: Callable[[Callable[[Tensor], Tensor]], Call]
) -> dict[str, Callable[[], Call]]:
    return {
        "pyg_ptr": lambda: wrap(peers.pyg_softmax(ptr=pattern.ptr)),
        "pyg_index": lambda: wrap(peers.pyg_softmax(index=index, num_nodes=pattern.rows)),
    }


def _sparse_gradient(layout: str, grad: Tensor, out: Tensor, dim: int) -> Call:
    return partial(getattr(torch.ops.gradops, f"softmax_{layout}_grad"), grad, out, dim)


def _stock_gradient(grad: Tensor, out: Tensor, dim: int) -> Call:
    return partial(torch._sparse_softmax_backward_data, grad, out, dim, out)


def gradient(
    settings: Settings,
    source: PatternSource,
    layout: str,
    heads: int,
    dtype: torch.dtype,
    index_dtype: torch.dtype = torch.int64,
    separate_indices: bool = False,
) -> Problem:
    """Along rows, with the gradient on the output's pattern."""
    pattern = source()
    scores, grad = (random(pattern.values_shape(heads), dtype, settings) for _ in range(2))
    out = pattern.by_row.softmax(scores).to(dtype)
    own = pattern if index_dtype == torch.int64 else pattern.copy(index_dtype)
    ours: Call
    if layout == "segment":
        ours = partial(torch.ops.gradops.segment_softmax_grad, grad, out, own.ptr)
    else:
        sparse_grad = (own.copy(index_dtype) if separate_indices else own).tensor(layout, grad)
        ours = _sparse_gradient(layout, sparse_grad, own.tensor(layout, out), 1)
    index_bytes = 2 * _index_bytes(own, layout) if separate_indices else _row_bytes(own, layout)
    return Problem(
        ours=ours,
        error=_checker(lambda: pattern.by_row.gradient_reference(grad, out)),
        dtype=dtype,
        min_bytes=3 * out.nbytes + index_bytes + _copy_bytes(own, layout),
        cpu_limit=_with_copies(partial(torch.add, grad, out), own, layout),
        peers={
            **_pyg_peers(pattern, pattern.row, lambda f: peers.backward_only(f, scores, grad)),
            "stock_coo": lambda: _stock_gradient(
                pattern.tensor("coo", grad), pattern.tensor("coo", out), 1
            ),
            "compiled": partial(
                peers.compiled, formulas.scatter_softmax_grad, grad, out, pattern.row, pattern.rows
            ),
        },
    )


def column_gradient(
    settings: Settings, source: PatternSource, layout: str, heads: int, dtype: torch.dtype
) -> Problem:
    pattern = source()
    scores, grad = (random(pattern.values_shape(heads), dtype, settings) for _ in range(2))
    out = pattern.by_column.softmax(scores).to(dtype)
    return Problem(
        ours=_sparse_gradient(layout, pattern.tensor(layout, grad), pattern.tensor(layout, out), 0),
        error=_checker(lambda: pattern.by_column.gradient_reference(grad, out)),
        dtype=dtype,
        min_bytes=3 * out.nbytes + pattern.indices[1].nbytes + _copy_bytes(pattern, layout),
        cpu_limit=_with_copies(partial(torch.add, grad, out), pattern, layout),
        peers={
            "stock_coo": lambda: _stock_gradient(
                pattern.tensor("coo", grad), pattern.tensor("coo", out), 0
            )
        },
    )


def other_pattern_gradient(
    settings: Settings, source: PatternSource, layout: str, heads: int, dtype: torch.dtype
) -> Problem:
    """Along rows, with a part of the gradient's entries moved to other columns."""
    pattern = source()
    keys = pattern.keys
    moved = torch.rand(pattern.nnz, device=settings.device) < MOVED_FRACTION
    elsewhere = pattern.row * pattern.cols + torch.randint_like(keys, pattern.cols)
    other = Sparsity.from_keys(torch.where(moved, elsewhere, keys), pattern.rows, pattern.cols)
    grad = random(other.values_shape(heads), dtype, settings)
    out = pattern.by_row.softmax(random(pattern.values_shape(heads), dtype, settings)).to(dtype)

    def reference() -> Reference:
        other_keys = other.keys
        match = torch.searchsorted(other_keys, keys).clamp_max_(other.nnz - 1)
        stored = (other_keys[match] == keys).view(-1, *[1] * (grad.dim() - 1))
        return pattern.by_row.gradient_reference(grad[match] * stored, out)

    index_bytes = _index_bytes(pattern, layout) + _index_bytes(other, layout)
    return Problem(
        ours=_sparse_gradient(layout, other.tensor(layout, grad), pattern.tensor(layout, out), 1),
        error=_checker(reference),
        dtype=dtype,
        min_bytes=stored_bytes(grad, out, out) + index_bytes + _copy_bytes(pattern, layout),
        cpu_limit=_with_copies(partial(torch.add, out, out), pattern, layout),
        peers={
            "stock_coo": lambda: _stock_gradient(
                other.tensor("coo", grad), pattern.tensor("coo", out), 1
            )
        },
    )


def forward(
    settings: Settings, source: PatternSource, layout: str, heads: int, dtype: torch.dtype
) -> Problem:
    pattern = source()
    scores = random(pattern.values_shape(heads), dtype, settings)
    ours: Call
    if layout == "segment":
        ours = partial(torch_gradops.segment_softmax, scores, ptr=pattern.ptr)
    else:
        ours = partial(torch_gradops.softmax, pattern.tensor(layout, scores), 1)
    return Problem(
        ours=ours,
        error=_checker(lambda: pattern.by_row.softmax_reference(scores)),
        dtype=dtype,
        min_bytes=2 * scores.nbytes + _row_bytes(pattern, layout) + _copy_bytes(pattern, layout),
        cpu_limit=_with_copies(scores.clone, pattern, layout),
        peers={
            **_pyg_peers(pattern, pattern.row, lambda softmax: partial(softmax, scores)),
            "stock_coo": lambda: partial(torch.sparse.softmax, pattern.tensor("coo", scores), 1),
            "compiled": partial(
                peers.compiled, formulas.scatter_softmax, scores, pattern.row, pattern.rows
            ),
        },
    )


def forward_backward(
    settings: Settings,
    source: PatternSource,
    heads: int,
    dtype: torch.dtype,
    index_order: str | None = None,
    counted: bool = True,
    wall_clock: bool = False,
) -> Problem:
    """`segment_softmax` with `ptr`, or with an `index` that is "sorted" or "shuffled"."""
    pattern = source()
    scores, grad = (random(pattern.values_shape(heads), dtype, settings) for _ in range(2))
    grouping: dict[str, Any]
    num_nodes = pattern.rows if counted else None
    if index_order:
        index = pattern.row
        if index_order == "shuffled":
            index = index[torch.randperm(pattern.nnz, device=settings.device)]
        groups, grouping = Groups(index, pattern.rows), {"index": index, "num_nodes": num_nodes}
    else:
        groups, grouping = pattern.by_row, {"ptr": pattern.ptr}
    forward_reference = cache(lambda: groups.softmax_reference(scores))

    def call(softmax: Callable[[Tensor], Tensor]) -> Call:
        return peers.forward_backward(softmax, grad, scores)

    def error(results: Sequence[Tensor]) -> float:
        out, scores_grad = results
        backward_error = groups.gradient_reference(grad, out).error(scores_grad)
        return worst([forward_reference().error(out), backward_error])

    return Problem(
        ours=call(partial(torch_gradops.segment_softmax, **grouping)),
        error=error,
        dtype=dtype,
        min_bytes=5 * scores.nbytes + 2 * (groups.index if index_order else pattern.ptr).nbytes,
        cpu_limit=partial(torch.add, scores, grad),
        peers={
            **_pyg_peers(pattern, groups.index, call),
            "pyg_index": lambda: call(peers.pyg_softmax(index=groups.index, num_nodes=num_nodes)),
        },
        wall_clock=wall_clock,
    )


def against_add(
    settings: Settings, source: PatternSource, heads: int, build: Callable[[], Problem]
) -> Problem:
    """The limit is the time of `torch.add`, for calls too short to fill the memory bus."""
    problem = build()
    values = torch.ones(source().values_shape(heads), dtype=problem.dtype, device=settings.device)
    return replace(problem, cpu_limit=partial(torch.add, values, values.clone()), times_limit=True)
