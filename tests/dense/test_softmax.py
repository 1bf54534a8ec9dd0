"""Options and special values of the strided softmax and log-softmax."""

import itertools
import math

import pytest
import torch
from helpers import (
    SOFTMAX,
    check_dense,
    forward_backward,
    kinds,
    ops,
    randn,
    stepped,
    unchanged,
    upstream,
    with_and_without_clusters,
)
from oracles import Along, assert_close

import torch_gradops as tg


def shapes(device):
    """One `(rows, n)` or `(rows, n, inner)` shape for each strategy; the slices lie along dim 1."""
    common = [(9, 2), (9, 13), (9, 16), (9, 64), (5, 197), (4, 70_001), (4, 21, 8), (4, 9001, 3)]
    return common + ([(4, 2**20 + 1), (4, 1500, 64)] if device.type == "cuda" else [])


@kinds
def test_backward_through_autograd(device, dtype, kind):
    x = randn((6, 33, 8), device, dtype)
    grad = upstream(x)
    for dim in (0, 1, -1):
        out, result = forward_backward(lambda t, d=dim: kind.function(t, d), x, grad)
        assert_close(out, kind.oracle(x, Along(dim)))
        assert_close(result, kind.grad_oracle(grad, out, Along(dim)))


@kinds
def test_the_operator_defaults_to_the_last_dim(device, kind):
    out = kind.function(randn((3, 4, 5), device), 2)
    grad = upstream(out)
    assert_close(kind.grad_op(grad, out), kind.grad_oracle(grad, out, Along(2)))


@kinds
@with_and_without_clusters
def test_scores_far_from_zero(device, kind):
    for shape in shapes(device):
        x = randn(shape, device)
        x[0] += 1e4
        x[1] -= 1e4
        x[2] *= 1e3
        x[3] = torch.finfo(x.dtype).min
        assert_close(kind.function(x, 1), kind.oracle(x, Along(1)))


@kinds
@pytest.mark.parametrize("safe", [False, True], ids=["plain", "safe"])
@with_and_without_clusters
def test_masked_scores(device, dtype, kind, safe):
    for shape in shapes(device):
        x = randn(shape, device, dtype)
        # Whole lanes, chunks and blocks see only -inf, though their row has a finite score.
        x[0, :-1] = x[1] = x[2, shape[1] // 2 :] = -math.inf
        grad = upstream(x) / 32  # keeps the sum of a long row inside float16
        out, result = forward_backward(lambda t: kind.function(t, 1, safe=safe), x, grad)
        live = [0, *range(2, shape[0])]
        assert_close(out[live], kind.oracle(x[live], Along(1)))
        assert_close(result[live], kind.grad_oracle(grad[live], out[live], Along(1)))
        if safe:
            assert (out[1] == (0 if kind is SOFTMAX else -math.inf)).all()
            assert (result[1] == 0).all()
        else:
            assert out[1].isnan().all()


@kinds
@with_and_without_clusters
def test_safe_does_not_hide_nan(device, kind):
    for shape in shapes(device):
        x = torch.full(shape, -math.inf, device=device)
        x[:, -1] = math.nan
        assert kind.function(x, 1, safe=True).isnan().all(), shape


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@with_and_without_clusters
def test_non_finite_values_stay_in_their_slice(device, poison):
    for shape in shapes(device):
        x = randn(shape, device, mean=0.5)
        grad = upstream(x)
        clean = check_dense(x, 1, grad)
        hit = torch.zeros(shape, dtype=torch.bool, device=device)
        # Both ends of a slice, because vector loads reach into its neighbours.
        hit[(1, 0, 0)[: len(shape)]] = hit[(1, -1, 0)[: len(shape)]] = True
        inside = hit.any(1, keepdim=True).expand(shape)
        bad_x, bad_grad = x.masked_fill(hit, poison), grad.masked_fill(hit, poison)
        results = {
            "softmax": tg.softmax(bad_x, 1),
            "log_softmax": tg.log_softmax(bad_x, 1),
            "normalize": tg.normalize(bad_x, dim=1),
            "l2_normalize": tg.l2_normalize(bad_x, 1),
            "softmax_grad": ops.softmax_grad(bad_grad, clean["softmax"], 1),
            "log_softmax_grad": ops.log_softmax_grad(bad_grad, clean["log_softmax"], 1),
            "norm_grad": ops.norm_grad(bad_grad, x, x.double().norm(2, 1, True).float(), 1),
        }
        for name, result in results.items():
            error = (result - clean[name]).abs() / clean[name].abs().amax(1, keepdim=True)
            assert ((error < 1e-4) | inside).all(), (name, shape)
            assert not result[inside if math.isnan(poison) else hit].isfinite().any(), (name, shape)


@kinds
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float16, torch.float32),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float64),
        (torch.float32, torch.bfloat16),
    ],
    ids=str,
)
def test_dtype_casts_before_the_softmax(device, kind, source, target):
    for shape in [(7, 13), (3, 1024), (3, 20, 8)]:
        x = randn(shape, device, source)
        grad = upstream(x).to(target)
        out, result = forward_backward(lambda t: kind.function(t, 1, target), x, grad)
        assert (out.dtype, result.dtype) == (target, source)
        assert_close(out, kind.oracle(x.to(target), Along(1)))
        narrower = min(source, target, key=lambda t: t.itemsize)
        assert_close(result.to(narrower), kind.grad_oracle(grad, out, Along(1)))


@kinds
@pytest.mark.parametrize("safe", [False, True], ids=["plain", "safe"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"], indirect=True)
@with_and_without_clusters
def test_a_float32_result_on_every_strategy(device, dtype, kind, safe):
    for shape, arrange in itertools.product(shapes(device), (unchanged, stepped)):
        x = arrange(randn(shape, device, dtype))
        grad = arrange(upstream(x).float() / 32)
        out, result = forward_backward(
            lambda t: kind.function(t, 1, torch.float32, safe=safe), x, grad
        )
        assert (out.dtype, result.dtype) == (torch.float32, dtype)
        assert_close(out, kind.oracle(x, Along(1)), shape)
        assert_close(result, kind.grad_oracle(grad, out, Along(1)), shape)


@kinds
def test_dtype_admits_integers(device, kind):
    x = torch.randint(5, (3, 7), device=device)
    assert_close(kind.function(x, 1, dtype=torch.float32), kind.oracle(x, Along(1)))
