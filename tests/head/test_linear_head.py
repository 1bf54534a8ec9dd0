"""`linear_cross_entropy` and `linear_token_log_probs`."""

import contextlib
import math
from functools import partial

import head_oracles
import pytest
import torch
import torch.nn.functional as F
from head_oracles import results_and_gradients, tokens_for
from helpers import LAYOUTS, randn
from memory import peak_and_kept
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_gradops as tg

CHUNK = 4096
# Relative to a tensor's largest element. The logits are rounded, as stock's are.
TOLERANCES = {torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5, torch.float64: 1e-12}


def head(rows, width, classes, device, dtype=torch.float32, ignored=0.2):
    x = randn((*rows, width), device, dtype, mean=0.3)
    weight = randn((classes, width), device, dtype) / math.sqrt(width)
    return [x, weight, randn((classes,), device, dtype)], tokens_for(x, classes, ignored)


def assert_near(actual, exact, tolerance):
    for at, (got, right) in enumerate(zip(actual, exact, strict=True)):
        assert got.shape == right.shape, at
        assert (got.double() - right).abs().max() <= tolerance * right.abs().max(), at


def compare(ours, oracle, operands, scale=1.0):
    dtype = operands[0].dtype
    wide, exact_operands = torch.promote_types(dtype, torch.float32), [x.double() for x in operands]
    probe = oracle(*exact_operands)
    probe = probe if isinstance(probe, tuple) else (probe,)
    grads = [scale * (torch.rand_like(each, dtype=wide) + 0.5) for each in probe]
    results, gradients = results_and_gradients(ours, operands, grads)
    exact, exact_gradients = results_and_gradients(oracle, exact_operands, grads)
    assert {r.dtype for r in results} == {wide} and {g.dtype for g in gradients} == {dtype}
    assert_near([*results, *gradients], [*exact, *exact_gradients], TOLERANCES[dtype])


def check_loss(operands, target, scale=1.0, **options):
    compare(
        lambda x, w, b=None: tg.linear_cross_entropy(x, w, target, linear_bias=b, **options),
        lambda x, w, b=None: head_oracles.linear_cross_entropy(x, w, target, b, **options),
        operands,
        scale,
    )


def check_scores(operands, target, **options):
    compare(
        lambda x, w, b=None: tg.linear_token_log_probs(
            x, w, target, linear_bias=b, return_entropy=True, **options
        ),
        lambda *xs: head_oracles.token_log_probs(F.linear(*xs), target, **options),
        operands,
    )


@pytest.mark.parametrize("ignored", [0, 0.6])
@pytest.mark.parametrize(
    ("rows", "width", "classes"),
    [((), 5, 3), ((2, 9), 16, 64), ((33,), 7, 1001), ((3, CHUNK + 1), 8, 70), ((5,), 8, 50257)],
)
def test_shapes(rows, width, classes, ignored, device, dtype):
    operands, target = head(rows, width, classes, device, dtype, ignored)
    check_loss(operands, target, scale=64)
    check_loss(operands[:2], target, reduction="none")
    check_scores(operands, target)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.1},
        {"label_smoothing": 1.0},
        {"logit_scale": 0.25, "z_loss": 0.1},
        {"softcap": 1.5, "label_smoothing": 0.2, "z_loss": 0.01},
    ],
    ids=lambda options: "+".join(options),
)
def test_options(options, reduction, device):
    operands, target = head((CHUNK + 300,), 4, 67, device, torch.float64)
    weight = torch.rand(67, device=device) + 0.5
    check_loss(operands, target, reduction=reduction, **options)
    check_loss(operands, target, reduction=reduction, weight=weight, **options)


def test_a_backward_pass_over_runs_of_classes(device):
    """With few rows for its classes, a head's chunks hold all the rows."""
    classes = 2 * CHUNK + 1001
    operands, target = head((CHUNK + 300,), 4, classes, device, torch.float32, ignored=0.01)
    weight = torch.rand(classes, device=device) + 0.5
    check_loss(operands, target, reduction="none", weight=weight, label_smoothing=0.2, softcap=2.0)


def test_the_scores_are_scaled_capped_and_then_cooled(device):
    operands, target = head((4, 9), 6, 200, device, torch.float64)
    check_scores(operands, target, logit_scale=3.0, softcap=2.0, temperature=0.6)
    check_scores(operands, target, logit_scale=3.0, temperature=0.6)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_layouts(layout, device):
    operands, target = head((3, 11), 6, 131, device)
    check_loss([layout(x) for x in operands], layout(target))
    check_scores([layout(x) for x in operands], layout(target.int()))


def test_a_class_may_be_the_ignored_one(device):
    operands, target = head((40,), 6, 5, device, ignored=0)
    check_loss(operands, target.to(torch.uint8), ignore_index=2)


def test_the_weights_gradient_is_summed_in_float32_over_many_chunks(device):
    """Every chunk adds the same term, which a sum in bfloat16 would stop noticing at 256."""
    rows = 1024 * CHUNK
    x = torch.ones(rows, 1, device=device, dtype=torch.bfloat16)
    weight = x.new_zeros(2, 1, requires_grad=True)
    target = torch.zeros(rows, dtype=torch.long, device=device)
    for reduction in ("sum", "none"):
        loss = tg.linear_cross_entropy(x, weight, target, reduction=reduction).sum()
        assert torch.autograd.grad(loss, weight)[0].flatten().tolist() == [-rows / 2, rows / 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_no_small_term_is_dropped(dtype, device):
    classes = 32768
    x = torch.zeros(8, 8, device=device, dtype=dtype, requires_grad=True)
    weight = torch.ones(classes, 8, device=device, dtype=dtype)
    weight[0] = 0
    loss = tg.linear_cross_entropy(x, weight, x.new_zeros(8, dtype=torch.long), reduction="sum")
    assert loss.item() == pytest.approx(8 * math.log(classes))
    assert torch.equal(torch.autograd.grad(loss, x)[0], torch.ones_like(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_scaled_loss_and_a_second_backward_pass(dtype, device):
    operands, target = head((50,), 8, 100, device, dtype)
    x, w, b = (t.requires_grad_() for t in operands)
    loss = tg.linear_cross_entropy(x, w, target, linear_bias=b)
    once = torch.autograd.grad(loss, operands, retain_graph=True)
    kept = [t.clone() for t in once]
    # bfloat16 would round the last factor by a third of a percent.
    for factor, is_last in ((-4.0, False), (1.0035, True)):
        again = torch.autograd.grad(loss * factor, operands, retain_graph=not is_last)
        assert torch.equal(again[0], (once[0].float() * factor).to(dtype))
        assert_near(again, [t.double() * factor for t in once], 2 * torch.finfo(dtype).eps)
    assert all(map(torch.equal, once, kept))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_float16_under_a_grad_scaler(device):
    """Unscaled, nearly all of the logits' gradient is below float16's range."""
    operands, target = head((2000,), 8, 20_000, device, ignored=0)
    x, w = (t.requires_grad_() for t in operands[:2])
    exact = torch.autograd.grad(F.cross_entropy(F.linear(x, w).double(), target), (x, w))
    optimizer = torch.optim.SGD([x, w], lr=1.0)
    for scale, overflows in ((2.0**20, False), (2.0**40, True)):
        scaler = torch.amp.GradScaler(device.type, init_scale=scale)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            scaler.scale(tg.linear_cross_entropy(x, w, target)).backward()
        scaler.unscale_(optimizer)
        if overflows:
            assert not w.grad.isfinite().all()
        else:
            unseen = torch.bincount(target, minlength=20_000) == 0
            assert_near([x.grad, w.grad[unseen]], [exact[0], exact[1][unseen]], 1e-2)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_every_label_ignored(reduction, device, dtype):
    operands, target = head((6,), 4, 70, device, dtype)
    x, w, b = (t.requires_grad_() for t in operands)
    options = {"linear_bias": b, "reduction": reduction, "z_loss": 0.1}
    for labels in (target.fill_(-100), target[:0]):
        # Under a mode, ignored rows are not dropped.
        for context in (contextlib.nullcontext(), FlopCounterMode(display=False)):
            with context:
                loss = tg.linear_cross_entropy(x[: len(labels)], w, labels, **options)
                gradients = torch.autograd.grad(loss, operands)
            assert loss.isnan() if reduction == "mean" else loss == 0
            assert all(
                g.shape == t.shape and not g.any() for g, t in zip(gradients, operands, strict=True)
            )


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("route", ["dropped", "computed", "composed"])
def test_an_ignored_row_may_hold_nan(route, reduction, device):
    (x, w, _), target = head((6,), 4, 70, device, torch.float64)
    x[2], target[2] = 0, -100
    grad = [x.new_ones(6 if reduction == "none" else ())]
    oracle = partial(head_oracles.linear_cross_entropy, target=target, reduction=reduction)
    _, expected = results_and_gradients(oracle, [x, w], grad)
    x[2] = math.nan
    leaves = x.requires_grad_(), w.requires_grad_()
    with FlopCounterMode(display=False) if route == "computed" else contextlib.nullcontext():
        loss = tg.linear_cross_entropy(x, w, target, reduction=reduction)
        actual = torch.autograd.grad(loss, leaves, grad, create_graph=route == "composed")
    torch.testing.assert_close(actual, expected)


def products_of(step):
    """The rows, inner sizes and columns of the matrix products, multiplied and summed."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        step()
    first = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    products = (e for e in profile.events() if e.name in first)
    pairs = (e.input_shapes[first[e.name] :][:2] for e in products)
    return sum(a[0] * a[1] * b[1] for a, b in pairs)


@pytest.mark.parametrize(("learns", "products"), [((0, 1), 3), ((0,), 2), ((1,), 2), ((), 1)])
def test_only_the_needed_products_run_on_only_the_counted_rows(learns, products, device):
    (x, w, _), target = head((400,), 8, 130, device, ignored=0.75)
    leaves = [(x, w)[at].requires_grad_() for at in learns]

    def step():
        loss = tg.linear_cross_entropy(x, w, target)
        return leaves and torch.autograd.grad(loss, leaves)

    assert products_of(step) == products * int((target != -100).sum()) * 8 * 130


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_chunk_of_logits_is_held(reduction, device):
    (x, w, _), target = head((8 * CHUNK,), 16, 1000, device)
    leaves = x.requires_grad_(), w.requires_grad_()

    def step():
        loss = tg.linear_cross_entropy(x, w, target, reduction=reduction)
        return torch.autograd.grad(loss.sum(), leaves)

    step()
    assert peak_and_kept(step, device)[0] < 1.2 * CHUNK * 1024 * 4 + x.nbytes


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_checkpoint_whose_passes_drop_other_rows(reduction, device):
    operands, target = head((30,), 4, 70, device, torch.float64, ignored=0.5)

    def loss(x, w):
        with FlopCounterMode(display=False):
            function = tg.linear_cross_entropy
            return checkpoint(function, x, w, target, reduction=reduction, use_reentrant=False)

    oracle = head_oracles.linear_cross_entropy
    compare(loss, lambda x, w: oracle(x, w, target, reduction=reduction), operands[:2])


def test_a_program_exported_with_a_frozen_weight_can_train_it(device):
    (x, w, _), target = head((30,), 4, 70, device, torch.float64)
    scoring = target, None, -100, 1.0, 0.0, False, "linear_cross_entropy", []
    compare(
        lambda x, w: torch.ops.gradops._linear_loss(x, w, None, *scoring, "mean", 0, 0, 0b001)[0],
        lambda x, w: head_oracles.linear_cross_entropy(x, w, target),
        [x, w],
    )


def test_an_ensemble_of_heads_under_vmap(device):
    (x, w, _), target = head((9,), 4, 7, device, torch.float64)
    heads, weights = torch.stack([w, 2 * w]), torch.rand(2, 7, device=device) + 0.5

    def of(loss):
        return lambda x, heads: torch.vmap(
            lambda w, weight: loss(x, w, target, weight=weight, label_smoothing=0.1)
        )(heads, weights)

    def oracle(x, heads):
        pairs = zip(heads, weights, strict=True)
        loss = head_oracles.linear_cross_entropy
        return torch.stack([loss(x, w, target, weight=c, label_smoothing=0.1) for w, c in pairs])

    compare(of(tg.linear_cross_entropy), oracle, [x, heads])


def test_autocast_keeps_the_class_weights_exact(device):
    (x, w, b), target = head((30,), 8, 70, device)
    options = {"weight": torch.rand(70, device=device) + 0.5, "reduction": "none"}
    with torch.autocast(device.type, torch.bfloat16):
        actual = tg.linear_cross_entropy(x, w, target, linear_bias=b, **options)
    x, w, b = (t.bfloat16() for t in (x, w, b))
    assert torch.equal(actual, tg.linear_cross_entropy(x, w, target, linear_bias=b, **options))


@pytest.mark.parametrize("function", [tg.linear_cross_entropy, tg.linear_token_log_probs])
def test_bad_arguments_are_named(function):
    x, w, target = torch.zeros(2, 4, requires_grad=True), torch.zeros(3, 4), torch.tensor([0, 1])
    for arguments, options, kind, words in (
        ((x, w.T, target), {}, RuntimeError, r"linear_weight has .* \[classes, 4\]"),
        ((x, w[0], target), {}, RuntimeError, "linear_weight must be 2-D"),
        ((x, w.double(), target), {}, RuntimeError, "linear_weight is Double"),
        ((x, w, target[:1]), {}, RuntimeError, r"target has shape \[1\]"),
        ((x, w, target.float()), {}, RuntimeError, "target must be int64"),
        ((x, w, target), {"linear_bias": w[0]}, RuntimeError, r"linear_bias has shape \[4\]"),
        ((x, w, target), {"softcap": -1.0}, ValueError, "softcap must be positive"),
        ((x, w, target + 2), {}, IndexError, "Target 3 is out of bounds"),
        ((x, w, target - 1), {}, IndexError, "Target -1 is out of bounds"),
    ):
        with pytest.raises(kind, match=f"{function.__name__}: {words}"):
            function(*arguments, **options)
