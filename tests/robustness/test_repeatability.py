"""The same input gives the same bits."""

import pytest
import torch
from helpers import with_every_segment_kernel
from workloads import WORKLOADS, assert_same_bits

import torch_gradops as tg


@with_every_segment_kernel
@pytest.mark.parametrize("name", WORKLOADS)
def test_from_run_to_run(device, name):
    run = WORKLOADS[name](device).run
    first = run()
    for _ in range(5 if device.type == "cuda" else 1):
        assert_same_bits(run(), first)


@pytest.mark.parametrize("name", WORKLOADS)
def test_across_thread_counts(name):
    run = WORKLOADS[name](torch.device("cpu")).run
    original = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(run())
    finally:
        torch.set_num_threads(original)
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_repeated_indices_in_a_second_derivative(device):
    indices = torch.randint(3, (2, 200_000), device=device)
    values, change = torch.randn(2, 200_000, device=device)
    grad = torch.randn(3, 3, device=device, requires_grad=True)
    sparse = tg.sparse_coo_tensor(indices, values.requires_grad_(), (3, 3))
    (first,) = torch.autograd.grad(sparse, values, grad, create_graph=True)
    results = [torch.autograd.grad(first, grad, change, retain_graph=True) for _ in range(5)]
    for result in results[1:]:
        assert_same_bits(result, results[0])
    expected = torch.zeros_like(grad).double().index_put(tuple(indices), change.double(), True)
    torch.testing.assert_close(results[0][0].double(), expected, rtol=0, atol=0.01)
