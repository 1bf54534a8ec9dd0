"""Whatever a program does with a converted model's logits, it gets what stock gives."""

import copy
import gc
import io
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_gradops

pytest.importorskip("transformers")

from language_models import (  # noqa: E402
    VOCABULARY,
    assert_near,
    assert_same_gradients,
    batch,
    capped_gemma,
    head_row,
    llama,
    twins,
)


@pytest.fixture(params=[llama, capped_gemma])
def pair(request, device):
    return twins(request.param().to(device))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Tagged(torch.Tensor):
    pass


def entropy(logits, **options):
    rows = logits.reshape(-1, logits.shape[-1])
    return F.cross_entropy(rows, torch.arange(len(rows), device=rows.device) % 7, **options)


def written_through_a_view(z):
    view, scaled = z[1], z * 2
    view[2:].mul_(3)
    return z + scaled


def written_under_a_view(z):
    view = z.view(-1, VOCABULARY)
    z[..., 5] = -2.0
    return entropy(view)


def written_as_a_result(z):
    with torch.no_grad():
        torch.add(z[1].expand_as(z).clone(), 1, out=z)
        torch._foreach_mul_([z], 2.0)
    return z + 0


def scaled_without_grad(z):
    with torch.no_grad():
        scaled = z * 2
    return entropy(scaled) + z.sum()


def shifted_and_then_changed(z):
    shift = torch.linspace(-1, 1, VOCABULARY, device=z.device)
    shifted = z + shift
    shift.zero_()
    return entropy(shifted) + shifted


def given_other_data(z):
    view = z[0]
    z.data = z.detach().flip(0)
    return z + view


def saved_and_loaded(z):
    file = io.BytesIO()
    torch.save(z, file)
    file.seek(0)
    return torch.load(file).detach()


USES = {
    "softmax": lambda z: z.softmax(-1),
    "cat": lambda z: torch.cat([z, z * 2]),
    "unbind": lambda z: z.unbind()[1],
    "mask": lambda z: z[z > 0],
    "transposed": lambda z: z.transpose(0, 1).double().exp(),
    "shifted rows": lambda z: entropy(z[:, 1:-1].contiguous().float() / 0.7, reduction="none"),
    "strided rows": lambda z: entropy(z[:, 3], label_smoothing=0.2, ignore_index=1),
    "reordered rows": lambda z: entropy(z.transpose(0, 1)),
    "some classes": lambda z: entropy(z[..., :50]),
    "classes second": lambda z: F.cross_entropy(z.transpose(1, 2), z.argmax(-1)),
    "class weights": lambda z: entropy(z, weight=torch.arange(1.0, 98, device=z.device)),
    "soft targets": lambda z: F.cross_entropy(z[0], z[1].softmax(-1)),
    "negative scale": lambda z: entropy(z * -2),
    "second cap": lambda z: entropy(torch.tanh(z * 3) * 2, reduction="sum"),
    "rounded": lambda z: entropy(z.bfloat16().float()),
    "custom function": lambda z: entropy(Reversed.apply(z)),
    "detached": lambda z: entropy(z.detach()) + z,
    "detached in place": lambda z: entropy((z * 2).detach_().requires_grad_()) + z,
    "no_grad": scaled_without_grad,
    "shift": shifted_and_then_changed,
    "written view": written_through_a_view,
    "written base": written_under_a_view,
    "out": written_as_a_result,
    "unsqueeze_": lambda z: z.clone().unsqueeze_(0).transpose_(1, 2) + 1,
    "numpy": lambda z: torch.from_numpy(z.detach().cpu().numpy()),
    "forced numpy": lambda z: torch.from_numpy(z.numpy(force=True)),
    "tolist": lambda z: torch.tensor(z.tolist()),
    "item": lambda z: torch.tensor(float(f"{z[0, 1, 2]:.8f}")),
    "data": lambda z: copy.deepcopy(z.data),
    "assigned data": given_other_data,
    "constructor": lambda z: torch.Tensor(z.cpu()) + 1,
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
    "pickle": lambda z: pickle.loads(pickle.dumps(z)).detach(),
    "save": saved_and_loaded,
    "subclass": lambda z: (z + z.as_subclass(Tagged)).as_subclass(torch.Tensor),
    "our scores": lambda z: torch_gradops.token_log_probs(z, z.argmin(-1)),
    "compiled": lambda z: torch.compile(lambda x: entropy(x * 2) + x, backend="aot_eager")(z),
}


@pytest.mark.parametrize("use", USES)
def test_a_second_use(pair, device, use):
    data, results = batch(device=device), []
    for model in pair:
        output = model(**data)
        results.append(USES[use](output.logits))
        torch.manual_seed(1)
        (0.7 * output.loss + (results[-1] * torch.randn_like(results[-1])).mean()).backward()
    assert_near(*results)
    assert_same_gradients(*pair)


def test_the_loss_alone_makes_no_logits(pair, device):
    data = batch(rows=4, length=1100, device=device)
    with torch.profiler.profile(record_shapes=True) as profile:
        loss = pair[0](**data).loss
        loss.backward()
    products = [e for e in profile.events() if e.name == "aten::linear"]
    assert products and all(e.input_shapes[1][0] != VOCABULARY for e in products)
    assert head_row(pair[0]).status == "fused"
    assert_near(loss, pair[1](**data).loss)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_logits_read_after_a_step(pair, device, mode):
    data, outputs = batch(device=device), []
    for model in pair:
        outputs.append(model(**data))
        outputs[-1].loss.backward()
        torch.optim.SGD(model.parameters(), lr=10).step()
    assert head_row(pair[0]).status == "fused"
    with mode():
        assert_near(outputs[0].logits[:, 1:].float(), outputs[1].logits[:, 1:], 1e-5)
    assert_near(outputs[0].logits[0], outputs[1].logits[0], 1e-5)
    assert head_row(pair[0]).status == "partly fused"
    assert "grad_fn" in repr(outputs[0].logits)


def hooked(output):
    output.logits.register_hook(lambda grad: grad.clamp(min=-1e-3))
    output.loss.backward()
    return output.loss


def hooked_at_the_node(output):
    output.logits.grad_fn.register_prehook(lambda grads: (-grads[0],))
    output.loss.backward()
    return output.loss


def retained(output):
    output.logits.retain_grad()
    (output.loss * 0.3).backward()
    return output.logits.grad


def asked(output):
    (grad,) = torch.autograd.grad(output.loss, output.logits, create_graph=True)
    grad.square().sum().backward()
    return grad


def among_inputs(output):
    output.loss.backward(inputs=[output.logits], retain_graph=True)
    output.loss.backward()
    return output.logits.grad


@pytest.mark.parametrize("watch", [hooked, hooked_at_the_node, retained, asked, among_inputs])
def test_the_gradient_of_the_logits(pair, device, watch):
    data = batch(device=device)
    assert_near(*(watch(model(**data)) for model in pair))
    assert_same_gradients(*pair)


def test_second_derivatives(device):
    pair, data = twins(llama(attn_implementation="eager").to(device)), batch(device=device)
    for model in pair:
        (grad,) = torch.autograd.grad(model(**data).loss, model.lm_head.weight, create_graph=True)
        grad.square().sum().backward()
    assert_same_gradients(*pair)


def test_memory_is_refused_to_code_that_bypasses_the_dispatcher(pair, device):
    logits, other = pair[0](**batch(device=device)).logits, torch.zeros(1, device=device)
    with pytest.raises(RuntimeError, match="no memory of their own"):
        torch.utils.dlpack.to_dlpack(logits)
    other.data = logits
    with pytest.raises(RuntimeError, match="no memory of their own"):
        other.sum()


def test_every_label_ignored(pair, device):
    data = batch(device=device)
    loss = pair[0](data["input_ids"], labels=torch.full_like(data["labels"], -100)).loss
    loss.backward()
    assert loss.isnan()
    assert all(each.grad.count_nonzero() == 0 for each in pair[0].parameters())


def test_a_kept_loss_keeps_no_copy_of_the_weight(pair, device):
    output = pair[0](**batch(device=device))
    loss, copied = output.loss, weakref.ref(output.logits._contents.source.weight)
    loss.backward()
    del output
    gc.collect()
    assert copied() is None and loss.grad_fn is not None


@pytest.mark.parametrize("inplace_backward", [False, True])
def test_causal_lm_loss(pair, device, inplace_backward):
    data = batch(device=device)
    pair[0].loss_function = partial(torch_gradops.causal_lm_loss, inplace_backward=inplace_backward)
    losses = [model(**data).loss for model in pair]
    for loss in losses:
        loss.backward()
    assert_near(*losses)
    assert_same_gradients(*pair)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "normalize"])
def test_a_programs_wrapper_of_a_function_applies_once(name, monkeypatch):
    data, function = batch(), getattr(F, name)
    logits = [model(**data).logits for model in twins(llama())]
    monkeypatch.setattr(F, name, lambda x, *args, **kw: function(x + x.square(), *args, **kw))
    assert_near(*(getattr(F, name)(each, dim=-1) for each in logits))
