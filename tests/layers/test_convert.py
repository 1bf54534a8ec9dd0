"""`convert`, and converted layers inside models and a training stack."""

import copy
import inspect
import io
import re
import sys

import pytest
import torch
from helpers import ROOT, run_python, since_torch
from layer_twins import (
    CHANNELS,
    EDGE_DIM,
    EDGES,
    HEADS,
    INPUTS,
    LAYERS,
    NODES,
    assert_fused_like_pyg,
    assert_same,
    draw,
    edges,
    step,
    stock_layer,
    twins,
    with_copy,
)
from ranks import Checks
from torch.utils.checkpoint import checkpoint

import torch_gradops as tg

each_layer = pytest.mark.parametrize("name", LAYERS)
check = Checks(__file__)


def graph(device):
    return draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)


@each_layer
def test_the_interface_is_pygs(pyg, name):
    ours, stock = getattr(tg.nn, name), getattr(pyg.nn, name)
    assert issubclass(ours, stock) and inspect.signature(ours) == inspect.signature(stock)
    arguments = [inspect.signature(kind.forward).parameters.values() for kind in (ours, stock)]
    assert len({tuple((p.name, p.default) for p in each) for each in arguments}) == 1


@each_layer
def test_checkpoints_and_pickles(name):
    stock = stock_layer(name, "cpu", edge_dim=EDGE_DIM)
    ours = getattr(tg.nn, name)(INPUTS, CHANNELS, HEADS, edge_dim=EDGE_DIM).double()
    for source, target in ((ours, stock), (stock_layer(name, "cpu", edge_dim=EDGE_DIM), ours)):
        target.load_state_dict(source.state_dict())
        assert_same(target(*(inputs := graph("cpu"))), source(*inputs))
    stock.load_state_dict(ours.state_dict())
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    for restored in (torch.load(file, weights_only=False), copy.deepcopy(ours)):
        assert type(restored) is type(ours)
        assert_fused_like_pyg((stock, restored), *inputs)


def test_pyg_is_imported_on_demand_and_its_generated_code_stays_its_own(tmp_path):
    layer = tg.convert(stock_layer("GATConv", "cpu", aggr="mean"))
    inputs = draw("cpu", NODES, INPUTS), edges("cpu")
    torch.save((layer, inputs, layer(*inputs)), tmp_path / "layer.pt")
    code = f"""if True:
        import sys, torch, torch_gradops
        from torch_gradops import *
        convert(torch.nn.Linear(1, 1))
        assert "torch_geometric" not in sys.modules
        layer, inputs, expected = torch.load({str(tmp_path / "layer.pt")!r}, weights_only=False)
        torch.testing.assert_close(layer(*inputs), expected)
        from torch_geometric.nn import MessagePassing
        for name in torch_gradops.nn.__all__:
            ours = type(getattr(torch_gradops.nn, name)(2, 2))
            assert "propagate" not in vars(ours)
            assert ours._orig_propagate is MessagePassing.propagate
            assert ours.propagate.__module__.startswith("torch_geometric.")
            assert ours.propagate is not MessagePassing.propagate
    """
    result = run_python("-c", code)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("v2", [False, True])
def test_pygs_gat_model(device, pyg, v2):
    model = pyg.nn.GAT(INPUTS, 8, 3, out_channels=2, heads=2, v2=v2, edge_dim=EDGE_DIM)
    x, index, features = graph(device)
    assert_fused_like_pyg(with_copy(model.to(device, torch.float64)), x, index, edge_attr=features)


def two_kinds_of_node(device):
    x = {"a": draw(device, NODES, INPUTS), "b": draw(device, 6, INPUTS)}
    sizes = {"a": NODES, "b": 6}
    kinds = [("a", "to", "b"), ("b", "to", "a"), ("a", "to", "a")]
    return x, {kind: edges(device, sizes[kind[0]], sizes[kind[2]]) for kind in kinds}


def loopless(name, device):
    return stock_layer(name, device, **{"add_self_loops": False} if "GAT" in name else {})


def test_hetero_conv(device, pyg):
    x, indices = two_kinds_of_node(device)
    layers = {kind: loopless(name, device) for kind, name in zip(indices, LAYERS, strict=True)}
    assert_fused_like_pyg(with_copy(pyg.nn.HeteroConv(layers)), x, indices)


class Network(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index).tanh()


@each_layer
def test_to_hetero_before_and_after_converting(device, pyg, name):
    if pyg.__version__.startswith("2.6."):
        pytest.skip("PyG 2.6's to_hetero needs an older PyTorch")
    x, indices = two_kinds_of_node(device)
    pair = with_copy(Network(loopless(name, device)))
    stock, ours = (pyg.nn.to_hetero(model, (list(x), list(indices))) for model in pair)
    ours.load_state_dict(stock.state_dict())
    assert_fused_like_pyg((stock, ours), x, indices)
    assert_fused_like_pyg(with_copy(stock), x, indices)


@each_layer
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.usefixtures("regime")
def test_autocast(device, name, bias):
    stock, ours = twins(name, device, edge_dim=EDGE_DIM, bias=bias, **smooth(name))
    x, index, features = graph(device)
    exact = step(stock, x, index, features, return_attention_weights=True)
    x, features = (tensor.detach().float().requires_grad_() for tensor in (x, features))
    outcomes = []
    for layer in (stock.float(), ours.float()):
        layer.forward = torch.autocast(device.type, torch.bfloat16)(layer.forward)
        outcomes.append(step(layer, x, index, features, return_attention_weights=True))
    assert [result.dtype for result in outcomes[0][0]] == [r.dtype for r in outcomes[1][0]]
    for actual, expected in zip(outcomes[1], exact, strict=True):
        size = max(tensor.abs().max().item() for tensor in expected if tensor.is_floating_point())
        torch.testing.assert_close(actual, expected, check_dtype=False, rtol=0, atol=0.03 * size)


def smooth(name):
    """Rounding could put a score on the other side of the leaky ReLU's kink."""
    return {"negative_slope": 0.95} if "GAT" in name else {}


@each_layer
@pytest.mark.parametrize("edge_dim", [None, EDGE_DIM])
def test_a_full_graph_follows_new_edges(device, name, edge_dim):
    torch.compiler.reset()
    stock, ours = twins(name, device, edge_dim=edge_dim)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for nodes, count in ((NODES, EDGES), (NODES, EDGES), (NODES + 2, 33), (NODES + 3, 37)):
        inputs = draw(device, nodes, INPUTS), edges(device)[:, :count].contiguous()
        features = edge_dim and draw(device, count, edge_dim)
        assert_same(step(compiled, *inputs, features), step(stock, *inputs, features))


@since_torch("2.10", "has no sizes that depend on data in a full graph")
@each_layer
def test_a_full_graph_takes_each_form_and_returns_weights(device, pyg, name):
    torch.compiler.reset()
    stock, ours = twins(name, device, edge_dim=EDGE_DIM)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    x, index, features = graph(device)
    outcomes = (
        step(layer, x, index, features, return_attention_weights=True)
        for layer in (compiled, stock)
    )
    assert_same(*outcomes)
    pattern = tg.Pattern.from_edge_index(index, NODES)
    for form in (pattern, pyg.EdgeIndex(index, sparse_size=(NODES, NODES))):
        assert_same(step(compiled, x, form, features), step(ours, x, form, features))


def test_inductor(device, pyg):
    torch.compiler.reset()
    model = pyg.nn.GAT(INPUTS, 4, 2, heads=2, edge_dim=EDGE_DIM).to(device, torch.float64)
    stock, ours = with_copy(model)
    x, index, features = graph(device)
    compiled = torch.compile(ours, fullgraph=True)
    assert_same(*(step(each, x, index, edge_attr=features) for each in (compiled, stock)))


@each_layer
def test_checkpointing_and_func(device, name):
    stock, ours = twins(name, device, edge_dim=EDGE_DIM)
    x, index, features = graph(device)
    (expected,) = torch.autograd.grad(stock(x, index, features).sin().sum(), x)
    assert_same(torch.func.grad(lambda x: ours(x, index, features).sin().sum())(x), expected)
    out = checkpoint(ours, x, index, features, use_reentrant=False)
    assert_same(torch.autograd.grad(out.sin().sum(), x)[0], expected)


@check
def ddp(mesh):
    device = mesh.device_type
    for name in LAYERS:
        stock, ours = twins(name, device, edge_dim=EDGE_DIM)
        together = torch.nn.parallel.DistributedDataParallel(ours)
        for count in (EDGES, 0, EDGES):
            batches = [graph(device) for _ in range(mesh.size())]
            batches = [(x, index[:, :count], features[:count]) for x, index, features in batches]
            (sum(stock(*batch).sin().sum() for batch in batches) / mesh.size()).backward()
            together(*batches[mesh.get_rank()]).sin().sum().backward()
            assert_same(*([p.grad for p in layer.parameters()] for layer in (ours, stock)))


@pytest.mark.skipif(not torch.distributed.is_available(), reason="no distributed package")
def test_ddp(device):
    check.assert_passed("ddp", device)


def test_the_example_learns_the_same_before_and_after(device):
    options = "--steps", 30, "--hidden", 32, "--device", device.type
    result = run_python(ROOT / "examples/convert_pyg.py", *options)
    assert result.returncode == 0, result.stderr
    lines = re.findall(r"ms a step, peak (\S+) MB, loss (\S+) -> (\S+)", result.stdout)
    (peak, first, last), (our_peak, our_first, our_last) = (map(float, line) for line in lines)
    assert our_peak < peak and last < first / 2
    assert (our_first, our_last) == pytest.approx((first, last), rel=0.05)


if __name__ == "__main__":
    check.run_rank(*sys.argv[1:])
