"""Autograd Functions whose backward calls a `torch.ops.gradops` operator.

Call them with `.apply`, subclass them, or copy one to put its gradient behind a forward of your
own. The drop-in functions attach the same gradients in C++, and cost less per call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_gradops import _dense, _losses, _softmax
from torch_gradops._arguments import checked_apply
from torch_gradops._library import ops
from torch_gradops._recording import is_recorded
from torch_gradops._sparse import SPARSE_LAYOUTS

__all__ = [
    "CrossEntropy",
    "L2Normalize",
    "LogSoftmax",
    "Mv",
    "SegmentSoftmax",
    "Softmax",
    "SparseSoftmax",
    "Trunc",
]


class _Batchable(Function):
    generate_vmap_rule = True


class _TakesSparse(_Batchable):
    """A Function whose first argument may be sparse."""

    @classmethod
    def apply(cls, *arguments: Any, **options: Any) -> Any:
        # This step saves the pattern as it is now, and adds the gradients that PyTorch can't.
        if arguments and getattr(arguments[0], "layout", None) in SPARSE_LAYOUTS:
            # A subclass's own `backward` may have a gradient outside the pattern.
            if cls.backward.__module__ == __name__:
                arguments = (ops._with_own_pattern(arguments[0]), *arguments[1:])
        return super().apply(*arguments, **options)  # type: ignore[no-untyped-call]


def _for_engine(grad: Tensor | None) -> Any:
    """The first input's gradient. Anomaly detection can't inspect every sparse layout."""
    if torch.compiler.is_compiling() or grad is None or grad.layout is torch.strided:
        return grad
    return ops._for_engine(grad)


def _blank(operand: Tensor) -> Tensor:
    """Stands for an operand of which only the shape or the pattern is read."""
    if is_recorded() or type(operand) not in (Tensor, torch.nn.Parameter):
        return operand
    if operand.layout is torch.strided:
        return operand.new_zeros(()).expand(operand.shape)
    return ops._pattern_of(operand) if operand.layout in SPARSE_LAYOUTS else operand


@checked_apply
class Mv(_TakesSparse):
    """`Mv.apply(mat, vec)`"""

    @staticmethod
    def forward(mat: Tensor, vec: Tensor) -> Tensor:
        return _dense.mv(mat, vec)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        mat, vec = inputs
        # Each gradient reads only the other operand.
        wants_mat, wants_vec = ctx.needs_input_grad
        ctx.save_for_backward(mat if wants_vec else _blank(mat), vec if wants_mat else _blank(vec))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # Under autocast the forward ran in the gradient's dtype.
        mat, vec = (saved.to(grad.dtype) for saved in ctx.saved_tensors)
        grad_mat, grad_vec = ops.mv_grad(grad, mat, vec, ctx.needs_input_grad)
        return _for_engine(grad_mat), grad_vec


@checked_apply
class Trunc(_TakesSparse):
    """`Trunc.apply(x)`"""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.trunc(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _for_engine(ops.trunc_grad(grad))


class _SavesOutput(_TakesSparse):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.save_for_backward(output)
        ctx.dim = inputs[1]


@checked_apply
class Softmax(_SavesOutput):
    """`Softmax.apply(x, dim)`, for a strided `x`."""

    @staticmethod
    def forward(x: Tensor, dim: int) -> Tensor:
        return _softmax.softmax(x, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ops.softmax_grad(grad, *ctx.saved_tensors, ctx.dim), None


@checked_apply
class LogSoftmax(_SavesOutput):
    """`LogSoftmax.apply(x, dim)`, for a strided or sparse `x`."""

    @staticmethod
    def forward(x: Tensor, dim: int) -> Tensor:
        return _softmax.log_softmax(x, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _for_engine(ops.log_softmax_grad(grad, *ctx.saved_tensors, ctx.dim)), None


@checked_apply
class SparseSoftmax(_SavesOutput):
    """`SparseSoftmax.apply(x, dim)`, for COO, CSR and CSC."""

    @staticmethod
    def forward(x: Tensor, dim: int) -> Tensor:
        return _softmax.softmax(x, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (out,) = ctx.saved_tensors
        op = ops.softmax_coo_grad if out.is_sparse else ops.softmax_csr_grad
        return _for_engine(op(grad, out, ctx.dim)), None


@checked_apply
class L2Normalize(_Batchable):
    """`L2Normalize.apply(x, dim, eps)`: `x / sqrt(sum(x²) + eps)`."""

    @staticmethod
    def forward(x: Tensor, dim: int, eps: float) -> Tensor:
        return _dense.l2_normalize(x, dim, eps)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, float], output: Tensor) -> None:
        x, ctx.dim, ctx.eps = inputs
        ctx.save_for_backward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # The norm is computed again: a saved one would be a constant to the second derivative.
        x = ctx.saved_tensors[0].to(grad.dtype)
        _, norm = ops._normalize(x, ctx.dim, ctx.eps, True)
        return ops.norm_grad(grad, x, norm, ctx.dim), None, None


@checked_apply
class SegmentSoftmax(_Batchable):
    """`SegmentSoftmax.apply(src, ptr)`"""

    @staticmethod
    def forward(src: Tensor, ptr: Tensor) -> Tensor:
        return _softmax.segment_softmax(src, ptr=ptr)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(output, inputs[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ops.segment_softmax_grad(grad, *ctx.saved_tensors), None


@checked_apply
class CrossEntropy(_Batchable):
    """`CrossEntropy.apply(input, target)`: the mean over class indices, ignoring -100."""

    @staticmethod
    def forward(input: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point():
            raise TypeError(f"CrossEntropy: target must hold class indices, but is {target.dtype}")
        return _losses.cross_entropy(input, target)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, target = ctx.saved_tensors
        target = target.reshape(()) if input.dim() == 1 else target
        return ops.cross_entropy_grad(grad, input, target), None
