"""What PyG's common layers take, and what programs do around them."""

import copy
import inspect
import io
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import run_python
from layer_twins import EDGES, NODES, assert_like_pyg, assert_same, draw, edges, step, with_copy
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_gradops as tg

WIDTH = 4
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def twins(pyg, device, name, *given, **options):
    given = given or (WIDTH, 3)
    return with_copy(getattr(pyg.nn, name)(*given, **options).to(device, torch.float64))


def status_of(layer):
    return tg.report(layer)[0].status


def assert_fused(pair, *arguments, **options):
    assert_like_pyg(pair, *arguments, **options)
    assert status_of(pair[1]) == "fused", tg.report(pair[1])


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


def sage(pyg, device):
    return pyg.nn.GraphSAGE(WIDTH, 5, 2, 3).to(device, torch.float64)


def test_to_hetero(pyg, device):
    relations = [("a", "to", "b"), ("b", "to", "a"), ("b", "among", "b")]
    x = {"a": draw(device, NODES, WIDTH), "b": draw(device, 6, WIDTH)}
    graphs = {r: edges(device, len(x[r[0]]), len(x[r[2]])) for r in relations}
    try:
        stock = pyg.nn.to_hetero(tg.convert(sage(pyg, device)), (list(x), relations))
    except (AttributeError, TypeError) as error:
        pytest.skip(f"this PyG's to_hetero fails: {error}")
    ours = copy.deepcopy(stock)
    assert_like_pyg((tg.revert(stock), ours), x, graphs)
    assert [row.status for row in tg.report(ours)] == ["fused"] * 6


def test_hgt_leaves_out_a_type_that_is_never_a_target(pyg, device):
    relations = [("a", "to", "b"), ("b", "among", "b")]
    pair = twins(pyg, device, "HGTConv", WIDTH, 6, (["a", "b"], relations), heads=2)
    x = {"a": draw(device, NODES, WIDTH), "b": draw(device, 6, WIDTH)}
    graphs = {r: edges(device, len(x[r[0]]), 6) for r in relations}
    assert_fused(pair, x, graphs)
    assert list(pair[1](x, graphs)) == ["b"]


def test_an_explainer_sees_the_same_model(pyg, device):
    x, index, masks = draw(device, NODES, WIDTH).detach().float(), edges(device), []
    stock, ours = with_copy(pyg.nn.GCN(WIDTH, 5, 2, 3).to(device))
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    for model in (stock, ours):
        torch.manual_seed(0)
        algorithm = pyg.explain.GNNExplainer(epochs=3)
        explainer = pyg.explain.Explainer(
            model, algorithm, "model", config, edge_mask_type="object"
        )
        masks.append(explainer(x, index, index=3).edge_mask)
    torch.testing.assert_close(*masks)
    ours(x, index)
    assert {row.status for row in tg.report(ours)} == {"fused"}
    tg.convert(stock)(x, index)
    assert {row.status for row in tg.report(stock)} == {"fused"}


@pytest.mark.parametrize("step_name", ["propagate", "message", "aggregate"])
def test_hooks_take_effect(pyg, device, step_name):
    pair = twins(pyg, device, "GCNConv")
    for layer in pair:
        getattr(layer, f"register_{step_name}_forward_hook")(lambda _, __, out: out.sin())
    assert_like_pyg(pair, draw(device, NODES, WIDTH), edges(device))
    assert "hook" in tg.report(pair[1])[0].reason


def test_a_hook_on_the_aggregation_takes_effect(pyg, device):
    pair = twins(pyg, device, "SAGEConv")
    for layer in pair:
        layer.aggr_module.register_forward_hook(lambda _, __, out: out.sin())
    assert_like_pyg(pair, draw(device, NODES, WIDTH), edges(device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(pyg, device, reentrant):
    x, index, grads = draw(device, NODES, WIDTH), edges(device), []
    for layer in twins(pyg, device, "SAGEConv", aggr=["max", "std"]):
        out = checkpoint(layer, x, index, use_reentrant=reentrant)
        layer.register_message_forward_hook(lambda *_: None)
        x.grad = None
        out.sin().sum().backward()
        grads.append(x.grad)
    assert_same(*grads)


def test_a_checkpoint_inside_a_layer(pyg, device):
    class Layer(pyg.nn.MessagePassing):
        def forward(self, x, index):
            return checkpoint(lambda t: self.propagate(index, x=t), x, use_reentrant=False)

        def message(self, x_j, index, size_i):
            return (
                checkpoint(pyg.utils.softmax, x_j, index, None, size_i, use_reentrant=False) * x_j
            )

    assert_like_pyg(with_copy(Layer()), draw(device, NODES, WIDTH), edges(device))


def test_second_derivatives_and_vmap(pyg, device):
    x, index, results = draw(device, 2, NODES, WIDTH), edges(device), []
    for model in with_copy(pyg.nn.GCN(WIDTH, 5, 2, 3, act="tanh").to(device, torch.float64)):
        loss = lambda t, model=model: model(t, index).sin().sum()  # noqa: E731
        results.append(torch.vmap(torch.func.hessian(loss))(x))
    assert_same(*results)


def test_threads_share_a_layer(pyg, device):
    stock, ours = twins(pyg, device, "SAGEConv", aggr="std")
    inputs = [(draw(device, NODES, WIDTH), edges(device)) for _ in range(4)]
    results = {}

    def work(i):
        results[i] = [ours(*inputs[i]) for _ in range(30)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i, given in enumerate(inputs):
        assert_same(results[i], [stock(*given)] * 30)


def test_a_replica_uses_its_own_parameters(pyg, device):
    stock, ours = twins(pyg, device, "GENConv", WIDTH, WIDTH, learn_t=True, norm=None)
    replicas = [layer._replicate_for_data_parallel() for layer in (stock, ours)]
    for replica in replicas:
        replica._modules["aggr_module"] = pyg.nn.aggr.SoftmaxAggregation(t=5.0)
    x, index = draw(device, NODES, WIDTH), edges(device)
    assert_same(*[replica(x, index) for replica in replicas])


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GENConv", "AGNNConv"])
def test_torchscript_and_tracing_get_pygs_code(pyg, name):
    stock, ours = twins(pyg, "cpu", name)
    x, index = draw("cpu", NODES, WIDTH), edges("cpu")
    for made in (torch.jit.script(ours), torch.jit.trace(ours, (x, index))):
        assert "gradops::" not in str(made.inlined_graph)
        assert_same(made(x, index), stock(x, index))


def test_export(pyg, device):
    stock, ours = with_copy(sage(pyg, device))
    x, index = draw(device, NODES, WIDTH).detach(), edges(device)
    program = torch.export.export(ours, (x, index))
    assert "_aggregate" in str(program.graph)
    other = edges(device)
    assert_same(program.module()(x, other), stock(x, other))


def test_a_pickle_is_converted_in_a_new_process(pyg, tmp_path):
    model, x, index = tg.convert(pyg.nn.GCN(WIDTH, 5, 2)), torch.randn(NODES, WIDTH), edges("cpu")
    torch.save((model, x, index, model(x, index)), tmp_path / "model.pt")
    process = run_python(
        "-c",
        "import sys, torch\n"
        "model, x, index, out = torch.load(sys.argv[1], weights_only=False)\n"
        "assert 'GradopsAggregate' in model(x, index).grad_fn.next_functions[0][0].name()\n"
        "assert torch.equal(model(x, index), out)",
        tmp_path / "model.pt",
    )
    assert process.returncode == 0, process.stderr
    assert b"gradops" not in pickle.dumps(tg.revert(model))
    torch.save(model, io.BytesIO())


def test_another_layer_stays_stock(pyg, device):
    stock, ours = twins(pyg, device, "GCNConv")
    x, index = draw(device, NODES, WIDTH), edges(device)
    ours(x, index)
    with torch.profiler.profile() as profile:
        stock(x, index).sum().backward()
    assert not any("gradops" in event.name.lower() for event in profile.events())
    assert status_of(stock) == "stock"


def test_patch_may_begin_and_end_around_convert(pyg, device):
    x, index = draw(device, NODES, WIDTH), edges(device)
    with tg.patch():
        pair = twins(pyg, device, "AGNNConv", True)
        assert_like_pyg(pair, x, index)
    with torch.profiler.profile() as profile:
        pair[1](x, index)
    assert "gradops::_grouped_softmax" in {event.name for event in profile.events()}


def test_an_attention_layer_with_its_own_message(pyg, device):
    class Squashed(pyg.nn.GATConv):
        def message(self, x_j, alpha):
            return alpha.unsqueeze(-1) * F.tanh(x_j)

    pair = with_copy(Squashed(WIDTH, 3, heads=2).to(device, torch.float64))
    assert_like_pyg(pair, draw(device, NODES, WIDTH), edges(device))
    assert status_of(pair[1]) == "partly fused"
