"""Aggregation in plain PyTorch, and graphs whose rows are short, empty and very long."""

import torch

import torch_gradops as tg

REDUCTIONS = ("sum", "mean", "max", "min", "softmax")


def reduced(m, row, rows, reduce, t=1.0):
    """`m` is `[entries, D]`. This is differentiable to any order, and ties share evenly."""

    def sums(terms):
        return terms.new_zeros(rows, terms.shape[1]).index_add(0, row, terms)

    def largest(keys):
        lowest = keys.new_full((rows, keys.shape[1]), -torch.inf)
        return lowest.scatter_reduce(0, row[:, None].expand_as(keys), keys.detach(), "amax")[row]

    if reduce == "sum":
        return sums(m)
    if reduce == "mean":
        shares = torch.ones_like(m)
    elif reduce == "softmax":
        shares = (t * m - largest(t * m)).exp()
    else:
        keys = m if reduce == "max" else -m
        shares = (keys == largest(keys)).to(m.dtype)
    return sums(m * shares / sums(shares)[row])


def aggregated(row, col, rows, x, weights=None, *, reduce="sum", edge=None, activation=None, t=1.0):
    m = x[col] if edge is None else x[col] + edge
    m = m.relu() if activation else m
    if weights is not None:
        m = m * (weights[:, None] if weights.dim() == 1 else weights)
    return reduced(m, row, rows, reduce, t)


def skewed_graph(device, rows=23, cols=19, hub=700, others=160):
    """Row 1 and column 2 are hubs. The last row and the last column are empty."""
    count = 2 * hub + others
    row, col = torch.randint(rows - 1, (count,)), torch.randint(cols - 1, (count,))
    row[:hub], col[hub : 2 * hub] = 1, 2
    shuffled = torch.randperm(count)
    row, col = row[shuffled].to(device), col[shuffled].to(device)
    return row, col, tg.Pattern.from_coo(row, col, (rows, cols))


def assert_rows_match(actual, expected, label="", floor=1e-3):
    """One rounding, and an accumulation's error, relative to each row's own size."""
    assert actual.shape == expected.shape, label
    eps = torch.finfo(actual.dtype).eps
    size = expected.abs().amax(-1, keepdim=True) if expected.dim() > 1 else expected.abs().max()
    size = size.clamp_min(floor * expected.abs().max())
    bound = eps * expected.abs() + (1e-11 if eps < 1e-10 else 1e-4) * size
    error = (actual.double() - expected).abs()
    assert (error <= bound + torch.finfo(actual.dtype).tiny).all(), (
        f"{label}: {error.max():.3g} off"
    )
