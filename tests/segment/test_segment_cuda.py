"""Groups on both sides of each size at which the CUDA segment engine takes another way."""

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
from message_oracles import assert_rows_match, reduced
from oracles import Groups, assert_close, softmax
from patterns import DISTRIBUTIONS, index_dtypes, segments, uniform_lengths

import torch_gradops as tg

all_heads = pytest.mark.parametrize("heads", [1, 2, 3, 8, 33, 70])


@pytest.fixture(params=["small_tiles", "full_tiles"])
def tiles(request):
    if request.param == "full_tiles":
        request.getfixturevalue("as_if_large")


def sizes_of(heads, device, dtype=torch.float32):
    with traced() as facts:
        tg.segment_softmax(randn((2, heads), device, dtype), ptr=segments([2], device)[0])
    return facts


def check_one_way(src, index, groups, /, **grouping):
    """Small integers have ties, and exact sums."""
    src = (src * 2).round()
    for reduce in ("sum", "mean", "max", "min"):
        grad = upstream(src.new_empty(groups, src.shape[1]))
        with threshold("tile_most_channels", src.shape[1]):
            actual = forward_backward(
                lambda t, how=reduce: tg.segment_reduce(t, **grouping, reduce=how), src, grad
            )
        expected = forward_backward(
            lambda t, how=reduce: reduced(t, index, groups, how), src.double(), grad.double()
        )
        for got, right in zip(actual, expected, strict=True):
            assert_rows_match(got, right.to(got.dtype).double(), reduce)
    sums = reduced(src.double().exp(), index, groups, "sum")
    result, gradient = forward_backward(
        lambda t: tg.segment_logsumexp(t, **grouping), src, torch.ones_like(grad)
    )
    torch.testing.assert_close(result, sums.log().to(src.dtype))
    assert_close(gradient, softmax(src, Groups(index)))


def check(lengths, heads, device, dtype=torch.float32, index_dtype=torch.int64):
    """Every formula: by offsets, and by keys with an order that moves nothing and one that does."""
    ptr, index = segments(lengths, device, index_dtype)
    src = randn((len(index), heads), device, dtype)
    shuffled = index[torch.randperm(len(index), device=device)]
    check_segments(src, index, "ptr", ptr=ptr)
    check_one_way(src, index.long(), len(lengths), ptr=ptr)
    # Without a number of groups, an index does not take the table.
    check_segments(src, index, "sorted")
    check_segments(src, shuffled, "shuffled")
    check_one_way(src, shuffled.long(), len(lengths), index=shuffled, num_nodes=len(lengths))


@all_heads
def test_lengths_around_each_class(cuda, dtype, heads, tiles):
    lengths = torch.tensor([2**bits + shift for bits in range(12) for shift in (-1, 0, 1)] * 2)
    check(lengths[torch.randperm(len(lengths))], heads, cuda, dtype)


@all_heads
def test_groups_that_end_around_the_overhang(cuda, dtype, heads, tiles):
    sizes = sizes_of(heads, cuda, dtype)
    tile, overhang = sizes["tile_entries"], sizes["overhang"]
    for end in (tile - 1, tile, *range(tile + overhang - 5, tile + overhang + 2)):
        ptr, index = segments([tile - 3, end - tile + 3, 3], cuda)
        check_segments(randn((len(index), heads), cuda, dtype), index, f"end={end}", ptr=ptr)


@all_heads
def test_groups_of_several_windows_and_long_ones(cuda, dtype, heads, tiles):
    sizes = sizes_of(heads, cuda, dtype)
    window, most = sizes["window_entries"], sizes["most_whole_entries"]
    lengths = [window, 1, window + 1, 2 * window, most, most + 1, 0, 0, 2 * most + 3, 2, most + 7]
    check(lengths, heads, cuda, dtype)


@pytest.mark.parametrize("heads", [1, 8])
@pytest.mark.parametrize("pieces", [1, 3])
def test_pieces_of_several_tiles(cuda_as_if_large, heads, pieces):
    most = sizes_of(heads, cuda_as_if_large)["most_whole_entries"]
    with threshold("tile_most_pieces", pieces), threshold("tile_most_waiting", 0):
        check([5, 6 * most, most + 1, 7, 8 * most + 9], heads, cuda_as_if_large)


@pytest.mark.parametrize("heads", [1, 8])
def test_lengths_around_the_most_that_wait(cuda_as_if_large, heads):
    with threshold("tile_most_waiting", 1), threshold("tile_most_pieces", 50):
        most = sizes_of(heads, cuda_as_if_large)["most_waiting_entries"]
        check([3, most, most + 1, most // 9, 5], heads, cuda_as_if_large)


@kinds
@pytest.mark.parametrize("heads", [1, 8, 70])
@pytest.mark.parametrize("polls", [0, 3])
def test_blocks_that_give_up_waiting_change_no_bit(cuda_as_if_large, kind, dtype, heads, polls):
    device = cuda_as_if_large
    most = sizes_of(heads, device, dtype)["most_whole_entries"]
    ptr, index = segments([7, most + 1, 20 * most, 2, 3 * most], device)
    src = randn((len(index), heads), device, dtype)
    arguments = lambda t: kind.segment(t, ptr=ptr), src, upstream(src)
    expected = forward_backward(*arguments)
    with threshold("tile_most_polls", polls):
        assert all(map(torch.equal, forward_backward(*arguments), expected))


def test_a_group_whose_blocks_cannot_all_run_at_once(cuda_as_if_large):
    with threshold("tile_most_waiting", 16):
        most = sizes_of(8, cuda_as_if_large)["most_waiting_entries"]
        ptr, index = segments([3, most, 5], cuda_as_if_large)
        check_segments(randn((len(index), 8), cuda_as_if_large), index, "ptr", ptr=ptr)


@index_dtypes
@pytest.mark.parametrize("heads", [1, 8])
def test_runs_of_empty_groups(cuda, heads, index_dtype, tiles):
    tile, gap = sizes_of(heads, cuda)["tile_entries"], [0] * 20_000
    check(
        [*gap, 3, *gap, tile - 3, *gap, 9 * tile, *gap, 2, *gap],
        heads,
        cuda,
        index_dtype=index_dtype,
    )
    sparse = torch.randint(1, 30, (20_000,)) * (torch.rand(20_000) < 0.03)
    check(sparse, heads, cuda, index_dtype=index_dtype)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(("heads", "dtype"), [(1, torch.float32), (8, torch.bfloat16)], ids=str)
def test_degree_distributions(cuda, name, heads, dtype):
    check(DISTRIBUTIONS[name](2**20 // heads), heads, cuda, dtype)


@pytest.mark.parametrize("length", [3, 40, 700, 100_000])
def test_a_group_does_not_see_its_neighbours(cuda, dtype, length):
    ptr, index = segments([length, length, 0, length, length, length], cuda)
    src = randn((len(index), 2), cuda, dtype, mean=-1000.0)
    src[0], src[2 * length], src[-1] = torch.nan, torch.inf, torch.nan
    clean, out = (index == 1) | (index == 4), tg.segment_softmax(src, ptr=ptr)
    assert_close(out[clean], softmax(src[clean], Groups(index[clean])))
    assert out[~clean].isnan().all()
    for reduce, function in (("max", torch.amax), ("min", torch.amin)):
        expected = function(src.view(5, length, 2), 1)
        actual = tg.segment_reduce(src, ptr=ptr, reduce=reduce)[[0, 1, 3, 4, 5]]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@kinds
@pytest.mark.parametrize("arrange", LAYOUTS)
@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 1), (3, 2), (3, 40)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_layouts_and_leading_dims(cuda, kind, arrange, shape, dtype):
    ptr, index = segments([*uniform_lengths(200, 8), 2500, 30_001], cuda)
    outer, inner = shape[:1], shape[1:]
    src = arrange(randn((*outer, len(index), *inner), cuda, dtype))
    grad, dim = arrange(upstream(src)), len(outer)
    results = forward_backward(lambda t: kind.segment(t, ptr=ptr, dim=dim), src, grad)
    src, grad, out, result = (t.movedim(dim, 0) for t in (src, grad, *results))
    assert_close(out, kind.oracle(src, Groups(index)))
    assert_close(result, kind.grad_oracle(grad, out, Groups(index)))


@pytest.mark.parametrize("entries", [1, 7, 50_000])
def test_keys_of_no_dims_make_one_group(cuda, entries, tiles):
    src, keys = randn((entries,), cuda), torch.empty(0, entries, dtype=torch.int64, device=cuda)
    out = ops._grouped_softmax(src, keys, [], None, 0, False, False)
    assert_close(out, softmax(src, Groups(keys.new_zeros(entries))))


def test_keys_of_two_dims(cuda, tiles):
    index = segments([*uniform_lengths(300, 8), 50_000, 1, 700], cuda)[1]
    src, keys = randn((len(index),), cuda), torch.stack([index // 7, index % 7])
    out = ops._grouped_softmax(src, keys, [44, 7], None, 0, False, False)
    assert_close(out, softmax(src, Groups(index)))


@pytest.mark.parametrize("heads", [1, 8])
def test_the_same_bits_on_every_run(cuda, heads):
    """Groups find their places in a class in any order."""
    ptr, index = segments(DISTRIBUTIONS["powerlaw"](2**22 // heads), cuda)
    src = randn((len(index), heads), cuda)
    first = tg.segment_softmax(src, ptr=ptr)
    assert all(torch.equal(tg.segment_softmax(src, ptr=ptr), first) for _ in range(5))


def test_many_short_problems_take_no_memory_but_the_result(cuda):
    ptr, src = segments([1, 2], cuda)[0], randn((100_000, 3), cuda)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    out = tg.segment_softmax(src, ptr=ptr, dim=1)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
    torch.testing.assert_close(out[:, 1:], src[:, 1:].softmax(1))


def test_a_small_input_takes_one_launch_and_no_memory_but_the_result(cuda):
    ptr, index = segments(uniform_lengths(200, 8), cuda)
    src = randn((len(index),), cuda)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    kernels = kernels_of(lambda: ops.segment_softmax_grad(src, src, ptr))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
    assert kernels.count("_kernel") == kernels.count("tiles_kernel") == 1
    assert "Memset" not in kernels


@pytest.mark.parametrize("channels", [1, 256])
def test_only_narrow_reductions_take_tiles(cuda, channels):
    ptr, index = segments(uniform_lengths(200, 8), cuda)
    with traced() as facts:
        tg.segment_reduce(randn((len(index), channels), cuda), ptr=ptr)
    assert ("tile_entries" in facts) == (channels == 1)
