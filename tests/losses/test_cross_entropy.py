"""What `cross_entropy` means: its options, its edges, and what it refuses."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from errors import raises
from helpers import forward_backward, ops, randn, run_python
from loss_oracles import check_cross_entropy, class_weights, targets_for

import torch_gradops as tg

REDUCTIONS = ("none", "mean", "sum")
INF, NAN = math.inf, math.nan


def both(x, target, **options):
    """Our loss and gradient, and PyTorch's."""
    shape = target.shape if options.get("reduction") == "none" else ()
    grad = torch.rand(shape, device=x.device, dtype=x.dtype) + 0.5
    return [
        forward_backward(lambda t, f=function: f(t, target, **options), x, grad)
        for function in (tg.cross_entropy, F.cross_entropy)
    ]


def assert_like_stock(x, target, **options):
    torch.testing.assert_close(*both(x, target, **options), equal_nan=True)


@pytest.mark.parametrize("shape", [(7,), (40, 7), (5, 7, 3, 4)], ids=str)
def test_every_option_is_pytorchs(device, shape):
    x = randn(shape, device, torch.float64, mean=2.0)
    for weight, ignored, reduction, smoothing in itertools.product(
        (None, class_weights(x)), (-100, 3, 255), REDUCTIONS, (0.0, 0.1, 1.0)
    ):
        options = dict(ignore_index=ignored, reduction=reduction, label_smoothing=smoothing)
        assert_like_stock(x, targets_for(x, ignored), weight=weight, **options)


@pytest.mark.parametrize("kind", [torch.uint8, torch.int32])
def test_narrow_targets(device, kind):
    x = randn((30, 3), device)
    check_cross_entropy(x, targets_for(x, 255).to(kind), ignore_index=255)


def test_one_row_takes_a_target_of_one_element(device):
    x, target = randn((5,), device), torch.tensor([3], device=device)
    torch.testing.assert_close(tg.cross_entropy(x, target), F.cross_entropy(x, target))


def test_probabilities_go_to_pytorch(device):
    x = randn((6, 5), device, torch.bfloat16)
    target = randn((6, 5), device).softmax(1)
    ours = tg.cross_entropy(x, target, label_smoothing=0.1, dtype=torch.float32)
    assert torch.equal(ours, F.cross_entropy(x.float(), target, label_smoothing=0.1))


@pytest.mark.parametrize("wanted", [None, torch.bfloat16, torch.float32, torch.float64])
def test_dtype_is_a_cast_of_the_input(device, dtype, wanted):
    x = randn((30, 200), device, dtype)
    target, result_type = targets_for(x), wanted or dtype
    one = torch.ones((), device=device, dtype=result_type)
    ours = forward_backward(lambda t: tg.cross_entropy(t, target, dtype=wanted), x, one)
    cast = forward_backward(lambda t: tg.cross_entropy(t.to(result_type), target), x, one)
    assert (ours[0].dtype, ours[1].dtype) == (result_type, dtype)
    torch.testing.assert_close(ours, cast)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_edges_are_pytorchs(device, reduction, smoothing):
    options = dict(reduction=reduction, label_smoothing=smoothing)
    rows = [[0, 0, -INF], [-INF, 0, 1], [1e8, 1e8, 0], [0, 1e8, 1e8], [-1e9, 0, 1]]
    rows += [[-INF] * 3, [INF, 0, 0], [0, INF, 0], [NAN, 0, 0], [0, NAN, 0]]
    for row in rows:
        x = torch.tensor([row, [1, 2, 3]], device=device)
        assert_like_stock(x, torch.tensor([0, 1], device=device), **options)
    x = randn((4, 3), device)
    assert_like_stock(x, torch.full((4,), -100, device=device), **options)
    assert_like_stock(x[:0], torch.zeros(0, dtype=torch.int64, device=device), **options)


@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_a_smoothed_mean_without_any_weight_is_nan(device, scale):
    x, weight = torch.randn(3, 4, device=device), torch.tensor([0.0, 1, 1, 1], device=device)
    target = torch.zeros(3, dtype=torch.int64, device=device)
    assert F.cross_entropy(x, target, weight, label_smoothing=0.1).isnan()
    assert tg.cross_entropy(x, target, weight, label_smoothing=0.1, logit_scale=scale).isnan()


def test_a_masked_class_under_smoothing(device):
    x, target = torch.tensor([[0, 0, -INF]], device=device), torch.tensor([0], device=device)
    (loss, gradient), _ = both(x, target, label_smoothing=0.1)
    assert loss == INF
    shares = torch.tensor([[-13 / 30, 14 / 30, -1 / 30]], device=device)
    torch.testing.assert_close(gradient / gradient[0, 1], shares / shares[0, 1])


def test_no_classes(device):
    x, target = torch.zeros(2, 0, device=device), torch.full((2,), -100, device=device)
    assert tg.cross_entropy(x, target, reduction="none").tolist() == [0, 0]


@pytest.mark.parametrize("shape", [(2, 5), (2, 5000), (2, 5, 3)], ids=str)
def test_an_ignored_slice_gets_zeros_whatever_it_holds(device, dtype, shape):
    x = randn(shape, device, dtype)
    x[0, 1], x[0, 2] = NAN, INF
    target = torch.ones_like(x[:, 0], dtype=torch.int64)
    target[0] = -100
    x.requires_grad_()
    loss = tg.cross_entropy(x, target, label_smoothing=0.1)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    (second,) = torch.autograd.grad(gradient.square().sum(), x)
    assert loss.isfinite() and gradient[1].isfinite().all()
    assert not gradient[0].any() and not second[0].any()


@pytest.mark.parametrize("shape", [(1, 3), (1, 5000), (1, 300000), (1, 7, 2)], ids=str)
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float32, torch.float64])
def test_a_confident_target_keeps_its_tiny_gradient(device, shape, kind):
    x = torch.zeros(shape, device=device, dtype=kind)
    x[:, 2] = 60
    target = torch.full_like(x[:, 0], 2, dtype=torch.int64)
    (loss, gradient), _ = both(x, target, reduction="sum")
    others = (shape[1] - 1) * math.exp(-60)
    tolerance = max(2 * torch.finfo(kind).eps, 1e-5)
    assert loss.item() == pytest.approx(others * target.numel(), rel=tolerance, abs=0)
    ratio = gradient[0, 2].double() / gradient[0, 0]
    assert ratio.flatten()[0].item() == pytest.approx(1 - shape[1], rel=tolerance)


def test_a_float16_mean_does_not_overflow(device):
    x = torch.zeros(20000, 100, device=device, dtype=torch.float16)
    loss = tg.cross_entropy(x, torch.zeros(20000, dtype=torch.int64, device=device))
    assert loss.dtype == torch.float16 and loss.item() == pytest.approx(math.log(100), rel=1e-3)


def test_the_logits_survive_two_losses_and_two_backward_passes(device):
    x = randn((9, 300), device, torch.float64).requires_grad_()
    before, first, second = x.detach().clone(), targets_for(x), targets_for(x)
    gradients = []
    for function in (tg.cross_entropy, F.cross_entropy):
        loss = function(x, first) + 2 * function(x, second)
        gradients += [torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)]
    assert torch.equal(x, before) and torch.equal(*gradients[:2])
    torch.testing.assert_close(gradients[0], gradients[2])


def test_only_numbers_for_each_row_are_saved_beside_the_logits(device):
    x, saved = randn((10, 500), device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        tg.cross_entropy(x, targets_for(x))
    assert sorted(t.numel() for t in saved if t.data_ptr() != x.data_ptr()) == [1, 10, 10, 10]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_backward_operator(device, reduction):
    x = randn((8, 5, 3), device, torch.float64)
    options = dict(weight=class_weights(x), reduction=reduction, label_smoothing=0.1)
    target = targets_for(x)
    grad = randn(target.shape if reduction == "none" else (), device, x.dtype, mean=1.0)
    _, expected = forward_backward(lambda t: F.cross_entropy(t, target, **options), x, grad)
    torch.testing.assert_close(ops.cross_entropy_grad(grad, x, target, **options), expected)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_derivatives_of_higher_order(device, reduction):
    x = randn((4, 3, 2), device, torch.float64).requires_grad_()
    target, weight = targets_for(x), class_weights(x)
    target[1, 1] = -100

    def loss(t):
        return tg.cross_entropy(t, target, weight, reduction=reduction, label_smoothing=0.2)

    def gradient(t):
        return torch.autograd.grad(loss(t).square().sum(), t, create_graph=True)[0]

    assert torch.autograd.gradcheck(loss, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss, x, check_fwd_over_rev=True)
    assert torch.autograd.gradgradcheck(gradient, x)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(5,), (6, 5), (4, 5, 2)], ids=str)
def test_vmap_over_any_arguments(device, shape, reduction):
    x = randn((3, *shape), device, torch.float64)
    members = [(logits, targets_for(logits), class_weights(logits)) for logits in x]
    stacked = [torch.stack(column) for column in zip(*members, strict=True)]

    def step(function):
        def total(*given):
            return function(*given, reduction=reduction, label_smoothing=0.1).square().sum()

        return torch.func.grad_and_value(total)

    for dims in set(itertools.product((0, None), repeat=3)) - {(None,) * 3}:
        given = [t if dim == 0 else t[0] for t, dim in zip(stacked, dims, strict=True)]
        each = [
            step(F.cross_entropy)(
                *(t[0 if dim is None else i] for t, dim in zip(stacked, dims, strict=True))
            )
            for i in range(3)
        ]
        expected = tuple(torch.stack(column) for column in zip(*each, strict=True))
        torch.testing.assert_close(torch.vmap(step(tg.cross_entropy), dims)(*given), expected)


def test_autocast_gives_float32(device):
    x = randn((8, 5), device, torch.bfloat16)
    target, weight = targets_for(x), class_weights(x)
    with torch.autocast(device.type, torch.bfloat16):
        loss = tg.cross_entropy(x, target, weight)
        stock = F.cross_entropy(x, target, weight)
        with tg.patch():
            patched = F.cross_entropy(x, target, weight)
    torch.testing.assert_close(loss, F.cross_entropy(x.float(), target, weight))
    # On CUDA, stock rounds the log-probabilities to 16 bits.
    torch.testing.assert_close(patched, stock)


@pytest.mark.parametrize(("bad", "ignored"), [(3, -100), (-1, -100), (-100, 255), (2**40, -100)])
@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 2)], ids=str)
def test_a_target_out_of_range_raises_on_the_cpu(shape, bad, ignored):
    x = torch.zeros(shape)
    target = torch.zeros_like(x[:, 0], dtype=torch.int64)
    target[2] = bad
    with raises("cross_entropy", f"Target {bad} is out of bounds", error=IndexError):
        tg.cross_entropy(x, target, torch.ones(3), ignore_index=ignored)


@pytest.mark.parametrize("shape", ["4, 1000", "4, 3, 2"])
def test_cuda_asserts_on_a_target_out_of_range(cuda, shape):
    program = (
        f"import torch, torch_gradops; x = torch.zeros({shape}, device='cuda'); "
        "print(torch_gradops.cross_entropy(x, x[:, 0].long() + x.shape[1]).item())"
    )
    result = run_python("-c", program)
    assert result.returncode != 0 and "must be a class" in result.stdout + result.stderr


def test_bad_arguments_are_named():
    x, target = torch.zeros(4, 3), torch.zeros(4, dtype=torch.int64)
    for words, error, arguments in (
        (("target", r"\[3\]", r"\[4\]"), RuntimeError, dict(target=target[:3])),
        (("target", "int64"), RuntimeError, dict(target=target.float())),
        (("weight", r"\[4\]", r"\[3\]"), RuntimeError, dict(weight=torch.ones(4))),
        (("weight", "gradient"), RuntimeError, dict(weight=torch.ones(3, requires_grad=True))),
        (("reduction", "average"), ValueError, dict(reduction="average")),
        (("label_smoothing", "1.5"), ValueError, dict(label_smoothing=1.5)),
        (("input", "Long"), RuntimeError, dict(input=x.long())),
        (("input", "0-D"), RuntimeError, dict(input=x[0, 0], target=target[0])),
    ):
        with raises("cross_entropy", *words, error=error):
            tg.cross_entropy(**{"input": x, "target": target, **arguments})
