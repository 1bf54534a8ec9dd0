"""Layers share a graph's pattern, which never goes stale or outlives the graph."""

import gc
import weakref

import pytest
import torch
from layer_twins import (
    EDGE_DIM,
    EDGES,
    INPUTS,
    LAYERS,
    NODES,
    assert_fused_like_pyg,
    assert_same,
    draw,
    edges,
    step,
    twins,
)
from memory import peak_and_kept

import torch_gradops as tg


@pytest.fixture
def built(monkeypatch):
    """Weak references to the patterns that layers build."""
    from torch_gradops.conversion.pyg.graph import Graph

    patterns, build = [], Graph.build

    def watched(graph):
        pattern = build(graph)
        patterns.append(weakref.ref(pattern))
        return pattern

    monkeypatch.setattr(Graph, "build", watched)
    return patterns


def test_layers_share_a_pattern_only_where_it_is_the_same(device, built):
    x, index = draw(device, NODES, INPUTS), edges(device)
    for name in LAYERS * 2:
        assert_fused_like_pyg(twins(name, device), x, index)
    assert len(built) == 2  # with self-loops and without
    assert_fused_like_pyg(twins("GATConv", device, flow="target_to_source"), x, index)
    assert_fused_like_pyg(twins("GATConv", device), draw(device, NODES + 1, INPUTS), index)
    assert len(built) == 4


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "way", ["in_place", "view", "rebound", "data", "dlpack", "edge_index", "its_tensor"]
)
@pytest.mark.usefixtures("regime")
def test_a_change_is_noticed(device, pyg, name, way):
    pair = twins(name, device, edge_dim=EDGE_DIM)
    x, index, features = draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)
    given = pyg.EdgeIndex(index) if way in ("edge_index", "its_tensor") else index
    before = pair[1](x, given, features)
    if way == "view":
        index[0].copy_(edges(device)[0])
    elif way == "rebound":
        index.data = edges(device)
    elif way in ("data", "dlpack"):
        (index.data if way == "data" else torch.from_dlpack(index)).copy_(edges(device))
    else:
        (given if way == "edge_index" else index).copy_(edges(device))
    assert not torch.allclose(pair[1](x, given, features), before)
    assert_fused_like_pyg(pair, x, given, features)


@pytest.mark.parametrize("way", ["from_numpy", "to_numpy", "data"])
def test_a_change_that_leaves_the_version_alone_is_noticed_on_the_cpu(way):
    pair, x, index = twins("GATConv", "cpu"), draw("cpu", NODES, INPUTS), edges("cpu")
    array = index.numpy().copy() if way == "from_numpy" else None
    index = index if array is None else torch.from_numpy(array)
    pair[1](x, index)
    alias = {"from_numpy": array, "to_numpy": index.numpy(), "data": index.data}[way]
    alias[0, 5:] = 4
    assert_fused_like_pyg(pair, x, index)


def test_inference_mode(device):
    stock, ours = twins("GATConv", device, edge_dim=EDGE_DIM)
    x, index, features = draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)
    with torch.inference_mode():
        ours(x, index, features)
        unversioned = edges(device)
        for _ in range(2):
            assert_same(ours(x, unversioned, features), stock(x, unversioned, features))
            unversioned.copy_(edges(device))
    assert_fused_like_pyg((stock, ours), x, index, features)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("form", ["int64", "int32", "edge_index", "pattern"])
@pytest.mark.usefixtures("regime")
def test_nothing_outlives_the_graph(device, pyg, built, name, form):
    from torch_gradops.conversion.pyg.cache import _entries

    layer = twins(name, device, edge_dim=EDGE_DIM)[1]
    index = edges(device).to(torch.int32 if form == "int32" else torch.int64)
    if form == "edge_index":
        index = pyg.EdgeIndex(index)
    elif form == "pattern":
        index = tg.Pattern.from_edge_index(index, NODES)
    known, alive = set(_entries), weakref.ref(index)
    gc.disable()
    try:
        step(layer, draw(device, NODES, INPUTS), index, draw(device, EDGES, EDGE_DIM))
        assert form == "pattern" or set(_entries) - known
        del index
        assert [alive(), *(pattern() for pattern in built)] == [None] * (1 + len(built))
        assert set(_entries) <= known
    finally:
        gc.enable()


def test_a_data_set_of_graphs_keeps_few_patterns(built):
    from torch_gradops.conversion.pyg.cache import MOST_ENTRIES

    layer, x = twins("GATConv", "cpu")[1], draw("cpu", NODES, INPUTS)
    graphs = [edges("cpu") for _ in range(MOST_ENTRIES + 5)]
    for index in graphs:
        layer(x, index)
    assert sum(pattern() is not None for pattern in built) == MOST_ENTRIES


@pytest.mark.parametrize("form", ["int64", "int32", "strided", "misaligned"])
def test_one_changed_edge_is_noticed_wherever_it_is(device, built, form):
    pair, count = twins("TransformerConv", device), 300_001 if device.type == "cuda" else 1001
    x, index = draw(device, NODES, INPUTS), torch.randint(NODES, (2, count), device=device)
    index = {
        "int64": index,
        "int32": index.int(),
        "strided": index.T.contiguous().T,
        "misaligned": torch.cat([index[0, :1], index.flatten()]).int()[1:].view(2, -1),
    }[form]
    for changes, place in enumerate([(0, 0), (1, count - 1), (0, count // 2)]):
        pair[1](x, index), pair[1](x, index)
        assert len(built) == changes + 1
        index.data[place] = (index[place] + 1) % NODES
    torch.testing.assert_close(pair[1](x, index), pair[0](x, index.long()))


def test_a_graph_that_a_cuda_graph_replays_into_is_noticed(cuda):
    pair, x = twins("GATConv", cuda), draw(cuda, NODES, INPUTS)
    index, source = edges(cuda), edges(cuda)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        index.copy_(source)
    for _ in range(3):
        assert_fused_like_pyg(pair, x, index)
        source.copy_(edges(cuda))
        graph.replay()


@pytest.mark.usefixtures("regime")
def test_what_is_derived_from_a_pattern_follows_its_arrays(device):
    stock, ours = twins("TransformerConv", device, edge_dim=EDGE_DIM)
    x, features = draw(device, NODES, INPUTS), draw(device, EDGES, EDGE_DIM)
    pattern = tg.Pattern.from_edge_index(edges(device), NODES)
    for _ in range(2):
        ours(x, pattern, features)
        other = tg.Pattern.from_edge_index(index := edges(device), NODES)
        for array, new in zip(pattern.tensors, other.tensors, strict=True):
            array.data.copy_(new)
        assert_same(ours(x, pattern, features), stock(x, index, features))


def kept_by_the_cache(device, calls):
    layer = twins("GATConv", device, inputs=1)[1]

    def run():
        with torch.no_grad():
            for nodes, index in calls:
                layer(torch.ones(nodes, 1, device=device, dtype=torch.float64), index)

    layer(draw(device, NODES, 1), edges(device))  # allocates the workspaces of libraries
    return peak_and_kept(run, device)[1]


def test_one_graph_with_many_node_counts_keeps_bounded_memory(device):
    index = edges(device)
    assert kept_by_the_cache(device, [(100_000 + i, index) for i in range(100)]) < 36 << 20


def test_resident_graphs_keep_less_than_their_own_size(device):
    graphs = [torch.randint(10_000, (2, 100_000), device=device) for _ in range(64)]
    kept = kept_by_the_cache(device, [(10_000, index) for index in graphs])
    assert 0 < kept < sum(index.nbytes for index in graphs) / 2


@pytest.mark.parametrize("name", LAYERS)
def test_a_cuda_graph_follows_its_edge_index(cuda, name):
    stock, ours = twins(name, cuda, edge_dim=EDGE_DIM)
    inputs = draw(cuda, NODES, INPUTS), edges(cuda), draw(cuda, EDGES, EDGE_DIM)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(stream):
            ours(*inputs)
        with torch.cuda.graph(graph, stream=stream):
            out = ours(*inputs)
        for _ in range(2):
            inputs[1].copy_(edges(cuda))
            graph.replay()
            assert_same(out, stock(*inputs))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.usefixtures("regime")
def test_a_step_on_a_new_graph_does_not_wait_for_the_device(cuda, name):
    stock, ours = twins(name, cuda, edge_dim=EDGE_DIM)
    x, index, features = draw(cuda, NODES, INPUTS), edges(cuda), draw(cuda, EDGES, EDGE_DIM)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = ours(x, index, features)
        out.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(out, stock(x, index, features))
