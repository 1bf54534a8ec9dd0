"""A `Pattern`'s arrays are those of a stable sort, however it was built."""

import pytest
import torch
from attention_oracles import DOT, gradients, mixed
from errors import raises
from helpers import stepped
from patterns import index_dtypes

import torch_gradops as tg
from torch_gradops import Pattern

checks = pytest.mark.parametrize("check", [True, False])
# Entries, rows and columns, on both sides of each limit at which CUDA changes its method.
SIZES = [
    (0, 0, 0),
    (0, 3, 70_000),
    (1, 1, 1),
    (100, 1, 2),
    (1500, 800, 1024),
    (3072, 16, 1 << 15),
    (3073, 257, 5),
    (13_312, 1 << 15, 4096),
    (13_313, 100, 156),
    (40, (1 << 15) + 1, 3),
    (3000, 5, 70_000),
    (200_000, 78_000, 65_536),
    ((1 << 20) + 1, 1000, 70_000),
]
sizes = pytest.mark.parametrize("size", SIZES, ids=str)


def drawn(size, device):
    """The last line has entries, so every bit of a key matters."""
    entries, *shape = size
    row, col = (torch.randint(max(n, 1), (entries,), device=device) for n in shape)
    row[:1], col[:1] = shape[0] - 1, shape[1] - 1
    return row, col, tuple(shape)


def offsets_of(lines, count):
    return torch.nn.functional.pad(lines.bincount(minlength=count).cumsum(0), (1, 0))


def assert_sorted(pattern, row, col, shape, drops_identity=(False, False)):
    expected = []
    for side, (lines, partners) in enumerate([(row, col), (col, row)]):
        keys, order = lines.sort(stable=True)
        dropped = drops_identity[side] and torch.equal(keys, lines)
        expected += [
            offsets_of(lines, shape[side]),
            partners[order],
            order[:0] if dropped else order,
        ]
    torch.testing.assert_close(pattern.tensors, [t.int() for t in expected], rtol=0, atol=0)
    torch.testing.assert_close(pattern.indices(), (row, col), rtol=0, atol=0)


@checks
@sizes
def test_coordinates(device, size, check):
    row, col, shape = drawn(size, device)
    for lines in (row, row.sort().values):
        pattern = Pattern.from_coo(stepped(lines.int()), col, shape, check=check)
        assert_sorted(pattern, lines, col, shape, (check, check))
    pattern = Pattern.from_edge_index(torch.stack([row, col], 1).T, shape, check=check)
    assert_sorted(pattern.t(), row, col, shape, (check, check))


@checks
@sizes
def test_offsets(device, size, check):
    row, col, shape = drawn(size, device)
    row = row.sort().values
    pattern = Pattern.from_csr(stepped(offsets_of(row, shape[0])), col.int(), shape, check=check)
    assert_sorted(pattern, row, col, shape, (True, check))


@pytest.mark.parametrize("flip", [False, True])
@sizes
def test_self_loops(device, size, flip):
    row, col, (rows, cols) = drawn(size, device)
    loops = min(rows, cols)
    row[1::3] = col[1::3] = row[1::3] % max(loops, 1)
    edge_index = torch.stack([row, col] if flip else [col, row])
    pattern = Pattern._with_self_loops(edge_index, cols, rows, loops, flip)
    added = torch.arange(loops, device=device)
    moved = [
        torch.cat([x.masked_fill(row == col, n), added]) for x, n in ((row, rows), (col, cols))
    ]
    assert_sorted(pattern, *moved, (rows + 1, cols + 1))


@index_dtypes
@pytest.mark.parametrize("entries", [5, 5000, 50_000])
@pytest.mark.parametrize("value", [-1, 7, 2**31 - 1])
def test_every_method_finds_a_bad_index(device, entries, value, index_dtype):
    # Without the check, a GPU would assert.
    for check in (True, False) if device.type == "cpu" else (True,):
        good = torch.zeros(entries, dtype=index_dtype, device=device)
        bad, found = good.clone(), f"has {value} at position {entries - 2}"
        bad[-2] = value
        for name, pair in {"row": (bad, good), "col": (good, bad)}.items():
            with raises("from_coo", name, r"\[0, 7\)", found, error=ValueError):
                Pattern.from_coo(*pair, (7, 7), check=check)
        with raises("from_csr", "col", found, error=ValueError):
            Pattern.from_csr(good.new_tensor([0, entries]), bad, (1, 7), check=check)
        with raises("from_csr", "crow", f"has {value} at position 2", error=ValueError):
            Pattern.from_csr(good.new_tensor([0, 1, value]), good, (2, 7), check=check)
        # The spare line excuses no index.
        with raises("from_edge_index", "edge_index", r"\[0, 7\)", found, error=ValueError):
            Pattern._with_self_loops(torch.stack([bad, good]), 7, 7, 7, check=check)


@pytest.mark.parametrize("threads", [2, 7])
def test_any_number_of_threads(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        row, col, shape = drawn((20_000, 2, 1001), "cpu")
        assert_sorted(Pattern.from_coo(row, col, shape), row, col, shape)
        row = row.sort().values
        pattern = Pattern.from_csr(offsets_of(row, 2), col, shape)
        assert_sorted(pattern, row, col, shape, (True, False))
    finally:
        torch.set_num_threads(before)


def test_entries_need_a_line(device):
    index = torch.zeros(3, dtype=torch.int64, device=device)
    with raises("from_csr", "crow", "position 0", error=ValueError):
        Pattern.from_csr(index[:1], index, (0, 1))
    with raises("from_edge_index", "loops", error=ValueError):
        Pattern._with_self_loops(index.expand(2, 3), 2, 5, 3)


@checks
def test_the_arrays_are_ordinary_and_apart(device, check):
    with torch.inference_mode():
        arrays = Pattern.from_coo(*drawn((50, 4, 5), device), check=check).tensors
    assert not any(t.is_inference() or t._is_view() for t in arrays)
    assert len({t.untyped_storage().data_ptr() for t in arrays}) == 6


def test_sizes_beyond_int32_get_int64():
    def wide(entries, *shape):
        index = torch.empty(entries, dtype=torch.int64, device="meta")
        arrays = Pattern.from_coo(index, index, shape, check=False).tensors
        return [at for at, t in enumerate(arrays) if t.dtype == torch.int64]

    assert wide(2**31 - 1, 2**31, 2**31) == []
    assert wide(2**31, 5, 5) == [0, 2, 3, 5]
    assert wide(5, 5, 2**31 + 1) == [1, 5]


def test_more_columns_than_int32_holds(cuda):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("the columns' offsets take 8 GiB")
    row, col = torch.tensor([[1, 0, 1], [2**31 + 1, 4, 2**31]], device=cuda)
    pattern = Pattern.from_coo(row, col, (2, 2**31 + 2), check=False)
    torch.testing.assert_close(pattern.indices(), (row, col), rtol=0, atol=0)
    offsets = pattern.tensors[3]
    assert (offsets[3:7].tolist(), offsets[-4:].tolist()) == ([0, 0, 1, 1], [1, 1, 2, 3])


def test_one_compilation_builds_every_size():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(fullgraph=True, dynamic=True, backend=backend)
    def build(edge_index, crow, x):
        n, (col, row) = x.shape[0], edge_index
        return (
            Pattern.from_coo(row, col, (n, n), check=False),
            Pattern.from_csr(crow, col, (n, n), check=False).t().t(),
            Pattern.from_edge_index(edge_index, n, check=False).to(x),
            Pattern._with_self_loops(edge_index, n, n, n).indices(),
        )

    for size in [(30, 7, 7), (90, 11, 11)]:
        row, col, shape = drawn(size, "cpu")
        row = row.sort().values
        given = torch.stack([col, row]), offsets_of(row, shape[0]), torch.ones(shape[0])
        *patterns, looped = build(*given)
        for pattern, from_offsets in zip(patterns, (False, True, False), strict=True):
            assert_sorted(pattern, row, col, shape, (from_offsets, False))
        expected = Pattern._with_self_loops(given[0], *shape, shape[0]).indices()
        torch.testing.assert_close(looped, expected)
    given[0][0, 4] = 11
    with raises("from_coo", "col", "has 11 at position 4", error=ValueError):
        build(*given)
    assert len(graphs) == 1
    torch.compiler.reset()


def test_a_checked_pattern_is_built_outside_the_graph():
    given = drawn((30, 4, 5), "cpu")

    def build(*given):
        return Pattern.from_coo(*given)

    with pytest.raises(RuntimeError, match="check=False"):
        torch.compile(build, fullgraph=True, backend="eager")(*given)
    torch.compiler.reset()
    assert_sorted(torch.compile(build, backend="eager")(*given), *given)
    torch.compiler.reset()


def test_built_and_differentiated_in_one_graph(device):
    graph = mixed(device)

    def attend(q, k, v, bias):
        pattern = Pattern.from_coo(graph.row, graph.col, graph.shape, check=False)
        return tg.sparse_attention(q, k, v, pattern, bias=bias)

    operands = DOT.operands(graph, 2, 4, 8)
    grad = DOT.upstream(graph, operands[2])
    expected = gradients(DOT.on(graph), operands, grad)
    for function in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(gradients(function, operands, grad), expected)
    torch.compiler.reset()


@checks
def test_built_under_a_transform(device, check):
    row, col, shape = drawn((20, 4, 5), device)

    def softmax(scores, row=row):
        return tg.edge_softmax(Pattern.from_coo(row, col, shape, check=check), scores)

    scores, grad = torch.randn(2, 3, 20, 1, dtype=torch.float64, device=device) + 1
    out, vjp = torch.func.vjp(torch.vmap(softmax), scores)
    torch.testing.assert_close([out, *vjp(grad)], list(gradients(softmax, [scores], grad)))
    with pytest.raises(NotImplementedError, match="share one Pattern"):
        torch.vmap(softmax)(scores, row.expand(3, -1))


@pytest.mark.parametrize("size", [(1500, 800, 800), (50_000, 9000, 9000)], ids=str)
def test_a_replay_builds_from_the_new_indices(cuda, size):
    row, col, shape = drawn(size, cuda)
    Pattern.from_coo(row, col, shape, check=False)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        pattern = Pattern.from_coo(row, col, shape, check=False)
    for _ in range(2):
        row.random_(shape[0]), col.random_(shape[1])
        captured.replay()
        assert_sorted(pattern, row, col, shape)
