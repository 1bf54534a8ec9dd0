"""With `inplace_backward` the gradient takes the memory of the logits, which then raise."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import randn, run_python, transposed
from loss_oracles import class_weights, targets_for

import torch_gradops as tg

used_up = lambda: pytest.raises(RuntimeError, match="written its gradient over these logits")  # noqa: E731


def loss_of(logits, target, **options):
    return tg.cross_entropy(logits, target, inplace_backward=True, **options)


def drawn(device, shape=(6, 50), dtype=torch.float32):
    x = randn(shape, device, dtype).requires_grad_()
    return x, targets_for(x)


def stock_gradient(x, target):
    return torch.autograd.grad(F.cross_entropy(x, target), x)[0]


@pytest.mark.parametrize(
    "shape", [(50, 21), (9, 1001), (3, 50257), (2, 21, 333), (1, 3000, 70)], ids=str
)
@pytest.mark.parametrize("arrange", [torch.clone, transposed])
def test_the_gradient_has_the_same_bits_in_the_same_memory(device, dtype, shape, arrange):
    x, target = drawn(device, shape, dtype)
    logits = arrange(x.detach()).requires_grad_()
    options = dict(weight=class_weights(x), label_smoothing=0.1)
    (expected,) = torch.autograd.grad(tg.cross_entropy(logits, target, **options), logits)
    address = logits.data_ptr()
    loss_of(logits, target, **options).backward()
    assert logits.grad.data_ptr() == address and torch.equal(logits.grad, expected)


def test_every_later_use_raises(device):
    x, target = drawn(device)
    logits = x * 1
    aliases = [logits, logits.detach(), logits.data, logits[2], logits.detach().T]
    loss = loss_of(logits.view(6, 50), target)
    loss.backward(retain_graph=True)
    torch.testing.assert_close(x.grad, stock_gradient(x, target))
    uses = [torch.argmax, torch.clone, torch.Tensor.tolist, repr, lambda t: t + 1]
    uses += [
        lambda t: t.detach().zero_(),
        lambda t: tg.softmax(t, 0),
        lambda t: t.detach().cpu().numpy(),
    ]
    for alias in aliases:
        for use in uses:
            with used_up():
                use(alias)
    with used_up():
        loss.backward()
    assert loss.isfinite()


@pytest.mark.parametrize("other_first", [False, True])
def test_another_backward_that_needs_the_logits_is_right_or_raises(device, other_first):
    x, target = drawn(device)
    logits = x * 1
    if other_first:
        # Autograd runs the later call's backward pass first.
        with used_up():
            (logits.square().sum() + loss_of(logits, target)).backward()
    else:
        (loss_of(logits, target) + logits.square().sum()).backward()
        torch.testing.assert_close(x.grad, stock_gradient(x, target) + 2 * x)


def test_logits_that_the_layer_before_saved_raise(device):
    x, target = drawn(device)
    with used_up():
        loss_of(x.tanh(), target).backward()


def test_memory_that_others_could_read_unnoticed_is_left_alone():
    whole, target = drawn("cpu")
    seen_by_numpy = whole.detach().clone()
    array = seen_by_numpy.numpy()
    wider = torch.cat([whole.detach(), whole.detach()], 1)
    for logits in (seen_by_numpy, torch.from_numpy(array.copy()), wider[:, :50]):
        loss_of(logits.requires_grad_(), target).backward()
        assert torch.equal(logits, whole)
        torch.testing.assert_close(logits.grad, stock_gradient(whole, target))


@pytest.mark.parametrize("when", ["before", "between"])
def test_memory_that_is_shared_with_other_processes_is_left_alone(when):
    x, target = drawn("cpu")
    logits = x.detach().clone()
    loss = loss_of(
        (logits.share_memory_() if when == "before" else logits).requires_grad_(), target
    )
    logits.share_memory_()
    loss.backward()
    assert torch.equal(logits, x) and logits.is_shared()
    torch.testing.assert_close(logits.grad, stock_gradient(x, target))


def test_an_address_that_was_taken_earlier_is_not_reused(device):
    x, target = drawn(device)
    logits = x * 1
    view = torch.from_dlpack(logits.detach())
    loss_of(logits, target).backward()
    gradient, x.grad = x.grad.clone(), None
    del logits
    litter = [torch.zeros_like(x) for _ in range(20)]
    assert torch.equal(view, gradient) and not any(map(torch.any, litter))


EVERY_METHOD = """
import copy, pickle, warnings, torch, torch_gradops as tg
warnings.simplefilter("ignore")
def used_up():
    logits = torch.randn(6, 50, device="{device}", requires_grad=True) * 1
    target = torch.zeros(6, dtype=torch.long, device="{device}")
    tg.cross_entropy(logits, target, inplace_backward=True).backward()
    return logits.detach()
storage = used_up().untyped_storage()
try:
    torch.UntypedStorage.is_shared(storage)
except RuntimeError:
    pass
for take in (used_up, lambda: used_up().untyped_storage(), lambda: used_up().storage()):
    names = [name for name in dir(take()) if not name.startswith("_")]
    uses = [lambda x, name=name: getattr(x, name)() for name in names]
    for name, use in zip([*names, "copy", "pickle"], [*uses, copy.deepcopy, pickle.dumps]):
        print(name, flush=True)
        try:
            use(take())
        except Exception:
            pass
"""


def test_no_method_of_used_logits_aborts(device):
    result = run_python("-c", EVERY_METHOD.format(device=device))
    assert result.returncode == 0, result.stdout[-100:] + result.stderr[-1000:]
    assert "is_shared" in result.stdout


def test_a_parameter_is_left_alone(device):
    x, target = drawn(device)
    parameter = torch.nn.Parameter(x.detach().clone())
    for logits in (parameter, parameter.view(6, 50)):
        loss_of(logits, target).backward()
    assert torch.equal(parameter, x)


def test_a_pullback_of_torch_func_leaves_the_logits_alone(device):
    x, target = drawn(device)
    loss, pullback = torch.func.vjp(lambda t: loss_of(t, target), x.detach())
    with torch.no_grad():
        (gradient,) = pullback(torch.ones_like(loss))
    torch.testing.assert_close(gradient, stock_gradient(x, target))


def test_a_lazy_copy_keeps_its_values(device):
    x, target = drawn(device)
    logits = x.detach().clone()
    lazy = logits._lazy_clone()
    loss_of(logits.requires_grad_(), target).backward()
    assert torch.equal(lazy, x)


def test_second_derivatives_and_compiled_calls_keep_the_logits(device):
    x, target = drawn(device, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda t: loss_of(t, target), x)
    torch.compile(loss_of, backend="aot_eager", fullgraph=True)(x, target).backward()
    torch.testing.assert_close(x.grad, stock_gradient(x, target))


def test_graph_capture_keeps_the_logits(cuda):
    x, target = drawn(cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (gradient,) = torch.autograd.grad(loss_of(x, target), x)
    with torch.no_grad():
        x.mul_(2)
    graph.replay()
    torch.testing.assert_close(gradient, stock_gradient(x, target))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("way", ["make_graphed_callables", "reduce-overhead"])
def test_logits_that_a_cuda_graph_replays_are_left_alone(cuda, way, inplace):
    head = torch.nn.Linear(16, 50).to(cuda)
    hidden, labels = randn((2, 6, 16), cuda), torch.randint(50, (2, 6), device=cuda)
    if way == "reduce-overhead":
        torch.compiler.reset()
        graphed = torch.compile(head, mode=way)
    else:
        graphed = torch.cuda.make_graphed_callables(copy.deepcopy(head), (hidden,))
    for _ in range(4):
        hidden = randn(hidden.shape, cuda)
        results = []
        for model in (graphed, head):
            logits = model(hidden)
            loss = tg.causal_lm_loss(
                logits, labels, 50, inplace_backward=inplace and model is graphed
            )
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            results.append([tensor.detach().clone() for tensor in (logits, *gradients)])
            del logits, loss, gradients
        torch.testing.assert_close(*results)


def test_logits_that_another_process_may_map_are_left_alone(cuda):
    x, target = drawn(cuda)
    logits = x * 1
    loss = loss_of(logits, target)
    logits.untyped_storage()._share_cuda_()
    loss.backward()
    assert torch.equal(logits, x)


@pytest.mark.parametrize("inplace", [False, True])
def test_extra_memory(cuda, inplace):
    x, target = drawn(cuda, (512, 8192), torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tg.cross_entropy(x, target, dtype=torch.float32, inplace_backward=inplace).backward()
    extra = torch.cuda.max_memory_allocated() - before
    assert extra - (0 if inplace else x.nbytes) <= 100 * len(target)
