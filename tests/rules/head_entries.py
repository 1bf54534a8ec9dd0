"""The rows of the interface's table for a language model's head."""

from functools import partial

import head_oracles as exact
import torch
import torch.nn.functional as F
from entry import Entry
from loss_entries import gradient_of, logits_and_targets

SHAPE = {"logit_scale": 0.5, "softcap": 4.0}
SCORES = {"temperature": 2.0, "ignore_index": -100}


def scored_logits(d):
    return dict(zip(("logits", "target"), logits_and_targets(d).values(), strict=True))


def token_log_probs(d, logits, target, temperature, ignore_index, *_):
    return exact.token_log_probs(logits, target, ignore_index, temperature=temperature)


def token_log_probs_grad(d, grad, logits, target, grad_entropy, *options):
    _, pull = torch.func.vjp(lambda x: token_log_probs(d, x, target, *options), logits)
    return pull((grad, grad_entropy))[0]


def head(d):
    target = logits_and_targets(d)["target"]
    # The logits are rounded to the operands' dtype, as stock's are, so they must be small.
    weight, bias = (d(dims, lambda t: (t - t.mean()) / 16) for dims in ("cd", "c"))
    return {"input": d("rd"), "linear_weight": weight, "target": target, "linear_bias": bias}


def linear_loss_arguments(d, reduction):
    options = {"weight": None, "reduction": reduction, "ignore_index": -100, "label_smoothing": 0.2}
    return head(d) | options | SHAPE | {"z_loss": 0.1}


def linear_cross_entropy(d, x, w, target, bias, weight, reduction, ignore_index, *options):
    logits = F.linear(x, w, bias)
    return exact.scaled_cross_entropy(logits, target, weight, ignore_index, reduction, *options)


def linear_token_log_probs(d, x, w, target, bias, logit_scale, softcap, *options):
    return token_log_probs(
        d, exact.shaped(F.linear(x, w, bias), logit_scale, softcap), target, *options
    )


def distillation(d, beta):
    return {"student": d("rc"), "teacher": d("rc"), "beta": beta, "temperature": 2.0}


def divergence(d, *arguments):
    return exact.divergence(*arguments)


def head_calls():
    both = SCORES | {"return_entropy": True}
    return [
        Entry("token_log_probs", lambda d: scored_logits(d) | both, token_log_probs),
        Entry(
            "ops.token_log_probs_grad",
            lambda d: {"grad": d("r"), **scored_logits(d), "grad_entropy": d("r"), **SCORES},
            token_log_probs_grad,
        ),
        *[
            Entry(
                "linear_cross_entropy",
                partial(linear_loss_arguments, reduction=reduction),
                linear_cross_entropy,
                variant=reduction,
            )
            for reduction in ("mean", "none")
        ],
        Entry("linear_token_log_probs", lambda d: head(d) | SHAPE | both, linear_token_log_probs),
        *[
            Entry(
                "softmax_divergence",
                partial(distillation, beta=beta),
                divergence,
                variant=name,
                inert=("teacher",),
            )
            for name, beta in (("forward", 0.0), ("mixed", 0.3), ("reverse", 1.0))
        ],
        Entry(
            "ops.softmax_divergence_grad",
            lambda d: {"grad": d("r"), **distillation(d, 0.3)},
            gradient_of(divergence),
            inert=("teacher",),
        ),
    ]
