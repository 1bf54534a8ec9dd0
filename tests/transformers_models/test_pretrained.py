"""Fine-tuning a real model follows the stock loss curve."""

import copy
from pathlib import Path

import pytest
import torch

import torch_gradops

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, SEQUENCES, TOKENS = 12, 2, 32


@pytest.fixture(scope="module")
def pretrained():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{NAME} can't be downloaded")
    text = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8")
    tokens = torch.tensor(tokenizer(text).input_ids[: STEPS * SEQUENCES * TOKENS])
    return model, tokens.view(STEPS, SEQUENCES, TOKENS)


def loss_curve(model, batches, rate):
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    losses = []
    for tokens in batches:
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("lora", [False, True])
def test_fine_tuning(pretrained, lora, device):
    stock, batches = copy.deepcopy(pretrained[0]).to(device).train(), pretrained[1].to(device)
    if lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        stock = peft.get_peft_model(stock, config)
    ours = torch_gradops.convert(copy.deepcopy(stock))
    curves = [loss_curve(model, batches, 1e-3 if lora else 5e-5) for model in (ours, stock)]
    assert curves[0] == pytest.approx(curves[1], abs=1e-3)
    assert {(row.status, row.reason) for row in torch_gradops.report(ours)} == {("fused", "")}
