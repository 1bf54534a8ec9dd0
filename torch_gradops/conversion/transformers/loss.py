"""`F.cross_entropy` of logits that were never computed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from torch_gradops._head import linear_cross_entropy
from torch_gradops.conversion.transformers.history import History
from torch_gradops.conversion.transformers.recipe import Recipe, Step, Window


class Options(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, Tensor, Tensor | None, Tensor]
    steps: tuple[Step, ...]
    dtypes: tuple[torch.dtype, torch.dtype]
    window: Window
    options: Options
    history: History


class LossOfDeferredLogits(Function):
    """Passes a fused loss on, and makes the logits its other parent in the graph.

    The gradient normally goes to the fused loss. If a program asks for the gradient of the logits,
    which it can do long after the loss was taken, it goes through the logits instead.
    """

    @staticmethod
    def forward(
        ctx: _Context,
        loss: Tensor,
        logits: Tensor,
        target: Tensor,
        recipe: Recipe,
        options: Options,
        history: History,
    ) -> Tensor:
        # Saved tensors are freed by the backward pass, even if the program keeps the loss.
        ctx.save_for_backward(recipe.hidden, recipe.weight, recipe.bias, target)  # type: ignore[arg-type]
        ctx.steps, ctx.dtypes, ctx.window = (
            recipe.steps,
            (recipe.dtype, loss.dtype),
            Window.of(logits),
        )
        ctx.options, ctx.history = options, history
        return loss.clone()

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.history.needs_gradient_of_logits():
            return grad, None, None, None, None, None
        ctx.history.first_reader = ctx.history.first_reader or "their own gradient"
        hidden, weight, bias, target = ctx.saved_tensors
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            recipe = Recipe(hidden, weight, bias, ctx.dtypes[0], ctx.steps)
            logits = recipe.logits().as_strided(*ctx.window)
            loss = F.cross_entropy(logits.to(ctx.dtypes[1]), target, **ctx.options._asdict())
        (of_logits,) = torch.autograd.grad(loss, logits, grad, create_graph=is_differentiated)
        return None, of_logits, None, None, None, None


def fused_loss(
    logits: Tensor, target: Tensor, recipe: Recipe, options: Options, history: History
) -> Tensor:
    device, bias, (shift, inner, outer) = logits.device.type, recipe.bias, recipe.formula
    if shift is not None:
        bias = (shift if bias is None else bias + shift).to(recipe.weight.dtype)
    dtype = logits.dtype
    if torch.is_autocast_enabled(device):
        dtype = torch.promote_types(dtype, torch.float32)
    # The recipe's tensors already have the dtype that autocast chose for the layer.
    with torch.autocast(device, enabled=False):
        loss = linear_cross_entropy(
            recipe.hidden_under(Window.of(logits)),
            recipe.weight,
            target,
            linear_bias=bias,
            logit_scale=inner * (outer or 1.0),
            softcap=outer,
            **options._asdict(),
        ).to(dtype)
    history.is_loss_fused = True
    join: Callable[..., Tensor] = LossOfDeferredLogits.apply
    return join(loss, logits, target, recipe, options, history)
