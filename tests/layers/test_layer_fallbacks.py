"""What the fused path can't express runs PyG's code, and bad input gets a clear error."""

import pytest
import torch
from layer_twins import (
    CHANNELS,
    EDGE_DIM,
    EDGES,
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
)
from torch.nn.utils import parametrizations

import torch_gradops as tg

each_layer = pytest.mark.parametrize("name", LAYERS)


def assert_refuses_a_pattern(layer, x, index, reason):
    with pytest.raises(ValueError, match=f"{reason}.*takes no Pattern"):
        layer(x, tg.Pattern.from_edge_index(index, NODES))


@each_layer
@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.filterwarnings("ignore:The usage of `scatter")
def test_another_aggregation(device, name, aggr):
    pair = twins(name, device, aggr=aggr)
    inputs = draw(device, NODES, INPUTS), edges(device)
    assert_like_pyg(pair, *inputs)
    assert_refuses_a_pattern(pair[1], *inputs, "aggr")


@each_layer
def test_decomposed_layers(name):
    layer = twins(name, "cpu", decomposed_layers=2)[1]
    assert_refuses_a_pattern(layer, draw("cpu", NODES, INPUTS), edges("cpu"), "decomposed")


@each_layer
@pytest.mark.parametrize("place", ["propagate", "message", "aggregate", "edge_update"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_hooks_act_until_they_are_removed(name, place, kind):
    pair, calls = twins(name, "cpu"), []

    def hook(layer, inputs, output=None):
        calls.append(layer)
        return None if output is None else 2 * output

    handles = [getattr(layer, f"register_{place}_{kind}_hook")(hook) for layer in pair]
    inputs = draw("cpu", NODES, INPUTS), edges("cpu")
    assert_like_pyg(pair, *inputs)
    assert calls.count(pair[0]) == calls.count(pair[1])
    assert_refuses_a_pattern(pair[1], *inputs, "hook")
    for handle in handles:
        handle.remove()
    assert_fused_like_pyg(pair, *inputs)


@each_layer
@pytest.mark.parametrize("converted", [True, False])
def test_an_explainers_mask_acts_and_gets_a_gradient(device, name, converted):
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

    stock, ours = twins(name, device)
    if not converted:
        ours = getattr(tg.nn, name)(INPUTS, CHANNELS, stock.heads).to(device, torch.float64)
        ours.load_state_dict(stock.state_dict())
    x, index, mask = draw(device, NODES, INPUTS), edges(device), draw(device, EDGES)
    for layer in (stock, ours):
        set_masks(layer, mask, index)
    assert_like_pyg((stock, ours), x, index, leaves=[mask])
    assert step(ours, x, index, leaves=[mask])[1][1].abs().sum() > 0
    assert_refuses_a_pattern(ours, x, index, "mask")
    for layer in (stock, ours):
        clear_masks(layer)
    assert_fused_like_pyg((stock, ours), x, index)


def test_overridden_steps_run():
    class Doubled(tg.nn.GATConv):
        def message(self, x_j, alpha):
            return 2 * super().message(x_j, alpha)

    class Propagating(tg.nn.GATConv):
        def propagate(self, *arguments, **options):
            return 2 * super().propagate(*arguments, **options)

    class Renamed(tg.nn.GATConv):
        pass

    stock, patched = twins("GATConv", "cpu", bias=False)
    patched.update = lambda inputs: 2 * inputs
    doubled, propagating, renamed = (
        kind(INPUTS, CHANNELS, stock.heads, bias=False).double()
        for kind in (Doubled, Propagating, Renamed)
    )
    inputs = draw("cpu", NODES, INPUTS), edges("cpu")
    for layer in (patched, doubled, propagating):
        layer.load_state_dict(stock.state_dict())
        assert_same(layer(*inputs), 2 * stock(*inputs))
    renamed.load_state_dict(stock.state_dict())
    assert_fused_like_pyg((stock, renamed), *inputs)


@each_layer
@pytest.mark.parametrize("change", ["hook", "weight_norm", "wrapped"])
@pytest.mark.usefixtures("regime")
def test_a_changed_linear_map_is_called(name, change):
    pair = twins(name, "cpu", edge_dim=EDGE_DIM)
    inputs = draw("cpu", NODES, INPUTS), edges("cpu"), draw("cpu", EDGES, EDGE_DIM)
    for child in [child for child, _ in pair[0].named_children() if child.startswith("lin")]:
        for layer in pair:
            lin = getattr(layer, child)
            if change == "hook":
                lin.register_forward_hook(lambda _, __, out: out - out.mean(0))
            elif change == "weight_norm":
                parametrizations.weight_norm(lin)
            else:
                setattr(layer, child, torch.nn.Sequential(lin, torch.nn.Tanh()))
        assert_like_pyg(pair, *inputs)


class Caller(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        return self.conv(x, edge_index)


@each_layer
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_torchscript(name):
    stock, ours = twins(name, "cpu")
    x, index, other = draw("cpu", NODES, INPUTS), edges("cpu"), edges("cpu")
    assert_same(torch.jit.trace(Caller(ours), (x, index))(x, other), stock(x, other))
    try:
        torch.jit.script(Caller(stock))
    except RuntimeError as error:  # as the GATs of PyG 2.8.1 do
        with pytest.raises(RuntimeError) as our_error:
            torch.jit.script(Caller(ours))
        assert str(our_error.value) == str(error)
    else:
        assert_same(step(torch.jit.script(Caller(ours)), x, index), step(stock, x, index))
    assert_fused_like_pyg((stock, ours), x, index)


@each_layer
@pytest.mark.parametrize("value", [-1, NODES, NODES + 1])
@pytest.mark.parametrize("side", [0, 1])
def test_a_bad_index(name, value, side):
    index = edges("cpu")
    index[side, 7] = value
    with pytest.raises(IndexError, match=f"edge_index.*{value} at position 7"):
        twins(name, "cpu")[1](draw("cpu", NODES, INPUTS), index)


@each_layer
def test_bad_shapes(device, name):
    layer = twins(name, device, edge_dim=EDGE_DIM)[1]
    x, index, features = draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)
    with pytest.raises(ValueError, match=r"edge_attr has shape \[39, 4\].*40 edges"):
        layer(x, index, features[1:])
    with pytest.raises(ValueError, match=r"pattern has shape \(10, 10\).*9 targets"):
        layer(x, tg.Pattern.from_edge_index(index, NODES + 1), features)
    for wrong in ((x[:, 1:], index, features), (x, index, features[:, 1:])):
        with pytest.raises(RuntimeError, match=r"linear maps take \d features|be multiplied"):
            layer(*wrong)
    layer.add_self_loops = False
    for wrong, message in (
        (index.T, "size '2'"),
        (index.float(), "integer"),
        (index[0], "two-dim"),
    ):
        with pytest.raises(ValueError, match=message):
            layer(x, wrong, features)


def test_a_size_that_contradicts_x():
    with pytest.raises(ValueError, match="expected size 12"):
        twins("GATConv", "cpu")[1](draw("cpu", NODES, INPUTS), edges("cpu"), size=(12, 12))


@each_layer
def test_edges_on_another_device(cuda, name):
    with pytest.raises(RuntimeError, match="edge_index is on cpu"):
        twins(name, cuda)[1](draw(cuda, NODES, INPUTS), edges("cpu"))


@each_layer
def test_int32_indices_reach_pyg_as_int64(device, name):
    stock, ours = twins(name, device, aggr="mean")
    x, index = draw(device, NODES, INPUTS), edges(device)
    assert_same(step(ours, x, index.int()), step(stock, x, index))
