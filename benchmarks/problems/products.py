"""Sparse products in float32, against cuSPARSE or, on the CPU, MKL. All but one are forward only.

cuSPARSE has no heads. It makes one call for each, on contiguous copies that are made beforehand,
and its result is the list of theirs.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial

import torch
from torch import Tensor

import torch_gradops
from benchmarks.harness import peers
from benchmarks.harness.accuracy import Reference, worst
from benchmarks.harness.case import Call, Problem, Settings
from benchmarks.inputs.data import random, stored_bytes
from benchmarks.inputs.edges import Edges
from benchmarks.inputs.patterns import Sparsity, quietly_sparse
from benchmarks.problems import cusparse, edge_references
from benchmarks.problems.sparse import PatternSource

DTYPE = torch.float32


def _heads(tensor: Tensor) -> list[Tensor]:
    return [head.clone(memory_format=torch.contiguous_format) for head in tensor.unbind(1)]


def _matrices(pattern: Sparsity, weights: Tensor) -> list[Tensor]:
    """One CSR tensor for each head. They share int32 indices, in aligned storage of their own."""
    ptr, col, size = pattern.ptr.int(), pattern.indices[1].int(), (pattern.rows, pattern.cols)
    with quietly_sparse():
        return [torch.sparse_csr_tensor(ptr, col, values, size) for values in _heads(weights)]


def _in_turn(calls: Iterable[Call]) -> Call:
    listed = list(calls)
    return lambda: [call() for call in listed]


def _checker(reference: Callable[[], Reference]) -> Callable[[Tensor | list[Tensor]], float]:
    cached = cache(reference)

    def error(result: Tensor | list[Tensor]) -> float:
        if isinstance(result, list):
            result = torch.stack([t.values() if t.is_sparse_csr else t for t in result], 1)
        return cached().error(result)

    return error


def matrix_product(
    settings: Settings, source: PatternSource, width: int | None, by_pattern: bool = False
) -> Problem:
    """`mm` of a CSR tensor, or `mv` if there is no width, or the same through a `Pattern`."""
    pattern = source()
    edges = Edges.of(pattern)
    columns = () if width is None else (width,)
    weights = random((edges.nnz, 1), DTYPE, settings)
    x = random((edges.cols, *columns), DTYPE, settings)
    (matrix,) = _matrices(pattern, weights)
    ours: Call = partial(torch_gradops.mv if width is None else torch_gradops.mm, matrix, x)
    if by_pattern:
        ours = partial(torch_gradops.spmm, edges.prepared(), weights, x.view(edges.cols, 1, -1))
    error = _checker(lambda: edge_references.spmm(edges, weights, x.view(edges.cols, 1, -1)))
    stock = partial(torch.matmul, matrix, x)
    return Problem(
        ours=ours,
        error=lambda result: error(result.view(edges.rows, 1, -1)),
        dtype=DTYPE,
        min_bytes=stored_bytes(weights, x) + edges.rows * x[0].nbytes + edges.csr_bytes,
        cpu_limit=partial(torch.add, weights, weights),
        peers={
            "eager": lambda: stock,
            "cusparse": lambda: stock,
            "cusparse_deterministic": partial(cusparse.DeterministicProduct, matrix, x),
        },
    )


def mm_forward_backward(settings: Settings, source: PatternSource, width: int) -> Problem:
    pattern = source()
    edges = Edges.of(pattern)
    weights = random((edges.nnz, 1), DTYPE, settings)
    grad, x = (random((n, 1, width), DTYPE, settings) for n in (edges.rows, edges.cols))
    (matrix,) = _matrices(pattern, weights)
    checkers = [
        _checker(partial(edge_references.spmm, edges, weights, x)),
        _checker(partial(edge_references.sddmm, edges, grad, x)),
        _checker(partial(edge_references.spmm, edges.transposed, weights, grad)),
    ]

    def step(product: Callable[..., Tensor]) -> Call:
        return peers.forward_backward(product, grad[:, 0], matrix, x[:, 0])

    return Problem(
        ours=step(torch_gradops.mm),
        error=lambda results: worst(check([t]) for check, t in zip(checkers, results, strict=True)),
        dtype=DTYPE,
        # The indices are read, and copied for the backward pass and for the gradient.
        min_bytes=2 * stored_bytes(weights, x, grad) + 5 * edges.csr_bytes,
        cpu_limit=partial(torch.add, x, x),
        peers={"eager": partial(step, torch.sparse.mm)},
    )


def spmm(settings: Settings, source: PatternSource, heads: int, width: int) -> Problem:
    pattern = source()
    edges = Edges.of(pattern)
    weights = random((edges.nnz, heads), DTYPE, settings)
    x = random((edges.cols, heads, width), DTYPE, settings)

    def peer(bind: Callable[[Tensor, Tensor], Call]) -> Call:
        return _in_turn(map(bind, _matrices(pattern, weights), _heads(x)))

    return Problem(
        ours=partial(torch_gradops.spmm, edges.prepared(), weights, x),
        error=_checker(lambda: edge_references.spmm(edges, weights, x)),
        dtype=DTYPE,
        min_bytes=stored_bytes(weights, x) + edges.rows * x[0].nbytes + edges.csr_bytes,
        cpu_limit=partial(torch.add, x, x),
        peers={
            "cusparse": partial(peer, lambda matrix, dense: partial(torch.mm, matrix, dense)),
            "cusparse_deterministic": partial(peer, cusparse.DeterministicProduct),
        },
    )


def sddmm(settings: Settings, source: PatternSource, heads: int, width: int) -> Problem:
    pattern = source()
    edges = Edges.of(pattern)
    a, b = (random((n, heads, width), DTYPE, settings) for n in (edges.rows, edges.cols))

    def peer() -> Call:
        (mask,) = _matrices(pattern, a.new_zeros(edges.nnz, 1))
        return _in_turn(
            partial(torch.sparse.sampled_addmm, mask, left, right.t(), beta=0.0)
            for left, right in zip(_heads(a), _heads(b), strict=True)
        )

    return Problem(
        ours=partial(torch_gradops.sddmm, edges.prepared(), a, b),
        error=_checker(lambda: edge_references.sddmm(edges, a, b)),
        dtype=DTYPE,
        min_bytes=stored_bytes(a, b) + edges.nnz * heads * DTYPE.itemsize + edges.csr_bytes,
        cpu_limit=partial(torch.add, a, a),
        peers={"cusparse": peer},
    )
