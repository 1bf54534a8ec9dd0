"""Under autocast each drop-in gives the dtype that stock gives."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from calls import BACKWARD_OPS, CALLS, FUNCTIONS, HEADS, assert_matches, graph, leaves, loss, step
from helpers import forward_backward, ops, randn, upstream
from patterns import rebuild, stored, to_sparse
from samples import samples
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gradops as tg
from torch_gradops._rules.operators import Cast

PAIRS = {
    "softmax": (lambda x: tg.softmax(x, 1), lambda x: torch.softmax(x, 1)),
    "log_softmax": (lambda x: tg.log_softmax(x, 1), lambda x: torch.log_softmax(x, 1)),
    "normalize": (tg.normalize, F.normalize),
    "mv": (lambda x: tg.mv(x, x[0]), lambda x: torch.mv(x, x[0])),
    "trunc": (tg.trunc, torch.trunc),
}


@pytest.mark.parametrize("name", PAIRS)
def test_matches_stock(device, name):
    ours, stock = PAIRS[name]
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        # Odd extents: with aligned ones, initcheck reports even stock's bfloat16 `mv`.
        x = randn((7, 15), device, dtype)
        with torch.autocast(device.type, torch.bfloat16):
            grad = upstream(stock(x))
            actual, expected = forward_backward(ours, x, grad), forward_backward(stock, x, grad)
        for a, b in zip(actual, expected, strict=True):
            assert a.dtype == b.dtype
            # Each side rounds to bfloat16 a few times, in places of its own.
            assert (a - b).abs().max() <= 2**-5 * b.abs().max()


# The stock call whose precision each function follows.
LIKE = {
    "mv": lambda x: torch.mv(x, x[0]),
    "trunc": torch.trunc,
    "silu": F.silu,
    "normalize": F.normalize,
    "softmax": lambda x: x.softmax(0),
    "matmul": lambda x: x @ x,
    "cross_entropy": lambda x: F.cross_entropy(x, x[0].long()),
}
PRECISION_OF = {
    "mv": ["mv", "Mv"],
    "trunc": ["trunc", "Trunc", "aggregate", "aggregate_softmax", "gather", "segment_reduce"],
    "silu": [name for name in CALLS if re.match("rms_|gated_|rotary_", name)],
    "cross_entropy": [name for name in CALLS if re.search("[eE]ntropy|token_|divergence", name)],
    "normalize": ["normalize", "l2_normalize", "L2Normalize"],
    "matmul": ["sddmm", "spmm", "attention", "attention_options", "gat", "gatv2", "gatv2_edge"],
}


def stock_dtype(like, device, dtype):
    return LIKE[like](torch.ones(2, 2, device=device, dtype=dtype)).dtype


def eighths(operands):
    """No cast moves these across a step of trunc or the kink of leaky_relu."""
    return tuple((x * 8).round().clamp(-16, 16) / 8 for x in operands)


def assert_near(actual, expected):
    # Where a result cancels to 0, the others tell the size of what was rounded.
    floor = max(b.abs().max() for b in expected) / 8
    for a, b in zip(actual, expected, strict=True):
        assert (a - b).abs().max() <= 2**-4 * b.abs().max().clamp(min=floor)


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_every_function(device, name, low):
    call, g = CALLS[name], graph(device)
    like = next((like for like, names in PRECISION_OF.items() if name in names), "softmax")
    exact = eighths(call.operands(g))
    expected = step(call.stock, g, exact)
    for dtype in (low, torch.float32, torch.float64):
        operands = leaves(x.to(dtype) for x in exact)
        with torch.autocast(device.type, low):
            out = call.ours(g, *operands)
            assert out.dtype == stock_dtype(like, device, dtype)
        grads = torch.autograd.grad(out, operands, (expected[0] + 1).cos().to(out.dtype))
        assert_near([out, *grads], expected)


@pytest.mark.parametrize("name", PRECISION_OF["matmul"])
def test_products_take_mixed_dtypes(device, name):
    call, g = CALLS[name], graph(device)
    first, *rest = call.operands(g, torch.bfloat16)
    expected = step(call.ours, g, [first, *rest])
    with torch.autocast(device.type, torch.bfloat16):
        actual = step(call.ours, g, [first.float(), *rest])
    assert actual[1].dtype == torch.float32
    assert_matches(actual, expected, 0, check_dtype=False)


@pytest.mark.parametrize("name", CALLS)
def test_backward_keeps_the_precision_of_its_forward(device, name):
    call, g = CALLS[name], graph(device)
    operands = leaves(call.operands(g, torch.float32))
    total = loss(call.ours(g, *operands))
    expected = torch.autograd.grad(total, operands, create_graph=True)
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches(torch.autograd.grad(total, operands, create_graph=True), expected, 0)


@pytest.mark.parametrize("name", BACKWARD_OPS)
def test_backward_operators_are_not_cast(device, name):
    call, g = BACKWARD_OPS[name], graph(device)
    for dtype in (torch.bfloat16, torch.float32):
        run = partial(call.ours, g, *call.operands(g, dtype))
        expected = run()
        with torch.autocast(device.type, torch.bfloat16):
            assert_matches(run(), expected, 0)


@pytest.mark.parametrize("name", ["sparse_attention", "gat_attention"])
def test_attention_gradient_operators_are_not_cast(device, name):
    g = graph(device)
    operands = CALLS["gat" if name == "gat_attention" else "attention"].operands(g, torch.float32)
    operands = leaves(operands[:3])
    out, stats = getattr(ops, name)(*operands, None, g.pattern.tensors)
    run = partial(getattr(ops, f"{name}_grad"), out, *operands, None, out, stats, g.pattern.tensors)
    expected = run()
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches(run(), expected, 0)


class Reached(Exception):
    pass


def dtypes_by_name(op, arguments):
    named = zip(op._schema.arguments, arguments, strict=False)
    return {a.name: t.dtype for a, t in named if torch.is_tensor(t) and t.is_floating_point()}


def dtypes_at_the_kernel(op, arguments, device, low):
    class Stop(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is op:
                raise Reached(dtypes_by_name(op, args))
            return func(*args, **(kwargs or {}))

    # Without autograd, even an operator that only calls others gets this far.
    with pytest.raises(Reached) as reached, torch.inference_mode():
        with torch.autocast(device.type, low), Stop():
            op(*arguments)
    return reached.value.args[0]


@samples
def test_each_operator_is_cast_as_its_row_says(device, sample):
    row, g, low = sample.row, graph(device), torch.bfloat16
    targets = {Cast.LOW: low}
    if device.type == "cuda":
        targets |= {Cast.LOW_ON_CUDA: low, Cast.FLOAT32_ON_CUDA: torch.float32}
    for dtype in (torch.float16, torch.float32, torch.float64):
        arguments = sample.arguments(g, *sample.operands(g, dtype))
        expected = dtypes_by_name(row.op, arguments)
        if row.cast in targets and dtype != torch.float64:
            kept = row.keeps_float32 if dtype == torch.float32 else ()
            expected = {name: dtype if name in kept else targets[row.cast] for name in expected}
        is_centred = row.cast is Cast.FLOAT32_ON_CUDA_IF_CENTRED and arguments[-1]
        if is_centred and device.type == "cuda" and dtype != torch.float64:
            expected["input"] = torch.float32
        assert dtypes_at_the_kernel(row.op, arguments, device, low) == expected


@pytest.mark.parametrize("name", ["sparse_attention", "gat_attention"])
def test_a_float32_bias_is_not_rounded(device, name):
    g, call = graph(device), CALLS["gat" if name == "gat_attention" else "attention"]
    # Near 1000, bfloat16 has steps of 4, which would wipe out the differences within a row.
    bias = 1000 + randn((g.pattern.nnz, HEADS), device)
    operands = [*eighths(call.operands(g, torch.float32)[:3]), bias]

    def ours(g, *xs):
        return getattr(tg, name)(*xs[:3], g.pattern, bias=xs[3])

    with torch.autocast(device.type, torch.bfloat16):
        actual = step(ours, g, operands)
    assert (actual[0].dtype, actual[4].dtype) == (torch.bfloat16, torch.float32)
    assert_near(actual, step(ours, g, [x.double() for x in operands]))


def test_wide_heads(device):
    """They go through other operators, whose float32 steps must not be cast again."""
    g = graph(device)
    operands = [torch.randn(n, 1, 260, device=device).bfloat16() for n in (5, 7, 7)]

    def attend(g, *operands):
        return tg.sparse_attention(*operands, g.pattern)

    expected = step(attend, g, operands)
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches(step(attend, g, operands), expected, 0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_func_grad_and_jvp(device, name):
    call, g = CALLS[name], graph(device)
    exact = eighths(call.operands(g))

    def both_modes(function, operands):
        grads = torch.func.grad(lambda xs: loss(function(g, *xs)))(operands)
        # Along the operand itself, a normalisation has no derivative to get wrong.
        tangents = tuple(x.flip(0) + 1 for x in operands)
        return *grads, *torch.func.jvp(partial(function, g), operands, tangents)

    for dtype in (torch.float16, torch.float32):
        with torch.autocast(device.type, torch.float16):
            actual = both_modes(call.ours, tuple(x.to(dtype) for x in exact))
        assert_near(actual, both_modes(call.stock, exact))


def test_vmap_of_mv(device):
    """Stock's becomes a matmul, which is cast on the CPU too."""
    operands = CALLS["mv"].operands(graph(device), torch.float32, [3])
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches(torch.vmap(tg.mv)(*operands), torch.vmap(torch.mv)(*operands), 2**-6)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "mv"])
def test_vmap(device, name):
    call, g = CALLS[name], graph(device)
    for dtype in (torch.bfloat16, torch.float32):
        operands = call.operands(g, dtype, [3])
        with torch.autocast(device.type, torch.bfloat16):
            actual = torch.vmap(partial(call.ours, g))(*operands)[1]
            expected = call.ours(g, *(x[1] for x in operands))
        assert actual.dtype == expected.dtype
        assert_near([actual], [expected])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("name", ["rows", "columns", "class", "mv"])
def test_sparse_tensors(device, layout, name):
    mask = torch.rand(5, 7) < 0.6
    vec = randn(7, device, torch.bfloat16)
    like, function = {
        "rows": ("softmax", lambda x: tg.values(tg.softmax(x, 1))),
        "columns": ("softmax", lambda x: tg.values(tg.log_softmax(x, 0))),
        "class": ("softmax", lambda x: tg.values(tg.functions.SparseSoftmax.apply(x, 1))),
        "mv": ("mv", lambda x: tg.mv(x, vec.to(x.dtype))),
    }[name]
    pattern = to_sparse(randn(mask.shape, device, torch.bfloat16), mask, layout)

    def run(_, values):
        return function(rebuild(pattern, values))

    expected = step(run, None, [stored(pattern).double()])
    for dtype in (torch.bfloat16, torch.float32):
        with torch.autocast(device.type, torch.bfloat16):
            actual = step(run, None, [stored(pattern).to(dtype)])
            assert actual[0].dtype == stock_dtype(like, device, dtype)
        assert_near(actual, expected)
