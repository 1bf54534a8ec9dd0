"""What programs do around PyG's common layers."""

import copy
import io
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import run_python
from layer_twins import NODES, assert_like_pyg, assert_same, draw, edges, with_copy
from passing_twins import WIDTH, assert_fused, status_of, twins
from torch.utils.checkpoint import checkpoint

import torch_gradops as tg

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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
