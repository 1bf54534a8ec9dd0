"""Every `MessagePassing` class of the installed PyG, beside its unconverted twin."""

import contextlib
import copy
import functools
from unittest import mock

import every_layer
import pytest
import torch
from every_layer import CASES, WIDTH, Inputs, layer_and_arguments
from layer_twins import step, tensors_in

import torch_gradops as tg

FUSED_WHOLE = """
APPNP ChebConv GCN2Conv GCNConv GENConv GINConv GINEConv GatedGraphConv GraphConv HANConv HGTConv
LGConv SAGEConv SGConv TAGConv
""".split()
SORTS = "torch_gradops.conversion.pyg.passing.utilities.adds_in_any_order"
every = pytest.mark.parametrize("name", CASES)
installed_classes = functools.cache(every_layer.installed_classes)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def built(name, inputs):
    if name not in installed_classes():
        pytest.skip("this PyG has no such class")
    try:
        return layer_and_arguments(installed_classes()[name], inputs)
    except ImportError as error:
        pytest.skip(str(error))


def results(layer, arguments):
    torch.manual_seed(1)
    if type(layer).__name__ == "LabelPropagation":
        return layer(*arguments)
    with contextlib.ExitStack() as stack:
        if type(layer).__name__ == "MeshCNNConv":
            # It makes its messages on the CPU, wherever its inputs are.
            empty = functools.partial(torch.empty, device=arguments[0].device)
            stack.enter_context(mock.patch("torch.empty", empty))
        outs, grads = step(layer, *arguments)
    return [out.detach().to_dense() for out in outs], grads


def test_the_table_has_every_class():
    assert set(installed_classes()) <= set(CASES)


@pytest.mark.parametrize("sorts", [False, True], ids=["", "as_on_a_gpu"])
@every
def test_results_and_gradients_are_pygs(name, device, sorts, monkeypatch):
    if sorts:
        monkeypatch.setattr(SORTS, lambda _: True)
    dtype = torch.float32 if name in ("PANConv", "MeshCNNConv") else torch.float64
    stock, arguments = built(name, Inputs(device, dtype))
    ours = tg.convert(copy.deepcopy(stock))
    assert type(ours) is type(stock)
    tolerance = {"rtol": 1e-9, "atol": 1e-10} if dtype == torch.float64 else {}
    given = arguments
    if name in ("GeneralConvLayer", "PDNConv"):
        # On a GPU, PyG takes the weight of any one of a node's self-loops.
        stock, given = (
            stock.cpu(),
            [t.detach().cpu().requires_grad_(t.requires_grad) for t in given],
        )
    for _ in range(2):
        actual, expected = results(ours, arguments), results(stock, given)
        torch.testing.assert_close(actual, expected, check_device=given is arguments, **tolerance)
    assert tg.report(ours)[0].status != "stock", tg.report(ours)


@every
def test_same_bits_twice(name, cuda):
    inputs = Inputs(cuda, torch.float32, nodes=12 if name == "SparseLinear" else 300, edges=20_000)
    layer, arguments = built(name, inputs)
    first, second = (results(tg.convert(copy.deepcopy(layer)), arguments) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["HEATConv", "NeighborEmbedding", "RGATConv"])
def test_a_layers_own_selections_have_no_atomic_gradient(name, monkeypatch):
    monkeypatch.setattr(SORTS, lambda _: True)
    layer, arguments = built(name, Inputs("cpu"))
    waiting, kinds = [tg.convert(layer)(*arguments).grad_fn], set()
    while waiting:
        node = waiting.pop()
        kinds.add(node.name())
        waiting += [each for each, _ in node.next_functions if each is not None]
    assert "GradopsGatherBackward" in kinds
    assert not kinds & {"IndexSelectBackward0", "EmbeddingBackward0"}


def test_the_last_of_a_nodes_self_loops_gives_its_weight(pyg, device):
    stock, x = pyg.nn.GCNConv(2, 2).double(), torch.randn(3, 2, dtype=torch.float64)
    index, weights = torch.randint(3, (2, 3000)), torch.rand(3000, dtype=torch.float64)
    ours = tg.convert(copy.deepcopy(stock)).to(device)
    moved = x.to(device), index.to(device), weights.to(device)
    torch.testing.assert_close(ours(*moved).cpu(), stock(x, index, weights))


@pytest.mark.parametrize("name", FUSED_WHOLE)
def test_fused_layers_save_nothing_for_each_edge_and_channel(name, device):
    inputs = Inputs(device, torch.float32, nodes=12, edges=2000)
    layer, arguments = built(name, inputs)
    if name == "GENConv":
        # With a map of the edges' features, the map's result is what it was given.
        layer, arguments[2] = type(layer)(WIDTH, WIDTH).to(device), inputs("wide")
    assert tg.report(tg.convert(layer))[0].status == "fused"
    given, saved = {t.data_ptr() for t in tensors_in(arguments)}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(*arguments)
    assert tg.report(layer)[0].status == "fused"
    edges = inputs.edges * (3 if name == "HGTConv" else 1)
    large = [t for t in saved if t.data_ptr() not in given and t.numel() >= edges * WIDTH / 2]
    # A softmax reads the edges' features again, and the caller may have changed them by then.
    torch.testing.assert_close(large, [arguments[2]] if name == "GENConv" else [], rtol=0, atol=0)


@pytest.mark.parametrize("name", [*FUSED_WHOLE, "EdgeConv", "PNAConv", "AGNNConv", "RGCNConv"])
def test_autocast_gives_pygs_dtypes(name, device):
    stock, arguments = built(name, Inputs(device, torch.float32))
    ours = tg.convert(copy.deepcopy(stock))
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = (tensors_in(layer(*arguments)) for layer in (ours, stock))
    for got, right in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, right, rtol=0, atol=0.05 * right.abs().max().item())
    sum(out.float().sum() for out in actual).backward()


@pytest.mark.parametrize("name", [*FUSED_WHOLE, "EdgeConv", "PNAConv", "AGNNConv", "RGCNConv"])
def test_compiled(name, device):
    stock, arguments = built(name, Inputs(device))
    ours = tg.convert(copy.deepcopy(stock))
    torch.compiler.reset()
    is_whole = (
        name in "SAGEConv GINConv GINEConv GENConv GraphConv EdgeConv PNAConv HANConv".split()
    )
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=is_whole)
    torch.testing.assert_close(results(compiled, arguments), results(stock, arguments))
    expected = "fused" if name in FUSED_WHOLE else "partly fused"
    assert tg.report(ours)[0].status == expected


class WithoutLoops(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index):
        return self.layer(x, edge_index[:, edge_index[0] != edge_index[1]])


@pytest.mark.parametrize(
    "name", "GCNConv SAGEConv GENConv EdgeConv AGNNConv GATConv GATv2Conv TransformerConv".split()
)
def test_traced_with_a_number_of_edges_that_depends_on_data(name, device):
    stock = WithoutLoops(built(name, Inputs(device))[0])
    ours = tg.convert(copy.deepcopy(stock))
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for nodes, edges in ((12, 60), (15, 71)):
        inputs = Inputs(device, nodes=nodes, edges=edges)
        arguments = inputs("x"), inputs("index")
        torch.testing.assert_close(results(compiled, arguments), results(stock, arguments))
    exported = torch.export.export(ours, arguments).module()
    torch.testing.assert_close(exported(*arguments), stock(*arguments))
    loops_alone = arguments[0], arguments[1][:1].repeat(2, 1)
    torch.testing.assert_close(exported(*loops_alone), stock(*loops_alone))


def test_the_docs_have_the_reports_table(pyg):
    if not pyg.__version__.startswith("2.8") or pyg.typing.WITH_PYG_LIB:
        pytest.skip("the table is of PyG 2.8 alone")
    assert every_layer.TABLE_IN_DOC.search(every_layer.DOC.read_text())[0] == every_layer.table()
