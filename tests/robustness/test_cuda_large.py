"""More than 2^31 elements or stored entries, where a 32-bit offset wraps, in each kernel family."""

import oracles
import pytest
import torch
from helpers import ops
from oracles import Along, assert_close

import torch_gradops as tg

WIDTH = 1000
EDGE = 2**31 // WIDTH  # the row that holds element 2^31
ROWS = EDGE + 57
ENDS = (slice(0, 20), slice(ROWS - 80, ROWS))


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@pytest.fixture
def operands(cuda):
    require_memory(20)
    # Overlapping windows of one buffer serve as both operands, at half the memory.
    buffer = torch.rand(ROWS + 1, WIDTH, device=cuda, dtype=torch.bfloat16)
    buffer /= WIDTH / 2
    yield buffer[1:], buffer[:-1]
    del buffer
    torch.cuda.empty_cache()


def check_ends(result, grad, out):
    for rows in ENDS:
        assert_close(result[rows], oracles.softmax_grad(grad[rows], out[rows], Along(1)))


def every_row(device):
    return torch.arange(ROWS + 1, device=device) * WIDTH


def every_column(device, dtype=torch.int64):
    return torch.arange(WIDTH, device=device, dtype=dtype).repeat(ROWS)


def in_float64(reduce, *tensors):
    """The sum over all rows, a few at a time."""
    pieces = zip(*(t.split(100_000) for t in tensors), strict=True)
    return sum(reduce(*(t.double() for t in piece)) for piece in pieces)


def test_rows(operands):
    grad, out = operands
    check_ends(ops.softmax_grad(grad, out, 1), grad, out)
    unit = tg.normalize(out)
    for rows in ENDS:
        assert_close(unit[rows], oracles.normalize(out[rows], Along(1)))
    assert not ops.trunc_grad(grad)[ENDS[1]].any()


@pytest.mark.parametrize("inner", [8, 25], ids=["packed", "ragged"])
def test_tiles(operands, inner):
    grad, out = (t.view(ROWS, -1, inner) for t in operands)
    check_ends(ops.softmax_grad(grad, out, 1), grad, out)


@pytest.mark.parametrize("shape", [(ROWS, WIDTH), (ROWS, 40, 25)], ids=["rows", "boxes"])
def test_cross_entropy(operands, shape):
    logits = operands[0].view(shape).mul_(2000).requires_grad_()
    target = torch.randint_like(logits[:, 0], shape[1], dtype=torch.int64)
    losses = tg.cross_entropy(logits, target, reduction="none", dtype=torch.float32)
    total = tg.cross_entropy(logits, target, reduction="sum", dtype=torch.float32)
    torch.testing.assert_close(total, losses.sum(dtype=torch.float64).float())
    (gradient,) = torch.autograd.grad(total, logits)
    for rows in ENDS:
        x = logits[rows].detach().float().requires_grad_()
        stock = torch.nn.functional.cross_entropy(x, target[rows], reduction="none")
        torch.testing.assert_close(losses[rows], stock)
        torch.testing.assert_close(
            gradient[rows], torch.autograd.grad(stock.sum(), x)[0].bfloat16()
        )


def test_token_scores_and_divergences(operands):
    logits, teacher = operands[0].mul_(2000).requires_grad_(), operands[1]
    target = torch.randint_like(logits[:, 0], WIDTH, dtype=torch.int64)
    for function in (
        lambda x, rows: sum(tg.token_log_probs(x, target[rows], return_entropy=True)),
        lambda x, rows: tg.softmax_divergence(x, teacher[rows], beta=0.5),
    ):
        results = function(logits, slice(None))
        (gradient,) = torch.autograd.grad(results.sum(), logits)
        for rows in ENDS:
            x = logits[rows].detach().requires_grad_()
            few = function(x, rows)
            torch.testing.assert_close(results[rows], few)
            torch.testing.assert_close(gradient[rows], torch.autograd.grad(few.sum(), x)[0])


def test_a_head_with_more_logits_than_that(cuda):
    require_memory(4)
    few, weight = (torch.randn(n, 64, device=cuda).bfloat16() / 2 for n in (16, 131_073))
    target, copies = torch.randint(len(weight), (16,), device=cuda), 1025
    x, weight = few.repeat(copies, 1).requires_grad_(), weight.requires_grad_()
    assert len(x) * len(weight) > 2**31
    loss = tg.linear_cross_entropy(x, weight, target.repeat(copies))
    exact = torch.nn.functional.cross_entropy(
        few.requires_grad_().double() @ weight.double().T, target
    )
    of_x, of_weight = torch.autograd.grad(loss, (x, weight))
    actual = loss, of_x[-16:] * copies, of_weight
    for got, right in zip(actual, (exact, *torch.autograd.grad(exact, (few, weight))), strict=True):
        assert (got - right).abs().max() < 0.03 * right.abs().max()


def test_logsumexp_of_one_slice_and_of_groups(operands):
    x = operands[0].mul_(2000)
    exact = in_float64(lambda t: t.exp().sum(), x).log()
    flat, ptr = x.flatten().requires_grad_(), every_row(x.device)
    for result in (tg.logsumexp(flat, 0), tg.segment_logsumexp(flat, ptr=ptr[[0, -1]])[0]):
        torch.testing.assert_close(result, exact.bfloat16())
        last = torch.autograd.grad(result, flat)[0][-WIDTH:]
        expected = (x[-1].double() - exact).exp()
        torch.testing.assert_close(last.double(), expected, rtol=0.005, atol=0)
    by_row = tg.segment_logsumexp(flat, ptr=ptr)
    torch.testing.assert_close(by_row[ENDS[1]], x[ENDS[1]].float().logsumexp(1).bfloat16())


@pytest.mark.parametrize("how", ["columns", "one_row", "one_group"])
def test_slices_that_are_read_twice(operands, how):
    grad, out = operands
    # Each slice sums to about 1, or its total would hide `grad` in the result.
    for rows in (out, grad[-1]):
        rows.mul_(2**-11 if how == "columns" else 2**-21)
    total = in_float64(lambda g, y: (g * y).sum(0), grad, out)
    if how == "columns":
        result = ops.softmax_grad(grad, out, 0)
    elif how == "one_row":
        result = ops.softmax_grad(grad.flatten(), out.flatten(), 0)
    else:
        ptr = torch.tensor([0, out.numel()], device=out.device)
        result = ops.segment_softmax_grad(grad.flatten(), out.flatten(), ptr)
    total = total if how == "columns" else total.sum()
    for rows in ENDS:
        expected = out[rows].double() * (grad[rows].double() - total)
        actual = result.view(ROWS, WIDTH)[rows].double()
        tolerance = 2**-7 * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=2**-7, atol=tolerance)


@pytest.mark.parametrize("column_major", [False, True], ids=["row_major", "column_major"])
def test_mv(operands, column_major):
    stored = operands[1]
    mat = stored.T if column_major else stored
    grad, vec = (torch.rand(n, device=mat.device, dtype=mat.dtype) for n in mat.shape)
    grad_mat, grad_vec = ops.mv_grad(grad, mat, vec)
    assert torch.equal(grad_mat[-2:], grad[-2:].outer(vec))
    if column_major:
        grad_vec, expected = grad_vec[ENDS[1]], stored[ENDS[1]].double() @ grad.double()
    else:
        expected = in_float64(lambda g, m: g @ m, grad, mat)
    torch.testing.assert_close(grad_vec.double(), expected, rtol=2**-7, atol=0)


def test_segments(operands):
    grad, out = operands
    result = ops.segment_softmax_grad(grad.flatten(), out.flatten(), every_row(out.device))
    check_ends(result.view(ROWS, WIDTH), grad, out)


def test_a_strided_gradient_of_csr(operands):
    require_memory(30)
    grad, out = operands
    csr = torch.sparse_csr_tensor(
        every_row(out.device), every_column(out.device), out.flatten(), out.shape
    )
    check_ends(ops.softmax_csr_grad(grad, csr).values().view(ROWS, WIDTH), grad, out)


def test_coo(operands):
    require_memory(45)
    grad, out = operands
    indices = torch.empty(2, ROWS, WIDTH, device=out.device, dtype=torch.int64)
    indices[0] = torch.arange(ROWS, device=out.device)[:, None]
    indices[1] = torch.arange(WIDTH, device=out.device)
    sparse = (
        torch.sparse_coo_tensor(indices.view(2, -1), t.flatten(), t.shape, is_coalesced=True)
        for t in operands
    )
    check_ends(ops.softmax_coo_grad(*sparse).values().view(ROWS, WIDTH), grad, out)


def test_an_index_that_is_sorted_first(operands):
    require_memory(112)
    x = operands[1].mul_(WIDTH)
    index = torch.arange(ROWS - 1, -1, -1, device=x.device, dtype=torch.int32)
    index = index[:, None].expand(ROWS, WIDTH).flatten()
    result = tg.segment_softmax(x.flatten(), index, num_nodes=ROWS).view(ROWS, WIDTH)
    for rows in ENDS:
        assert_close(result[rows], oracles.softmax(x[rows], Along(1)))


def test_attention_over_many_entries(cuda):
    require_memory(50)
    # The arrays of a full pattern, which are known without the sort that would not fit.
    row, column = torch.arange(ROWS, device=cuda), torch.arange(WIDTH, device=cuda)
    arrays = [every_row(cuda), every_column(cuda, torch.int32), row[:0]]
    arrays += [torch.arange(WIDTH + 1, device=cuda) * ROWS, row.int().repeat(WIDTH)]
    arrays += [(column[:, None] + row * WIDTH).flatten()]
    q, k, v = (torch.randn(n, 1, 4, device=cuda, requires_grad=True) for n in (ROWS, WIDTH, WIDTH))
    grad = torch.zeros(ROWS, 1, 4, device=cuda)
    ends = torch.cat([row[rows] for rows in ENDS])
    grad[ends] = torch.randn(len(ends), 1, 4, device=cuda)

    out = ops.sparse_attention(q, k, v, None, arrays)[0]
    scores = q[ends, 0].double() @ k[:, 0].double().T
    dense = ((scores / 2).softmax(1) @ v[:, 0].double())[:, None].float()
    torch.testing.assert_close(
        (out[ends], *torch.autograd.grad(out, (q, k, v), grad)),
        (dense, *torch.autograd.grad(dense, (q, k, v), grad[ends])),
    )
    dots = ops._sddmm(q.detach(), k.detach(), arrays).view(ROWS, WIDTH)
    torch.testing.assert_close(dots[ends], scores.float())


def test_attention_over_large_features(operands):
    x = operands[1].view(ROWS, 5, 200).detach().requires_grad_()
    ends = torch.arange(ROWS - 80, ROWS, device=x.device)
    row, col = ends.repeat_interleave(4), ends.repeat(4)
    results = []
    for features, first in ((x, 0), (x[ENDS[1]].detach().requires_grad_(), ROWS - 80)):
        pattern = tg.Pattern.from_coo(row - first, col - first, (len(features),) * 2)
        scores = features[..., 0].detach() * WIDTH
        out = tg.gat_attention(scores, scores, features, pattern)
        results.append([t[-80:] for t in (out, *torch.autograd.grad(out, features, features))])
    assert all(torch.equal(a, b) and a.any() for a, b in zip(*results, strict=True))


def test_more_problems_than_slots_could_number(operands):
    src = operands[1].view(-1, 2)
    out = tg.segment_softmax(src, ptr=torch.tensor([0, 2], device=src.device), dim=1)
    for rows in (slice(0, 100), slice(-100, None)):
        assert_close(out[rows], oracles.softmax(src[rows], Along(1)))


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_aggregation_over_large_features(operands, reduce):
    x = operands[0].detach().requires_grad_()
    row, col = torch.tensor([[0, 0, 1], [3, ROWS - 1, ROWS - 2]], device=x.device)
    out = tg.aggregate(tg.Pattern.from_coo(row, col, (2, ROWS)), x, reduce=reduce)
    (grad,) = torch.autograd.grad(out, x, torch.ones_like(out))
    first, last = x[3].detach(), x[-1].detach()
    assert torch.equal(out[0], first + last if reduce == "sum" else first.maximum(last))
    assert torch.equal(out[1], x[-2])
    shares = 1 if reduce == "sum" else (last > first) + (last == first) / 2
    assert (grad[-1] == shares).all() and (grad[-2] == 1).all() and not grad[4:20].any()
