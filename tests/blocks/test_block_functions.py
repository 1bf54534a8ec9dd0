"""The norms, the gated activation and the rotary embedding against float64."""

from functools import partial

import block_oracles as exact
import pytest
import torch
import torch.nn.functional as F
from errors import raises
from helpers import LAYOUTS, permuted, randn, upstream

import torch_gradops as tg

# Relative to the largest element of a row, for one rounding of the result.
TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5, torch.float64: 1e-12}
layouts = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)


def step(function, operands, grad, wanted=None):
    leaves = [x.detach().requires_grad_(wanted in (None, i)) for i, x in enumerate(operands)]
    out = function(*leaves)
    learned = [x for x in leaves if x.requires_grad]
    return [out.detach(), *torch.autograd.grad(out, learned, grad.to(out.dtype))]


def check(name, operands, wanted=None, grad=None, **options):
    """`options` follow the tensors, except that a norm's shape follows the first."""

    def call(function, x, *rest):
        shape = [tuple(options["shape"])] if "shape" in options else []
        return function(x, *shape, *rest, **{k: v for k, v in options.items() if k != "shape"})

    grad = upstream(operands[0]) if grad is None else grad
    actual = step(partial(call, getattr(tg, name)), operands, grad, wanted)
    wide = [x.double() for x in operands]
    expected = step(partial(call, getattr(exact, name)), wide, grad, wanted)
    assert actual[0].dtype == operands[0].dtype
    for at, (got, right) in enumerate(zip(actual, expected, strict=True)):
        # A gradient can cancel to far less than its terms, which are of about this size.
        size = right.abs().amax(-1, keepdim=True) + 1
        assert got.shape == right.shape
        assert ((got - right).abs() <= TOLERANCES[got.dtype] * size).all(), at
    return actual


def norm_operands(name, rows, shape, device, dtype, parameter_dtype=None):
    parameters = [randn(shape, device, parameter_dtype or dtype, 0.5) for _ in range(2)]
    return [randn((*rows, *shape), device, dtype, 0.7), *parameters[: 1 + (name == "layer_norm")]]


norms = pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])


@norms
@pytest.mark.parametrize("width", [1, 5, 8, 24, 128, 300, 512, 520, 896, 4096, 4104, 8192, 20_001])
def test_norm_widths(name, width, device, dtype):
    for rows in ((1,), (3, 23)):
        check(name, norm_operands(name, rows, [width], device, dtype), shape=[width], eps=0.05)


@norms
@pytest.mark.parametrize(("rows", "width"), [(300_001, 16), (9001, 640), (5001, 7)])
def test_a_norm_of_more_rows_than_teams(name, rows, width, device):
    operands = norm_operands(name, [rows], [width], device, torch.float32)
    grad = upstream(operands[0])
    first, second = (check(name, operands, None, grad, shape=[width], eps=0.05) for _ in range(2))
    assert all(map(torch.equal, first, second))


@norms
def test_a_norm_has_the_same_bits_on_any_number_of_threads(name):
    operands, runs = norm_operands(name, [3000], [70], "cpu", torch.float32), []
    grad, usual = upstream(operands[0]), torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        runs.append(check(name, operands, None, grad, shape=[70], eps=1e-5))
    torch.set_num_threads(usual)
    assert all(map(torch.equal, *runs))


@norms
@pytest.mark.parametrize("width", [7, 64])
def test_each_gradient_of_a_norm_alone(name, width, device):
    operands = norm_operands(name, [40], [width], device, torch.bfloat16, torch.float32)
    for wanted in range(len(operands)):
        check(name, operands, wanted, shape=[width], eps=1e-5)
    check(name, operands[:1], shape=[width], eps=1e-5)


@norms
@layouts
def test_norm_layouts(name, layout, device):
    operands = norm_operands(name, [5, 3], [4, 8], device, torch.float32)
    grad = layout(upstream(operands[0]))
    check(name, [layout(x) for x in operands], None, grad, shape=[4, 8], eps=1e-5)


def test_the_weights_offset_is_added_before_any_rounding(device):
    x = torch.ones(2, 8, device=device)
    weight = torch.full((8,), 2.0**-10, device=device, dtype=torch.bfloat16)
    assert torch.equal(tg.rms_norm(x, 8, weight, 0.0, weight_offset=1.0), x + 2.0**-10)


def test_known_norms(device):
    x = torch.tensor([300.0, 400], device=device, dtype=torch.float16)
    assert tg.rms_norm(x, 2).tolist() == pytest.approx([0.8486, 1.132], abs=1e-3)
    small = torch.full((4,), 0.05, device=device, dtype=torch.bfloat16)
    assert tg.rms_norm(small, 4).tolist() == F.rms_norm(small, [4]).tolist() == [1] * 4
    far = 1e6 + torch.arange(4096.0, device=device) % 2
    torch.testing.assert_close(tg.layer_norm(far, 4096, eps=0.0), (far - 1e6) * 2 - 1)


@norms
def test_a_nan_reaches_only_its_own_row(name, device):
    x = randn((9, 16), device)
    x[8, 3] = torch.nan
    out, grad = step(lambda t: getattr(tg, name)(t, 16), [x], upstream(x))
    assert out[8].isnan().all() and grad[8].isnan().all()
    assert out[:8].isfinite().all() and grad[:8].isfinite().all()


@norms
def test_a_norm_of_no_rows(name, device):
    x, weight = torch.ones(0, 4, device=device), torch.ones(4, device=device)
    out, _, grad = step(lambda t, w: getattr(tg, name)(t, 4, w), [x, weight], x)
    assert out.shape == (0, 4) and grad.tolist() == [0] * 4


activations = pytest.mark.parametrize("activation", exact.ACTIVATIONS)


@activations
@pytest.mark.parametrize("width", [1, 7, 64, 5003])
def test_gates(activation, width, device, dtype):
    both = randn((2, 9, 2 * width), device, dtype) * 3
    check("gated_activation", both.chunk(2, -1), activation=activation)
    for wanted in (None, 0, 1):
        operands = [each.contiguous() for each in both.chunk(2, -1)]
        check("gated_activation", operands, wanted, activation=activation)


@activations
def test_a_gate_far_from_zero(activation, device):
    gate = torch.tensor([-1e4, -100, -20, -6, 0, 6, 20, 100, 1e4], device=device)
    check(
        "gated_activation", [gate[:, None], torch.ones_like(gate)[:, None]], activation=activation
    )


@layouts
def test_gate_layouts(layout, device):
    gate, up, grad = (layout(randn((3, 5, 8), device)) for _ in range(3))
    check("gated_activation", [gate, up], None, grad)


def test_a_gate_saves_only_its_inputs(device):
    gate, up, saved = *(randn((4, 8), device).requires_grad_() for _ in range(2)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        tg.gated_activation(gate, up)
    assert [t.data_ptr() for t in saved] == [gate.data_ptr(), up.data_ptr()]


interleavings = pytest.mark.parametrize("interleaved", [False, True])


@interleavings
@pytest.mark.parametrize(("width", "turned"), [(2, 2), (7, 4), (64, 64), (40, 32), (80, 20)])
def test_rotations(width, turned, interleaved, device, dtype):
    x = randn((2, 9, 3, width), device, dtype).transpose(1, 2)
    for angle_dtype in {dtype, torch.promote_types(dtype, torch.float32)}:
        angles = [randn((2, 1, 9, turned), device, angle_dtype) for _ in range(2)]
        for wanted in (None, 0, 2):
            out = check("rotary_embedding", [x, *angles], wanted, interleaved=interleaved)[0]
            assert out.stride() == x.stride()


@interleavings
@layouts
def test_rotary_layouts(layout, interleaved, device):
    x, grad = (layout(randn((2, 3, 5, 16), device)) for _ in range(2))
    angles = [layout(randn(shape, device)) for shape in ((5, 16), (2, 1, 1, 16))]
    check("rotary_embedding", [x, *angles], None, grad, interleaved=interleaved)


def test_a_rotation_of_many_dims(device):
    x = permuted(randn((2, 3, 2, 3, 2, 8), device), (3, 1, 4, 0, 2, 5))
    check("rotary_embedding", [x, randn((3, 1, 3, 1, 8), device), randn((2, 1, 2, 8), device)])


def test_errors_name_the_argument(device):
    x = torch.ones(3, 4, device=device)
    with raises("rms_norm", "normalized_shape"):
        tg.rms_norm(x, 3)
    with raises("layer_norm", "bias"):
        tg.layer_norm(x, 4, None, x[:, 0])
    with raises("gated_activation", "up"):
        tg.gated_activation(x, x.double())
    with raises("gated_activation", "relu", error=ValueError):
        tg.gated_activation(x, x, "relu")
    with raises("rotary_embedding", "cos", "even"):
        tg.rotary_embedding(x, x[:, :3], x[:, :3])
    with raises("rotary_embedding", "sin", "broadcast"):
        tg.rotary_embedding(x, x, x[:2])
