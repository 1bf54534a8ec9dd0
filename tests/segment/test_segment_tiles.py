"""Rows placed against the edges of the segment engine's tiles."""

import pytest
import torch
from helpers import check_segments, randn, traced
from patterns import DISTRIBUTIONS, segments

import torch_gradops as tg

pytestmark = pytest.mark.usefixtures("as_if_large")
all_heads = pytest.mark.parametrize("heads", [1, 2, 3, 5, 8, 9, 32, 33, 64, 70])


def geometry(heads, device, dtype=torch.float32):
    """How the engine cuts contiguous values."""
    with traced() as facts:
        tg.segment_softmax(randn((2, heads), device, dtype), ptr=segments([2], device)[0])
    return facts


def check(
    lengths, heads, device, dtype=torch.float32, label="", index_dtype=torch.int64, has_long=False
):
    ptr, index = segments(lengths, device, index_dtype)
    with traced() as facts:
        check_segments(randn((len(index), heads), device, dtype), index, label, ptr=ptr)
    if device.type == "cpu":
        assert facts["tile_entries"] == geometry(heads, device, dtype)["tile_entries"]
        assert facts["has_long_group"] == has_long


@all_heads
def test_rows_ending_around_tile_edges(device, dtype, heads):
    size = geometry(heads, device, dtype)["tile_entries"]
    for shift in (-1, 0, 1):
        ends = torch.tensor([0, 5, size + shift, 2 * size + shift, 2 * size + 9, 5 * size + shift])
        check(ends.diff(), heads, device, dtype, f"size={size} shift={shift}")


@all_heads
def test_short_overhangs(device, heads):
    """A row that begins `reach` entries before each edge, and one that ends as far after it."""
    tile = geometry(heads, device)["tile_entries"]
    reaches = {1, 2, 15, 16, 17, 31, 32, 33, 64, 65, 128, 129, 257}
    ends = [0]
    for i, reach in enumerate(sorted(r for r in reaches if r < tile // 2)):
        first, second = (2 * i + 1) * tile, (2 * i + 2) * tile
        ends += [first - reach, first + 1, second - 1, second + reach]
    check(torch.tensor(ends).diff(), heads, device)


@all_heads
def test_equal_rows_around_a_vector(device, heads):
    tile = geometry(heads, device)["tile_entries"]
    for length in (1, 2, 15, 16, 17, 32, tile):
        check([length] * (2 * tile // length + 2), heads, device, label=length)


@all_heads
def test_long_runs_of_empty_rows(device, heads):
    tile, gap = geometry(heads, device)["tile_entries"], [0] * 12_000
    # Runs at the start, inside a tile, exactly on an edge, just past one, and at the end.
    lengths = [*gap, 3, *gap, tile - 3, *gap, tile + 1, *gap, 2, *gap]
    for index_dtype in (torch.int32, torch.int64):
        check(lengths, heads, device, index_dtype=index_dtype)
    check(torch.randint(1, 4, (50_000,)) * (torch.rand(50_000) < 0.03), heads, device)


@all_heads
def test_adjacent_very_long_rows(device, heads):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        sizes = geometry(heads, device, dtype)
        tile, limit = sizes["tile_entries"], sizes["most_whole_entries"]
        # Rows on both sides of the limit, from a tile's edge and then not, then some far longer.
        lengths = [limit - tile, limit, limit + 1, limit - tile, limit - 1, limit, 0, 2]
        lengths += [3 * limit + 5, 2 * limit, 1, limit + tile, 3 * tile]
        if device.type == "cpu":
            lengths = [3, limit + 1, limit, 0, 2]
        check(lengths, heads, device, dtype, has_long=True)


@pytest.mark.parametrize("heads", [1, 3])
def test_only_rows_past_the_limit_are_long(device, heads):
    most = geometry(heads, device)["most_whole_entries"]
    check([most, 0, most - 1, 1], heads, device)
    check([most + 1, 1], heads, device, has_long=True)
    check([most - 1, most, most + 1, 0, 2 * most + 1, 1], heads, device, has_long=True)


@pytest.mark.parametrize(("heads", "num_nodes"), [(1, 9), (8, 9), (17, 9), (1, None)])
def test_which_calls_take_the_table(device, heads, num_nodes):
    index = torch.randint(9, (100,), device=device)
    with traced() as facts:
        check_segments(randn((100, heads), device), index, num_nodes=num_nodes)
    in_table = (heads, num_nodes) == (1, 9) if device.type == "cuda" else heads <= 16
    assert ("table" in facts, "tile_entries" in facts) == (in_table, not in_table)


def test_every_short_length_and_head_count(device, dtype):
    for heads in [*range(1, 19), 31, 64, 65]:
        check(torch.randperm(36), heads, device, dtype, f"heads={heads}")


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(("heads", "dtype"), [(1, torch.float32), (8, torch.bfloat16)], ids=str)
def test_degree_distributions(device, name, heads, dtype):
    # On a GPU, more tiles than are resident at once.
    elements = 2**23 if device.type == "cuda" else 2**17
    lengths = DISTRIBUTIONS[name](elements // heads)
    ptr, index = segments(lengths, device, torch.int32)
    src = randn((len(index), heads), device, dtype)
    check_segments(src, index, "ptr", ptr=ptr)
    check_segments(src, index[torch.randperm(len(index), device=device)], "unsorted")


@pytest.mark.parametrize(
    "function",
    [tg.segment_softmax, tg.segment_log_softmax, tg.segment_logsumexp, tg.segment_reduce],
)
def test_entries_without_any_group_are_refused(device, function):
    with pytest.raises(RuntimeError, match="must rise from 0"):
        function(torch.ones(5, device=device), ptr=torch.tensor([0], device=device))
