"""Every option and form of `forward` gives PyG's results and gradients, on the fused path."""

from importlib import import_module

import pytest
import torch
from layer_twins import (
    CHANNELS,
    EDGE_DIM,
    EDGES,
    GATS,
    HEADS,
    INPUTS,
    LAYERS,
    NODES,
    assert_fused_like_pyg,
    assert_like_pyg,
    assert_same,
    draw,
    edges,
    step,
    twins,
    with_copy,
)
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gradops as tg

pytestmark = pytest.mark.usefixtures("regime")

FOLDING = "torch_gradops.conversion.pyg.folding"
COMMON = [{}, {"concat": False}, {"bias": False}, {"heads": 1}, {"flow": "target_to_source"}]
OF_GATS = [{"add_self_loops": False}, {"residual": True}, {"negative_slope": -0.3}]
OPTIONS = [
    *((name, options) for name in LAYERS for options in COMMON),
    *((name, options) for name in GATS for options in OF_GATS),
    ("GATConv", {"residual": True, "concat": False, "inputs": (INPUTS, INPUTS)}),
    ("GATConv", {"add_self_loops": False, "flow": "target_to_source"}),
    ("GATv2Conv", {"share_weights": True}),
    ("TransformerConv", {"beta": True}),
    ("TransformerConv", {"beta": True, "concat": False}),
    ("TransformerConv", {"root_weight": False}),
]


@pytest.mark.parametrize("edge_dim", [None, EDGE_DIM])
@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_options(device, name, options, edge_dim):
    pair = twins(name, device, edge_dim=edge_dim, **options)
    inputs = draw(device, NODES, INPUTS), edges(device), edge_dim and draw(device, EDGES, edge_dim)
    for wanted in (None, True, False):
        assert_fused_like_pyg(pair, *inputs, return_attention_weights=wanted)


@pytest.mark.parametrize("name", LAYERS)
def test_wide_inputs_and_constant_edge_features(device, name):
    pair = twins(name, device, 40, edge_dim=EDGE_DIM)
    features = draw(device, EDGES, EDGE_DIM).detach()
    assert_fused_like_pyg(pair, draw(device, NODES, 40), edges(device), features)


@pytest.mark.parametrize(("sources", "targets"), [(9, 5), (5, 9)])
@pytest.mark.parametrize("inputs", [INPUTS, (INPUTS, 7)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_bipartite(device, name, inputs, sources, targets):
    options = {"fill_value": 0.3, "residual": True} if name in GATS else {}
    pair = twins(name, device, inputs, edge_dim=EDGE_DIM, **options)
    x = draw(device, sources, INPUTS), draw(device, targets, 7 if inputs != INPUTS else INPUTS)
    graph = edges(device, sources, targets), draw(device, EDGES, EDGE_DIM)
    assert_fused_like_pyg(pair, x, *graph, return_attention_weights=True)
    if name == "GATConv":
        assert_fused_like_pyg(pair, x, *graph, size=(sources, targets))
        assert_fused_like_pyg(pair, (x[0], None), *graph, size=(sources, targets))


def test_gat_without_targets_or_size_has_a_row_for_each_source(device):
    x = draw(device, NODES, INPUTS), None
    assert_fused_like_pyg(twins("GATConv", device), x, edges(device))


@pytest.mark.parametrize("targets", [5, NODES])
@pytest.mark.parametrize("name", LAYERS)
def test_bipartite_against_the_usual_flow(device, name, targets):
    x = draw(device, NODES, INPUTS), draw(device, targets, INPUTS)
    pair = twins(name, device, flow="target_to_source")
    assert_like_pyg(pair, x, edges(device, NODES, targets).flip(0))


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("fill", ["mean", "add", "sum", "min", "max", "mul", 2, -0.5, None, ()])
@pytest.mark.parametrize("name", GATS)
@pytest.mark.filterwarnings("ignore:The usage of `scatter")
def test_fill_value(device, name, fill, flow):
    for shape in ((EDGES, EDGE_DIM), (EDGES,)):
        pair = twins(name, device, edge_dim=EDGE_DIM if shape[1:] else 1, flow=flow)
        value = draw(device, *shape[1:]) if fill == () else fill
        pair[0].fill_value = pair[1].fill_value = value
        inputs = draw(device, NODES, INPUTS), edges(device), draw(device, *shape)
        # A product of learned features is left to PyG, which has its second derivative.
        (assert_like_pyg if fill == "mul" else assert_fused_like_pyg)(pair, *inputs, leaves=[value])
        assert_fused_like_pyg(pair, *inputs[:2], inputs[2].detach(), leaves=[value])


@pytest.mark.parametrize("fill", ["mean", "sum", "max", "mul"])
def test_a_fill_value_gives_the_same_bits_on_every_run(device, fill):
    layer = twins("GATConv", device, edge_dim=EDGE_DIM, fill_value=fill)[1].float()
    x, features = torch.randn(NODES, INPUTS), 1 + torch.randn(20000, EDGE_DIM) / 100
    inputs = x.to(device), torch.randint(NODES, (2, 20000)).to(device), features.to(device)
    inputs[2].requires_grad_(fill != "mul")
    torch.testing.assert_close(step(layer, *inputs), step(layer, *inputs), rtol=0, atol=0)


@pytest.mark.parametrize("name", GATS)
def test_the_features_of_a_replaced_self_loop_reach_nothing(device, name):
    index, features = edges(device), draw(device, EDGES, EDGE_DIM)
    features.data[index[0] == index[1]] = torch.inf
    pair = twins(name, device, edge_dim=EDGE_DIM)
    assert_fused_like_pyg(pair, draw(device, NODES, INPUTS), index, features)


def test_edge_features_without_edge_dim(device):
    inputs = draw(device, NODES, INPUTS), edges(device)
    assert_fused_like_pyg(twins("GATConv", device), *inputs, draw(device, EDGES, 2))
    with pytest.raises(AssertionError):
        twins("GATv2Conv", device)[1](*inputs, draw(device, EDGES, 2))
    pair = twins("TransformerConv", device)
    for shape in ((HEADS, CHANNELS), (1, CHANNELS), (1, 1)):
        assert_fused_like_pyg(pair, *inputs, draw(device, EDGES, *shape))
    assert_like_pyg(pair, *inputs, draw(device, CHANNELS))


@pytest.mark.parametrize("nodes", [0, NODES])
@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in LAYERS), *((name, {"add_self_loops": False}) for name in GATS)],
    ids=str,
)
def test_no_edges(device, name, options, nodes):
    inputs = draw(device, nodes, INPUTS), edges(device)[:, :0]
    assert_fused_like_pyg(twins(name, device, **options), *inputs, return_attention_weights=True)
    pair = twins(name, device, edge_dim=EDGE_DIM, **options)
    assert_like_pyg(pair, *inputs, draw(device, 0, EDGE_DIM))


@pytest.mark.parametrize("name", LAYERS)
def test_kinds_of_edge_index(device, pyg, name):
    pair = twins(name, device, edge_dim=EDGE_DIM)
    x, index, features = draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)
    wrapped = pyg.EdgeIndex(index, sparse_size=(NODES, NODES))
    for given in (wrapped, wrapped.sort_by("col")[0], pyg.EdgeIndex(index), index.T.contiguous().T):
        assert_fused_like_pyg(pair, x, given, features, return_attention_weights=True)
    assert_same(step(pair[1], x, index.int(), features), step(pair[0], x, index, features))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_sparse_adjacency(device, name, layout):
    index = edges(device, NODES, 6).flip(0)
    x = draw(device, NODES, INPUTS), draw(device, 6, INPUTS)

    def adjacency(values):
        matrix = torch.sparse_coo_tensor(index, values, (6, NODES, *values.shape[1:])).coalesce()
        if layout is torch.sparse_coo:
            return matrix
        crow = torch._convert_indices_from_coo_to_csr(matrix.indices()[0], 6)
        return torch.sparse_csr_tensor(crow, matrix.indices()[1], matrix.values(), matrix.shape)

    for options in ({}, {"add_self_loops": False}) if name in GATS else ({},):
        plain = adjacency(torch.ones(EDGES, device=device))
        pair = twins(name, device, **options)
        assert_fused_like_pyg(pair, x, plain, return_attention_weights=True)
        with_features = adjacency(draw(device, EDGES, EDGE_DIM).detach())
        assert_fused_like_pyg(twins(name, device, edge_dim=EDGE_DIM, **options), x, with_features)


@pytest.mark.parametrize("name", LAYERS)
def test_sparse_node_features(device, name):
    x = draw(device, NODES, INPUTS).detach().relu().to_sparse()
    assert_fused_like_pyg(twins(name, device, bias=False), x, edges(device))


@pytest.mark.parametrize("name", LAYERS)
def test_a_pattern_is_used_as_it_is(device, name):
    stock, ours = twins(name, device, edge_dim=EDGE_DIM)
    stock.add_self_loops = False
    x, index, features = draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)
    pattern = tg.Pattern.from_edge_index(index, NODES)
    assert_same(step(ours, x, pattern, features), step(stock, x, index, features))
    _, (returned, weights) = ours(x, pattern, features, return_attention_weights=True)
    assert returned is pattern
    assert_same(weights, stock(x, index, features, return_attention_weights=True)[1][1])


@pytest.mark.parametrize("inputs", [-1, (-1, -1)], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_lazy_sizes_draw_the_same_weights(device, pyg, name, inputs):
    options = {"residual": True} if name in GATS else {"beta": True}
    stock = getattr(pyg.nn, name)(inputs, CHANNELS, HEADS, edge_dim=-1, **options)
    pair = [layer.to(device, torch.float64) for layer in with_copy(stock)]
    graph = draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)
    outcomes = []
    for layer in pair:
        torch.manual_seed(3)
        outcomes.append(step(layer, *graph))
    assert_same(*outcomes)
    assert_fused_like_pyg(pair, *graph)


@pytest.mark.parametrize("name", GATS)
def test_a_gat_returns_the_dropped_weights_that_it_used(device, name, monkeypatch):
    stock, ours = twins(name, device, dropout=0.5, edge_dim=EDGE_DIM)
    inputs = draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)
    actual = step(ours, *inputs, return_attention_weights=True)
    kept = actual[0][2] != 0
    assert 0.25 < kept.float().mean() < 0.75
    monkeypatch.setattr("torch.nn.functional.dropout", lambda weights, **_: weights * kept * 2)
    assert_same(actual, step(stock, *inputs, return_attention_weights=True))


def test_the_transformer_drops_values_and_edge_features_by_one_mask(device, monkeypatch):
    stock, ours = twins("TransformerConv", device, dropout=0.5, edge_dim=1, root_weight=False)
    # With one edge for each target, the result shows the mask.
    index = torch.stack([torch.randperm(40), torch.arange(40)]).to(device)
    inputs = draw(device, 40, INPUTS), index, draw(device, 40, 1)
    actual = step(ours, *inputs, return_attention_weights=True)
    kept = actual[0][0].view(40, HEADS, CHANNELS)[..., 0] != 0
    assert 0.25 < kept.float().mean() < 0.75
    monkeypatch.setattr("torch.nn.functional.dropout", lambda weights, **_: weights * kept * 2)
    assert_same(actual, step(stock, *inputs, return_attention_weights=True))


@pytest.mark.parametrize("name", LAYERS)
def test_dropout_is_unbiased_and_only_for_training(device, name):
    stock, ours = twins(name, device, dropout=0.3, edge_dim=EDGE_DIM)
    x, index, features = draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)
    copies = 2000
    shifts = NODES * torch.arange(copies, device=device).repeat_interleave(EDGES)
    many = x.repeat(copies, 1), index.repeat(1, copies) + shifts, features.repeat(copies, 1)
    samples = ours(*many).view(copies, NODES, -1)
    error = samples.mean(0) - stock.eval()(x, index, features)
    assert samples.std(0).mean() > 0.05
    assert (error.abs() <= 5 * samples.std(0) / copies**0.5 + 1e-9).all()
    assert_fused_like_pyg((stock, ours.eval()), x, index, features)


@pytest.mark.parametrize("name", LAYERS)
def test_second_derivatives(device, name):
    x, index, features = draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)
    upstream = draw(device, NODES, HEADS * CHANNELS).detach()

    def penalty_gradients(layer):
        loss = (layer(x, index, features).tanh() * upstream).sum()
        first = torch.autograd.grad(loss, [x, features], create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), [x, *layer.parameters()])

    assert_same(*map(penalty_gradients, twins(name, device, edge_dim=EDGE_DIM)))


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        results = op(*arguments, **(options or {}))
        for result in results if isinstance(results, (tuple, list)) else [results]:
            if isinstance(result, torch.Tensor):
                stored = result.untyped_storage().nbytes() // result.element_size()
                self.elements = max(self.elements, stored)
        return results


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("name", ["GATConv", "TransformerConv"])
def test_a_large_graph_has_no_vector_for_each_edge_and_head(device, name, dropout, monkeypatch):
    for limit in ("FEW_ELEMENTS_ON_CPU", "FEW_ELEMENTS_ON_GPU"):
        monkeypatch.setattr(f"{FOLDING}.{limit}", 1000)
    # The fixture has replaced this.
    monkeypatch.setattr(
        "torch_gradops.conversion.pyg.transformer.folding_pays", import_module(FOLDING).folding_pays
    )
    layer = twins(name, device, edge_dim=EDGE_DIM, heads=8, dropout=dropout)[1]
    index = torch.randint(NODES, (2, 1000)).to(device)
    with LargestResult() as largest:
        step(layer, draw(device, NODES, INPUTS), index, draw(device, 1000, EDGE_DIM))
    assert 1000 * EDGE_DIM <= largest.elements < 1000 * 8 * 2
