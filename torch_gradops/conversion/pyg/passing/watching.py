"""Notices a write to edge features that a fused backward pass reads, and that PyG does not keep.

A copy would take as much memory as the messages, and autograd sees no write through `.data`, NumPy
or a collective. So the backward pass compares a checksum for each edge.
"""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from torch_gradops.conversion.pyg.passing.lazy import LazyMessage
from torch_gradops.conversion.pyg.passing.reducing import Reducer, rereads_messages

_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _checksums(edge: Tensor) -> Tensor:
    words = edge.view(_WORDS[edge.element_size()])
    return words.sum(-1, dtype=words.dtype)


class _Unchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, out: Tensor, edge: Tensor) -> Tensor:
        ctx.save_for_backward(edge, _checksums(edge))
        return out.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor) -> tuple[Tensor, None]:
        edge, before = ctx.saved_tensors  # type: ignore[attr-defined]
        torch._assert_async(
            (_checksums(edge) == before).all(),
            "torch_gradops: a converted layer's edge features changed before its backward pass",
        )
        return grads[0], None

    @staticmethod
    def jvp(ctx: FunctionCtx, *tangents: Tensor) -> Tensor:
        return tangents[0].clone()


def watched(out: Tensor, message: LazyMessage, reducer: Reducer, held: list[object]) -> Tensor:
    """`out`, which was fused from `message`. `held` has what the caller of `message` can reach."""
    edge = message.form.edge
    if edge is None or not out.requires_grad or not rereads_messages(message, reducer):
        return out
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return out
    base = edge if edge._base is None else edge._base
    is_held = base.grad_fn is None or any(
        isinstance(each, Tensor) and (each is base or each._base is base) for each in held
    )
    return _Unchanged.apply(out, edge.detach()) if is_held else out  # type: ignore[no-untyped-call]
