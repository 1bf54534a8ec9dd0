"""Building, checking, moving, saving and compiling a `Pattern`."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from attention_oracles import DOT, GAT, Graph, gradients, mixed, tiny, with_lengths
from errors import raises
from helpers import ROOT, randn, run_python, stepped
from patterns import index_dtypes, layouts, random_mask, segments, stored, to_sparse

import torch_gradops as tg
from torch_gradops import Pattern

# `tiny`, as the first release saved it. Never write it again: later ones must still open it.
FORMAT_1 = ROOT / "tests" / "data" / "pattern_format1.pt"


def assert_entries(pattern, row, col, shape):
    """Reads the entries back through products that use both the row and the column grouping."""
    assert (pattern.shape, pattern.nnz, pattern.device) == (tuple(shape), len(row), row.device)
    i, j = (torch.arange(n, device=row.device).double() for n in shape)
    a = torch.stack([i, torch.ones_like(i)], 1)[:, None]
    b = torch.stack([torch.full_like(j, shape[1]), j], 1)[:, None]
    weights = torch.arange(len(row), device=row.device).double()[:, None]
    actual = gradients(partial(tg.sddmm, pattern), [a, b], weights)
    expected = gradients(lambda a, b: (a[row.long()] * b[col.long()]).sum(-1), [a, b], weights)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_is(pattern, graph):
    assert type(pattern) is Pattern
    assert_entries(pattern, graph.row, graph.col, graph.shape)


def saved(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return file


@index_dtypes
def test_from_coo(device, index_dtype):
    unsorted, by_row = mixed(device), with_lengths([2, 0, 300, 1], 70_000, device, shuffle=False)
    for graph in (unsorted, by_row, by_row.T):
        row, col = graph.row.to(index_dtype), graph.col.to(index_dtype)
        assert_is(Pattern.from_coo(row, col, graph.shape), graph)
        assert_is(Pattern.from_coo(stepped(row), col.long(), torch.Size(graph.shape)), graph)


@index_dtypes
def test_from_csr(device, index_dtype):
    for lengths, cols in [([0, 3, 0, 0, 9, 1, 0], 4), ([0, 0], 1), ([], 1)]:
        crow, row = segments(lengths, device, index_dtype)
        col, shape = torch.randint_like(row, cols), (len(lengths), cols)
        assert_entries(Pattern.from_csr(crow, col, shape), row, col, shape)


@index_dtypes
@layouts
def test_from_tensor_keeps_the_stored_order(device, layout, index_dtype):
    # A hybrid matrix whose values are their own coordinates.
    coordinates = torch.cartesian_prod(torch.arange(5.0), torch.arange(7.0)).view(5, 7, 2)
    sparse = to_sparse(coordinates.to(device), random_mask((5, 7)), layout, index_dtype)
    assert_entries(Pattern.from_tensor(sparse), *stored(sparse).T, (5, 7))


def test_from_edge_index_makes_targets_rows(device):
    graph = tiny(device)
    edge_index = torch.stack([graph.col, graph.row])
    assert_entries(Pattern.from_edge_index(edge_index, 5), graph.row, graph.col, (5, 5))
    assert_is(Pattern.from_edge_index(edge_index, (4, 3)), graph)


@index_dtypes
def test_the_indices_are_copied(device, index_dtype):
    graph = Graph([0, 0, 1, 2], [0, 1, 1, 2], (3, 3), device)
    crow = torch.tensor([0, 2, 3, 4], device=device, dtype=index_dtype)
    row, col = (t.to(index_dtype, copy=True) for t in (graph.row, graph.col))
    patterns = Pattern.from_coo(row, col, (3, 3)), Pattern.from_csr(crow, col, (3, 3))
    for t in (crow, row, col):
        t.zero_()
    for pattern in patterns:
        assert_is(pattern, graph)


def test_one_built_in_inference_mode_can_train(device):
    graph = tiny(device)
    with torch.inference_mode():
        pattern = Pattern.from_coo(graph.row.clone(), graph.col.clone(), graph.shape)
    assert_is(pattern, graph)


@pytest.mark.parametrize("value", [-1, 5, 2**32 + 1])
def test_a_bad_index_is_named_with_its_position(device, value):
    good, bad = (torch.tensor([0, 1, v, 2, v], device=device) for v in (2, value))
    crow = torch.tensor([0, 1, 1, 2, 4, 5], device=device)
    coo = torch.sparse_coo_tensor(torch.stack([good, good]), randn((5,), device), (5, 5))
    coo._indices()[1] = bad
    for name, argument, arguments in [
        ("from_coo", "row", (bad, good, (5, 9))),
        ("from_coo", "col", (good, bad, (9, 5))),
        ("from_csr", "col", (crow, bad, (5, 5))),
        ("from_edge_index", r"edge_index\[0", (torch.stack([bad, good]), 5)),
        ("from_edge_index", r"edge_index\[1", (torch.stack([good, bad]), (9, 5))),
        ("from_tensor", "column", (coo,)),
    ]:
        with raises(name, argument, r"\[0, 5\)", f"has {value} at position 2", error=ValueError):
            getattr(Pattern, name)(*arguments)


@pytest.mark.parametrize(
    ("crow", "at"),
    [
        ([1, 1, 2, 4], 0),
        ([0, 3, 2, 4], 2),
        ([0, -1, 2, 4], 1),
        ([0, 9, 9, 4], 1),
        ([0, 1, 2, 3], 3),
    ],
    ids=str,
)
def test_bad_offsets_are_named_with_their_position(device, crow, at):
    col = torch.zeros(4, dtype=torch.int64, device=device)
    with raises("from_csr", "crow", f"has {crow[at]} at position {at}", error=ValueError):
        Pattern.from_csr(col.new_tensor(crow), col, (3, 2))


def test_other_bad_arguments(device):
    index, dense = torch.tensor([0, 1, 2], device=device), torch.ones(2, 3, 3, device=device)
    for name, arguments, argument, *details in [
        ("from_coo", (index.float(), index, (3, 3)), "row", "float32", "int64"),
        ("from_coo", (index, [0, 1, 2], (3, 3)), "col", "list"),
        ("from_coo", (index, index[None], (3, 3)), "col", r"\[1, 3\]", "1-D"),
        ("from_coo", (index, index[:2], (3, 3)), "col", "length 2", "3"),
        ("from_coo", (index, index, (3, 3, 3)), "shape", r"\(3, 3, 3\)"),
        ("from_coo", (index, index, (3, 3.5)), "shape", "3.5"),
        ("from_coo", (index, index, (3, -1)), "shape", "-1"),
        ("from_coo", (index, index, (0, 3)), "row", "position 0"),
        ("from_csr", (index, index[:2], (3, 3)), "crow", "length 3", "4"),
        ("from_edge_index", (index.expand(3, 3), 3), "edge_index", r"\[3, 3\]"),
        ("from_tensor", (dense[0],), "sparse", "strided"),
        ("from_tensor", (dense.to_sparse(),), "sparse", r"\[2, 3, 3\]"),
    ]:
        with raises(name, argument, *details):
            getattr(Pattern, name)(*arguments)
    with pytest.raises(TypeError, match="from_coo"):
        Pattern(index, index, (3, 3))


def test_indices_on_two_devices(cuda):
    index = torch.tensor([0, 1, 2])
    with raises("from_coo", "col", "cpu", "cuda"):
        Pattern.from_coo(index, index.to(cuda), (3, 3))


def test_to(device):
    graph = mixed(device)
    on_cpu = graph.pattern.to("cpu")
    assert_entries(on_cpu, graph.row.cpu(), graph.col.cpu(), graph.shape)
    assert_is(on_cpu.to(device), graph)
    assert graph.pattern.device == device
    assert repr(on_cpu) == f"Pattern(shape=(14, 11), nnz={graph.nnz}, device='cpu')"


def test_copies_and_round_trips(device):
    for graph in (mixed(device), Graph([0, 1], [0, 1], (2, 2), device)):
        assert_is(copy.copy(graph.pattern), graph)
        assert_is(copy.deepcopy(graph.pattern), graph)
        assert_is(pickle.loads(pickle.dumps(graph.pattern)), graph)
        assert_is(torch.load(saved({"graph": graph.pattern}))["graph"], graph)


def test_map_location(device):
    graph = mixed(device)
    on_cpu = torch.load(saved(graph.pattern), map_location="cpu")
    assert_entries(on_cpu, graph.row.cpu(), graph.col.cpu(), graph.shape)
    assert_is(torch.load(saved(on_cpu), map_location=device), graph)
    assert torch.load(saved(on_cpu), map_location="meta").device.type == "meta"


def test_format_1_still_opens(device):
    assert_is(torch.load(FORMAT_1).to(device), tiny(device))


def test_importing_the_package_is_enough_to_load_one():
    result = run_python("-c", f"import torch, torch_gradops; print(torch.load({str(FORMAT_1)!r}))")
    assert "Pattern(shape=(3, 4), nnz=6" in result.stdout, result.stderr


def test_an_unknown_format_is_refused(monkeypatch):
    pattern = tiny(torch.device("cpu")).pattern
    state = {**pattern.__getstate__(), "format": 99}
    monkeypatch.setattr(Pattern, "__getstate__", lambda self: state)
    with pytest.raises(ValueError, match="format 99.*upgrade"):
        torch.load(saved(pattern))


def every_function(pattern, q, k, v, bias):
    weights = tg.edge_softmax(pattern, tg.sddmm(pattern, q, k))
    dot = tg.sparse_attention(q, k, v, pattern, bias=bias)
    return tg.spmm(pattern, weights, v) + dot + tg.gat_attention(q[..., 0], k[..., 0], v, pattern)


class Layer(torch.nn.Module):
    def __init__(self, pattern):
        super().__init__()
        self.pattern = pattern

    def forward(self, *operands):
        return every_function(self.pattern, *operands)


@pytest.fixture
def compiled():
    yield partial(torch.compile, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()


def assert_same_gradients(actual, expected, graph):
    operands = DOT.operands(graph, 2, 4, 8)
    grad = DOT.upstream(graph, operands[2])
    torch.testing.assert_close(*(gradients(f, operands, grad) for f in (actual, expected)))


# Tracing takes seconds and is the same for every device.
def test_compile_with_a_pattern_as_an_argument(compiled):
    function, cpu = compiled(every_function), torch.device("cpu")
    # The second has the first's sizes but other entries; the third makes the sizes dynamic.
    for graph in (mixed(cpu), mixed(cpu), with_lengths([5, 0, 200], 7, cpu, shuffle=False)):
        pair = (partial(f, graph.pattern) for f in (function, every_function))
        assert_same_gradients(*pair, graph)


def test_compile_with_a_pattern_as_a_module_attribute(compiled):
    layer = Layer(None)
    function = compiled(layer)
    for _ in range(2):
        graph = mixed(torch.device("cpu"))
        layer.pattern = graph.pattern
        assert_same_gradients(function, layer, graph)


def test_compile_with_dropout_and_broadcasting(compiled):
    graph = mixed(torch.device("cpu"))
    a, b, v, bias = GAT.operands(graph, 2, 0, 4, batch=(3,))
    function, grad, results = GAT.on(graph, dropout_p=0.5), GAT.upstream(graph, v), []
    for f in (compiled(function), function):
        torch.manual_seed(1)
        results.append(gradients(f, [a, b, v[0], bias[0]], grad))
    torch.testing.assert_close(*results)
