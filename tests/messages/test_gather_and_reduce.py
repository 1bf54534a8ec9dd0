"""`gather` and `segment_reduce`."""

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, forward_backward, randn, upstream
from message_oracles import REDUCTIONS, assert_rows_match, reduced, skewed_graph

import torch_gradops as tg

reductions = pytest.mark.parametrize("reduce", REDUCTIONS[:4])


@pytest.mark.parametrize("side", ["col", "row"])
@pytest.mark.parametrize("trailing", [(), (1,), (5,), (64,), (3, 8), (0,)], ids=str)
def test_gather(device, dtype, side, trailing):
    row, col, pattern = skewed_graph(device)
    index, count = (col, pattern.shape[1]) if side == "col" else (row, pattern.shape[0])
    for layout in LAYOUTS:
        x = layout(randn((count, *trailing), device, dtype))
        grad = layout(upstream(x[index]))
        out, x_grad = forward_backward(lambda t: tg.gather(pattern, t, side), x, grad)
        assert torch.equal(out, x[index]) and x_grad.shape == x.shape
        if x.numel():
            assert_rows_match(
                x_grad, torch.zeros_like(x).double().index_add(0, index, grad.double())
            )


def test_gather_copies_what_is_not_finite(device):
    _, col, pattern = skewed_graph(device)
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e-42, 0], device=device).repeat(19, 1)
    torch.testing.assert_close(tg.gather(pattern, x), x[col], rtol=0, atol=0, equal_nan=True)


def test_gather_errors(device):
    _, _, pattern = skewed_graph(device)
    with pytest.raises(ValueError, match="gather: side must be 'col' or 'row', but is 'j'"):
        tg.gather(pattern, randn((19, 2), device), "j")
    with pytest.raises(RuntimeError, match=r"gather: x has shape \[19, 2\], but must .* \[23, 2\]"):
        tg.gather(pattern, randn((19, 2), device), "row")


def groupings(row, rows):
    ordered = row.sort().values
    ptr = F.pad(ordered.bincount(minlength=rows).cumsum(0), (1, 0))
    return [
        (row, rows, {"index": row, "num_nodes": rows}),
        (row, int(row.max()) + 1, {"index": row.int()}),
        (ordered, rows, {"index": ordered, "num_nodes": rows}),
        (ordered, rows, {"ptr": ptr}),
    ]


@reductions
@pytest.mark.parametrize(
    ("shape", "dim"), [("e", 0), ("e5", 0), ("e8", -2), ("3e", -1), ("2e34", 1), ("23e4", 2)]
)
def test_segment_reduce(device, dtype, reduce, shape, dim):
    row, _, _ = skewed_graph(device)
    sizes = [len(row) if letter == "e" else int(letter) for letter in shape]
    src = (randn(sizes, device) * 4).round().to(dtype)
    for index, rows, grouping in groupings(row, 23):

        def formula(t, index=index, rows=rows):
            moved = t.movedim(dim, 0)
            flat = reduced(moved.reshape(len(index), -1), index, rows, reduce)
            return flat.view(rows, *moved.shape[1:]).movedim(0, dim)

        grad = upstream(formula(src.double()).to(dtype))
        actual = forward_backward(
            lambda t, by=grouping: tg.segment_reduce(t, **by, dim=dim, reduce=reduce), src, grad
        )
        expected = forward_backward(formula, src.double(), grad.double())
        for got, right in zip(actual, expected, strict=True):
            assert got.dtype == dtype
            assert_rows_match(got, right, str(list(grouping)))


@reductions
def test_segment_reduce_is_pygs_scatter(pyg, device, reduce):
    row, _, _ = skewed_graph(device)
    src = randn((len(row), 6), device, torch.float64)
    expected = pyg.utils.scatter(src, row, 0, 23, reduce)
    torch.testing.assert_close(tg.segment_reduce(src, row, num_nodes=23, reduce=reduce), expected)


@reductions
def test_segment_reduce_of_nothing(device, reduce):
    src, none = randn((0, 3), device), torch.zeros(0, dtype=torch.int64, device=device)
    assert tg.segment_reduce(src, none, reduce=reduce).shape == (0, 3)
    for grouping in ({"index": none, "num_nodes": 2}, {"ptr": none.new_zeros(3)}):
        assert torch.equal(tg.segment_reduce(src, **grouping, reduce=reduce), src.new_zeros(2, 3))


@pytest.mark.parametrize(
    ("grouping", "words"),
    [
        ({"index": [0, 5, 1], "num_nodes": 3}, "segment_reduce: index"),
        ({"index": [0, -1, 1]}, "segment_reduce: index"),
        ({"index": [0, 0, 0], "num_nodes": 0}, "segment_reduce: index"),
        ({"index": [0, 1]}, r"segment_reduce: index has shape \[2\]"),
        ({"ptr": [0, 2, 1, 3]}, "segment_reduce: ptr"),
        ({"ptr": [0, 2]}, "segment_reduce: ptr"),
        ({"ptr": [0]}, "must rise from 0"),
        ({}, "one of index and ptr is needed"),
        ({"ptr": [0, 3], "reduce": "softmax"}, "reduce must be 'sum', 'mean', 'max' or 'min'"),
    ],
)
def test_segment_reduce_errors(grouping, words):
    given = {n: torch.tensor(v) if isinstance(v, list) else v for n, v in grouping.items()}
    with pytest.raises((RuntimeError, ValueError), match=words):
        tg.segment_reduce(torch.ones(3, 2), **given)
