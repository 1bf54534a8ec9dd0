"""Many threads, many steps, too little memory, and inputs that grow."""

import contextlib
import ctypes
import gc
import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import calls
import pytest
import torch
import workloads
from attention_oracles import DOT, GAT, Graph, gradients, memory_used, mixed, star
from helpers import forward_backward, ops, randn, upstream
from patterns import COO, CSC, CSR, powerlaw_lengths, segments, star_lengths, stored, with_values
from workloads import WORKLOADS, assert_same_bits

import torch_gradops as tg

MIB = 2**20


def synchronize(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


def new_stream(device):
    cuda = device.type == "cuda"
    return torch.cuda.stream(torch.cuda.Stream(device)) if cuda else contextlib.nullcontext()


def assert_threads_agree(device, runs, repeats):
    """Each of `runs` gets a thread and, on CUDA, a stream."""
    expected = [run() for run in runs]
    synchronize(device)
    start = threading.Barrier(len(runs), timeout=60)

    def work(run):
        with new_stream(device):
            start.wait()
            return [run() for _ in range(repeats)]

    # BLAS's bits follow its number of threads, which a new thread does not inherit.
    with ThreadPoolExecutor(
        len(runs), "", torch.set_num_threads, [torch.get_num_threads()]
    ) as pool:
        results = list(pool.map(work, runs))
    synchronize(device)
    for repeated, serial in zip(results, expected, strict=True):
        for result in repeated:
            assert_same_bits(result, serial)


@pytest.mark.parametrize("name", WORKLOADS)
def test_threads_in_the_same_kernels(device, name):
    # Different values, or threads that shared scratch memory would write the same bits to it.
    threads, repeats = (4, 3) if device.type == "cuda" else (2, 1)
    assert_threads_agree(device, [WORKLOADS[name](device).run for _ in range(threads)], repeats)


def test_threads_in_different_kernels_that_share_a_pattern_and_operands(device):
    g = calls.graph(device, 300)
    runs = [
        partial(calls.step, call.ours, g, call.operands(g, torch.float32))
        for call in calls.FUNCTIONS.values()
    ]
    assert_threads_agree(
        device, [lambda run=run: [t.contiguous() for t in run()] for run in runs * 2], 5
    )


def bytes_held(device):
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize()
        return torch.cuda.memory_allocated()
    # Free pages that stay resident would absorb a leak.
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_memory_is_flat_over_ten_thousand_steps(device):
    libc = ctypes.CDLL(None)
    if device.type == "cpu" and (hasattr(libc, "__asan_init") or not hasattr(libc, "malloc_trim")):
        pytest.skip("needs glibc's allocator")
    # Large enough that one tensor lost in each call of one function exceeds the allowance.
    g = calls.graph(device, 200)
    steps = [partial(calls.step, call.ours, g, call.operands(g)) for call in calls.CALLS.values()]
    for name, function in calls.DROPOUT.items():
        steps.append(partial(calls.step, function, g, calls.FUNCTIONS[name].operands(g)))
    for layout, dim in ((CSR, 1), (CSC, 1), (COO, 0)):
        steps.append(workloads.sparse(layout, (40, 50), dim, device).run)

    def run(count):
        for i in range(count):
            steps[i % len(steps)]()

    run(20 * len(steps))
    before = bytes_held(device)
    reserved = torch.cuda.memory_reserved() if device.type == "cuda" else None
    run(10_000)
    assert bytes_held(device) - before <= (0 if device.type == "cuda" else MIB)
    if device.type == "cuda":
        assert torch.cuda.memory_reserved() <= reserved + 2 * MIB


def widened(shape, device, heads):
    """Ones of `shape`, with `heads` for its None. They take no memory for that dim."""
    small = torch.ones([n or 1 for n in shape], device=device)
    return small.expand([n or heads for n in shape])


def calls_of_any_size(device):
    """Each takes the function that makes its operands."""
    graph = mixed(device)
    pattern, (rows, cols), nnz = graph.pattern, graph.shape, graph.nnz
    ptr, index = segments([1, 0, 3], device)
    col = torch.tensor([0, 0, 1, 2], device=device)

    def csr(values):
        return torch.sparse_csr_tensor(ptr, col, values, (3, 3, values.shape[1]))

    return {
        "softmax": lambda t: tg.softmax(t(4, None), 0),
        "log_softmax_grad": lambda t: ops.log_softmax_grad(t(4, None), t(4, None)),
        "normalize": lambda t: tg.normalize(t(4, None)),
        "norm_grad": lambda t: ops.norm_grad(t(4, None), t(4, None), t(4, 1)),
        "trunc_grad": lambda t: ops.trunc_grad(t(4, None)),
        "mv_grad": lambda t: ops.mv_grad(t(4), t(4, None), t(None))[0],
        "segment_softmax": lambda t: tg.segment_softmax(t(4, None), index),
        "segment_softmax_grad": lambda t: ops.segment_softmax_grad(t(4, None), t(4, None), ptr),
        "softmax_csr_grad": lambda t: stored(ops.softmax_csr_grad(*[csr(t(4, None))] * 2, 1)),
        "sddmm": lambda t: tg.sddmm(pattern, t(rows, None, 2), t(cols, None, 2)),
        "edge_softmax": lambda t: tg.edge_softmax(pattern, t(nnz, None)),
        "spmm": lambda t: tg.spmm(pattern, t(nnz, None), t(cols, None, 2)),
        "attention": lambda t: tg.sparse_attention(
            t(rows, None, 2), t(cols, None, 2), t(cols, None, 2), pattern
        ),
        "gat": lambda t: tg.gat_attention(t(rows, None), t(cols, None), t(cols, None, 2), pattern),
    }


@pytest.mark.parametrize("name", calls_of_any_size(torch.device("cpu")))
def test_a_call_works_after_an_impossible_result(device, name):
    call = calls_of_any_size(device)[name]

    def run(heads):
        return call(lambda *shape: widened(shape, device, heads))

    expected = run(5)
    # More than an address space, so that no system can promise it.
    with pytest.raises(RuntimeError, match="out of memory|allocate memory"):
        run(2**48)
    assert torch.equal(run(5), expected)


@contextlib.contextmanager
def headroom(spare):
    """Lets the allocator take only `spare` more bytes from the device."""
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def runs_out_of_memory(run, spare):
    """Whether it does. Either way, it must hold nothing back and work the next time."""
    device = torch.device("cuda")
    expected = run()
    before = bytes_held(device)
    # The allocator's free blocks belong to the stream that used them.
    with new_stream(device), headroom(spare):
        try:
            run()
            failed = False
        except torch.OutOfMemoryError:
            failed = True
    assert bytes_held(device) <= before
    assert_same_bits(run(), expected)
    return failed


@pytest.mark.parametrize("name", ["spmm", "attention", "table"])
def test_a_call_works_after_scratch_memory_ran_out(cuda, as_if_large, name):
    """The results are under 1 MiB, and the scratch memory is over 16 MiB."""
    graph = Graph(*torch.randint(16, (2, 2**20)), (16, 16), cuda)
    q, k, v, weights = DOT.operands(graph, 4, 8, 256)
    src, index = randn(250_000, cuda), torch.randint(10**6, (250_000,), device=cuda)
    run = {
        "spmm": lambda: [tg.spmm(graph.pattern, weights, v)],
        "attention": lambda: [tg.sparse_attention(q, k, v, graph.pattern)],
        "table": lambda: [tg.segment_softmax(src, index, num_nodes=10**6)],
    }[name]
    assert runs_out_of_memory(run, 8 * MIB)


@pytest.mark.parametrize(
    "name", ["two_pass_row", "mv_tall", "star_unsorted", "attention", "mv_csr"]
)
def test_a_step_works_after_memory_ran_out_part_way(cuda, name):
    run = WORKLOADS[name](cuda).run
    failures = [runs_out_of_memory(run, spare * MIB) for spare in (0, 3, 23, 45, 1024)]
    assert any(failures) and not failures[-1]


def growing_sparse(layout, dim, other_gradient, n, device):
    """An arrow: a full first row, a full first column and the diagonal."""
    n //= 3
    ptr, line = segments([n] + [2] * (n - 1), device)
    each = torch.arange(n, device=device)
    plain = torch.cat([each, torch.stack([0 * each, each], 1)[1:].flatten()])
    values = randn(plain.shape, device)
    coo = torch.sparse_coo_tensor(torch.stack([line, plain]), values, (n, n), is_coalesced=True)
    x = coo if layout == COO else torch.sparse_csr_tensor(ptr, plain, values, (n, n))
    if dim is None:
        vec = randn(n, device)
        return lambda: gradients(tg.mv, [x, vec], vec)
    grad = with_values(x, upstream(values))
    if other_gradient:
        grad = torch.sparse_csc_tensor(ptr, plain, values, (n, n))
    if other_gradient == "unsorted":
        grad = torch.sparse_csr_tensor(ptr, n - 1 - plain, values, (n, n))
    op = ops.softmax_coo_grad if layout == COO else ops.softmax_csr_grad
    return lambda: op(grad, tg.softmax(x, dim), dim)


def growing_pattern(name, n, device):
    graph = star(device, n // 48)
    if name == "build":
        return lambda: tg.Pattern.from_coo(graph.row, graph.col, graph.shape)
    a, b, v, w = (GAT if name == "gat" else DOT).operands(graph, 1, 4, 4)
    if name == "edge_softmax":
        return lambda: forward_backward(partial(tg.edge_softmax, graph.pattern), w, w)
    function, operands, grad = {
        "sddmm": (partial(tg.sddmm, graph.pattern), [a, b], w),
        "spmm": (partial(tg.spmm, graph.pattern), [w, v], v),
        "attention": (DOT.on(graph), [a, b, v, w], v),
        "gat": (GAT.on(graph), [a, b, v, w], v),
    }[name]
    return lambda: gradients(function, operands, grad)


def growing_segments(lengths, n, device, shuffle=False):
    return workloads.segment(partial(lengths, n // 8), 1, device, shuffle).run


# Each makes a call over about n elements.
GROWING = {
    "more_rows": lambda n, device: workloads.dense((n // 16, 16), device).run,
    "longer_rows": lambda n, device: workloads.dense((2, n // 2), device).run,
    "longer_inner": lambda n, device: workloads.dense((1, n // 4, 4), device).run,
    "mv_tall": lambda n, device: workloads.mv((n // 8, 8), device).run,
    "mv_wide": lambda n, device: workloads.mv((8, n // 8), device).run,
    "powerlaw": partial(growing_segments, lambda rows: powerlaw_lengths(rows, 100)),
    "star": partial(growing_segments, star_lengths),
    "star_unsorted": partial(growing_segments, star_lengths, shuffle=True),
    "empty_groups": partial(growing_segments, lambda rows: [rows] + [0] * (4 * rows) + [rows]),
    "csr_rows": partial(growing_sparse, CSR, 1, None),
    "csr_columns": partial(growing_sparse, CSR, 0, None),
    "csr_with_a_csc_gradient": partial(growing_sparse, CSR, 1, "csc"),
    "csr_with_an_unsorted_gradient": partial(growing_sparse, CSR, 1, "unsorted"),
    "coo_rows": partial(growing_sparse, COO, 1, None),
    "coo_columns": partial(growing_sparse, COO, 0, None),
    "mv_csr": partial(growing_sparse, CSR, None, None),
    "mv_coo": partial(growing_sparse, COO, None, None),
    **{
        f"pattern_{name}": partial(growing_pattern, name)
        for name in ("build", "sddmm", "edge_softmax", "spmm", "attention", "gat")
    },
}


@pytest.fixture
def one_thread():
    """Idle threads spin, which would count as CPU time."""
    original = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(original)


def seconds(run, device):
    clock = time.perf_counter if device.type == "cuda" else time.process_time
    synchronize(device)
    start = clock()
    run()
    synchronize(device)
    return clock() - start


@pytest.mark.parametrize("name", GROWING)
def test_ten_times_the_input(device, one_thread, name):
    n = 200_000 if device.type == "cuda" else 20_000
    small, large = (GROWING[name](size, device) for size in (n, 10 * n))
    # Autograd's CUDA thread keeps the last pass's tensors until the next, so the order matters.
    small()
    assert 20 * memory_used(small, device) >= memory_used(large, device) > 0
    # Quadratic growth gives 100. Caches and sorting take linear growth well above 10.
    allowed = 40 * min(seconds(small, device) for _ in range(4))
    best, give_up = math.inf, time.monotonic() + (10 if device.type == "cuda" else 1)
    while best > allowed and time.monotonic() < give_up:
        best = min(best, seconds(large, device))
    assert best <= allowed, f"{40 * best / allowed:.0f} times the time"
