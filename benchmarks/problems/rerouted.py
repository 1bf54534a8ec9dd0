"""Forward and backward of each stock call that `patch()` reroutes, with the patch and without."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_gradops
from benchmarks.harness import peers
from benchmarks.harness.accuracy import Reference, worst
from benchmarks.harness.case import Problem, Settings
from benchmarks.inputs.data import random

Function = Callable[[Tensor], Tensor]
# From the input, which is a matrix, to the function that is timed on it.
Builder = Callable[[Tensor], Function]


def _cross_entropy(x: Tensor) -> Function:
    return partial(F.cross_entropy, target=torch.randint(x.shape[1], x.shape[:1], device=x.device))


def _row_of_each(x: Tensor) -> Tensor:
    return torch.arange(x.numel(), device=x.device) // x.shape[1]


def _pyg(by_ptr: bool, x: Tensor) -> Function:
    ptr = torch.arange(0, x.numel() + 1, x.shape[1], device=x.device)
    index = _row_of_each(x)[torch.randperm(x.numel(), device=x.device)]
    softmax = peers.pyg_softmax(**{"ptr": ptr} if by_ptr else {"index": index, "num_nodes": len(x)})
    return lambda values: softmax(values.flatten())


def _on_sparse(function: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Function:
    """`function` gets the values as a sparse matrix, and as the dense one that they are."""
    indices = torch.ones_like(x).nonzero().T.contiguous()
    sparse = partial(
        torch.sparse_coo_tensor, size=x.shape, is_coalesced=True, check_invariants=False
    )
    return lambda values: function(sparse(indices, values.flatten()), values)


CALLS: dict[str, Builder] = {
    "softmax": lambda _: partial(torch.softmax, dim=1),
    "log_softmax": lambda _: partial(torch.log_softmax, dim=1),
    "normalize": lambda _: lambda x: F.normalize(x),
    "cross_entropy": _cross_entropy,
    "logsumexp": lambda _: partial(torch.logsumexp, dim=1),
    "mm": lambda _: lambda x: x @ x[:8].T,
    "mv": lambda _: lambda x: x @ x[0],
    "sparse_softmax": partial(_on_sparse, lambda a, _: torch.sparse.softmax(a, 1).values()),
    "sparse_log_softmax": partial(_on_sparse, lambda a, _: torch.sparse.log_softmax(a, 1).values()),
    "sparse_mm": partial(_on_sparse, lambda a, x: torch.sparse.mm(a, x[:8].T)),
    "pyg_ptr": partial(_pyg, True),
    "pyg_index": partial(_pyg, False),
}


def stock_call(settings: Settings, name: str, elements: int, peer: str) -> Problem:
    rows = max(math.isqrt(elements // settings.shrink), 2)
    x = random((rows, max(elements // settings.shrink // rows, 2)), torch.float32, settings)
    function = CALLS[name](x)
    grad = torch.randn_like(function(x))
    exact = peers.forward_backward(function, grad.double(), x.double())()
    references = [Reference(tensor, tensor.abs().max()) for tensor in exact]
    call = peers.forward_backward(function, grad, x)
    return Problem(
        ours=call,
        error=lambda results: worst(map(Reference.error, references, results)),
        dtype=torch.float32,
        min_bytes=2 * x.nbytes,
        cpu_limit=x.clone,
        peers={peer: lambda: call},
        wall_clock=True,
        measures_memory=True,
        our_context=torch_gradops.patch,
    )
