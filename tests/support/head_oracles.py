"""A language model's losses as plain formulas on whole logits, and checks of ours against them."""

import torch
import torch.nn.functional as F
from loss_oracles import assert_within, cross_entropy

import torch_gradops as tg


def shaped(logits, logit_scale=1.0, softcap=None, temperature=1.0):
    z = logits * logit_scale
    return (z if softcap is None else softcap * (z / softcap).tanh()) / temperature


def expectation(logs, values):
    """An impossible class adds nothing, to the result or to its derivatives."""
    return (logs.exp() * values.where(logs != -torch.inf, 0)).sum(-1)


def token_log_probs(logits, target, ignore_index=-100, **shape):
    """The log-probabilities and the entropies."""
    counts, logs = target != ignore_index, shaped(logits, **shape).log_softmax(-1)
    own = logs.gather(-1, (target.long() * counts).unsqueeze(-1)).squeeze(-1)
    return own.where(counts, 0), -expectation(logs, logs).where(counts, 0)


def scaled_cross_entropy(
    logits,
    target,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    logit_scale=1.0,
    softcap=None,
    z_loss=0.0,
):
    """The classes are the last dim."""
    z, counts = shaped(logits, logit_scale, softcap), target != ignore_index
    second = z.movedim(-1, 1) if z.dim() > 2 else z
    rows = cross_entropy(second, target, weight, ignore_index, "none", label_smoothing)
    rows = rows + z_loss * z.logsumexp(-1).square() * counts
    own = counts if weight is None else weight.double().take(target.long() * counts) * counts
    return {"none": rows, "sum": rows.sum(), "mean": rows.sum() / own.sum()}[reduction]


def linear_cross_entropy(input, linear_weight, target, linear_bias=None, **options):
    return scaled_cross_entropy(F.linear(input, linear_weight, linear_bias), target, **options)


def divergence(student, teacher, beta=0.0, temperature=1.0):
    s, t = ((x / temperature).log_softmax(-1) for x in (student, teacher))
    if beta in (0, 1):
        return expectation(s, s - t) if beta else expectation(t, t - s)
    mixed = ((1 - beta) * s.exp() + beta * t.exp() + 1e-300).log()
    return beta * expectation(t, t - mixed) + (1 - beta) * expectation(s, s - mixed)


def tokens_for(rows, classes, ignored=0.1):
    """One for each row of `rows`. The first and the last class are among them."""
    target = torch.randint(classes, rows.shape[:-1], device=rows.device)
    target[torch.rand(target.shape, device=rows.device) < ignored] = -100
    target.view(-1)[-1], target.view(-1)[0] = classes - 1, 0
    return target


def results_and_gradients(function, operands, grads):
    operands = [x.detach().requires_grad_() for x in operands]
    results = function(*operands)
    results = results if isinstance(results, tuple) else (results,)
    grads = [grad.to(result.dtype) for grad, result in zip(grads, results, strict=True)]
    return [r.detach() for r in results], torch.autograd.grad(results, operands, grads)


def check_rows(ours, oracle, logits, label="", floor=0.05):
    """Each result has a number for each row, and is checked in at least float32."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    with torch.no_grad():
        probe = oracle(logits.double())
    probe = probe if isinstance(probe, tuple) else (probe,)
    grads = [torch.rand_like(each, dtype=wide) + 0.5 for each in probe]
    results, (gradient,) = results_and_gradients(ours, [logits], grads)
    exact, (exact_gradient,) = results_and_gradients(oracle, [logits.double()], grads)
    label = f" {label} {tuple(logits.shape)} strides={logits.stride()}"
    for result, right in zip(results, exact, strict=True):
        assert result.dtype == wide, label
        assert_within(result, right, right.abs() + 1, wide, "result" + label)
    assert gradient.dtype == logits.dtype, label
    size = exact_gradient.abs().amax(-1, keepdim=True) + floor
    assert_within(gradient, exact_gradient, size, logits.dtype, "gradient" + label)


def check_every_score(logits, teacher, label=""):
    """Each formula of the scores and the divergences on these rows."""
    target = tokens_for(logits, logits.shape[-1])
    wide = torch.promote_types(logits.dtype, torch.float32)
    check_rows(
        lambda x: tg.token_log_probs(x, target, temperature=0.7, return_entropy=True),
        lambda x: token_log_probs(x, target, temperature=0.7),
        logits,
        label + " token_log_probs",
        floor=0.5,
    )
    weight = torch.rand(logits.shape[-1], device=logits.device, dtype=wide) + 0.5
    for options in (
        {"softcap": 3.0, "z_loss": 0.01},
        {"logit_scale": -0.5, "label_smoothing": 0.2, "weight": weight},
        {"logit_scale": 2.0, "softcap": 5.0, "label_smoothing": 0.1, "z_loss": 0.01},
    ):
        given = {"target": target, "reduction": "none", **options}
        check_rows(
            lambda x, given=given: tg.cross_entropy(
                x.movedim(-1, 1) if x.dim() > 2 else x, dtype=wide, **given
            ),
            lambda x, given=given: scaled_cross_entropy(x, **given),
            logits,
            f"{label} {list(options)}",
            floor=0.5,
        )
    for beta in (0.0, 0.3, 1.0):
        check_rows(
            lambda x, beta=beta: tg.softmax_divergence(x, teacher, beta=beta, temperature=1.5),
            lambda x, beta=beta: divergence(x, teacher.double(), beta, 1.5),
            logits,
            f"{label} beta={beta}",
        )
