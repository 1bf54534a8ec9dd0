"""`convert`, `revert` and `report`."""

import copy
import pickle
import sys
import warnings

import pytest
import torch
from helpers import run_python
from layer_twins import (
    CHANNELS,
    HEADS,
    INPUTS,
    LAYERS,
    NODES,
    assert_fused_like_pyg,
    assert_like_pyg,
    assert_same,
    draw,
    edges,
    stock_layer,
    twins,
    with_copy,
)
from ranks import Checks
from torch.utils.checkpoint import checkpoint

import torch_gradops as tg

each_layer = pytest.mark.parametrize("name", LAYERS)
check = Checks(__file__)


def graph(device="cpu"):
    return draw(device, NODES, INPUTS), edges(device)


def statuses(model):
    return [row.status for row in tg.report(model)]


def test_types_parameters_and_text_stay(pyg):
    layers = [stock_layer(name, "cpu") for name in LAYERS]
    model = torch.nn.ModuleList([torch.nn.ModuleList(layers), pyg.nn.GCNConv(2, 2)])
    parameters, text, keys = list(model.parameters()), repr(model), list(model.state_dict())
    assert tg.convert(model) is model
    states = [layer._gradops for layer in layers]
    assert tg.convert(model) is model and [layer._gradops for layer in layers] == states
    assert [type(layer) for layer in layers] == [getattr(pyg.nn, name) for name in LAYERS]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert (repr(model), list(model.state_dict())) == (text, keys)


@pytest.mark.parametrize("function", [tg.convert, tg.revert, tg.report])
def test_only_a_module_is_taken(function):
    with pytest.raises(TypeError, match=f"{function.__name__}: model must be a torch.nn.Module"):
        function([stock_layer("GATConv", "cpu")])


def test_finding_nothing_is_a_warning_that_says_why(pyg):
    with pytest.warns(UserWarning, match="in this Linear: it has no graph layer") as caught:
        tg.convert(torch.nn.Linear(2, 2))
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        tg.convert(tg.convert(stock_layer("GATConv", "cpu")))


def test_the_report_follows_each_modules_last_call(pyg):
    layers = {"a": stock_layer("GATConv", "cpu"), "b": stock_layer("GATv2Conv", "cpu")}
    layers["b"].decomposed_layers = 2
    wide = pyg.nn.GATConv(INPUTS, 257).double()
    model = torch.nn.ModuleDict(layers | {"c": pyg.nn.GCNConv(2, 2), "d": wide})
    assert statuses(model) == ["stock"] * 4 and tg.report(model)[0].reason == "it is not converted"
    tg.convert(model)
    x, index = graph()
    wide(x, index)
    assert [row[:3] for row in tg.report(model)] == [
        ("a", "GATConv", "fused"),
        ("b", "GATv2Conv", "stock"),
        ("c", "GCNConv", "fused"),
        ("d", "GATConv", "partly fused"),
    ]
    assert str(tg.report(model)).splitlines()[:3] == [
        "name  kind       status        reason",
        "a     GATConv    fused",
        "b     GATv2Conv  stock         it has decomposed_layers",
    ]
    adjacency = torch.sparse_coo_tensor(index, torch.ones(index.shape[1]), (NODES, NODES))
    model["a"](x, adjacency)
    assert tg.report(model)[0].status == "stock" and "edge_index" in tg.report(model)[0].reason
    model["a"](x, index)
    assert tg.report(model)[0][2:] == ("fused", "")


def test_the_report_of_a_compiled_and_checkpointed_model():
    layer, (x, index) = twins("TransformerConv", "cpu")[1], graph()
    torch.compiler.reset()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def run(edge_attr):
        return checkpoint(layer, x, index, edge_attr, use_reentrant=False)

    layer(x, index, draw("cpu", CHANNELS))
    assert statuses(layer) == ["stock"]
    run(None)
    assert statuses(layer) == ["fused"]


@each_layer
@pytest.mark.parametrize("born_converted", [False, True])
def test_revert(pyg, name, born_converted):
    stock, ours = twins(name, "cpu")
    if born_converted:
        ours = getattr(tg.nn, name)(INPUTS, CHANNELS, HEADS).double()
        ours.load_state_dict(stock.state_dict())
    inputs = graph()
    ours(*inputs)
    assert b"torch_gradops" in pickle.dumps(ours)
    assert tg.revert(ours) is ours and tg.revert(ours) is ours
    assert type(ours) is getattr(pyg.nn, name) and vars(ours).keys() == vars(stock).keys()
    assert b"torch_gradops" not in pickle.dumps(ours)
    assert torch.equal(ours(*inputs), stock(*inputs)) and statuses(ours) == ["stock"]
    assert_fused_like_pyg((stock, tg.convert(ours)), *inputs)


@each_layer
def test_copies_and_replicas_use_their_own_attributes(name):
    stock, ours = twins(name, "cpu")
    inputs = graph()
    for twin in (copy.copy(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        twin.concat = True
        assert_fused_like_pyg((stock, twin), *inputs)
    replica = ours._replicate_for_data_parallel()
    for key, child in ours._modules.items():
        replica._modules[key] = child
    # As DataParallel does, with plain tensors in place of the parameters.
    for key, parameter in ours._parameters.items():
        setattr(replica, key, None if parameter is None else parameter * 2)
        if parameter is not None:
            getattr(stock, key).data *= 2
    assert_same(replica(*inputs), stock(*inputs))


@each_layer
@pytest.mark.parametrize("way", ["super", "by_name", "inherited"])
def test_a_subclass_that_wraps_forward_is_fused(pyg, name, way):
    base = getattr(pyg.nn, name)

    class Inherited(base):
        pass

    class Super(base):
        def forward(self, x, edge_index):
            return super().forward(2 * x, edge_index=edge_index).tanh()

    class ByName(base):
        def forward(self, x, edge_index):
            return base.forward(self, x, edge_index) + 1

    kind = {"super": Super, "by_name": ByName, "inherited": Inherited}[way]
    kind.__name__ += name  # PyG keeps the code that it generates under the name of the class
    pair = with_copy(kind(INPUTS, CHANNELS, HEADS).double())
    assert statuses(pair[1]) == ["fused"]
    assert_fused_like_pyg(pair, *graph())
    assert statuses(pair[1]) == ["fused"] and type(pair[1]) is kind


def test_a_subclass_with_a_forward_of_its_own_says_so(pyg):
    class Own(pyg.nn.GATConv):
        def forward(self, x, edge_index):
            return self.lin(x)

    pair = with_copy(Own(INPUTS, CHANNELS).double())
    assert_like_pyg(pair, *graph())
    assert tg.report(pair[1])[0][2:] == ("stock", "it passed no messages")


@pytest.mark.parametrize("wrapper", ["compiled", "data_parallel"])
def test_wrappers_are_looked_into(wrapper):
    stock, inputs = stock_layer("GATConv", "cpu", add_self_loops=False), graph()
    graphs = []
    torch.compiler.reset()
    if wrapper == "compiled":
        ours = torch.compile(copy.deepcopy(stock), backend=lambda g, _: graphs.append(g.code) or g)
    elif torch.cuda.is_available():
        pytest.skip("DataParallel would move the layer")
    else:
        ours = torch.nn.DataParallel(copy.deepcopy(stock))
    for change, is_fused in ((lambda m: m, False), (tg.convert, True), (tg.revert, False)):
        assert_same(change(ours)(*inputs), stock(*inputs))
        assert statuses(ours) == ["fused" if is_fused else "stock"]
        assert not (is_fused and graphs) or "gradops" in graphs[-1]


@check
def fully_sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    for name in LAYERS:
        stock, inputs = stock_layer(name, mesh.device_type), graph(mesh.device_type)
        ours = tg.convert(fully_shard(copy.deepcopy(stock), mesh=mesh))
        for layer in (stock, ours):
            layer(*inputs).sin().sum().backward()
        assert statuses(ours) == ["fused"]
        gradients = [parameter.grad.full_tensor() for parameter in ours.parameters()]
        assert_same(gradients, [parameter.grad for parameter in stock.parameters()])


@pytest.mark.skipif(not torch.distributed.is_available(), reason="no distributed package")
def test_convert_after_fully_shard(device):
    check.assert_passed("fully_sharded", device)


OTHER_PYG = """
import warnings, torch, torch_geometric, torch_gradops as tg
from torch_geometric.nn import GATConv
{change}
layer, inputs = GATConv(3, 2), (torch.randn(4, 3), torch.randint(4, (2, 9)))
expected = layer(*inputs)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    tg.convert(layer)
assert torch.equal(layer(*inputs), expected)
print(caught[-1].message, tg.report(layer)[0].reason, sep="\\n")
import torch_gradops.nn
"""


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ('torch_geometric.__version__ = "2.5.3"', "needs PyG 2.6 or later, but this is 2.5.3"),
        (
            "code = GATConv.forward.__code__\n"
            "GATConv.forward.__code__ = code.replace(co_names=code.co_names + ('gate',))",
            "this PyG's GATConv uses gate",
        ),
        (
            "old = GATConv.forward\nGATConv.forward = lambda *given: old(*given) * 2",
            "GATConv.forward has been replaced",
        ),
    ],
    ids=["old", "new", "replaced"],
)
def test_a_pyg_that_is_not_known_runs_its_own_code_and_is_named(change, reason):
    result = run_python("-c", OTHER_PYG.format(change=change))
    assert result.stdout.count(reason) == 2, result.stdout + result.stderr
    assert (f"ImportError: torch_gradops {reason}" in result.stderr) == ("2.6" in reason)


if __name__ == "__main__":
    check.run_rank(*sys.argv[1:])
