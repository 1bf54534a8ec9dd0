"""A language model's losses and scores, from its logits or from its hidden states."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_gradops._arguments import checked
from torch_gradops._library import ops
from torch_gradops._rules import is_distributed, replicated_beside

_divergence: Callable[..., tuple[Tensor, ...]] = ops._divergence.default
_linear_cross_entropy: Callable[..., Tensor] = ops._linear_cross_entropy.default
_linear_token_log_probs: Callable[..., tuple[Tensor, Tensor]] = ops._linear_token_log_probs.default
_token_log_probs: Callable[..., tuple[Tensor, Tensor]] = ops._token_log_probs.default


def _chosen(scores: tuple[Tensor, Tensor], return_entropy: bool) -> Tensor | tuple[Tensor, Tensor]:
    if return_entropy not in (False, True):
        raise TypeError("return_entropy")  # `checked` writes the full message
    return scores if return_entropy else scores[0]


@checked
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """The cross-entropy of `F.linear(input, linear_weight, linear_bias)`, without those logits.

    `input` is `[..., width]` and `target` is `[...]`. The options are those of `cross_entropy`.
    The result is float32, or float64 for float64 inputs.
    """
    # A rank's gradients depend on the other ranks' sums, and so wait for the backward pass.
    recomputes = is_distributed(input) or is_distributed(linear_weight)
    if recomputes:
        target, weight = replicated_beside(input, target), replicated_beside(input, weight)
    options = ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, recomputes
    return _linear_cross_entropy(input, linear_weight, linear_bias, target, weight, *options)


@checked
def token_log_probs(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`log_softmax(logits / temperature)[target]` along the last dim, and perhaps the entropy.

    Both are differentiable, 0 on an ignored row, and float32 unless `logits` is float64.
    """
    scores = _token_log_probs(logits, replicated_beside(logits, target), temperature, ignore_index)
    return _chosen(scores, return_entropy)


@checked
def linear_token_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`token_log_probs` of `F.linear(input, linear_weight, linear_bias)`, without those logits.

    The logits are multiplied by `logit_scale`, capped as `softcap * tanh(z / softcap)`, and then
    divided by `temperature`.
    """
    target = replicated_beside(input, target)
    options = ignore_index, logit_scale, softcap, temperature
    scores = _linear_token_log_probs(input, linear_weight, linear_bias, target, *options)
    return _chosen(scores, return_entropy)


@checked
def softmax_divergence(
    student: Tensor, teacher: Tensor, *, beta: float = 0.0, temperature: float = 1.0
) -> Tensor:
    """The divergence between the softmaxes `S` and `T` of two sets of logits, for each row.

    `beta=0` gives `KL(T‖S)`, and `beta=1` gives `KL(S‖T)`. Between them, with
    `M = (1 - beta) S + beta T`, it is `beta KL(T‖M) + (1 - beta) KL(S‖M)`. There is no factor of
    `temperature²`. Only `student` gets a gradient.
    """
    both_floating = student.is_floating_point() and teacher.is_floating_point()
    if student.dtype != teacher.dtype and both_floating:
        dtype = torch.promote_types(student.dtype, teacher.dtype)
        student, teacher = student.to(dtype), teacher.to(dtype)
    return _divergence(student, teacher, beta, temperature, [])[0]
