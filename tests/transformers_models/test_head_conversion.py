"""What converting a language model's head leaves alone, and when it falls back."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import run_python
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_gradops

transformers = pytest.importorskip("transformers")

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


def assert_same_step(pair, data, tolerance=1e-4, around=contextlib.nullcontext):
    """Returns the report's row as it was before the logits were read."""
    with around():
        outputs = [model(**data) for model in pair]
    for output in outputs:
        (0.7 * output.loss).backward()
    row = head_row(pair[0])
    assert_near(outputs[0].loss, outputs[1].loss, tolerance)
    assert_near(outputs[0].logits, outputs[1].logits, tolerance)
    assert_same_gradients(*pair, tolerance)
    return row


@pytest.mark.parametrize("build", [llama, capped_gemma])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_sixteen_bits(device, build, autocast, low):
    pair = twins(build().to(device, torch.float32 if autocast else low))
    around = torch.autocast(device.type, low, enabled=autocast)
    row = assert_same_step(pair, batch(device=device), 8 * torch.finfo(low).eps, lambda: around)
    assert row.status == "fused"


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 50},
        {"ignore_index": 5},
        {"shift_labels": None},
        {"return_dict": True},
    ],
)
def test_options_of_the_loss(options):
    data = batch() | options
    data["labels"] = data["labels"].where(data["labels"] > 0, options.get("ignore_index", -100))
    if "shift_labels" in options:
        data["shift_labels"] = data["labels"].flip(1)
    assert assert_same_step(twins(llama(tie_word_embeddings=True).double()), data).status == "fused"


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


class Rounding(torch.nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight + ((self.weight * 20).round() / 20 - self.weight).detach())


class Halving(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return result / 2 if func is F.linear else result


def with_special_weight(head):
    weight = head.weight.detach().as_subclass(Halving)
    del head.weight
    head.weight = weight


CHANGES = {
    "hook": (lambda h: h.register_forward_hook(lambda m, x, y: y + x[0].sum()), "has a hook"),
    "pre-hook": (lambda h: h.register_forward_pre_hook(lambda m, x: x[0] * 3), "has a hook"),
    "backward hook": (
        lambda h: h.register_full_backward_hook(lambda m, dx, dy: (-dx[0],)),
        "has a hook",
    ),
    "class": (lambda h: setattr(h, "__class__", Rounding), "Rounding"),
    "forward": (lambda h: setattr(h, "forward", lambda x: 2 * x @ h.weight.T), "does not run"),
    "parametrization": (
        lambda h: torch.nn.utils.parametrize.register_parametrization(h, "weight", Doubled()),
        "computes its weight",
    ),
    "weight": (with_special_weight, "special tensor"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_head_takes_effect(change):
    pair, (apply, reason) = twins(llama()), CHANGES[change]
    assert assert_same_step(pair, batch()).status == "fused"
    for model in pair:
        apply(model.lm_head)
    row = assert_same_step(pair, batch())
    assert row.status == "stock" and reason in row.reason


def test_replaced_functions_take_effect(monkeypatch):
    pair, linear, entropy = twins(llama()), F.linear, F.cross_entropy
    monkeypatch.setattr(F, "cross_entropy", lambda *a, **k: 2 * entropy(*a, **k))
    assert "has been replaced" in assert_same_step(pair, batch()).reason
    monkeypatch.undo()
    monkeypatch.setattr(F, "linear", lambda *a: 2 * linear(*a))
    assert assert_same_step(pair, batch()).status == "stock"


@pytest.mark.parametrize(
    "around",
    [lambda: FlopCounterMode(display=False), torch.autograd.graph.save_on_cpu, torch_gradops.patch],
)
def test_under_a_mode(around):
    assert_same_step(twins(llama()), batch(), around=around)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model(reentrant):
    pair, labels, x = twins(llama()), batch()["labels"], torch.randn(2, 12, 32, requires_grad=True)
    for model in pair:

        def loss(x, model=model):
            return model(inputs_embeds=x, labels=labels, use_cache=False).loss

        checkpoint(loss, x, use_reentrant=reentrant).backward()
    assert_same_gradients(*pair)


@pytest.mark.parametrize(
    ("mode", "status"), [(torch.no_grad, "fused"), (torch.inference_mode, "stock")]
)
def test_evaluation(mode, status):
    (ours, stock), data = twins(capped_gemma()), batch()
    with mode():
        actual, expected = ours(**data), stock(**data)
    assert head_row(ours).status == status
    assert_near(actual.loss, expected.loss)
    assert_near(actual.logits, expected.logits)


@pytest.mark.parametrize("part", ["model", "forward", "layers", "head", "loss"])
def test_compiled(part):
    torch.compiler.reset()
    ours, stock = twins(llama(use_cache=False))
    options = {"backend": "aot_eager", "fullgraph": part != "loss"}
    if part == "model":
        ours.compile(**options)
    elif part == "forward":
        ours.forward = torch.compile(ours.forward, **options)
    elif part == "loss":
        ours.loss_function = torch.compile(ours.loss_function, **options)
    else:
        (ours.lm_head if part == "head" else ours.model.layers[0]).compile(**options)
    for _ in range(2):
        row = assert_same_step((ours, stock), batch())
    if part == "layers":
        assert row.status == "fused"
    elif part != "loss":
        assert row.status == "stock" and "compiled" in row.reason


def test_without_labels_the_logits_are_plain():
    (ours, stock), data = twins(llama()), batch()
    ours(**data)
    assert type(ours.lm_head(torch.randn(3, 32))) is torch.Tensor
    assert type(stock(**data).logits) is torch.Tensor
    assert type(ours(data["input_ids"]).logits) is torch.Tensor
    assert head_row(ours)[2:] == ("stock", "it was called without labels")
    texts = [model.generate(data["input_ids"], max_new_tokens=4) for model in (ours, stock)]
    assert torch.equal(*texts)


def test_an_error_leaves_no_call_open():
    ours, data = twins(llama())[0], batch()
    with pytest.raises(IndexError):
        ours(data["input_ids"], labels=data["labels"] + 1000)
    assert type(ours.lm_head(torch.randn(3, 32))) is torch.Tensor


@pytest.mark.parametrize("duplicate", [lambda m: m, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_direct_call_of_forward(duplicate):
    """It skips the model's hooks. PEFT 0.17 calls its base model so."""
    (ours, stock), data = twins(llama()), batch()
    ours = duplicate(ours)
    assert head_row(ours).reason == "but no eager call has reached it yet"
    outputs = [model.forward(**data) for model in (ours, stock)]
    for output in outputs:
        output.loss.backward()
    assert head_row(ours)[2:] == ("fused", "")
    assert [type(output.logits) is torch.Tensor for output in outputs] == [False, True]
    assert_near(outputs[0].logits, outputs[1].logits)
    assert_same_gradients(ours, stock)
    with pytest.raises(IndexError):
        ours.forward(data["input_ids"], labels=data["labels"] + 1000)
    assert type(ours.lm_head(torch.randn(3, 32))) is torch.Tensor
    ours.forward(data["input_ids"])
    assert head_row(ours)[2:] == ("stock", "it was called without labels")


def test_threads():
    (ours, stock), batches = twins(llama()), [batch() for _ in range(8)]
    with ThreadPoolExecutor(2) as pool:
        for data, output in zip(batches, pool.map(lambda b: ours(**b), batches), strict=True):
            assert_near(output.loss, stock(**data).loss)


def test_a_resized_vocabulary():
    pair = twins(llama())
    assert_same_step(pair, batch())
    for model in pair:
        torch.manual_seed(1)
        model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
        model.zero_grad()
    assert assert_same_step(pair, batch()).status == "fused"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_converted_and_independent(duplicate):
    ours, stock = twins(llama())
    ours(**batch())
    copied = duplicate(ours)
    torch_gradops.revert(ours).lm_head.weight.data.zero_()
    assert assert_same_step((copied, stock), batch()).status == "fused"


def test_saving_and_reverting(tmp_path):
    ours, stock = twins(llama())
    torch_gradops.convert(ours)(**batch())
    assert list(ours.state_dict()) == list(stock.state_dict())
    for name, model in (("ours", ours), ("stock", stock)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes()
    torch_gradops.revert(ours)
    assert b"gradops" not in pickle.dumps(ours)
    assert assert_same_step((ours, stock), batch())[2:] == ("stock", "it is not converted")


def test_only_the_library_in_use_is_imported(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, torch_gradops\n"
        "torch_gradops.convert(torch.nn.Linear(2, 2))\n"
        "assert 'transformers' not in sys.modules\n"
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "torch_gradops.convert(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12)))\n"
        "assert 'torch_geometric' not in sys.modules\n"
    )
    process = run_python(script)
    assert process.returncode == 0, process.stderr
