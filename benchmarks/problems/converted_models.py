"""Forward and backward of a Hugging Face language model in bfloat16, with random weights."""

import copy
import importlib
import sys
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Module

import torch_gradops
from benchmarks.harness import peers
from benchmarks.harness.accuracy import Reference
from benchmarks.harness.case import Call, Problem, Settings

SEQUENCES, TOKENS = 8, 2048
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"
# The family, the vocabulary and `_SIZES`. Both have 8 heads of keys, and tie their embeddings.
MODELS = {
    "qwen3_0.6b": ("qwen3", 151936, (1024, 3072, 28, 16, 128)),
    "llama3.2_1b": ("llama", 128256, (2048, 8192, 16, 32, 64)),
}


def build(settings: Settings, name: str) -> tuple[Module, Tensor]:
    """The model and a batch of tokens."""
    family, vocabulary, sizes = MODELS[name]
    if settings.shrink > 1:
        vocabulary, sizes = 1000, (32, 48, 1, 8, 8)
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=vocabulary,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
        **dict(zip(_SIZES, sizes, strict=True)),
    )
    with settings.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return model, torch.randint(vocabulary, (SEQUENCES, max(TOKENS // settings.shrink, 2)))


def _with_liger(model: Module, family: str, run: Callable[[Module], Tensor]) -> Call:
    """Liger replaces names in the family's module, which the other contestants must not see."""
    liger = importlib.import_module("liger_kernel.transformers")
    source = sys.modules[type(model).__module__]
    before = dict(vars(source))
    getattr(liger, f"apply_liger_kernel_to_{family}")(model=model)
    replaced = {name: now for name, now in vars(source).items() if before.get(name) is not now}
    vars(source).update(before)

    def call() -> Tensor:
        with mock.patch.multiple(source, **replaced):
            return run(model)

    return call


def step(settings: Settings, name: str) -> Problem:
    model, tokens = build(settings, name)
    parameters = list(model.parameters())

    def twin() -> Module:
        return copy.deepcopy(model, {id(each): each for each in parameters})

    def run(forward: Callable[..., dict[str, Tensor]]) -> Tensor:
        loss = forward(tokens, labels=tokens)["loss"]
        torch.autograd.grad(loss, parameters)
        return loss.detach()

    def compiled(module: Module) -> Call:
        """By blocks: compiled whole, the model builds a mask that slows its attention."""
        body = module.get_submodule("model")
        for part in (*body.get_submodule("layers").children(), body.get_submodule("norm")):
            part.forward = peers.compiled(part.forward, fullgraph=False)
        return partial(run, module)

    def compiled_with_loss() -> Call:
        module = twin()
        loss = importlib.import_module("transformers.loss.loss_utils").ForCausalLMLoss
        module.loss_function = peers.compiled(loss, fullgraph=False)  # type: ignore[assignment]
        return compiled(module)

    with torch.no_grad():
        expected = model(tokens, labels=tokens).loss.double()
    return Problem(
        ours=partial(run, torch_gradops.convert(twin())),
        error=Reference(expected, expected).error,
        dtype=torch.bfloat16,
        min_bytes=3 * sum(parameter.nbytes for parameter in parameters),
        cpu_limit=tokens.clone,
        peers={
            "hugging_face": lambda: partial(run, model),
            "liger": lambda: _with_liger(twin(), MODELS[name][0], run),
            "compiled": compiled_with_loss,
            "converted_compiled": lambda: compiled(torch_gradops.convert(twin())),
        },
        wall_clock=True,
        measures_memory=True,
    )
