"""Tiny Hugging Face models, each beside an unconverted twin."""

import contextlib
import copy

import torch
import transformers

import torch_gradops

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | options))


def capped_gemma():
    """Its cap is low enough to change the loss."""
    config = transformers.Gemma2Config(**SIZES, final_logit_softcapping=0.5)
    return transformers.Gemma2ForCausalLM(config)


def twins(model):
    """The converted model, and the stock one."""
    return torch_gradops.convert(copy.deepcopy(model)), model


def batch(rows=2, length=12, device="cpu"):
    tokens = torch.randint(3, VOCABULARY, (rows, length)).to(device)
    labels = tokens.clone()
    labels[0, :4] = -100
    return {"input_ids": tokens, "labels": labels}


def head_row(model):
    """The report's row for the outermost language model."""
    modules = dict(model.named_modules())
    rows = torch_gradops.report(model)
    return next(row for row in rows if isinstance(modules[row.name], transformers.PreTrainedModel))


def assert_blocks_are_fused(model):
    """In their last calls. It takes a model with norms, gated MLPs and rotations."""
    report = torch_gradops.report(model)
    for part in ("Norm", "MLP", "Attention"):
        assert {row[2:] for row in report if part in row.kind} == {("fused", "")}, report


@contextlib.contextmanager
def training_on_kernels(model):
    """The report tells of forward passes. The profiler shows that gradients take the kernels."""
    with torch.autograd.profiler.profile() as profile:
        yield
    assert_blocks_are_fused(model)
    names = {event.name() for event in profile.kineto_results.events()}
    for step in ("Norm", "GatedActivation", "RotaryEmbedding"):
        assert f"Gradops{step}Backward" in names, step


def assert_same_updates(ours, stock, start, tolerance=1e-3):
    """Of the changes since `start`, a `state_dict`, which the weights themselves would hide."""
    actual, expected = (
        {name: each - start[name] for name, each in model.state_dict().items()}
        for model in (ours, stock)
    )
    largest = max(each.abs().max().item() for each in expected.values())
    assert largest > 0
    for name, change in expected.items():
        rounding = torch.finfo(stock.dtype).eps * start[name].abs().max().item()
        assert_near(actual[name], change, tolerance, name, max(largest / 10, rounding / tolerance))


def assert_near(actual, expected, tolerance=1e-4, label="", floor=0.0):
    """Relative to the largest of `expected`."""
    atol = tolerance * max(expected.abs().max().item(), floor)
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol, msg=lambda t: f"{label}: {t}")


def assert_same_gradients(ours, stock, tolerance=1e-4):
    def whole(model):
        grads = {name: each.grad for name, each in model.named_parameters()}
        return {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in grads.items()}

    actual, expected = whole(ours), whole(stock)
    largest = max(g.abs().max().item() for g in expected.values() if g is not None and g.numel())
    assert largest > 0
    for name, grad in expected.items():
        assert (actual[name] is None) == (grad is None), name
        if grad is not None and grad.numel():
            # Some gradients, such as that of a key's bias, are only what rounding left.
            assert_near(actual[name], grad, tolerance, name, floor=largest / 100)
