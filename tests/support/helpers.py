"""Random inputs, memory layouts, and checks that run a whole family of ops on one input."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import oracles
import pytest
import torch
from oracles import Along, Groups, assert_close

import torch_gradops as tg

ops = torch.ops.gradops
ROOT = Path(__file__).resolve().parents[2]


def is_torch_before(version):
    return torch.__version__ < f"{version}.0.dev0"


def since_torch(version, lacks):
    return pytest.mark.skipif(is_torch_before(version), reason=f"this PyTorch {lacks}")


class Kind(NamedTuple):
    """Softmax or its log form: the functions under test beside their oracles."""

    name: str
    function: Callable
    segment: Callable
    grad_op: Callable
    oracle: Callable
    grad_oracle: Callable


SOFTMAX = Kind(
    "softmax",
    tg.softmax,
    tg.segment_softmax,
    ops.softmax_grad,
    oracles.softmax,
    oracles.softmax_grad,
)
LOG_SOFTMAX = Kind(
    "log_softmax",
    tg.log_softmax,
    tg.segment_log_softmax,
    ops.log_softmax_grad,
    oracles.log_softmax,
    oracles.log_softmax_grad,
)
KINDS = (SOFTMAX, LOG_SOFTMAX)
kinds = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
with_and_without_clusters = pytest.mark.parametrize(
    "device", ["cpu", "cuda", "cuda_without_clusters"], indirect=True
)
with_every_segment_kernel = pytest.mark.parametrize(
    "device", ["cpu", "cuda", "cuda_as_if_large"], indirect=True
)


def randn(shape, device, dtype=torch.float32, mean=0.0):
    # Drawing half precision directly is slow on the CPU.
    drawn = torch.randn(shape, device=device, dtype=torch.promote_types(dtype, torch.float32))
    return (drawn + mean).to(dtype)


def upstream(like):
    """A random gradient. Without its mean, a wide row's sum would vanish below the tolerance."""
    return randn(like.shape, like.device, like.dtype, mean=1.0)


def forward_backward(function, x, grad):
    x = x.detach().requires_grad_()
    out = function(x)
    return out.detach(), torch.autograd.grad(out, x, grad)[0]


@contextlib.contextmanager
def threshold(name, value):
    """Changes an entry of csrc/cuda/common/tuning.h."""
    usual = ops._exchange_threshold(name, value)
    try:
        yield
    finally:
        ops._exchange_threshold(name, usual)


@contextlib.contextmanager
def traced():
    """Afterwards holds the last run's facts, which csrc/core/slice/trace.h lists."""
    facts = {}
    ops._trace_segments(True)
    try:
        yield facts
    finally:
        facts.update(ops._trace_segments(False))


def unchanged(t):
    return t


def permuted(t, order):
    """The same values, with dims laid out in memory in `order`, outermost first."""
    return torch.empty_permuted(t.shape, order, dtype=t.dtype, device=t.device).copy_(t)


def transposed(t):
    return permuted(t, list(reversed(range(t.dim()))))


def _padding(t, shape):
    """NaN where possible, so that a read outside the view cannot go unnoticed."""
    return t.new_full(shape, -1 if t.dtype in (torch.int32, torch.int64) else torch.nan)


def offset(t, by=1):
    """Contiguous, but starting `by` elements past an aligned address."""
    return _padding(t, [t.numel() + by + 16])[by : by + t.numel()].view(t.shape).copy_(t)


def stepped(t):
    return _padding(t, [*t.shape, 2])[..., 1].copy_(t)


def padded(t):
    """A window of a tensor that is larger in every dim."""
    window = tuple(slice(1, n + 1) for n in t.shape)
    return _padding(t, [n + 3 for n in t.shape])[window].copy_(t)


LAYOUTS = (unchanged, transposed, offset, stepped, padded)


def check_dense(x, dim, grad=None, arrange_out=unchanged, label=""):
    """Every slice kernel, forward and backward. Returns the results by name."""
    grad = upstream(x) if grad is None else grad
    rows = Along(dim)
    label = f"{label} dim={dim} strides={x.stride()} grad strides={grad.stride()}"
    x64, grad64 = x.double(), grad.double()
    results = {}

    def check(name, actual, expected):
        assert (actual.dtype, actual.device) == (x.dtype, x.device), name
        assert_close(actual, expected, name + label)
        results[name] = actual

    for kind in KINDS:
        check(kind.name, kind.function(x, dim), kind.oracle(x64, rows))
        out = arrange_out(results[kind.name])
        expected = kind.grad_oracle(grad64, out, rows)
        check(kind.name + "_grad", kind.grad_op(grad, out, dim), expected)
    check("normalize", tg.normalize(x, dim=dim), oracles.normalize(x64, rows))
    check("l2_normalize", tg.l2_normalize(x, dim), oracles.l2_normalize(x64, rows))
    norm = oracles.norm(x64, rows, 1e-10).to(torch.promote_types(x.dtype, torch.float32))
    expected = oracles.norm_grad(grad64, x64, norm, rows)
    check("norm_grad", ops.norm_grad(grad, x, arrange_out(norm), dim), expected)
    return results


def check_segments(src, index, label="", grad=None, **grouping):
    """Both segment functions, forward and backward. `index` is what the oracle groups by.

    It is also what the functions get, unless `grouping` holds a `ptr`.
    """
    grad = upstream(src) if grad is None else grad
    rows = Groups(index)
    if "ptr" not in grouping:
        grouping["index"] = index
    for kind in KINDS:
        out, result = forward_backward(lambda t, f=kind.segment: f(t, **grouping), src, grad)
        assert out.dtype == src.dtype
        assert_close(out, kind.oracle(src, rows), f"segment_{kind.name} {label}")
        assert_close(result, kind.grad_oracle(grad, out, rows), f"{kind.name} backward {label}")


def check_mv_grad(grad, mat, vec, masks=((True, True), (True, False), (False, True))):
    expected = oracles.mv_grad(grad, mat, vec)
    for mask in masks:
        label = f"mv_grad {tuple(mat.shape)} strides={mat.stride()} mask={mask}"
        results = ops.mv_grad(grad, mat, vec, list(mask))
        for wanted, actual, reference in zip(mask, results, expected, strict=True):
            if not wanted:
                assert actual is None, label
                continue
            assert actual.dtype == mat.dtype and actual.is_contiguous(), label
            assert_close(actual, reference, label)


def run_python(*arguments, **environment):
    """A fresh interpreter that finds the same modules as this one."""
    path = os.pathsep.join(filter(None, sys.path))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def kernels_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return " ".join(event.name for event in profile.events())
