"""Under autocast each drop-in gives the dtype that stock gives."""

import pytest
import torch
import torch.nn.functional as F
from helpers import forward_backward, randn, upstream

import torch_gradops as tg

PAIRS = {
    "softmax": (lambda x: tg.softmax(x, 1), lambda x: torch.softmax(x, 1)),
    "log_softmax": (lambda x: tg.log_softmax(x, 1), lambda x: torch.log_softmax(x, 1)),
    "normalize": (tg.normalize, F.normalize),
    "mv": (lambda x: tg.mv(x, x[0]), lambda x: torch.mv(x, x[0])),
    "trunc": (tg.trunc, torch.trunc),
}


@pytest.mark.parametrize("name", PAIRS)
def test_matches_stock(device, name):
    ours, stock = PAIRS[name]
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        x = randn((8, 16), device, dtype)
        with torch.autocast(device.type, torch.bfloat16):
            grad = upstream(stock(x))
            actual, expected = forward_backward(ours, x, grad), forward_backward(stock, x, grad)
        for a, b in zip(actual, expected, strict=True):
            assert a.dtype == b.dtype
            # Each side rounds to bfloat16 a few times, in places of its own.
            assert (a - b).abs().max() <= 2**-5 * b.abs().max()
