"""More than 2^31 elements, where a 32-bit offset wraps."""

import oracles
import pytest
import torch
from helpers import ops
from oracles import Along, assert_close

WIDTH = 1000
EDGE = 2**31 // WIDTH  # the row that holds element 2^31
ROWS = EDGE + 50


@pytest.fixture
def operands(cuda):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    # Overlapping windows of one buffer serve as both operands, at half the memory.
    buffer = torch.rand(ROWS + 1, WIDTH, device=cuda, dtype=torch.bfloat16)
    buffer /= WIDTH / 2
    return buffer[1:], buffer[:-1]


@pytest.fixture(autouse=True)
def release_memory():
    yield
    torch.cuda.empty_cache()


def check_ends(result, grad, out):
    for rows in (slice(0, 20), slice(EDGE - 20, ROWS)):
        assert_close(result[rows], oracles.softmax_grad(grad[rows], out[rows], Along(1)))


def test_dense(operands):
    grad, out = operands
    check_ends(ops.softmax_grad(grad, out, 1), grad, out)


def test_segment(operands):
    grad, out = operands
    ptr = torch.arange(ROWS + 1, device=out.device) * WIDTH
    result = ops.segment_softmax_grad(grad.flatten(), out.flatten(), ptr)
    check_ends(result.view(ROWS, WIDTH), grad, out)
