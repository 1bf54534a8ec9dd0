"""Set-up of the contestants that need some: autograd, `torch.compile`, PyG, Liger and TRL."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.case import Call

_PYG = ("pyg_ptr", "pyg_index", "pyg_gatconv", "pyg_unpatched", "pyg_layers")
PEER_NAMES = (
    "eager",
    "eager_float32",
    "hugging_face",
    "scatter",
    "spmm",
    "adjacency",
    "converted_eager",
    "compiled",
    "dense",
    "converted_compiled",
    "liger",
    "trl",
    "stock_coo",
    *_PYG,
    "cusparse",
    "cusparse_deterministic",
)
_PACKAGES = {
    "liger": "liger_kernel",
    "trl": "trl",
    "hugging_face": "transformers",
    **dict.fromkeys(_PYG, "torch_geometric"),
}


def is_installed(peer: str) -> bool:
    """A package that is at odds with this PyTorch counts as absent."""
    try:
        return peer not in _PACKAGES or bool(importlib.import_module(_PACKAGES[peer]))
    except (ImportError, AttributeError):
        return False


def compiled(formula: Callable[..., Any], *args: Any, fullgraph: bool = True) -> Callable[..., Any]:
    """With `fullgraph`, whatever would fall back to eager raises instead."""
    dynamo: Any = importlib.import_module("torch._dynamo.config")
    inductor: Any = importlib.import_module("torch._inductor.config")
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 1 << 20
    # A pool of compile workers takes longer to start than these few kernels take to build.
    inductor.compile_threads = 1
    return partial(torch.compile(formula, dynamic=False, fullgraph=fullgraph), *args)


def backward_only(forward: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Call:
    leaf = x.detach().requires_grad_()
    out = forward(leaf)
    return lambda: torch.autograd.grad(out, leaf, grad, retain_graph=True)[0]


def forward_backward(forward: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> Call:
    """The call returns the output, then each input's gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def call() -> tuple[Tensor, ...]:
        out = forward(*leaves)
        return out, *torch.autograd.grad(out, leaves, grad)

    return call


def pyg_softmax(**grouping: Any) -> Callable[[Tensor], Tensor]:
    return partial(importlib.import_module("torch_geometric.utils").softmax, **grouping)


def liger_softmax_grad(grad: Tensor, out: Tensor) -> Call:
    liger = importlib.import_module("liger_kernel.ops.softmax")
    # Its forward chooses the launch parameters of its backward.
    _, *launch = liger._softmax_forward(out[:1])
    return partial(liger._softmax_backward, grad, out, *launch)


def liger_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """It writes the gradient over `logits` in the forward pass."""
    liger = importlib.import_module("liger_kernel.ops.cross_entropy")
    loss: Tensor = liger.LigerCrossEntropyFunction.apply(logits, target, None)[0]
    return loss


def liger_linear_cross_entropy(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    liger = importlib.import_module("liger_kernel.ops.fused_linear_cross_entropy")
    loss: Tensor = liger.LigerFusedLinearCrossEntropyFunction.apply(hidden, weight, target)[0]
    return loss


def trl_log_probs_plus_entropy(logits: Tensor, target: Tensor) -> Tensor:
    trl = importlib.import_module("trl.kernels")
    return torch.add(*trl.selective_log_softmax_and_entropy(logits, target))


def trl_linear_log_probs(
    hidden: Tensor, weight: Tensor, target: Tensor, as_mean_loss: bool
) -> Tensor:
    """With the classes for each chunk that its trainers take, and no output but the scores."""
    function = importlib.import_module("trl.kernels").ChunkedLogProbFunction
    scores: Tensor = function.apply(hidden, weight, None, target, 1.0, 32768, None, 1.0, ())[0]
    return -scores.mean() if as_mean_loss else scores
