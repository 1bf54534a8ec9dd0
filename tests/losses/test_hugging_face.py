"""`causal_lm_loss` as the `loss_function` of a small model of `transformers`."""

import copy
from functools import partial

import pytest
import torch
from patch_checks import watch

import torch_gradops as tg

VOCABULARY = 101


@pytest.fixture(params=["gpt2", "llama"])
def models(request, device):
    """A stock model, and a copy with our loss."""
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    config = transformers.AutoConfig.for_model(
        request.param, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes
    )
    stock = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    ours = copy.deepcopy(stock)
    ours.loss_function = tg.causal_lm_loss
    return stock, ours


def batch(device):
    tokens = torch.randint(VOCABULARY, (3, 9), device=device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 5 == 0, -100)}


def step(model, **arguments):
    loss = model(**arguments).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def test_loss_and_gradients_are_the_models_own(models, device):
    given = batch(device)
    shifted = given["labels"].roll(2, 1)
    for extra in (
        {},
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": shifted},
    ):
        torch.testing.assert_close(*(step(model, **given, **extra) for model in models))


def test_16_bit_logits_are_not_cast_and_can_take_their_gradient(models, device):
    stock, ours = (model.bfloat16() for model in models)
    ours.loss_function = partial(tg.causal_lm_loss, inplace_backward=True)
    given, seen = batch(device), []
    ours.lm_head.register_full_backward_pre_hook(lambda _, grads: seen.append(grads[0].data_ptr()))
    outputs = ours(**given)
    address = outputs.logits.data_ptr()
    _, used = watch(outputs.loss.backward)
    assert seen == [address] and outputs.loss.dtype == torch.float32
    torch.testing.assert_close(outputs.loss, stock(**given).loss)
    assert "_cross_entropy_grad" not in used
    with pytest.raises(RuntimeError, match="inplace_backward=False"):
        outputs.logits.argmax()


def test_the_logits_are_kept(models, device):
    given = batch(device)

    def program(model):
        outputs = model(**given)
        view = torch.from_dlpack(outputs.logits.detach())
        loss = outputs.logits.logsumexp(-1).square().mean() + outputs.loss
        loss.backward(retain_graph=True)
        loss.backward()
        return outputs.logits, view, [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(*map(program, models))


def test_options_are_applied(models, device):
    stock, ours = models
    given = batch(device)
    weight = torch.rand(VOCABULARY, device=device)
    ours.loss_function = partial(tg.causal_lm_loss, label_smoothing=0.5, class_weight=weight)
    logits, labels = stock(**given).logits[:, :-1], given["labels"][:, 1:]
    expected = torch.nn.functional.cross_entropy(
        logits.transpose(1, 2), labels, weight, label_smoothing=0.5
    )
    torch.testing.assert_close(ours(**given).loss, expected)


@pytest.mark.parametrize(
    "option",
    [
        {"label_smothing": 0.1},
        {"reduction": "sum"},
        {"z_loss": torch.tensor(1e-4)},
        {"weight": torch.ones(VOCABULARY)},
        {"ignore_indices": [3, 4, 5]},
        {"inplace": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_other_options_are_refused(models, device, option):
    models[1].loss_function = partial(tg.causal_lm_loss, **option)
    with pytest.raises(TypeError, match=f"no option {next(iter(option))}"):
        models[1](**batch(device))


def test_what_is_meant_for_the_model_is_no_option(models, device):
    given = batch(device)
    given |= {"output_hidden_states": True, "use_cache": False, "return_dict": True}
    given |= {"length": torch.full((3,), 9), "origin": ["a", "b", "c"], "unused": None}
    given |= {"token_type_ids": torch.zeros_like(given["labels"]), "is_causal": True}
    given |= {"task": "sft", "meta": {"epoch": 1}, "weight": torch.ones(3), "cuts": torch.ones(7)}
    torch.testing.assert_close(*(step(model, **given) for model in models))


def test_compiled(models, device):
    stock, ours = models
    given = batch(device)
    given |= {"length": torch.full((3,), 9), "use_cache": False}
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(ours, **given), step(stock, **given))
