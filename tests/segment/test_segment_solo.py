"""Everyday sizes on CUDA, where one launch does everything and each block works alone."""

import itertools

import pytest
import torch
from helpers import (
    LAYOUTS,
    check_segments,
    forward_backward,
    kernels_of,
    kinds,
    ops,
    randn,
    threshold,
    traced,
    upstream,
)
from oracles import Groups, assert_close, softmax
from patterns import (
    DISTRIBUTIONS,
    index_dtypes,
    segments,
    uniform_lengths,
)

import torch_gradops as tg

all_heads = pytest.mark.parametrize("heads", [1, 2, 3, 8, 32, 33])


@pytest.fixture(params=[128, 1024])
def block_threads(request):
    with threshold("solo_least_threads", request.param):
        yield


def geometry(heads, device, dtype=torch.float32):
    with traced() as facts:
        tg.segment_softmax(randn((2, heads), device, dtype), ptr=segments([2], device)[0])
    return facts


def check(lengths, heads, device, dtype=torch.float32, mean=0.0, index_dtype=torch.int64):
    """By offsets, and by keys with an order that moves nothing, and with one that does."""
    ptr, index = segments(lengths, device, index_dtype)
    src = randn((len(index), heads), device, dtype, mean)
    shuffled = index[torch.randperm(len(index), device=device)]
    counted = {"num_nodes": len(lengths) + 16}  # enough that long groups don't seem the rule
    for by, grouping in ((index, {"ptr": ptr}), (index, counted), (shuffled, counted)):
        with traced() as facts:
            check_segments(src, by, f"lengths={list(map(int, lengths[:12]))}", **grouping)
        assert "solo" in facts


@all_heads
def test_groups_ending_around_edges(cuda, dtype, heads, block_threads):
    sizes = geometry(heads, cuda, dtype)
    for size, shift in itertools.product(
        {sizes["tile_entries"], sizes["band_entries"]}, (-1, 0, 1)
    ):
        ends = [0, 5, size + shift, 2 * size + shift, 2 * size + 3, 5 * size + shift]
        check(torch.tensor(ends).diff(), heads, cuda, dtype)


@all_heads
def test_overhangs(cuda, heads, block_threads):
    """A group that begins `reach` entries before an edge, and one that ends as far after one."""
    tile = geometry(heads, cuda)["tile_entries"]
    ends = [0]
    reaches = [r for r in (1, 7, 8, 9, 15, 16, 17, 255, 256, 257, 272, 273) if r < tile // 2]
    for i, reach in enumerate(reaches):
        first, second = (2 * i + 1) * tile, (2 * i + 2) * tile
        ends += [first - reach, first + 1, second - 1, second + reach]
    check(torch.tensor(ends).diff(), heads, cuda)


@pytest.mark.parametrize("heads", [1, 3])
def test_the_last_group_is_not_compared_with_padding(cuda, heads):
    tile = geometry(heads, cuda)["tile_entries"]
    for lengths in ([1], [3, 2], [5, 3], [250, 9], [tile - 2, 1], [tile - 2, 5], [2 * tile + 3]):
        check(lengths, heads, cuda, mean=-1000.0)


@index_dtypes
@pytest.mark.parametrize("heads", [1, 8])
def test_runs_of_empty_groups(cuda, heads, index_dtype, block_threads):
    tile, gap = geometry(heads, cuda)["tile_entries"], [0] * 900
    lengths = [*gap, 3, *gap, tile - 3, *gap, tile + 1, *gap, 2, *gap]
    check(lengths, heads, cuda, index_dtype=index_dtype)
    sparse = torch.randint(1, 30, (20_000,)) * (torch.rand(20_000) < 0.03)
    check(sparse, heads, cuda, index_dtype=index_dtype)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(("heads", "dtype"), [(1, torch.float32), (8, torch.bfloat16)], ids=str)
def test_degree_distributions(cuda, name, heads, dtype):
    multiprocessors = torch.cuda.get_device_properties(cuda).multi_processor_count
    most = min(8000 * multiprocessors, 2**20)
    lengths = DISTRIBUTIONS[name](most // heads)
    check(lengths[lengths.cumsum(0) * heads <= most], heads, cuda, dtype)


@kinds
@pytest.mark.parametrize("arrange", LAYOUTS)
@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 1), (3, 40)], ids=str)
def test_layouts_and_leading_dims(cuda, kind, arrange, shape):
    ptr, index = segments([*uniform_lengths(200, 8), 2500], cuda)
    outer, inner = shape[:1], shape[1:]
    src = arrange(randn((*outer, len(index), *inner), cuda))
    grad, dim = arrange(upstream(src)), len(outer)
    with traced() as facts:
        results = forward_backward(lambda t: kind.segment(t, ptr=ptr, dim=dim), src, grad)
    assert "solo" in facts
    src, grad, out, result = (t.movedim(dim, 0) for t in (src, grad, *results))
    assert_close(out, kind.oracle(src, Groups(index)))
    assert_close(result, kind.grad_oracle(grad, out, Groups(index)))


def test_keys_of_two_dims(cuda):
    index = segments([*uniform_lengths(300, 8), 5000, 1, 700], cuda)[1]
    src, keys = randn((len(index),), cuda), torch.stack([index // 7, index % 7])
    with traced() as facts:
        out = ops._grouped_softmax(src, keys, [44, 7], None, 0, False, False)
    assert "solo" in facts
    assert_close(out, softmax(src, Groups(index)))


@pytest.mark.parametrize("heads", [1, 8])
def test_one_launch_and_no_memory_but_the_result(cuda, heads):
    ptr, index = segments(uniform_lengths(2000, 8), cuda)
    src = randn((len(index), heads), cuda)
    for call in (
        lambda: tg.segment_softmax(src, ptr=ptr),
        lambda: ops.segment_softmax_grad(src, src, ptr),
    ):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        kernels = kernels_of(call)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
        assert kernels.count("_kernel") == kernels.count("solo_kernel") == 1
        assert "Memset" not in kernels


def test_a_few_huge_groups_are_not_read_by_each_of_their_tiles(cuda):
    ptr, index = segments([200_000, 90_000], cuda)
    for grouping in ({"ptr": ptr}, {"num_nodes": 2}, {}):
        with traced() as facts:
            check_segments(randn((len(index),), cuda), index, **grouping)
        assert "solo" not in facts
