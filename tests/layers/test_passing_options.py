"""What PyG's common layers take."""

import inspect

import pytest
import torch
from layer_twins import EDGES, NODES, assert_like_pyg, assert_same, draw, edges, step, with_copy
from passing_twins import WIDTH, assert_fused, status_of, twins
from torch import nn

import torch_gradops as tg

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adjacency(index, values, layout):
    matrix = torch.sparse_coo_tensor(
        index.flip(0), values, (NODES, NODES, *values.shape[1:])
    ).coalesce()
    return matrix.to_sparse(layout=layout)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"improved": True}, {"add_self_loops": False}, {"normalize": False}, {"aggr": "mean"}],
    ids=str,
)
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_gcn(pyg, device, weighted, options, flow):
    pair, index = twins(pyg, device, "GCNConv", flow=flow, **options), edges(device)
    index[:, 0] = torch.tensor([4, 5])  # which of two loops on a node counts is left open on a GPU
    for _ in range(2):
        weights = draw(device, EDGES).detach().sigmoid().requires_grad_() if weighted else None
        assert_fused(pair, draw(device, NODES, WIDTH), index, weights)


@pytest.mark.parametrize(
    ("options", "loop", "layout", "second"),
    [
        ({}, None, None, 2.2071),
        ({"improved": True}, None, None, 2.2071),
        ({"improved": True}, 0, None, 2.4082),
        ({}, 5, None, 2.9082),
        ({}, 5, torch.sparse_csr, 2.9494),
    ],
)
def test_gcns_known_values(pyg, device, options, loop, layout, second):
    layer = tg.convert(pyg.nn.GCNConv(1, 1, bias=False, **options).to(device))
    nn.init.ones_(layer.lin.weight)
    index = torch.tensor([[0, 1], [1, 1]], device=device)[:, : 2 if loop else 1]
    weights = None if loop is None else torch.tensor([1.0, loop], device=device)[: index.shape[1]]
    if layout is not None:
        index = torch.sparse_coo_tensor(index.flip(0), weights, (2, 2)).to_sparse_csr()
    out = layer(torch.tensor([[1.0], [3.0]], device=device), index, None if layout else weights)
    assert out[1].item() == pytest.approx(second, abs=1e-4) and status_of(layer) == "fused"


@pytest.mark.parametrize("name", ["GCNConv", "SGConv"])
def test_cached_keeps_the_first_graph(pyg, device, name):
    pair = twins(pyg, device, name, cached=True)
    for _ in range(3):
        assert_like_pyg(pair, draw(device, NODES, WIDTH).detach(), edges(device))
    # What SGConv keeps is the result of its message passing.
    assert status_of(pair[1]) == {"GCNConv": "fused", "SGConv": "stock"}[name]


def test_what_one_layer_caches_is_its_own(pyg, device):
    x, index = draw(device, NODES, WIDTH), edges(device)
    keeping, other = twins(pyg, device, "GCNConv", cached=True), twins(pyg, device, "GCNConv")
    assert_fused(keeping, x, index)
    for layer in keeping:
        layer._cached_edge_index[0].data[0].fill_(3)
        layer._cached_edge_index[1].data.mul_(2)
    assert_fused(keeping, x, index)
    assert_fused(other, x, index)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "ChebConv"])
def test_a_graph_that_is_rewritten_unseen(pyg, device, name):
    pair = twins(pyg, device, name, WIDTH, 3, *[3] * (name == "ChebConv"))
    x, index = draw(device, NODES, WIDTH), edges(device)
    for _ in range(3):
        assert_fused(pair, x, index)
        index.data.copy_(edges(device))


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "ChebConv"])
def test_layers_build_a_graphs_pattern_once(pyg, device, name, monkeypatch):
    built, build = [], tg.Pattern.from_edge_index
    monkeypatch.setattr(
        tg.Pattern, "from_edge_index", lambda *a, **k: built.append(1) or build(*a, **k)
    )
    layers = [twins(pyg, device, name, WIDTH, 3, *[3] * (name == "ChebConv"))[1] for _ in range(3)]
    x, index = draw(device, NODES, WIDTH), edges(device)
    for layer in layers * 2:
        layer(x, index)
    assert len(built) == 1


@pytest.mark.parametrize(
    "aggr", ["mean", "max", "min", "softmax", ["mean", "max", "sum"], ["softmax", "min"]], ids=str
)
@pytest.mark.parametrize("sizes", ["pair", "size", "same"])
def test_sage(pyg, device, aggr, sizes):
    pair = twins(pyg, device, "SAGEConv", aggr=aggr)
    x, targets = draw(device, NODES, WIDTH), NODES if sizes == "same" else 5
    given = {"same": x, "size": (x, None), "pair": (x, draw(device, targets, WIDTH))}[sizes]
    assert_fused(pair, given, edges(device, NODES, targets), (NODES, targets))


@pytest.mark.parametrize("aggr", ["std", "mul", "median", "powermean", ["mean", "var"]], ids=str)
def test_other_aggregations(pyg, device, aggr):
    pair = twins(pyg, device, "SAGEConv", aggr=aggr)
    assert_like_pyg(pair, draw(device, NODES, WIDTH), edges(device))
    assert status_of(pair[1]) == "partly fused"


@pytest.mark.parametrize("targets", [NODES, 5])
@pytest.mark.parametrize("generated", [False, True])
def test_a_pair_under_a_reversed_flow(pyg, device, targets, generated):
    pair = twins(pyg, device, "GINConv", nn.Identity(), flow="target_to_source")
    x = draw(device, targets, WIDTH), draw(device, NODES, WIDTH)
    driver = pyg.nn.GINConv.propagate if generated else pyg.nn.MessagePassing.propagate
    index = edges(device, targets, targets)
    assert_same(*[driver(layer, index, x=x) for layer in pair])


def test_a_maximum_of_zero_has_its_whole_gradient(pyg, device):
    """PyG counts the zero that it starts from among the ties, and gives 0.5."""
    layer = tg.convert(pyg.nn.SimpleConv("max"))
    x = torch.tensor([[0.0], [-1.0], [-1.0]], device=device, requires_grad=True)
    layer(x, torch.tensor([[0, 1, 2], [0, 0, 0]], device=device)).sum().backward()
    assert x.grad.flatten().tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"t": 0.3},
        {"t": -2},
        {"learn_t": True},
        {"aggr": "softmax_sg"},
        {"aggr": "sum", "eps": 0.5},
        {"aggr": "max", "eps": 0.5},
        {"aggr_kwargs": {"learn": True, "channels": WIDTH}},
    ],
    ids=str,
)
@pytest.mark.parametrize("has_edges", [False, True])
def test_gen(pyg, device, options, has_edges):
    pair = twins(pyg, device, "GENConv", WIDTH, WIDTH, norm=None, **options)
    features = draw(device, EDGES, WIDTH) if has_edges else None
    assert_fused(pair, draw(device, NODES, WIDTH), edges(device), features)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GraphConv", "TAGConv"])
def test_the_values_of_an_adjacency_are_weights(pyg, device, name, layout):
    matrix = adjacency(edges(device), draw(device, EDGES).detach().sigmoid(), layout)
    assert_fused(twins(pyg, device, name), draw(device, NODES, WIDTH), matrix)


def test_layers_share_a_coo_adjacency(pyg, device):
    convs = [(pyg.nn.SAGEConv(WIDTH, 4), "x, a -> x"), (pyg.nn.GCNConv(4, 3), "x, a -> x")]
    pair = with_copy(pyg.nn.Sequential("x, a", convs).to(device, torch.float64))
    matrix = adjacency(edges(device), draw(device, EDGES).detach().abs(), torch.sparse_coo)
    assert_like_pyg(pair, draw(device, NODES, WIDTH), matrix)


@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
def test_forward_shows_its_parameters_to_any_kind_of_look(pyg, name):
    forward = tg.convert(getattr(pyg.nn, name)(2, 2)).forward
    stock = inspect.unwrap(forward.__func__)
    assert inspect.getfullargspec(forward) == inspect.getfullargspec(stock)
    assert inspect.getargs(forward.__code__) == inspect.getargs(stock.__code__)


def test_learned_values_of_an_adjacency(pyg, device):
    x, index, weights = draw(device, NODES, WIDTH), edges(device), draw(device, EDGES)
    stock, ours = twins(pyg, device, "GraphConv")
    actual = step(ours, x, adjacency(index, weights, torch.sparse_coo), leaves=[weights])
    assert status_of(ours) == "fused"
    assert_same(actual, step(stock, x, index, weights))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_edge_features_in_an_adjacency(pyg, device, layout):
    matrix = adjacency(edges(device), draw(device, EDGES, WIDTH).detach(), layout)
    pair = twins(pyg, device, "GINEConv", nn.Linear(WIDTH, 2))
    assert_fused(pair, draw(device, NODES, WIDTH), matrix)


def test_a_maximum_over_an_adjacency_gives_all_to_the_first_tie(pyg):
    layer = tg.convert(pyg.nn.SimpleConv("max"))
    x = torch.tensor([[2.0], [2.0], [1.0]], requires_grad=True)
    layer(x, torch.tensor([[1.0, 1, 1], [0, 0, 0], [0, 0, 0]]).to_sparse_csr()).sum().backward()
    assert x.grad.flatten().tolist() == [1, 0, 0] and status_of(layer) == "stock"


@pytest.mark.parametrize("order", [None, "row", "col"])
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GraphConv"])
def test_pygs_edge_index(pyg, device, name, order):
    index = pyg.EdgeIndex(edges(device), sparse_size=(NODES, NODES))
    index = index if order is None else index.sort_by(order)[0]
    weights = [draw(device, EDGES).detach()] * (name == "GraphConv")
    assert_fused(twins(pyg, device, name), draw(device, NODES, WIDTH), index, *weights)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv"])
def test_no_edges_and_no_nodes(pyg, device, name):
    for nodes in (NODES, 0):
        assert_fused(twins(pyg, device, name), draw(device, nodes, WIDTH), edges(device)[:, :0])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, index: (x, torch.stack([index[0] - NODES, index[1]])),
        lambda x, index: (x, torch.stack([index[0] + NODES, index[1]])),
        lambda x, index: (x, torch.stack([index[0], index[1] + NODES])),
        lambda x, index: (x, index.T),
        lambda x, index: (x, index.double()),
        lambda x, index: (x, index.tolist()),
        lambda x, index: (x, index, (NODES + 1, NODES)),
    ],
)
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv"])
def test_bad_input_gets_pygs_error(pyg, name, spoil):
    given, errors = spoil(draw("cpu", NODES, WIDTH), edges("cpu")), []
    for layer in twins(pyg, "cpu", name):
        with pytest.raises(Exception) as raised:  # noqa: B017, PT011
            layer(*given)
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]
