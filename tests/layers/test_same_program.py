"""A program that runs without `convert` runs with it, and gives the same results."""

import contextlib
import copy
import functools
import types
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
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
from memory import peak_and_kept
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_gradops as tg

each_layer = pytest.mark.parametrize("name", LAYERS)


def graph(device):
    return draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)


def reason_of(layer):
    return tg.report(layer)[0].reason


def bent(function):
    """Like the function by name and signature, but not by its result."""
    return functools.wraps(function)(lambda *given, **named: 1.5 * function(*given, **named))


@each_layer
@pytest.mark.parametrize(
    "place",
    [
        "message",
        "aggregate",
        "update",
        "softmax",
        "F.dropout",
        "F.leaky_relu",
        "sum",
        "reduce",
        "scatter",
    ],
)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_replaced_function_runs(pyg, monkeypatch, name, place, compiled):
    stock, ours = twins(name, "cpu", edge_dim=EDGE_DIM)
    inputs, kind = graph("cpu"), type(stock)
    if compiled and place.startswith("F."):
        pytest.skip("Dynamo knows PyTorch's functions by name, with or without convert")
    if compiled:
        torch.compiler.reset()
        ours = torch.compile(ours, backend="eager")
    ours(*inputs)
    owner, attribute = {
        "softmax": (import_module(kind.__module__), "softmax"),
        "F.dropout": (F, "dropout"),
        "F.leaky_relu": (F, "leaky_relu"),
        "sum": (pyg.nn.aggr.SumAggregation, "forward"),
        "reduce": (pyg.nn.aggr.Aggregation, "reduce"),
        "scatter": (pyg.nn.aggr.base, "scatter"),
    }.get(place, (kind, place))
    with monkeypatch.context() as patch:
        patch.setattr(owner, attribute, bent(getattr(owner, attribute)))
        assert_like_pyg((stock, ours), *inputs)
        assert f"{attribute} has been replaced" in reason_of(ours)
    assert_like_pyg((stock, ours), *inputs)
    assert compiled or reason_of(ours) == ""


@each_layer
@pytest.mark.parametrize("place", ["F.linear", "Linear.forward"])
@pytest.mark.parametrize("edge_dim", [None, EDGE_DIM])
@pytest.mark.usefixtures("regime")
def test_a_replaced_linear_map_runs_beside_the_fused_attention(
    pyg, monkeypatch, name, place, edge_dim
):
    pair, inputs = twins(name, "cpu", edge_dim=edge_dim), graph("cpu")[: 3 if edge_dim else 2]
    owner, attribute = (F, "linear") if place == "F.linear" else (pyg.nn.Linear, "forward")
    monkeypatch.setattr(owner, attribute, bent(getattr(owner, attribute)))
    is_fused = not (edge_dim and name in GATS)
    (assert_fused_like_pyg if is_fused else assert_like_pyg)(pair, *inputs)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        return 2 * result if function in (F.linear, torch.Tensor.exp, F.dropout) else result


@each_layer
def test_a_mode_or_a_global_hook_acts_on_every_step(name):
    pair, inputs = twins(name, "cpu", edge_dim=EDGE_DIM), graph("cpu")
    with Doubling():
        assert_like_pyg(pair, *inputs)
    assert "Doubling" in reason_of(pair[1])
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, out: out.tanh()):
        assert_like_pyg(pair, *inputs)
    assert "hook" in reason_of(pair[1])


@each_layer
@pytest.mark.parametrize("is_harmless", [False, True])
def test_a_mode_around_a_compiled_layer(name, is_harmless):
    (stock, ours), inputs = twins(name, "cpu", edge_dim=EDGE_DIM), graph("cpu")
    torch.compiler.reset()
    with torch.device("cpu") if is_harmless else Doubling():
        actual = torch.compile(ours, backend="eager", fullgraph=is_harmless)(*inputs)
        expected = torch.compile(stock, backend="eager")(*inputs)
    assert_same(actual, expected)
    assert (reason_of(ours) == "") == is_harmless


@each_layer
def test_a_mode_around_an_export(name):
    pair, inputs = twins(name, "cpu"), graph("cpu")[:2]
    with Doubling():
        programs = [torch.export.export(layer, inputs) for layer in pair]
    assert_same(*(program.module()(*inputs) for program in programs))


@each_layer
def test_a_default_device_costs_nothing(device, name):
    pair, inputs = twins(name, device), graph(device)[:2]
    with device:
        out = pair[1](*inputs)
    assert out.grad_fn.name() == "GradopsPackedAttentionBackward"
    assert_same(out, pair[0](*inputs))


@each_layer
def test_a_tensor_subclass_keeps_its_meaning(name):
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            result = super().__torch_function__(function, types, arguments, options)
            return 2 * result if function in (F.linear, F.dropout) else result

    (stock, ours), (x, index, _) = twins(name, "cpu"), graph("cpu")
    assert_same(*(layer(x.as_subclass(Doubled), index) for layer in (ours, stock)))


@each_layer
@pytest.mark.parametrize("calls", [1, 2])
def test_a_lazy_layer_first_called_in_a_checkpoint(device, pyg, name, calls):
    lazy = getattr(pyg.nn, name)(-1, CHANNELS, HEADS, edge_dim=-1)
    inputs, outcomes = graph(device), []
    for layer in with_copy(lazy):
        layer.to(device, torch.float64)
        torch.manual_seed(3)

        def block(x, layer=layer):
            return sum(layer(x * call, *inputs[1:]).sin() for call in range(1, calls + 1))

        out = checkpoint(block, inputs[0], use_reentrant=False)
        outcomes.append([out, torch.autograd.grad(out.sum(), [inputs[0], *layer.parameters()])])
    assert_same(*outcomes)


@each_layer
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_mode_around_one_pass_of_a_checkpoint(device, name, watched):
    inputs, outcomes = graph(device), []
    for layer in twins(name, device, edge_dim=EDGE_DIM):
        with FlopCounterMode(display=False) if watched == "forward" else contextlib.nullcontext():
            loss = checkpoint(layer, *inputs, use_reentrant=False).sin().sum()
        with FlopCounterMode(display=False) if watched == "backward" else contextlib.nullcontext():
            loss.backward()
        outcomes.append([parameter.grad for parameter in layer.parameters()])
    assert_same(*outcomes)


@pytest.mark.parametrize("name", GATS)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
def test_whole_numbers_as_edge_features(device, name, dtype):
    stock, ours = (layer.float() for layer in twins(name, device, edge_dim=EDGE_DIM))
    x, index = torch.randn(NODES, INPUTS, device=device), edges(device)
    features = torch.randint(5, (EDGES, EDGE_DIM), device=device, dtype=dtype)
    torch.testing.assert_close(
        step(ours, x, index, features), step(stock, x, index, features), rtol=1e-4, atol=1e-4
    )
    assert (reason_of(ours) == "") == (dtype is torch.int64)


@pytest.mark.parametrize("name", GATS)
@pytest.mark.parametrize("padding", [-1, NODES, 10**6])
@pytest.mark.parametrize("fill", ["mean", "max", 1.0])
@pytest.mark.usefixtures("regime")
@pytest.mark.filterwarnings("ignore:The usage of `scatter")
def test_padding_is_dropped_with_the_self_loops(device, name, padding, fill):
    x, index, features = graph(device)
    index[:, -7:] = padding
    pair = twins(name, device, edge_dim=EDGE_DIM, fill_value=fill)
    for wanted in (None, True):
        assert_fused_like_pyg(pair, x, index, features, return_attention_weights=wanted)


@each_layer
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_with_an_edge_index_for_each_member(device, name):
    pair = twins(name, device, **{"add_self_loops": False} if name in GATS else {})
    x, indices = draw(device, 3, NODES, INPUTS), torch.stack([edges(device) for _ in range(3)])
    assert_same(*(torch.vmap(layer)(x, indices) for layer in pair))
    assert "vmap" in reason_of(pair[1])
    assert_same(*(torch.vmap(layer, (0, None))(x, indices[0]) for layer in pair))
    assert reason_of(pair[1]) == ""


@pytest.mark.parametrize("name", GATS)
@pytest.mark.parametrize("loops", [False, True])
def test_parameters_of_several_dtypes(name, loops):
    inputs, results = (torch.randn(NODES, INPUTS), edges("cpu")), []
    for layer in twins(name, "cpu", add_self_loops=loops):
        for child in layer.children():
            child.float()
        results.append(layer(*inputs))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def test_one_vector_of_edge_features_for_all_edges():
    assert_like_pyg(
        twins("TransformerConv", "cpu", edge_dim=EDGE_DIM), *graph("cpu")[:2], draw("cpu", EDGE_DIM)
    )


@pytest.mark.usefixtures("regime")
def test_a_loss_on_the_weights_alone_reaches_no_values(device):
    inputs, outcomes = graph(device), []
    for layer in twins("TransformerConv", device, edge_dim=EDGE_DIM):
        _, (_, weights) = layer(*inputs, return_attention_weights=True)
        weights.square().sum().backward()
        outcomes.append([parameter.grad for parameter in layer.parameters()])
    assert_same(*outcomes)


@each_layer
@pytest.mark.parametrize("channels", [300, 512, 1024])
def test_wide_heads_are_fused(device, pyg, name, channels):
    stock, ours = with_copy(getattr(pyg.nn, name)(INPUTS, channels).to(device))
    x, index = torch.randn(NODES, INPUTS, device=device, requires_grad=True), edges(device)
    out = ours(x, index)
    assert out.grad_fn.name() == "GradopsPackedAttentionBackward" and reason_of(ours) == ""
    torch.testing.assert_close(step(ours, x, index), step(stock, x, index), rtol=1e-3, atol=1e-3)


def test_a_wide_layer_on_a_small_graph_copies_no_weights(device, pyg):
    x, index = torch.randn(18, 1024, device=device), torch.randint(18, (2, 40), device=device)
    peaks = []
    for layer in with_copy(pyg.nn.TransformerConv(1024, 256, heads=4).to(device)):
        layer(x, index)
        peaks.append(peak_and_kept(functools.partial(layer, x, index), device)[0])
    assert peaks[1] <= peaks[0]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_compiled_model_builds_each_pattern_once(device, pyg, backend, trains):
    model = pyg.nn.GAT(INPUTS, 4, 3, heads=2, edge_dim=EDGE_DIM).to(device, torch.float64)
    (stock, ours), (x, index, features) = with_copy(model), graph(device)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=backend, dynamic=backend == "aot_eager")
    with torch.set_grad_enabled(trains):
        compiled(x, index, edge_attr=features)
        with torch.autograd.profiler.profile() as profile:
            out = compiled(x, index, edge_attr=features)
        assert_same(out, stock(x, index, edge_attr=features))
    # The graph's own, and the one that sums the features of its self-loops.
    assert sum(event.name == "gradops::_build_pattern" for event in profile.function_events) == 2


def test_a_compiled_model_that_changes_its_edges_builds_again(device):
    stock, ours = twins("TransformerConv", device)
    x, index, _ = graph(device)

    def program(layer, edge_index):
        first = layer(x, edge_index)
        edge_index[0].copy_(edge_index[0].flip(0))
        return first, layer(x, edge_index)

    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(program, fullgraph=True, backend="aot_eager")
        assert_same(compiled(ours, index.clone()), program(stock, index.clone()))


@each_layer
@pytest.mark.parametrize("place", ["forward", "reduce", "F"])
def test_a_replacement_on_the_aggregation_or_in_pygs_module_runs(monkeypatch, name, place):
    pair = twins(name, "cpu")
    if place == "F":
        namespace = types.SimpleNamespace(dropout=bent(F.dropout), leaky_relu=F.leaky_relu)
        monkeypatch.setattr(import_module(type(pair[0]).__module__), "F", namespace)
    else:
        for layer in pair:
            setattr(layer.aggr_module, place, bent(getattr(layer.aggr_module, place)))
    assert_like_pyg(pair, *graph("cpu")[:2])


@each_layer
@pytest.mark.parametrize("edge_dim", [None, EDGE_DIM])
@pytest.mark.usefixtures("regime")
def test_the_gradient_passes_through_the_returned_weights(device, name, edge_dim):
    inputs, outcomes = graph(device)[: 3 if edge_dim else 2], []
    for layer in twins(name, device, edge_dim=edge_dim):
        out, (_, weights) = layer(*inputs, return_attention_weights=True)
        weights.register_hook(torch.relu)
        outcomes.append(torch.autograd.grad(out.sin().sum(), [weights, *layer.parameters()]))
    assert reason_of(layer) == ""
    assert_same(*outcomes)


@each_layer
@pytest.mark.parametrize("between", ["a hook ends", "a watched call"])
def test_what_happens_between_the_passes_of_a_checkpoint(device, pyg, name, between):
    inputs, outcomes = graph(device), []
    for layer in twins(name, device, edge_dim=EDGE_DIM):
        with contextlib.ExitStack() as hooks:
            for child in layer.children():
                if between == "a hook ends" and isinstance(child, pyg.nn.Linear):
                    hooks.enter_context(child.register_forward_hook(lambda *_: None))
            loss = checkpoint(layer, *inputs, use_reentrant=False).sin().sum()
        with torch.no_grad(), FlopCounterMode(display=False):
            layer(*inputs)
        outcomes.append(torch.autograd.grad(loss, list(layer.parameters())))
    assert_same(*outcomes)


@each_layer
def test_a_reentrant_checkpoint_draws_its_mask_again_when_a_hook_has_ended(device, name):
    (_, layer), (x, index, _) = twins(name, device, dropout=0.5), graph(device)
    gradients = []
    for run in (layer, functools.partial(checkpoint, layer, use_reentrant=True)):
        torch.manual_seed(0)
        with layer.register_message_forward_hook(lambda *_: None):
            loss = run(x, index).sin().sum()
        loss.backward()
        gradients.append(x.grad)
        x.grad = None
    assert_same(*gradients)


@pytest.mark.parametrize(
    ("name", "parameter", "shape"),
    [
        ("GATConv", "bias", (NODES, HEADS * CHANNELS)),
        ("GATConv", "att_src", (1, 1, CHANNELS)),
        ("GATConv", "att_edge", (HEADS, CHANNELS)),
        ("GATv2Conv", "bias", (1, HEADS * CHANNELS)),
        ("GATv2Conv", "att", (1, 1, CHANNELS)),
        ("TransformerConv", "lin_skip", None),
    ],
)
def test_a_parameter_that_pyg_broadcasts(pyg, name, parameter, shape):
    stock, _ = twins(name, "cpu", edge_dim=EDGE_DIM)
    other = torch.nn.Parameter(draw("cpu", *shape)) if shape else pyg.nn.Linear(INPUTS, 1).double()
    setattr(stock, parameter, other)
    assert_like_pyg(with_copy(stock), *graph("cpu"))


@each_layer
@pytest.mark.usefixtures("regime")
def test_weights_that_pyg_does_not_save_may_change_before_the_backward_pass(pyg, name):
    inputs, outcomes = [each.detach() for each in graph("cpu")], []
    for layer in twins(name, "cpu", edge_dim=EDGE_DIM):
        loss = layer(*inputs).sin().sum()
        for child in layer.children():
            if isinstance(child, pyg.nn.Linear):
                child.weight.detach().mul_(2)
        outcomes.append(torch.autograd.grad(loss, list(layer.parameters())))
    assert_same(*outcomes)


@each_layer
def test_an_export_for_every_size(device, name):
    stock, ours = twins(name, device, edge_dim=EDGE_DIM)
    nodes, count = torch.export.Dim("nodes"), torch.export.Dim("count")
    sizes = {0: nodes}, {1: count}, {0: count}
    program = torch.export.export(ours, graph(device), dynamic_shapes=sizes).module()
    assert reason_of(ours) == ""
    index = torch.randint(700, (2, 9000), device=device)
    assert_like_pyg(
        (stock, program), draw(device, 700, INPUTS), index, draw(device, 9000, EDGE_DIM)
    )


def test_a_class_that_borrows_pygs_forward_is_not_disturbed(pyg):
    stock, _ = twins("TransformerConv", "cpu")
    kind = pyg.nn.TransformerConv
    methods = {"forward": kind.forward, "message": kind.message}
    borrower = copy.deepcopy(stock)
    borrower.__class__ = type("Borrower", (pyg.nn.MessagePassing,), methods)
    assert_like_pyg((stock, borrower), *graph("cpu")[:2])


def test_a_copy_of_a_reverted_subclass_stays_reverted(pyg):
    class Own(tg.nn.GATConv):
        pass

    layer = copy.deepcopy(tg.revert(Own(INPUTS, CHANNELS)))
    assert tg.report(layer)[0].status == "stock"
    assert tg.report(tg.convert(layer))[0].status == "fused"


@pytest.mark.parametrize("hooked", [False, True])
def test_a_compiled_gat_at_a_size_where_tritons_reduction_faults(cuda, pyg, hooked):
    stock, ours = with_copy(pyg.nn.GATConv(128, 32, heads=8).to(cuda))
    if hooked:
        ours.lin.register_forward_hook(lambda *_: None)
    x, index = torch.randn(37_700, 128, device=cuda), torch.randint(37_700, (2, 9000), device=cuda)
    torch.compiler.reset()
    actual, expected = step(torch.compile(ours, fullgraph=True), x, index), step(stock, x, index)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=0.3)
