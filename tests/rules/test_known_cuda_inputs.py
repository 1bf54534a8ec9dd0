"""Inputs that only the CUDA kernels can get wrong: a long group, and memory out of proportion."""

import math

import pytest
import torch

import torch_gradops as tg

MIB = 2**20


def peak_bytes(function):
    """Above what was held before, less the results."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    results = function()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), results


@pytest.mark.parametrize("num_nodes", [None, 1])
@pytest.mark.parametrize("log_entries", [24, 28])
def test_one_large_score_in_a_group_that_fills_much_memory(cuda, log_entries, num_nodes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 64 << log_entries:
        pytest.skip("too little free GPU memory")
    scores = torch.full((2**log_entries,), -23.58, device=cuda)
    scores[0] = 0
    index = torch.zeros_like(scores, dtype=torch.int32)
    right = 1 / (1 + (len(scores) - 1) * math.exp(scores[1].item()))
    first = tg.segment_softmax(scores, index, num_nodes=num_nodes)[0].item()
    assert first == pytest.approx(right, rel=1e-5)


def test_memory_follows_the_entries_and_not_num_nodes(cuda, as_if_large):
    scores = torch.zeros(10, device=cuda, requires_grad=True)
    index = torch.arange(10, device=cuda) // 2 << 20

    def step():
        out = tg.segment_softmax(scores, index, num_nodes=12 << 20)
        return out, torch.autograd.grad(out[0], scores)[0]

    scratch, (out, grad) = peak_bytes(step)
    assert out.tolist() == [0.5] * 10 and grad.tolist() == [0.25, -0.25] + [0] * 8
    assert scratch < MIB


def test_scratch_memory_of_the_attention_backward(cuda):
    nodes, each = 2**14, torch.arange(2**20, device=cuda)
    pattern = tg.Pattern.from_coo(each // 64, each % nodes, (nodes, nodes))
    operands = [torch.randn(nodes, 8, 256, device=cuda, requires_grad=True) for _ in range(3)]
    out = tg.sparse_attention(*operands, pattern)
    upstream = torch.randn_like(out)
    scratch, _ = peak_bytes(lambda: torch.autograd.grad(out, operands, upstream, retain_graph=True))
    assert scratch <= 4 * MIB  # a few floats for each row and head
