"""One call for each kernel strategy, for tests of how work is run rather than what it gives."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from attention_oracles import DOT, GAT, gradients, star
from helpers import KINDS, forward_backward, ops, randn, transposed, upstream
from patterns import (
    COO,
    CSC,
    CSR,
    powerlaw_lengths,
    random_mask,
    segments,
    star_lengths,
    stored,
    to_sparse,
    uncoalesced,
    with_values,
)

import torch_gradops as tg


class Workload(NamedTuple):
    inputs: list[torch.Tensor]  # floating-point tensors that `run` reads afresh on each call
    run: Callable[[], list[torch.Tensor]]


def _both_ways(functions, x, grad):
    return [t for function in functions for t in forward_backward(function, x, grad)]


def dense(shape, device):
    x, grad = randn(shape, device), randn(shape, device, mean=1.0)
    functions = [
        partial(f, dim=1) for f in (tg.softmax, tg.log_softmax, tg.normalize, tg.l2_normalize)
    ]
    functions += [partial(tg.log_softmax, dim=1, safe=True), tg.trunc]
    return Workload([x, grad], lambda: _both_ways(functions, x, grad))


def mv(shape, device, column_major=False):
    grad, mat, vec = (randn(s, device) for s in (shape[:1], shape, shape[1:]))
    mat = transposed(mat) if column_major else mat
    return Workload([grad, mat, vec], lambda: list(ops.mv_grad(grad, mat, vec)))


def segment(lengths, heads, device, shuffle=False):
    ptr, index = segments(lengths(), device)
    grouping = {"ptr": ptr}
    if shuffle:
        order = torch.randperm(len(index), device=device)
        grouping = {"index": index[order], "num_nodes": len(ptr) - 1}
    src = randn((len(index), heads), device)
    grad = upstream(src)
    functions = [partial(kind.segment, **grouping) for kind in KINDS]
    return Workload([src, grad], lambda: _both_ways(functions, src, grad))


def sparse(layout, shape, dim, device, duplicates=False):
    x = to_sparse(randn(shape, device), random_mask(shape), layout)
    grad = with_values(x, upstream(stored(x)))
    if duplicates:
        # Four unequal terms an entry, so that the order of their sum shows in the bits.
        grad = uncoalesced(uncoalesced(grad.cpu().to_sparse_coo().to(device)))
        stored(grad).normal_()
    functions = [partial(kind.function, dim=dim) for kind in KINDS]
    return Workload(
        [stored(x), stored(grad)], lambda: [stored(t) for t in _both_ways(functions, x, grad)]
    )


def attention(kind, width, device, dropout_p=0.0):
    graph = star(device)
    operands = kind.operands(graph, 2, 8, width)
    grad = kind.upstream(graph, operands[2])
    # The operator takes its seed, so that every call drops the same entries.
    options = {
        "dropout_p": dropout_p,
        "seed": torch.tensor(7, device=device) if dropout_p else None,
    }

    def function(*leaves):
        return kind.op(*leaves, graph.pattern.tensors, **options)[0]

    return Workload([*operands, grad], lambda: gradients(function, operands, grad))


def pattern_step(function, heads, width, device):
    graph = star(device)
    a, b, _, w = DOT.operands(graph, heads, width, 0)
    *operands, grad = inputs = {
        tg.sddmm: [a, b, w],
        tg.edge_softmax: [w, upstream(w)],
        tg.spmm: [w, b, a],
    }[function]
    return Workload(inputs, lambda: gradients(partial(function, graph.pattern), operands, grad))


def sparse_mv(layout, device):
    grad, mat, vec = (randn(shape, device) for shape in (300, (300, 400), 400))
    mat = to_sparse(mat, random_mask(mat.shape), layout)

    def run():
        out, grad_mat, grad_vec = gradients(tg.mv, [mat, vec], grad)
        return [out, stored(grad_mat), grad_vec]

    return Workload([grad, stored(mat), vec], run)


# These never wait for the host.
ASYNCHRONOUS = {
    "short_rows": partial(dense, (9001, 13)),
    "rows": partial(dense, (130, 1024)),
    "split_rows": partial(dense, (3, 150_001)),
    "row_in_rounds": partial(dense, (1, 2**20 + 1)),
    "two_pass_row": partial(dense, (1, 2**21 + 5)),
    "inner": partial(dense, (50, 21, 72)),
    "split_inner": partial(dense, (2, 1500, 64)),
    "two_pass_inner": partial(dense, (1, 70_001, 4)),
    "mv_tall": partial(mv, (20_001, 24)),
    "mv_wide": partial(mv, (24, 20_001)),
    "mv_column_major": partial(mv, (70_001, 5), column_major=True),
    "powerlaw": partial(segment, partial(powerlaw_lengths, 3000, 20_000), 3),
    "star": partial(segment, partial(star_lengths, 80_000), 1),
    "star_unsorted": partial(segment, partial(star_lengths, 5000), 8, shuffle=True),
    "csr_rows": partial(sparse, CSR, (300, 200), 1),
    "csr_columns": partial(sparse, CSR, (300, 200), 0),
    "csr_batched": partial(sparse, CSR, (5, 60, 70), 2),
    "csc_columns": partial(sparse, CSC, (300, 200), 0),
    "coo_rows": partial(sparse, COO, (300, 200), 1),
    "attention": partial(attention, DOT, 16),
    "attention_dropout": partial(attention, DOT, 7, dropout_p=0.3),
    "attention_composed": partial(attention, DOT, 260, dropout_p=0.3),
    "gat": partial(attention, GAT, 8),
    "sddmm": partial(pattern_step, tg.sddmm, 2, 16),
    "edge_softmax": partial(pattern_step, tg.edge_softmax, 2, 0),
    "spmm": partial(pattern_step, tg.spmm, 2, 16),
    "spmm_narrow": partial(pattern_step, tg.spmm, 1, 1),
}
# Those whose CUDA kernels change with the number of entries.
GROUPED = [name for name, made in ASYNCHRONOUS.items() if made.func in (segment, sparse)]
WORKLOADS = {
    **ASYNCHRONOUS,
    "coo_columns": partial(sparse, COO, (300, 200), 0),
    "duplicated_gradient": partial(sparse, CSR, (300, 200), 1, duplicates=True),
    "mv_csr": partial(sparse_mv, CSR),
    "mv_coo": partial(sparse_mv, COO),
}


def assert_same_bits(actual, expected):
    for i, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert torch.equal(a.view(torch.int32), b.view(torch.int32)), f"result {i} differs"
