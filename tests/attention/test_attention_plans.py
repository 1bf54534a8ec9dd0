"""The GPU's plan of a pattern: its pieces, its life, and the kernels that it selects."""

import copy
import gc
import pickle

import pytest
import torch
from attention_options import FORMS, Form, check, check_with_dropout, run
from attention_oracles import Graph
from helpers import kernels_of, ops, threshold

import torch_gradops as tg

PLAIN = [Form("sparse_attention"), Form("gat_attention"), Form("gatv2_attention")]
BIASED = [Form("sparse_attention", bias="eh"), Form("gat_attention", bias="eh")]
DOT, OUT = PLAIN[0], ("out",)


def has_strips(cuda):
    return ops._card(cuda.index)["built_for"] >= 80


def uneven(device, nodes=300, entries=6000):
    """Rows and columns of every length, from none to over a thousand."""
    row, col = ((torch.rand(2, entries) ** 4) * nodes).long()
    return Graph(row, col, (nodes + 3, nodes + 1), device)


def band(device, nodes=1003, reach=20, keep=0.9):
    """Dense in blocks, with holes, empty rows, a last strip that is short, and shuffled entries."""
    row, col = torch.cartesian_prod(torch.arange(nodes), torch.arange(-reach, reach + 1)).T
    kept = (torch.rand(len(row)) < keep) & (row % 97 != 5)
    order = torch.randperm(int(kept.sum()))
    return Graph(row[kept][order], (row + col + reach)[kept][order], (nodes, nodes + 50), device)


def step(form, graph, given, grad):
    leaves = {name: t.detach().requires_grad_() for name, t in given.items()}
    out = form.on(graph)(leaves)
    return [out.detach(), *torch.autograd.grad(out, list(leaves.values()), grad)]


def assert_same_bits(first, second):
    assert all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("form", PLAIN + BIASED, ids=lambda form: form.name + form.bias)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_lean_kernels_at_every_width(cuda, form, dtype):
    graph = uneven(cuda)
    for heads, width in [(8, 8), (5, 16), (8, 24), (8, 28), (8, 32), (3, 64), (2, 104), (1, 256)]:
        check(form, graph, form.operands(graph, heads, width, dtype=dtype), OUT)


@pytest.mark.parametrize("form", ["dot_all", "gat", "gatv2_edge"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [384, 513])
def test_wide_heads_with_every_option(device, form, dtype, width):
    graph = uneven(device, nodes=40, entries=600)
    given = FORMS[form].operands(graph, 4, width, dtype=dtype)
    check(FORMS[form], graph, given)
    check_with_dropout(FORMS[form], graph, given)


@pytest.mark.parametrize("form", PLAIN, ids=lambda form: form.name)
def test_the_lean_kernels_with_dropout_alone(device, form, dtype):
    graph = uneven(device)
    for heads, width in [(8, 8), (5, 16), (8, 24), (8, 32)]:
        check_with_dropout(form, graph, form.operands(graph, heads, width, dtype=dtype), OUT)


@pytest.mark.parametrize("form", ["dot", "dot_all", "gat", "gatv2"])
@pytest.mark.parametrize("heads", [3, 40])
def test_pieces_merge_over_three_levels_again_and_again(cuda, form, heads):
    """With few heads the counters are the plan's own, which each call must leave at zero."""
    with threshold("attention_piece_entries", 6):
        graph = uneven(cuda, entries=12_000)
        assert graph.row.bincount().max() > 6 * 16**2 < graph.col.bincount().max()
        for _ in range(2):
            check(FORMS[form], graph, FORMS[form].operands(graph, heads, 8))


def test_more_batches_than_a_grid_has(cuda):
    graph = Graph(torch.tensor([0, 0, 1]), torch.tensor([0, 1, 1]), (2, 2), cuda)
    given = DOT.operands(graph, 1, 4, batch=(70_000,))
    grad = torch.randn_like(given["q"])
    last = step(DOT, graph, {name: t[-1] for name, t in given.items()}, grad[-1])
    assert_same_bits([t[-1] for t in step(DOT, graph, given, grad)], last)


@pytest.mark.parametrize("make", [uneven, band])
def test_a_pattern_is_planned_once(cuda, make):
    graph = make(cuda)
    given = DOT.operands(graph, 8, 32, dtype=torch.bfloat16)
    run(DOT, graph, given, OUT)
    torch.cuda.synchronize()
    kernels = kernels_of(lambda: run(DOT, graph, given, OUT))
    assert "plan_kernel" not in kernels and "Memset" not in kernels
    by_strips = make is band and has_strips(cuda)
    assert ("strip_columns_kernel" in kernels) == by_strips
    assert ("attention_column_grad_kernel" in kernels) != by_strips


@pytest.mark.parametrize("how", ["moved", "pickled", "copied", "transposed"])
def test_a_copy_of_a_pattern_is_planned_once_too(cuda, how):
    graph = uneven(cuda)
    graph.pattern = {
        "moved": lambda pattern: pattern.cpu().to(cuda),
        "pickled": lambda pattern: pickle.loads(pickle.dumps(pattern)),
        "copied": copy.copy,
        "transposed": lambda pattern: pattern.t().t(),
    }[how](graph.pattern)
    given = DOT.operands(graph, 8, 32)
    run(DOT, graph, given, OUT)
    assert "plan_kernel" not in kernels_of(lambda: run(DOT, graph, given, OUT))


def test_a_pattern_that_a_cuda_graph_builds_follows_its_replays(cuda):
    first, second = uneven(cuda), uneven(cuda)
    second = Graph(second.shape[0] - 1 - second.row.cpu(), second.col.cpu(), second.shape, cuda)
    given = DOT.operands(first, 4, 32)
    grad = torch.randn_like(given["q"])
    expected = [step(DOT, graph, given, grad) for graph in (first, second)]
    row, col, built = first.row.clone(), first.col.clone(), copy.copy(first)
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        built.pattern = tg.Pattern.from_coo(row, col, first.shape, check=False)
    for graph, results in zip((first, second), expected, strict=True):
        row.copy_(graph.row), col.copy_(graph.col)
        recorded.replay()
        torch.testing.assert_close(step(DOT, built, given, grad), results)


# Autograd's own thread may hold tensors for a moment after it has answered.
@torch.autograd.set_multithreading_enabled(False)
def test_the_memory_of_a_plan_goes_with_its_pattern(cuda):
    given = DOT.operands(band(cuda), 2, 32, dtype=torch.bfloat16)
    gc.collect()
    before = torch.cuda.memory_allocated()
    graph = band(cuda)
    run(DOT, graph, given, OUT)
    del graph
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("how", ["eager", "side_stream", "replays"])
@pytest.mark.parametrize("dense_first", [False, True])
def test_a_pattern_that_is_overwritten_gets_a_new_plan(cuda, how, dense_first):
    dense = band(cuda)
    scattered = Graph(*(torch.randint(n, (dense.nnz,)) for n in dense.shape), dense.shape, cuda)
    graph, other = (dense, scattered) if dense_first else (scattered, dense)
    given = DOT.operands(graph, 4, 32, dtype=torch.bfloat16)
    grad = torch.randn_like(given["q"])
    expected = step(DOT, other, given, grad)
    first = step(DOT, graph, given, grad)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert_same_bits(step(DOT, graph, given, grad), first)
    if how == "replays":
        with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
            results = step(DOT, graph, given, grad)
    with torch.cuda.stream(stream if how == "side_stream" else None):
        for array, new in zip(graph.pattern.tensors, other.pattern.tensors, strict=True):
            array.data.copy_(new)
        if how == "replays":
            recorded.replay()
        else:
            results = step(DOT, graph, given, grad)
        assert_same_bits(results, expected)


@pytest.mark.parametrize(("width", "value_width"), [(8, 8), (24, 32), (32, 32), (40, 8), (64, 64)])
def test_strips_against_float64(cuda, width, value_width):
    graph = band(cuda)
    given = DOT.operands(graph, 3, width, value_width, torch.bfloat16)
    kernels = kernels_of(lambda: check(DOT, graph, given, OUT))
    assert ("strip_rows_kernel" in kernels) == has_strips(cuda)
    check(DOT, graph, given, OUT, scale=0.7)


def test_strips_whose_partners_lie_far_apart(cuda):
    near = band(cuda, reach=24)
    col = near.col + near.col % 4 * 5000
    graph = Graph(near.row.cpu(), col.cpu(), (near.shape[0], 21_000), cuda)
    given = DOT.operands(graph, 2, 32, dtype=torch.bfloat16)
    check(DOT, graph, given, OUT)
    kernels = kernels_of(lambda: DOT.on(graph)(given))
    assert ("strip_rows_kernel" in kernels) == has_strips(cuda)
    assert ("attention_kernel" in kernels) != has_strips(cuda)


def test_a_repeated_pair_is_no_case_for_strips(cuda):
    dense = band(cuda)
    row, col = (torch.cat([t, t[:1]]).cpu() for t in (dense.row, dense.col))
    graph = Graph(row, col, dense.shape, cuda)
    given = DOT.operands(graph, 2, 32, dtype=torch.bfloat16)
    check(DOT, graph, given, OUT)
    assert "strip" not in kernels_of(lambda: run(DOT, graph, given, OUT))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "grad"])
def test_strips_keep_nan_from_the_lines_that_lack_it(cuda, name, poison):
    graph = band(cuda)
    given = DOT.operands(graph, 2, 32, dtype=torch.bfloat16)
    grad = torch.randn_like(given["q"])
    clean = step(DOT, graph, given, grad)
    (given | {"grad": grad})[name][500, 1, 7] = poison
    # Float32 takes the kernels that gather.
    gathered = step(DOT, graph, {n: t.float() for n, t in given.items()}, grad.float())
    reached = graph.row[graph.col == 500] if name in "kv" else graph.row.new_tensor([500])
    columns = graph.col[torch.isin(graph.row, reached)]
    results = step(DOT, graph, given, grad)
    assert not all(result.isfinite().all() for result in results)
    for lines, result, before, other in zip(
        [reached, reached, columns, columns], results, clean, gathered, strict=True
    ):
        assert torch.equal(result.isfinite(), other.isfinite())
        assert torch.equal(result.index_fill(0, lines, 0), before.index_fill(0, lines, 0))
