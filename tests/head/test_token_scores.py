"""`token_log_probs`, and the scale, cap and z-loss of `cross_entropy`."""

import math

import pytest
import torch
import torch.nn.functional as F
from head_oracles import (
    check_every_score,
    check_rows,
    scaled_cross_entropy,
    shaped,
    token_log_probs,
    tokens_for,
)
from helpers import LAYOUTS, forward_backward, ops, randn
from memory import peak_and_kept

import torch_gradops as tg

# Rows for a thread, a warp, a block, several rounds of a block, and several blocks.
SHAPES = [(1,), (7,), (3, 2), (70, 19), (2, 5, 200), (9, 1001), (5, 8200), (3, 50257), (2, 300_001)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_formula(shape, device, dtype):
    check_every_score(2 * randn(shape, device, dtype), 2 * randn(shape, device, dtype, mean=3))


@pytest.mark.parametrize("shape", [(300, 21), (3, 40, 9), (33, 1001), (17, 20_000)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("at", range(len(LAYOUTS)), ids=lambda at: LAYOUTS[at].__name__)
def test_every_layout(at, shape, device, dtype):
    logits, teacher = randn(shape, device, dtype), randn(shape, device, dtype)
    check_every_score(LAYOUTS[at](logits), LAYOUTS[at - 1](teacher))


def test_broadcast_rows_and_many_dims(device):
    shape = (2, 2, 2, 2, 2, 2, 2, 5)
    teacher = randn((5,), device).expand(shape)
    check_every_score(randn((3,) * 7 + (5,), device)[(slice(2),) * 7], teacher)
    check_every_score(teacher, randn(shape, device))


def test_rising_rows_rescale_every_sum(device):
    ramp = torch.linspace(-30, 5, 70_000, device=device).expand(3, -1)
    check_every_score(ramp + randn(ramp.shape, device), ramp.flip(1) / 8)


def one_row(values, device, dtype=torch.float32):
    return torch.tensor([values], device=device, dtype=dtype)


def test_a_log_probability_in_bfloat16_is_not_rounded_away(device):
    target = torch.tensor([0], device=device)
    result = tg.token_log_probs(one_row([30, 26], device, torch.bfloat16), target)
    assert result.item() == pytest.approx(-0.01815, abs=1e-5)


def test_a_confident_token_keeps_its_tiny_gradient(device):
    target = torch.tensor([1], device=device)
    result, gradient = forward_backward(
        lambda x: tg.token_log_probs(x, target), one_row([0, 40], device), torch.ones(1).to(device)
    )
    tiny = math.exp(-40)
    assert [result.item(), *gradient[0].tolist()] == pytest.approx([-tiny, -tiny, tiny], 1e-5, 0)


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("masked", [1, 20_000])
def test_entropy_beside_masked_classes(mask, masked, device):
    target = torch.tensor([masked], device=device)
    entropy, gradient = forward_backward(
        lambda x: tg.token_log_probs(x, target, return_entropy=True)[1],
        one_row([mask] * masked + [0, 1], device),
        torch.ones(1, device=device),
    )
    assert entropy.item() == pytest.approx(0.5822, abs=1e-4)
    assert gradient[0].tolist() == pytest.approx([0] * masked + [0.19661, -0.19661], abs=1e-5)


def test_a_masked_target_leaves_the_entropy_finite(device):
    target = torch.tensor([2], device=device)
    logits = one_row([0, 1, -math.inf], device)
    log_prob, entropy = tg.token_log_probs(logits, target, return_entropy=True)
    assert log_prob.item() == -math.inf and entropy.item() == pytest.approx(0.5822, abs=1e-4)


@pytest.mark.parametrize("size", [1e8, 1e30])
def test_huge_equal_logits_under_a_temperature(size, device):
    target = torch.tensor([1], device=device)
    logits = one_row([size, size], device)
    scores = tg.token_log_probs(logits, target, temperature=0.7, return_entropy=True)
    assert [s.item() for s in scores] == pytest.approx([-math.log(2), math.log(2)])


@pytest.mark.parametrize("softcap", [0.1, 30.0, 1e6])
def test_a_cap_is_accurate_at_any_size(softcap, device, dtype):
    logits = 3 * randn((6, 500), device, dtype)
    logits[0, 1] = -math.inf if softcap < 100 else 0
    given = {"target": tokens_for(logits, 500), "reduction": "none", "softcap": softcap}
    wide = torch.promote_types(dtype, torch.float32)
    check_rows(
        lambda x: tg.cross_entropy(x, dtype=wide, **given),
        lambda x: scaled_cross_entropy(x, **given),
        logits,
        floor=1,
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5,), (9, 5), (3, 5, 4, 2)], ids=str)
def test_the_options_are_stocks_loss_of_the_shaped_logits(shape, reduction, device):
    x, dim = randn(shape, device, torch.float64), min(len(shape) - 1, 1)
    target = tokens_for(x.movedim(dim, -1), 5, ignored=0.3)
    options = {"weight": x.new_tensor([1, 2, 0.5, 3, 1]), "label_smoothing": 0.1}

    def stock(t):
        z = shaped(t, 1.5, 2.0)
        rows = F.cross_entropy(z, target, reduction="none", **options)
        rows = rows + 0.1 * z.logsumexp(dim).square() * (target != -100)
        total = options["weight"][target[target != -100]].sum()
        return {"none": rows, "sum": rows.sum(), "mean": rows.sum() / total}[reduction]

    ours = {"reduction": reduction, "logit_scale": 1.5, "softcap": 2.0, "z_loss": 0.1, **options}
    grad = torch.rand_like(stock(x)) + 0.5
    expected = forward_backward(stock, x, grad)
    actual = forward_backward(lambda t: tg.cross_entropy(t, target, **ours), x, grad)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(ops.cross_entropy_grad(grad, x, target, **ours), expected[1])


def test_the_options_keep_the_dtype_of_the_loss(device):
    x, target = randn((4, 9), device, torch.bfloat16), torch.arange(4, device=device)
    assert tg.cross_entropy(x, target, z_loss=0.1).dtype == torch.bfloat16
    assert tg.cross_entropy(x, target, z_loss=0.1, dtype=torch.float32).dtype == torch.float32
    with torch.autocast(device.type, torch.bfloat16):
        assert tg.cross_entropy(x, target, z_loss=0.1).dtype == torch.float32


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_ignored_row_gives_zeros_whatever_it_holds(create_graph, device):
    x = randn((3, 300), device)
    x[1, 7], x[2] = math.nan, -math.inf
    x.requires_grad_()
    target = torch.tensor([5, 9, 9], device=device)
    results = [
        *tg.token_log_probs(x, target, ignore_index=9, return_entropy=True),
        tg.cross_entropy(x, target, ignore_index=9, reduction="none", softcap=2.0, z_loss=1.0),
    ]
    for result in results:
        (grad,) = torch.autograd.grad(result.sum(), x, None, True, create_graph)
        assert result[0] != 0 and grad[0].any() and not result[1:].any() and not grad[1:].any()


def test_a_nan_reaches_only_its_own_row(device):
    x = randn((2, 300), device)
    x[0, 7] = math.nan
    target, ones = torch.tensor([5, 9], device=device), torch.ones(2, device=device)
    for function in (
        lambda t: tg.token_log_probs(t, target),
        lambda t: tg.token_log_probs(t, target, return_entropy=True)[1],
        lambda t: tg.cross_entropy(t, target, reduction="none", softcap=2.0),
    ):
        for result in forward_backward(function, x, ones):
            assert result[0].isnan().all() and result[1].isfinite().all()


def test_no_rows(device):
    x = torch.empty(2, 0, 5, device=device, requires_grad=True)
    scores = tg.token_log_probs(x, x.new_empty(2, 0, dtype=torch.long), return_entropy=True)
    assert [s.shape for s in scores] == [(2, 0)] * 2
    assert torch.autograd.grad(sum(scores).sum(), x)[0].shape == x.shape


def test_the_scores_may_be_changed_in_place(device):
    x = randn((4, 9), device, torch.float64)
    target = tokens_for(x, 9)

    def doubled(t):
        log_probs, entropy = tg.token_log_probs(t, target, return_entropy=True)
        return log_probs.mul_(2) + entropy.mul_(2)

    ones = x.new_ones(4)
    expected = forward_backward(lambda t: 2 * sum(token_log_probs(t, target)), x, ones)
    torch.testing.assert_close(forward_backward(doubled, x, ones), expected)


def test_the_only_large_memory_is_the_gradient(device):
    x = randn((64, 20_000), device, torch.bfloat16).requires_grad_()
    target, teacher = tokens_for(x, 20_000), torch.randn_like(x)
    for function in (
        lambda: sum(tg.token_log_probs(x, target, return_entropy=True)),
        lambda: tg.cross_entropy(x, target, softcap=30.0, z_loss=1e-4, label_smoothing=0.1),
        lambda: tg.softmax_divergence(x, teacher, beta=0.5),
    ):
        peak, _ = peak_and_kept(lambda f=function: torch.autograd.grad(f().sum(), x), device)
        assert peak < 1.05 * x.nbytes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"softcap": 0.0}, "softcap must be positive"),
        ({"softcap": math.inf}, "softcap must be positive and finite"),
        ({"logit_scale": math.nan}, "logit_scale must be finite"),
        ({"z_loss": -1.0}, "z_loss must be finite and not negative"),
        ({"z_loss": 1.0, "reduction": "avg"}, "reduction must be"),
        ({"z_loss": 1.0, "label_smoothing": 2.0}, "label_smoothing must be"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(ValueError, match=f"cross_entropy: {words}"):
        tg.cross_entropy(torch.zeros(2, 3), torch.tensor([0, 1]), **options)


def test_bad_arguments_are_named():
    x, target = torch.zeros(2, 3), torch.tensor([0, 1])
    for temperature in (0.0, -1.0, math.nan):
        with pytest.raises(ValueError, match="token_log_probs: temperature must be positive"):
            tg.token_log_probs(x, target, temperature=temperature)
    with pytest.raises(RuntimeError, match=r"token_log_probs: target has shape \[2, 1\]"):
        tg.token_log_probs(x, target[:, None])
    with pytest.raises(RuntimeError, match="token_log_probs: logits must be float16"):
        tg.token_log_probs(x.long(), target)
    with pytest.raises(RuntimeError, match="at least one class"):
        tg.token_log_probs(x[:, :0], target)
    with pytest.raises(ValueError, match="need class indices"):
        tg.cross_entropy(x, x.softmax(1), softcap=1.0)
    for bad in (3, -1):
        with pytest.raises(IndexError, match=f"token_log_probs: Target {bad} is out of bounds"):
            tg.token_log_probs(x, torch.tensor([0, bad]))
