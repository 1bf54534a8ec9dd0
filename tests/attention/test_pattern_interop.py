"""A `Pattern` beside SciPy, PyG's `Data` and data loaders."""

import pytest
import torch
from attention_oracles import mixed, tiny
from errors import raises
from helpers import randn
from torch.utils.data import DataLoader

import torch_gradops as tg
from torch_gradops import Pattern


def assert_holds(pattern, graph, device):
    assert (pattern.shape, pattern.device.type) == (graph.shape, torch.device(device).type)
    expected = graph.row, graph.col
    torch.testing.assert_close(pattern.indices(), expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_a_scipy_matrix_keeps_the_order_of_its_data(layout, kind):
    sparse, graph = pytest.importorskip("scipy.sparse"), mixed("cpu")
    entries = randn((graph.nnz,), "cpu").double().numpy(), (graph.row.numpy(), graph.col.numpy())
    matrix = getattr(sparse, f"{layout}_{kind}")(entries, shape=graph.shape)
    x = randn((graph.shape[1], 3), "cpu").double()
    product = tg.spmm(Pattern.from_tensor(matrix), torch.from_numpy(matrix.data), x)
    torch.testing.assert_close(product, torch.from_numpy(matrix @ x.numpy()))
    with raises("from_tensor", "sparse", "lil", "tocsr", error=ValueError):
        Pattern.from_tensor(matrix.tolil())


def test_the_transpose_shares_the_arrays(device):
    graph = mixed(device)
    transposed = graph.pattern.t()
    assert_holds(transposed, graph.T, device)
    assert {*map(id, transposed.tensors)} == {*map(id, graph.pattern.tensors)}


@pytest.mark.parametrize("check", [True, False])
def test_an_uncoalesced_tensor_is_refused(device, check):
    sparse = torch.sparse_coo_tensor([[1, 0], [0, 1]], [10.0, 1.0], (2, 2), device=device)
    with raises("Pattern.from_tensor", "sparse", "coalesce", "from_coo", error=ValueError):
        Pattern.from_tensor(sparse, check=check)


def test_the_indices_are_the_callers_to_change(device):
    graph = tiny(device)
    for index in graph.pattern.indices():
        index.zero_()
    assert_holds(graph.pattern, graph, device)


def test_to_ignores_a_dtype(device):
    graph, half = tiny("cpu"), torch.float16
    pattern = graph.pattern
    for same in (pattern.to(half), pattern.to(dtype=half), pattern.to("cpu", True), pattern.cpu()):
        assert same is pattern
    for moved in (
        pattern.to(device, half),
        pattern.to(device=device, dtype=half, non_blocking=True),
        pattern.to(torch.ones(1, dtype=half, device=device)),
    ):
        assert_holds(moved, graph, device)
        assert {t.dtype for t in moved.tensors} == {torch.int32}
    assert pattern.to(copy=True).tensors[0].data_ptr() != pattern.tensors[0].data_ptr()


def test_it_moves_with_a_data_object(pyg, device):
    graph = tiny("cpu")
    data = pyg.data.Data(x=torch.ones(3, 2), pattern=graph.pattern)
    assert_holds(data.to(device).pattern, graph, device)
    assert_holds(data.cpu().pattern, graph, "cpu")
    assert data.to("meta").pattern.device.type == "meta"


def test_a_loader_pins_it(pyg, cuda):
    graph = tiny("cpu")
    samples = [pyg.data.Data(pattern=graph.pattern), {"pattern": graph.pattern}]
    data, plain = DataLoader(samples, batch_size=None, pin_memory=True)
    for pattern in (data.pattern, plain["pattern"]):
        assert all(t.is_pinned() for t in pattern.tensors if len(t))
    assert_holds(data.cuda(non_blocking=True).pattern, graph, cuda)
    assert_holds(plain["pattern"].cuda(), graph, cuda)
