"""A program that is right without `patch()` is right with it, wherever it begins and ends."""

import contextlib
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import randn
from memory import peak_and_kept
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_gradops as tg

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")


class Operands:
    """What the calls below use besides their input, which is `[rows, width]`."""

    def __init__(self, device, rows, width):
        self.rows, self.width = rows, width
        self.target = torch.randint(width, (rows,), device=device)
        self.index = torch.randint(rows // 4, (rows,), device=device)
        self.ptr = torch.arange(0, rows + 1, 4, device=device)
        row = torch.arange(rows, device=device).repeat_interleave(width)
        step = rows // width
        col = (torch.arange(width) * step + torch.randint(step, (rows, width))).flatten().to(device)
        self.indices = torch.stack([row, col])
        self.crow = torch.arange(rows + 1, device=device) * width
        self.features = randn((rows, 3), device, torch.float64)

    def coo(self, x):
        shape = self.rows, self.rows
        return torch.sparse_coo_tensor(self.indices, x.flatten(), shape, is_coalesced=True)

    def csr(self, x):
        shape = self.rows, self.rows
        return torch.sparse_csr_tensor(self.crow, self.indices[1], x.flatten(), shape)

    def constant(self, layout, x):
        return layout(torch.ones_like(x))


def pyg_softmax(*arguments, **options):
    return pytest.importorskip("torch_geometric.utils").softmax(*arguments, **options)


CALLS = {
    "softmax": lambda o, x: x.softmax(1),
    "log_softmax": lambda o, x: x.log_softmax(0),
    "normalize": lambda o, x: F.normalize(x),
    "cross_entropy": lambda o, x: F.cross_entropy(x, o.target),
    "cross_entropy by row": lambda o, x: F.cross_entropy(x, o.target, reduction="none"),
    "logsumexp": lambda o, x: x.logsumexp(1),
    "logsumexp of two": lambda o, x: x.view(2, -1).logsumexp(0),
    "logsumexp of two dims": lambda o, x: x.view(4, -1, o.width).logsumexp((0, 2)),
    "pyg by index": lambda o, x: pyg_softmax(x, o.index, num_nodes=o.rows),
    "pyg by uncounted index": lambda o, x: pyg_softmax(x, o.index),
    "pyg by ptr": lambda o, x: pyg_softmax(x, ptr=o.ptr),
    "sparse softmax": lambda o, x: torch.sparse.softmax(o.coo(x), 1).values(),
    "sparse log_softmax": lambda o, x: torch.sparse.log_softmax(o.coo(x), 0).values(),
    "sparse softmax with a dtype": lambda o, x: torch.sparse.softmax(
        o.coo(x.float()), 1, dtype=torch.float64
    ).values(),
    "constant coo mm": lambda o, x: torch.sparse.mm(o.constant(o.coo, x), x),
    "constant csr mm": lambda o, x: torch.sparse.mm(o.constant(o.csr, x), x),
    "learned coo mm": lambda o, x: torch.sparse.mm(o.coo(x), o.features.to(x.dtype)),
    "coo mm of both": lambda o, x: torch.sparse.mm(o.coo(x), x),
    "csr mm of both": lambda o, x: torch.sparse.mm(o.csr(x), x),
    "@ of our result": lambda o, x: tg.softmax(o.coo(x), 1) @ o.features.to(x.dtype),
    "@ of both": lambda o, x: tg.softmax(o.coo(x), 1) @ x,
    "@ of a vector": lambda o, x: tg.softmax(o.csr(x), 1) @ x[:, 0],
}
calls = pytest.mark.parametrize("name", CALLS)


def patched_if(condition):
    return tg.patch() if condition else contextlib.nullcontext()


def drawn(name, device, rows=16, width=8, dtype=torch.float64):
    """The call, and a leaf for it."""
    x = randn((rows, width), device, dtype).requires_grad_()
    return partial(CALLS[name], Operands(device, rows, width)), x


def gradient(out, x):
    upstream = torch.arange(out.numel(), device=out.device).view(out.shape).cos().to(out.dtype)
    return torch.autograd.grad(out, x, upstream)[0]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


def selective():
    saved = [torch.ops.aten.mm.default, torch.ops.aten._sparse_softmax.default]
    return create_selective_checkpoint_contexts(saved)


@calls
@pytest.mark.parametrize("patched", ["forward", "backward", "both"])
@pytest.mark.parametrize("kind", ["plain", "checkpoint", "reentrant", "selective"])
def test_the_patch_may_begin_or_end_between_the_passes(device, name, patched, kind):
    function, x = drawn(name, device)
    expected = function(x.cos()).sin()
    (expected_gradient,) = torch.autograd.grad(expected.sum(), x)

    def block(t):
        return function(t.cos()).sin()

    options = {"context_fn": selective} if kind == "selective" else {}
    if kind != "plain":
        block = partial(checkpoint, block, use_reentrant=kind == "reentrant", **options)
    with patched_if(patched != "backward"):
        out = block(x)
    with patched_if(patched != "forward"):
        out.sum().backward()
    assert_close((out, x.grad), (expected, expected_gradient))


@calls
@pytest.mark.parametrize("changed", ["input", "result"])
@pytest.mark.parametrize("way", ["in_place", "unseen"])
def test_what_stock_lets_a_program_change_may_be_changed(device, name, changed, way):
    function, x = drawn(name, device)

    def step(changes):
        given = x * 1
        out = function(given)
        later = out * 1
        if changes:
            tensor = (given if changed == "input" else out).detach()
            (tensor if way == "in_place" else torch.from_dlpack(tensor)).mul_(-3).add_(1)
        return gradient(later, x)

    expected = step(False)
    try:
        assert_close(step(True), expected)
    except (AssertionError, RuntimeError):
        pytest.skip("this program is not right without the patch")
    with tg.patch():
        assert_close(step(True), expected)


@pytest.mark.parametrize("patched", ["forward", "backward", "both"])
def test_a_checkpoint_that_holds_a_backward_pass(device, patched):
    function, x = drawn("constant coo mm", device)

    def penalty(t):
        return torch.autograd.grad(function(t).sin().sum(), t, create_graph=True)[0].square().sum()

    with patched_if(patched != "backward"):
        out = checkpoint(penalty, x, use_reentrant=False)
    with patched_if(patched != "forward"):
        assert_close(gradient(out, x), gradient(penalty(x), x))


@pytest.mark.parametrize("patched", ["forward", "backward"])
@pytest.mark.parametrize("inner", [0, 1], ids=["of the matrix", "of the features"])
@pytest.mark.parametrize("product", ["sparse.mm", "@", "@ of a vector"])
def test_a_checkpoint_that_holds_the_backward_pass_of_a_learned_matrix(
    device, product, inner, patched
):
    operands, x = Operands(device, 8, 8), randn((8, 8), device, torch.float64).requires_grad_()
    multiply = torch.sparse.mm if product == "sparse.mm" else torch.matmul

    def penalty(t):
        matrix = tg.sparse_coo_tensor(operands.indices, t.cos().flatten(), (8, 8))
        factors = matrix, t[0].exp() if product == "@ of a vector" else t.exp()
        out = multiply(*factors).sin().sum()
        (grad,) = torch.autograd.grad(out, factors[inner], create_graph=True)
        return (tg.values(grad) if grad.is_sparse else grad).square().sum()

    with patched_if(patched == "forward"):
        out = checkpoint(penalty, x, use_reentrant=False)
    with patched_if(patched == "backward"):
        actual = gradient(out, x)
    assert_close(actual, gradient(penalty(x), x))


@calls
def test_a_result_has_the_strides_of_stock(device, name):
    function, x = drawn(name, device)
    if name.startswith("logsumexp of"):
        pytest.skip("this call takes a view of a contiguous input")
    x = x.T.contiguous().T
    expected = function(x)
    with tg.patch():
        assert function(x).stride() == expected.stride()


@pytest.mark.parametrize("columns", [(), (3,)], ids=["vector", "matrix"])
def test_the_gradient_of_attention_weights_has_every_position(device, columns):
    operands, x = Operands(device, 16, 8), randn((16, 8), device).requires_grad_()
    other = randn((16, *columns), device).requires_grad_()
    with tg.patch():
        weights = torch.sparse.softmax(operands.coo(x), 1)
        of_weights, _, _ = torch.autograd.grad((weights @ other).sum(), [weights, other, x])
    expected = other.view(16, -1).sum(1).expand(16, 16)
    torch.testing.assert_close(of_weights, expected)


def test_a_residual_sum_in_place(device):
    operands, x = Operands(device, 16, 8), randn((16, 8), device).requires_grad_()

    def step():
        h = x * 1
        for _ in range(3):
            h += torch.sparse.mm(operands.constant(operands.csr, x), h)
        return h, gradient(h, x)

    expected = step()
    with tg.patch():
        torch.testing.assert_close(step(), expected)


@calls
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(512, 256), (512, 4), (1024, 1)], ids=str)
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_no_more_memory(device, name, dtype, shape, autocast):
    function, x = drawn(name, device, *shape, dtype)

    def forward():
        with torch.autocast(device.type, torch.bfloat16, autocast):
            return function(x)

    # Autograd's own thread may hold tensors for a moment after it has answered.
    @torch.autograd.set_multithreading_enabled(False)
    def measured():
        # The first step allocates the workspaces of libraries.
        gradient(forward(), x)
        peak, _ = peak_and_kept(lambda: gradient(forward(), x), device)
        with torch.no_grad():
            evaluation, _ = peak_and_kept(forward, device)
        return peak, evaluation, peak_and_kept(forward, device)[1], forward().dtype

    try:
        stock = measured()
    except RuntimeError:
        pytest.skip("PyTorch has no such kernel")
    with tg.patch():
        ours = measured()
    assert ours[3] == stock[3]
    # For a moment ours holds an offset or a norm for each row, which shows where the rows are tiny.
    spares = 512 + 8 * len(x) * (shape[1] == 1), 512 + 8 * len(x), 512
    for our_bytes, stock_bytes, spare in zip(ours, stock, spares, strict=False):
        assert our_bytes <= stock_bytes + spare, (ours, stock)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.names.append(op.name())
        return op(*arguments, **(options or {}))


def by_mode(function, x):
    with Recorder() as recorder:
        gradient(function(x), x)
    return recorder.names


def operators_of(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    "mode": by_mode,
    "make_fx": lambda f, x: operators_of(make_fx(lambda t: gradient(f(t), t))(x).graph),
    "fake": lambda f, x: operators_of(
        make_fx(lambda t: f(t), tracing_mode="fake", _allow_non_fake_inputs=True)(x).graph
    ),
    "pre_dispatch": lambda f, x: operators_of(make_fx(lambda t: f(t), pre_dispatch=True)(x).graph),
    "export": lambda f, x: operators_of(
        torch.export.export(Wrapped(f), (x,)).run_decompositions().graph
    ),
    "jit": lambda f, x: [
        node.kind() for node in torch.jit.trace(Wrapped(f), x, check_trace=False).graph.nodes()
    ],
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", [name for name in CALLS if "@" not in name])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_the_operators_of_stock(device, name, tracer):
    function, x = drawn(name, device)
    try:
        expected = TRACERS[tracer](function, x)
    except Exception:
        pytest.skip("PyTorch can't trace this")
    with tg.patch():
        assert TRACERS[tracer](function, x) == expected


def test_the_patch_may_begin_and_end_while_other_threads_compute(device):
    names = ["softmax", "normalize", "cross_entropy", "logsumexp", "coo mm of both", "@ of both"]
    cases = [drawn(name, device) for name in names]
    expected = [gradient(function(x), x) for function, x in cases]
    done, failures = threading.Event(), []

    def work():
        try:
            for _ in range(60):
                assert_close([gradient(function(x), x) for function, x in cases], expected)
        except Exception as error:
            failures.append(error)
        done.set()

    threads = [threading.Thread(target=work) for _ in range(2)]
    tg.patch().undo()  # the first one imports PyG
    [thread.start() for thread in threads]
    while not done.is_set():
        tg.patch().undo()
    [thread.join() for thread in threads]
    assert not failures
