"""Forward and backward of a language model's losses, from logits and from hidden states."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_gradops
from benchmarks.harness import peers
from benchmarks.harness.accuracy import Reference, worst
from benchmarks.harness.case import Call, Problem, Settings, Shape
from benchmarks.inputs.data import accumulation_dtype, random, shrunk

Loss = Callable[..., Tensor]
IGNORED, SOFTCAP, Z_LOSS = -100, 30.0, 1e-4
# The float64 reference takes this many rows at a time, and this many classes' weights.
CHECKED = 128


def _widened(logits: Tensor) -> Tensor:
    return logits.to(accumulation_dtype(logits.dtype))


def _log_probs(logits: Tensor, target: Tensor) -> Tensor:
    return -F.cross_entropy(_widened(logits), target, reduction="none")


def _scores(logits: Tensor, target: Tensor) -> Tensor:
    logs = _widened(logits).log_softmax(-1)
    return logs.gather(1, target.unsqueeze(1)).squeeze(1) - (logs.exp() * logs).sum(-1)


def _capped(logits: Tensor, target: Tensor) -> Tensor:
    z = SOFTCAP * (_widened(logits) / SOFTCAP).tanh()
    return F.cross_entropy(z, target, reduction="none") + Z_LOSS * z.logsumexp(-1).square()


def _divergence(beta: float) -> Loss:
    def formula(student: Tensor, teacher: Tensor) -> Tensor:
        s, t = _widened(student).log_softmax(-1), _widened(teacher).log_softmax(-1)
        if beta in (0, 1):
            return (s.exp() * (s - t) if beta else t.exp() * (t - s)).sum(-1)
        mixed = torch.logaddexp(s + math.log1p(-beta), t + math.log(beta))
        return (beta * t.exp() * (t - mixed) + (1 - beta) * s.exp() * (s - mixed)).sum(-1)

    return formula


def _our_scores(logits: Tensor, target: Tensor) -> Tensor:
    log_probs, entropy = torch_gradops.token_log_probs(logits, target, return_entropy=True)
    return log_probs + entropy


def _our_capped(logits: Tensor, target: Tensor) -> Tensor:
    wide = accumulation_dtype(logits.dtype)
    return torch_gradops.cross_entropy(
        logits, target, reduction="none", dtype=wide, softcap=SOFTCAP, z_loss=Z_LOSS
    )


# Ours and the stock formula. Each gives a number for each row.
FROM_LOGITS: dict[str, tuple[Loss, Loss]] = {
    "token_log_probs": (_our_scores, _scores),
    "capped_cross_entropy": (_our_capped, _capped),
    **{
        f"divergence_{name}": (partial(torch_gradops.softmax_divergence, beta=b), _divergence(b))
        for name, b in (("forward", 0.0), ("mixed", 0.5), ("reverse", 1.0))
    },
}


def from_logits(settings: Settings, name: str, shape: Shape, dtype: torch.dtype) -> Problem:
    ours, stock = FROM_LOGITS[name]
    x, has_teacher = random(shrunk(shape, settings), dtype, settings), "divergence" in name
    target = torch.randint_like(x[:, 0], x.shape[1], dtype=torch.int64)
    other = random(x.shape, dtype, settings) if has_teacher else target
    grad = random(target.shape, accumulation_dtype(dtype), settings)

    def step(loss: Loss) -> Call:
        return peers.forward_backward(lambda t: loss(t, other), grad, x)

    def error(results: Sequence[Tensor]) -> float:
        last = slice(-CHECKED, None)
        given = other[last].double() if has_teacher else other[last]
        exact, gradient = peers.forward_backward(
            lambda t: stock(t, given), grad[last].double(), x[last].double()
        )()
        return worst(
            [
                Reference(exact.detach(), exact.detach().abs() + 1).error(results[0][last]),
                Reference.along(1, gradient).error(results[1][last]),
            ]
        )

    return Problem(
        ours=step(ours),
        error=error,
        dtype=dtype,
        min_bytes=(5 if has_teacher else 3) * x.nbytes,
        cpu_limit=partial(torch.add, x, x),
        peers={
            "eager": partial(step, stock),
            "compiled": lambda: step(peers.compiled(stock)),
            "trl": partial(step, peers.trl_log_probs_plus_entropy),
        },
        measures_memory=True,
    )


def _head_error(x: Tensor, weight: Tensor, target: Tensor, by_row: Tensor) -> Callable[..., float]:
    """`by_row` is the gradient of each row's log-probability."""

    @cache
    def exact() -> tuple[Tensor, Tensor, Tensor]:
        wide, scores = weight.double(), []
        of_weight = torch.zeros_like(wide[-CHECKED:])
        for rows, labels, grad in zip(
            *(t.split(CHECKED) for t in (x, target, by_row)), strict=True
        ):
            score, of_logits = peers.forward_backward(
                partial(_log_probs, target=labels), grad.double(), rows.double() @ wide.T
            )()
            scores.append(score.detach())
            of_weight += of_logits[:, -CHECKED:].T @ rows.double()
        return torch.cat(scores), of_logits @ wide, of_weight

    def error(results: Sequence[Tensor]) -> float:
        scores, *gradients = exact()
        result = scores if results[0].dim() > 0 else scores @ by_row.double()
        errors = [Reference(result, result.abs() + 1).error(results[0])]
        for right, actual in zip(gradients, results[1:], strict=False):
            errors.append(Reference(right, right.abs().max()).error(actual[-len(right) :]))
        return worst(errors)

    return error


def linear(settings: Settings, variant: str, shape: Shape, dtype: torch.dtype) -> Problem:
    """The mean loss, or with `log_probs` each row's score. `ignored` drops three rows in four."""
    tokens, width, classes = (max(extent // settings.shrink, 4) for extent in shape)
    x = random((tokens, width), dtype, settings)
    weight = random((classes, width), dtype, settings, mean=0).div_(math.sqrt(width))
    target = torch.randint_like(x[:, 0], classes, dtype=torch.int64)
    if variant == "ignored":
        target[torch.arange(tokens, device=x.device) % 4 > 0] = IGNORED
    counts, is_mean = (target != IGNORED).to(accumulation_dtype(dtype)), variant != "log_probs"
    by_row = -counts / counts.sum() if is_mean else random((tokens,), counts.dtype, settings)

    def stock(hidden: Tensor, matrix: Tensor, labels: Tensor) -> Tensor:
        logits = _widened(F.linear(hidden, matrix))
        return F.cross_entropy(logits, labels) if is_mean else _log_probs(logits, labels)

    def step(loss: Loss) -> Call:
        grad = counts.new_ones(()) if is_mean else by_row
        if variant == "frozen":
            return peers.forward_backward(lambda t: loss(t, weight, target), grad, x)
        return peers.forward_backward(lambda *xs: loss(*xs, target), grad, x, weight)

    ours = torch_gradops.linear_cross_entropy if is_mean else torch_gradops.linear_token_log_probs
    return Problem(
        ours=step(cast(Loss, ours)),
        error=_head_error(x, weight, target, by_row),
        dtype=dtype,
        min_bytes=2 * (x.nbytes + weight.nbytes),
        cpu_limit=partial(torch.add, weight, weight),
        peers={
            "eager": partial(step, stock),
            "compiled": lambda: step(peers.compiled(stock)),
            "liger": partial(step, peers.liger_linear_cross_entropy),
            "trl": partial(step, partial(peers.trl_linear_log_probs, as_mean_loss=is_mean)),
        },
        measures_memory=True,
    )
