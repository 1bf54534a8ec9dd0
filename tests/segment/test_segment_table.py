"""An unsorted `index` whose groups are summed in a table, instead of being sorted."""

import math

import pytest
import torch
from helpers import check_segments, forward_backward, kinds, randn, threshold, upstream
from oracles import Groups, assert_close, softmax
from patterns import segments, uniform_lengths

import torch_gradops as tg

LENGTHS = [3, 2, 5, 0, 9000, 4, 1, 30, 70_000, 6, 2000, 2]

pytestmark = pytest.mark.usefixtures("as_if_large")


def shuffled(lengths, device):
    index = segments(lengths, device)[1]
    return index[torch.randperm(len(index), device=device)]


@pytest.mark.parametrize("heads", [1, 2, 3, 4])
def test_one_window_and_several(cuda, dtype, heads):
    lengths = uniform_lengths(3000, 4)
    index = shuffled(lengths, cuda)
    src = randn((len(index), heads), cuda, dtype)
    check_segments(src, index, num_nodes=len(lengths))
    with threshold("table_window_kb", 5):
        check_segments(src, index, num_nodes=len(lengths))
    with threshold("table_most_cells", 0):
        check_segments(src, index, num_nodes=len(lengths))


@kinds
def test_bits_do_not_depend_on_the_order_of_entries(cuda, kind):
    index = shuffled(LENGTHS, cuda)
    src = randn((len(index),), cuda)
    grad, order = upstream(src), torch.randperm(len(index), device=cuda)

    def run(pick):
        grouping = {"index": index[pick], "num_nodes": len(LENGTHS)}
        return forward_backward(lambda t: kind.segment(t, **grouping), src[pick], grad[pick])

    for given, reordered in zip(run(...), run(order), strict=True):
        assert torch.equal(given[order], reordered)


@kinds
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_groups_of_very_different_size(device, kind, size):
    index = shuffled(LENGTHS, device)
    odd = index % 2 == 1
    src = randn((len(index), 2), device).T + torch.where(odd, 1e4, -1e4)
    grad = upstream(src) * torch.where(odd, size, 1e-12)
    grouping = {"index": index, "num_nodes": len(LENGTHS), "dim": 1}
    out, result = forward_backward(lambda t: kind.segment(t, **grouping), src, grad)
    assert_close(out.T, kind.oracle(src.T, Groups(index)))
    assert_close(result.T, kind.grad_oracle(grad.T, out.T, Groups(index)))


@kinds
@pytest.mark.parametrize("safe", [False, True], ids=["plain", "safe"])
def test_non_finite_values_act_as_in_a_dense_row(device, kind, safe):
    inf, nan = math.inf, math.nan
    odd = [[inf, 1, 2], [-inf, 1, 2], [inf, -inf, 2], [inf, inf, 2], [nan, 1, inf], [-inf] * 3]
    odd = torch.tensor([*odd, [0, 0, 0], [1, 2, 3]], device=device)
    usual = randn(odd.shape, device)
    grouping = {"index": torch.arange(8, device=device).repeat(3), "num_nodes": 8, "safe": safe}
    for src, grad in ((odd, usual), (usual, odd)):
        expected = forward_backward(lambda t: kind.function(t, 1, safe=safe), src, grad)
        actual = forward_backward(
            lambda t: kind.segment(t.T.flatten(), **grouping).view(3, 8).T, src, grad
        )
        torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("heads", [1, 2, 3, 4, 8, 16])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_on_the_cpu(dtype, heads, index_dtype):
    for lengths in (LENGTHS, uniform_lengths(700, 4), [1, 0, 2]):
        index = shuffled(lengths, "cpu").to(index_dtype)
        src = randn((len(index), heads), "cpu", dtype)
        check_segments(src, index)
        check_segments(src, index.sort().values, num_nodes=len(lengths))


def test_cpu_bits_do_not_depend_on_the_threads():
    index = shuffled(LENGTHS, "cpu")
    src = randn((len(index), 3), "cpu") * 30
    grad, usual, results = upstream(src), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(forward_backward(lambda t: tg.segment_softmax(t, index), src, grad))
    finally:
        torch.set_num_threads(usual)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_few_huge_keys_need_no_table_of_their_size(device):
    index = torch.tensor([2**31 - 1, 5, 2**30, 5, 2**31 - 1], device=device)
    out = tg.segment_softmax(torch.zeros(5, device=device), index)
    assert out.tolist() == [0.5, 0.5, 1, 0.5, 0.5]


def test_on_the_cpu_the_index_may_be_reused_before_the_backward_pass():
    index = shuffled(LENGTHS[:4], "cpu")
    src = randn((len(index),), "cpu").requires_grad_()
    grad = upstream(src)
    _, expected = forward_backward(lambda t: tg.segment_softmax(t, index), src, grad)
    out = tg.segment_softmax(src, index)
    index.zero_()
    assert torch.equal(torch.autograd.grad(out, src, grad)[0], expected)


def test_a_graph_traced_for_the_table_runs_where_there_is_none(device):
    index = shuffled(LENGTHS[:8], device)
    src = randn((len(index), 2), device, torch.float64)
    out = torch.ops.gradops._grouped_softmax(src, index, [8], None, 0, False, False)
    assert_close(out, softmax(src, Groups(index)))
