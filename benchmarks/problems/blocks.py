"""Forward and backward of the norms, the gated activation and the rotary embedding."""

import importlib
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_gradops
from benchmarks.harness import peers
from benchmarks.harness.accuracy import Reference, worst
from benchmarks.harness.case import Call, Problem, Settings, Shape
from benchmarks.inputs.data import accumulation_dtype, random, shrunk

Step = Callable[..., Tensor]
EPS = 1e-6


def _liger(name: str, *options: float) -> Step:
    def step(*inputs: Tensor) -> Tensor:
        function = getattr(importlib.import_module("liger_kernel.transformers.functional"), name)
        # Its backward pass writes over the tensors that it is given, which changes no timing.
        result: Tensor = function(*inputs, *options)
        return result

    return step


def _problem(
    ours: Step, stock: Step, others: dict[str, Step], inputs: Sequence[Tensor], streams: int
) -> Problem:
    """The first input has the result's shape. `streams` tensors of its size are read or written."""
    x = inputs[0]
    grad = torch.randn_like(x)

    def step(forward: Step) -> Call:
        return peers.forward_backward(forward, grad, *inputs)

    def apart(forward: Step) -> Callable[[], Call]:
        return lambda: peers.forward_backward(forward, grad.clone(), *map(torch.clone, inputs))

    exact = peers.forward_backward(stock, grad.double(), *[each.double() for each in inputs])()
    references = [Reference.along(-1, each.detach()) for each in exact]
    return Problem(
        ours=step(ours),
        error=lambda results: worst(map(Reference.error, references, results)),
        dtype=x.dtype,
        min_bytes=streams * x.nbytes,
        cpu_limit=lambda: (x.neg(), x * grad),
        peers={
            "eager": lambda: step(stock),
            "compiled": lambda: step(peers.compiled(stock)),
            **{name: apart(forward) for name, forward in others.items()},
        },
    )


def _rms_norm_in_steps(x: Tensor, weight: Tensor) -> Tensor:
    """With the operators that Hugging Face's models take for it."""
    wide = x.to(accumulation_dtype(x.dtype))
    return (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype) * weight


def rms_norm(settings: Settings, shape: Shape, dtype: torch.dtype) -> Problem:
    x = random(shrunk(shape, settings), dtype, settings)
    width = x.shape[1:]
    return _problem(
        lambda t, weight: torch_gradops.rms_norm(t, width, weight, EPS),
        lambda t, weight: F.rms_norm(t, width, weight, EPS),
        {"hugging_face": _rms_norm_in_steps, "liger": _liger("liger_rms_norm", EPS)},
        (x, random(width, dtype, settings)),
        streams=5,
    )


def layer_norm(settings: Settings, shape: Shape, dtype: torch.dtype) -> Problem:
    x = random(shrunk(shape, settings), dtype, settings)
    width = x.shape[1:]
    return _problem(
        lambda t, weight, bias: torch_gradops.layer_norm(t, width, weight, bias, EPS),
        lambda t, weight, bias: F.layer_norm(t, width, weight, bias, EPS),
        {"liger": _liger("liger_layer_norm", EPS)},
        (x, random(width, dtype, settings), random(width, dtype, settings)),
        streams=5,
    )


def gated_activation(settings: Settings, shape: Shape, dtype: torch.dtype) -> Problem:
    return _problem(
        torch_gradops.gated_activation,
        lambda gate, up: F.silu(gate) * up,
        {"liger": _liger("liger_swiglu")},
        [random(shrunk(shape, settings), dtype, settings) for _ in range(2)],
        streams=8,
    )


def rotary_embedding(settings: Settings, shape: Shape, dtype: torch.dtype) -> Problem:
    """`shape` is sequences, tokens, heads and channels. Attention takes the heads second."""
    sequences, tokens, heads, channels = shape
    tokens = max(tokens // settings.shrink, 2)
    x = random((sequences, tokens, heads, channels), dtype, settings).transpose(1, 2)
    angles = random((tokens, channels // 2), torch.float32, settings).repeat(1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def stock(t: Tensor) -> Tensor:
        first, second = t.chunk(2, -1)
        return t * cos + torch.cat([-second, first], -1) * sin

    return _problem(lambda t: torch_gradops.rotary_embedding(t, cos, sin), stock, {}, [x], 4)
