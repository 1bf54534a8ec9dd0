"""Sparse results and gradients own their indices, and the caller's stay ordinary memory."""

from functools import partial

import pytest
import torch
from helpers import randn, run_python
from patterns import COO, CSR, index_tensors, random_mask, rebuild, stored, to_sparse
from torch.utils.checkpoint import checkpoint

import torch_gradops as tg

CROW, COL, OTHER_COL = [0, 2, 4], [0, 1, 0, 2], [1, 2, 0, 1]
layouts = pytest.mark.parametrize("layout", [COO, CSR], ids=["coo", "csr"])


def matrix(device, col=None):
    crow, values = torch.tensor(CROW, device=device), torch.arange(1.0, 5, device=device)
    col = torch.tensor(COL, device=device) if col is None else col
    return torch.sparse_csr_tensor(crow, col, values, (2, 3))


@pytest.mark.parametrize("owner", ["numpy", "torch"])
def test_indices_that_numpy_holds_stay_with_it(owner):
    array = pytest.importorskip("numpy").array(COL)
    col = torch.from_numpy(array) if owner == "numpy" else torch.tensor(COL)
    array = col.numpy() if owner == "torch" else array
    out = tg.softmax(matrix("cpu", col), 1)
    array[0] = 2
    col[1] = 0
    assert array.tolist() == col.tolist() == [2, 0, 0, 2]
    assert out.col_indices().tolist() == COL


READERS = """
import threading, torch, torch_gradops as tg
x = torch.randn(300, 4, requires_grad=True)
for _ in range(60):
    a = (torch.rand(300, 300) < 0.1).float().to_sparse_csr()
    with tg.patch():
        y = torch.sparse.mm(a, x), tg.mm(a, x), tg.softmax(a, 1)
    threads = [threading.Thread(target=lambda: a @ x.detach()) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
"""


def test_threads_that_only_read_do_not_abort():
    result = run_python("-c", READERS)
    assert result.returncode == 0, result.stderr


def test_record_stream_protects_the_indices(cuda):
    count = 1 << 20
    col = torch.arange(count, device=cuda)
    crow, values = torch.tensor([0, count], device=cuda), torch.ones(count, device=cuda)
    tg.softmax(torch.sparse_csr_tensor(crow, col, values, (1, count)), 1)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        seen = col.clone()
    col.record_stream(side)
    del col
    litter = [torch.full((count,), -1, device=cuda) for _ in range(4)]
    torch.cuda.synchronize()
    assert torch.equal(seen, torch.arange(len(litter[0]), device=cuda))


def test_replays_follow_new_indices_while_earlier_results_live(cuda):
    col = torch.tensor(COL, device=cuda)
    x = matrix(cuda, col)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        seen = col + 0
    earlier = tg.softmax(x, 1)
    with torch.cuda.graph(ours := torch.cuda.CUDAGraph()):
        out = tg.softmax(x, 1)
    col.copy_(torch.tensor(OTHER_COL))
    graph.replay(), ours.replay()
    assert out.col_indices().tolist() == seen.tolist() == OTHER_COL
    assert earlier.col_indices().tolist() == COL


def test_a_tensor_built_from_a_parameter_follows_its_optimizer(device):
    x = matrix(device)
    scores = x.values().clone().requires_grad_()
    sparse = tg.sparse_csr_tensor(*index_tensors(x), scores, x.shape)
    for expected in ([0.5, 1, 1.5, 2], [0.25, 0.5, 0.75, 1]):
        scores.grad = None
        tg.values(sparse).square().sum().backward(retain_graph=True)
        torch.optim.SGD([scores], 0.25).step()
        assert tg.values(sparse).tolist() == expected


def by_hook(tensor, seen):
    tensor.register_hook(seen.append)


def by_node_hook(tensor, seen):
    tensor.grad_fn.register_prehook(lambda grads: seen.append(grads[0]))


def by_later_node_hook(tensor, seen):
    tensor.grad_fn.register_hook(lambda _, grads: seen.append(grads[0]))


@layouts
@pytest.mark.parametrize("of", ["input", "result"])
@pytest.mark.parametrize("way", [by_hook, by_node_hook, by_later_node_hook, "retain", "grad"])
def test_a_gradient_between_two_of_our_nodes_is_copied_for_whoever_looks(device, layout, of, way):
    if (layout, way) == (CSR, "retain"):
        pytest.skip("PyTorch can't retain a CSR gradient")
    x = to_sparse(randn((6, 5), device), random_mask((6, 5)), layout)
    scores = stored(x).clone().requires_grad_()
    built = rebuild(x, scores)
    out = tg.softmax(built, 1)
    tensor, seen, upstream = built if of == "input" else out, [], torch.randn_like(scores)
    if way == "grad":
        seen += torch.autograd.grad(tg.values(out), [tensor, scores], upstream)[:1]
    else:
        tensor.retain_grad() if way == "retain" else way(tensor, seen)
        tg.values(out).backward(upstream)
    (gradient,) = seen or [tensor.grad]
    before = upstream.clone()
    for part in (*index_tensors(gradient), stored(gradient)):
        part.zero_()
    assert all(map(torch.equal, index_tensors(out), index_tensors(x)))
    assert index_tensors(x)[-1].any() and torch.equal(upstream, before)


@layouts
def test_a_step_copies_the_indices_once_for_the_constructor_and_once_for_the_result(layout):
    x = to_sparse(randn((60, 50), "cpu"), random_mask((60, 50)), layout)
    scores = stored(x).clone().requires_grad_()
    shape = list(index_tensors(x)[-1].shape)
    build = (
        partial(tg.sparse_coo_tensor, is_coalesced=True) if x.is_sparse else tg.sparse_csr_tensor
    )
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profile:
        out = tg.softmax(build(*index_tensors(x), scores, x.shape), 1)
        tg.values(out).backward(torch.ones_like(scores))
    copies = [
        event
        for event in profile.kineto_results.events()
        if event.name() == "aten::clone" and event.shapes()[0] == shape
        if event.dtypes()[0] == "long int"
    ]
    assert len(copies) == 2


@pytest.mark.parametrize("repeats", [False, True], ids=["sorted", "repeated"])
def test_second_derivatives_through_the_coo_constructor_of_pytorch(device, repeats):
    indices = torch.tensor([[0, 0, 1, 1, 0], [0, 1, 0, 2, 1]], device=device)[:, : 4 + repeats]

    def function(values):
        return tg.values(tg.softmax(torch.sparse_coo_tensor(indices, values, (2, 3)), 1))

    values = randn(indices.shape[1:], device, torch.float64).requires_grad_()
    assert torch.autograd.gradgradcheck(function, values)

    def penalty(t):
        return torch.autograd.grad(function(t).sin().sum(), t, create_graph=True)[0].square().sum()

    checkpointed = checkpoint(penalty, values, use_reentrant=False)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, values) for y in (checkpointed, penalty(values)))
    )


def test_values_that_a_tensor_no_longer_holds_get_no_gradient(device):
    x = torch.eye(3, device=device).to_sparse().requires_grad_()
    values = tg.values(x)
    with torch.no_grad():
        x.copy_(torch.eye(3, device=device).flip(0).to_sparse())
    with pytest.raises(RuntimeError, match="given other entries"):
        values.sum().backward()
