"""Users' layers: those of a fused form are fused, and none that only resembles one is."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_twins import EDGES, NODES, assert_same, draw, edges, step
from torch import Tensor, nn

import torch_gradops as tg

WIDTH = 4
LOG, NUMBERS = [], itertools.count()
SCALE = 3.0


def helper(x):
    assert isinstance(x, Tensor)
    return x


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def layer_of(pyg, message, aggr="sum", **options):
    class Layer(pyg.nn.MessagePassing):
        def __init__(self):
            super().__init__(aggr, **options)
            self.lin, self.calls, self.eps, self.flag = nn.Linear(WIDTH, WIDTH), 0, 0.25, False
            self.gain, self.in_place = nn.Parameter(torch.randn(WIDTH)), nn.ReLU(inplace=True)

        def forward(self, x, edge_index, w, e):
            return self.propagate(edge_index, x=x, w=w + 0, e=e + 0)

    # PyG goes by these names, and keeps the code that it generates for a class.
    Layer.message, message.__name__, Layer.__name__ = message, "message", f"Layer{next(NUMBERS)}"
    return Layer().double()


def with_map(self, x_j, e):
    e = self.lin(e)
    return F.relu(x_j + e)


def by_state(self, x_j, w):
    return w.view(-1, 1) * x_j if self.flag else x_j.relu()


FUSED = {
    "plain": lambda self, x_j: x_j,
    "unused x_i": lambda self, x_i, x_j: x_j,
    "view": lambda self, x_j, w: w.view(-1, 1) * x_j,
    "unsqueeze": lambda self, x_j, w: x_j * w.unsqueeze(dim=-1),
    "None": lambda self, x_j, w: w[:, None] * x_j,
    "torch.mul": lambda self, x_j, w: torch.mul(w.sigmoid().reshape(-1, 1), x_j),
    "channels": lambda self, x_j, e: x_j * e,
    "edge": lambda self, x_j, e: e + x_j,
    "torch.relu": lambda self, x_j, e: torch.relu(x_j + e),
    "all": lambda self, x_j, w, e: w.view(-1, 1) * (F.relu(x_j + e) + self.eps),
    "map": with_map,
    "map in line": lambda self, x_j, e: (x_j + self.lin(e)).relu(),
    "state": by_state,
    "constant": lambda self, x_j: x_j + SCALE,
    "sizes": lambda self, x_j, w: w.view(x_j.size(0), 1).to(x_j.dtype) * x_j,
}


def counting(self, x_j):
    self.calls += 1
    return x_j * self.calls


def logging(self, x_j):
    LOG.append(x_j)
    return x_j


def overwriting(self, x_j, w):
    out = x_j * w.detach().view(-1, 1).clone()
    w += 1
    return out


def aliased(self, x_j):
    lin = self.lin
    return lin(x_j)


def renamed(self, x_j, e):
    e = x_j
    return self.lin(e)


def changed_by_a_module(self, x_j, e):
    out = x_j + e
    return out + self.in_place(e)


def guarded(self, x_j):
    try:
        return x_j.relu()
    except AttributeError:
        return None


ALIKE = {
    "relu after weights": lambda self, x_j, w: (w.view(-1, 1) * x_j).relu(),
    "edge after relu": lambda self, x_j, e: x_j.relu() + e,
    "edge after weights": lambda self, x_j, w, e: w.view(-1, 1) * x_j + e,
    "relu after shift": lambda self, x_j: (x_j + -0.5).relu(),
    "two edges": lambda self, x_j, e: x_j + e + e,
    "two weights": lambda self, x_j, e: x_j * e * e,
    "alpha": lambda self, x_j, e: torch.add(x_j, e, alpha=2),
    "targets": lambda self, x_i, x_j, w: w.view(-1, 1) * x_i,
    "difference": lambda self, x_i, x_j: x_j - x_i,
    "square": lambda self, x_j: x_j * x_j,
    "reflected": lambda self, x_j, e: 2 / (1 - x_j) - e * x_j,
    "by channel": lambda self, x_j: self.gain * x_j,
    "column": lambda self, x_j, w: x_j + w.view(-1, 1),
    "slice": lambda self, x_j: -x_j[:, :2],
    "comparison": lambda self, x_j: (x_j > 0) * x_j,
    "leaky": lambda self, x_j, e: F.leaky_relu(x_j + e, 1e-4),
    "clamp": lambda self, x_j: x_j.clamp(max=1.5),
    "in place": lambda self, x_j, e: F.relu(x_j + e, inplace=True),
    "module": lambda self, x_j: self.lin(x_j),
    "helper": lambda self, x_j: helper(x_j),
    "type": lambda self, x_j: x_j if isinstance(x_j, Tensor) else 0 * x_j,
    "hasattr": lambda self, x_j: x_j if hasattr(x_j, "grad_fn") else -x_j,
    "Function": lambda self, x_j: Doubled.apply(x_j),
    "detach": lambda self, x_j, w: x_j.detach() * w.view(-1, 1),
    "random": lambda self, x_j: F.dropout(x_j, 0.5),
    "index": lambda self, x_j, edge_index_j, size_i: x_j * edge_index_j[:, None] / size_i,
    **{f.__name__: f for f in (counting, logging, overwriting, aliased, renamed)},
    "changed by a module": changed_by_a_module,
}
if hasattr(guarded.__code__, "co_exceptiontable"):
    ALIKE["guarded"] = guarded


def arguments(device):
    return (
        draw(device, NODES, WIDTH),
        edges(device),
        draw(device, EDGES),
        draw(device, EDGES, WIDTH),
    )


def assert_runs_as(stock, ours, status, *given, wrap=lambda layer: layer):
    results = []
    for layer in (wrap(ours), stock):
        torch.manual_seed(3)
        results.append(step(layer, *given))
    assert_same(*results)
    assert tg.report(ours)[0].status == status, tg.report(ours)


def twins(pyg, device, *given, **options):
    stock = layer_of(pyg, *given, **options).to(device)
    return stock, tg.convert(copy.deepcopy(stock))


@pytest.mark.parametrize("aggr", ["sum", "mean", "softmax", ["mean", "softmax"]], ids=str)
@pytest.mark.parametrize("name", FUSED)
def test_fused_forms(pyg, device, name, aggr):
    assert_runs_as(*twins(pyg, device, FUSED[name], aggr), "fused", *arguments(device))


@pytest.mark.parametrize("name", ALIKE)
def test_what_only_resembles_one_runs_as_written(pyg, device, name):
    pair = twins(pyg, device, ALIKE[name])
    for _ in range(2):
        assert_runs_as(*pair, "partly fused", *arguments(device))
    assert pair[0].calls == pair[1].calls and all(type(x) is Tensor for x in LOG)


@pytest.mark.parametrize("name", [*FUSED, "difference", "reflected", "by channel", "comparison"])
def test_compiled(pyg, device, name):
    torch.compiler.reset()
    pair = twins(pyg, device, {**FUSED, **ALIKE}[name], "mean")
    status = "fused" if name in FUSED else "partly fused"
    compile = lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True)  # noqa: E731
    assert_runs_as(*pair, status, *arguments(device), wrap=compile)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_change_of_state_takes_effect(pyg, device, compiles):
    torch.compiler.reset()
    stock, ours = twins(pyg, device, by_state)
    run = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiles else ours
    given = arguments(device)
    for flag in (False, True, False):
        stock.flag = ours.flag = flag
        assert_runs_as(stock, ours, "fused", *given, wrap=lambda _: run)
    type(stock).message = lambda self, x_j, w: x_j.tanh()
    assert_runs_as(stock, ours, "partly fused", *given, wrap=lambda _: run)


def test_an_attribute_that_runs_code_gets_a_tensor(pyg, device):
    class Squashing:
        def __add__(self, x):
            return helper(x).tanh()

    stock, ours = twins(pyg, device, lambda self, x_j: self.eps + x_j)
    assert_runs_as(stock, ours, "fused", *arguments(device))
    stock.eps = ours.eps = Squashing()
    assert_runs_as(stock, ours, "partly fused", *arguments(device))


def test_a_replaced_function_gets_a_tensor(pyg, device, monkeypatch):
    pair = twins(pyg, device, with_map)
    assert_runs_as(*pair, "fused", *arguments(device))
    monkeypatch.setattr(F, "relu", lambda x: helper(x).tanh())
    assert_runs_as(*pair, "partly fused", *arguments(device))


@pytest.mark.parametrize(
    ("x", "w", "node_dim", "status"),
    [
        ((3, NODES, WIDTH), (EDGES, 1), -2, "fused"),
        ((3, NODES, WIDTH), (3, EDGES, WIDTH), 1, "fused"),
        ((NODES, 2, WIDTH), (EDGES, 1, 1), 0, "fused"),
        ((NODES, 2, WIDTH), (EDGES, 2, 1), 0, "fused"),
        ((NODES, 2, WIDTH), (EDGES, 1, WIDTH), 0, "partly fused"),
        ((NODES,), (EDGES,), -1, "fused"),
        ((NODES, 1), (EDGES, WIDTH), 0, "partly fused"),
        ((NODES, EDGES), (EDGES,), 0, "partly fused"),
        ((NODES, WIDTH), (2, EDGES, 1), -2, "partly fused"),
    ],
)
def test_shapes(pyg, device, x, w, node_dim, status):
    pair = twins(pyg, device, lambda self, x_j, w: w * x_j, node_dim=node_dim)
    assert_runs_as(
        *pair, status, draw(device, *x), edges(device), draw(device, *w), draw(device, 1)
    )


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32])
def test_weights_of_another_dtype(pyg, device, dtype):
    x, index, w, e = arguments(device)
    pair = twins(pyg, device, FUSED["view"])
    assert_runs_as(*pair, "fused", x, index, (3 * w.detach()).to(dtype), e)


def test_integer_features(pyg, device):
    stock, ours = twins(pyg, device, FUSED["plain"], "max")
    _, *rest = arguments(device)
    x = torch.randint(-9, 9, (NODES, WIDTH), device=device)
    assert torch.equal(ours(x, *rest), stock(x, *rest))


@pytest.mark.parametrize("aggr", ["sum", "max", "softmax"])
def test_x_may_be_changed_in_place_afterwards(pyg, device, aggr):
    def residual(layer):
        def run(x, *rest):
            x = x + 0
            x += layer(x, *rest)
            return x

        run.parameters = layer.parameters
        return run

    stock, ours = twins(pyg, device, FUSED["view"], aggr)
    given = arguments(device)
    assert_same(step(residual(ours), *given), step(residual(stock), *given))


@pytest.mark.parametrize("aggr", ["sum", "max", "softmax"])
@pytest.mark.parametrize("runner", ["eager", "func", "aot_eager", "inductor"])
@pytest.mark.parametrize("write", [lambda t: t.zero_(), lambda t: t.copy_(t.flip(0))])
def test_an_unseen_write_between_the_passes_changes_no_gradient(pyg, device, aggr, runner, write):
    stock, ours = twins(pyg, device, FUSED["all"], aggr)
    type(stock).forward = lambda self, x, index, w, e: self.propagate(index, x=x, w=w, e=e)
    x, index, w, _ = (each.detach() for each in arguments(device))
    # Every row of one-hot features has the same sum.
    e = F.one_hot(index[0] % WIDTH, WIDTH).double()
    upstream = draw(device, NODES, WIDTH).detach()
    expected = torch.func.vjp(lambda w: stock(x, index, w, e), w)[1](upstream)

    torch.compiler.reset()
    if runner == "func":
        _, backward = torch.func.vjp(lambda w: ours(x, index, w, e), w)
    else:
        run = ours if runner == "eager" else torch.compile(ours, backend=runner, fullgraph=True)
        backward = partial(torch.autograd.grad, run(x, index, w.requires_grad_(), e), w)
    for operand in (x, w, e):
        write(operand.data)
    assert_same(backward(upstream), expected)
    assert tg.report(ours)[0].status == "fused"


@pytest.mark.parametrize("aggr", ["max", "softmax"])
def test_edge_features_may_be_changed_in_place_afterwards(pyg, device, aggr):
    stock = pyg.nn.GENConv(WIDTH, WIDTH, aggr=aggr).to(device, torch.float64)
    x, index, _, edge = arguments(device)
    gradients = []
    for layer in (tg.convert(copy.deepcopy(stock)), stock):
        features = edge + 0
        out = layer(x, index, features)
        features.zero_()
        gradients.append(torch.autograd.grad(out.sum(), [x, edge]))
    assert_same(*gradients)


@pytest.mark.parametrize("step_name", ["message", "aggregate"])
def test_a_step_that_changes_the_index_in_place(pyg, device, step_name):
    def message(self, x_j, index):
        index[:9] = 2
        return x_j

    def aggregate(self, inputs, index, dim_size):
        index[:9] = 2
        return pyg.utils.scatter(inputs, index, 0, dim_size)

    def forward(self, x, edge_index):
        return self.propagate(edge_index.clone(), x=x)

    methods = {"forward": forward, step_name: locals()[step_name]}
    kind = type(f"Layer{next(NUMBERS)}", (pyg.nn.MessagePassing,), methods)
    x, index = arguments(device)[:2]
    torch.testing.assert_close(tg.convert(kind())(x.detach(), index), kind()(x.detach(), index))


def test_a_size_by_position_and_a_call_that_passes_nothing(pyg, device):
    class Sized(pyg.nn.MessagePassing):
        def forward(self, x, edge_index):
            return x if edge_index is None else self.propagate(edge_index, (NODES, NODES), x=x)

    x, index = arguments(device)[:2]
    pair = Sized(), tg.convert(Sized())
    assert_runs_as(*pair, "fused", x, index)
    assert_runs_as(*pair, "stock", x, None)


def test_a_hand_written_attention(pyg, device):
    def attention(self, x_i, x_j, index, ptr, size_i):
        self.weights = pyg.utils.softmax((x_i * x_j).sum(-1), index, ptr, size_i)
        self.weights *= 2
        return self.weights[:, None] * x_j

    stock, ours = twins(pyg, device, attention)
    assert_runs_as(stock, ours, "partly fused", *arguments(device))
    with torch.profiler.profile() as profile:
        ours(*arguments(device))
    assert "gradops::_grouped_softmax" in {event.name for event in profile.events()}
