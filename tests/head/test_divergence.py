"""`softmax_divergence`. Its shapes and layouts are tested with the scores'."""

import math

import pytest
import torch
import torch.nn.functional as F
from head_oracles import check_rows, divergence
from helpers import forward_backward, randn

import torch_gradops as tg

LOWEST = torch.finfo(torch.float32).min
betas = pytest.mark.parametrize("beta", [0.0, 0.25, 1.0])


def of_rows(student, teacher, device, **options):
    teacher = torch.tensor([teacher], device=device)
    result, gradient = forward_backward(
        lambda x: tg.softmax_divergence(x, teacher, **options),
        torch.tensor([student], device=device),
        torch.ones(1, device=device),
    )
    return result.item(), gradient[0].tolist()


@pytest.mark.parametrize("mask", [-math.inf, LOWEST])
@pytest.mark.parametrize("masked", [1, 20_000])
def test_classes_that_both_rule_out(mask, masked, device):
    rows = [mask] * masked + [0.0, 1.0], [mask] * masked + [0.0, 0.0]
    result, gradient = of_rows(*rows, device)
    assert result == pytest.approx(0.12011, abs=1e-5)
    assert gradient == pytest.approx([0] * masked + [-0.23106, 0.23106], abs=1e-5)
    for beta, expected in ((1.0, 0.11094), (0.5, 0.02853)):
        result, gradient = of_rows(*rows, device, beta=beta)
        assert result == pytest.approx(expected, abs=1e-5) and not any(gradient[:masked])


@pytest.mark.parametrize("mask", [-math.inf, LOWEST])
@pytest.mark.parametrize("beta", [0.0, 0.25])
def test_a_teacher_of_a_few_classes_beside_a_padded_student(mask, beta, device):
    student, teacher = randn((3, 30_000), device), torch.full((3, 30_000), mask, device=device)
    student[:, -5000:], teacher[:, 100:120] = mask, randn((3, 20), device)
    check_rows(
        lambda x: tg.softmax_divergence(x, teacher, beta=beta),
        lambda x: divergence(x, teacher.double(), beta),
        student,
    )


@pytest.mark.parametrize("far", [1, 20_000])
def test_a_class_that_only_the_second_rules_out_is_infinite(far, device):
    possible, ruled_out = [-500.0] * far + [0.0], [-math.inf] * far + [0.0]
    assert of_rows(ruled_out, possible, device)[0] == math.inf
    assert of_rows(possible, ruled_out, device, beta=1.0)[0] == math.inf
    assert of_rows(possible, ruled_out, device)[0] == 0


@betas
def test_each_row_has_a_maximum_of_its_own(beta, device):
    student, teacher = randn((4, 9000), device, mean=-300), randn((4, 9000), device, mean=300)
    check_rows(
        lambda x: tg.softmax_divergence(x, teacher, beta=beta),
        lambda x: divergence(x, teacher.double(), beta),
        student,
    )


def test_the_two_directions_are_those_of_kl_div(device):
    student, teacher = (randn((2, 3, 11), device, torch.float64) for _ in range(2))
    s, t = ((x / 2).log_softmax(-1) for x in (student, teacher))
    for beta, pair in ((0.0, (s, t)), (1.0, (t, s))):
        torch.testing.assert_close(
            tg.softmax_divergence(student, teacher, beta=beta, temperature=2.0),
            F.kl_div(*pair, reduction="none", log_target=True).sum(-1),
        )


@betas
def test_second_derivatives_beside_masked_classes(beta, device):
    student, teacher = (randn((2, 6), device, torch.float64) for _ in range(2))
    pad = student.new_full((2, 2), -math.inf)

    def loss(x, padded):
        given = (torch.cat([t, pad], 1) if padded else t for t in (x, teacher))
        return tg.softmax_divergence(*given, beta=beta).sum()

    actual, expected = (torch.func.hessian(loss)(student, padded) for padded in (True, False))
    torch.testing.assert_close(actual, expected)


@betas
def test_a_nan_in_either_reaches_only_its_own_row(beta, device):
    student, teacher = randn((3, 300), device), randn((3, 300), device)
    student[0, 7] = teacher[1, 200] = math.nan
    for result in forward_backward(
        lambda x: tg.softmax_divergence(x, teacher, beta=beta), student, student.new_ones(3)
    ):
        assert result[:2].isnan().all() and result[2].isfinite().all()


def test_a_teacher_may_have_another_dtype(device):
    student, teacher = randn((3, 9), device), randn((3, 9), device, torch.bfloat16)
    expected = tg.softmax_divergence(student, teacher.float())
    assert torch.equal(tg.softmax_divergence(student, teacher), expected)


def test_bad_arguments_are_named():
    x = torch.zeros(2, 3)
    with pytest.raises(RuntimeError, match="softmax_divergence: teacher .* would get no gradient"):
        tg.softmax_divergence(x, x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match=r"softmax_divergence: teacher has shape \[2, 2\]"):
        tg.softmax_divergence(x, x[:, :2])
    with pytest.raises(ValueError, match=r"softmax_divergence: beta must be in \[0, 1\]"):
        tg.softmax_divergence(x, x, beta=1.5)
    with pytest.raises(ValueError, match="softmax_divergence: temperature must be positive"):
        tg.softmax_divergence(x, x, temperature=0.0)
    with pytest.raises(RuntimeError, match="at least one class"):
        tg.softmax_divergence(x[:, :0], x[:, :0])
