"""Fine-tunes a Hugging Face language model for a few steps, with its own loss and with ours.

python examples/fine_tune_lm.py [--model distilbert/distilgpt2] [--text FILE]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_gradops


def losses(name: str, batches: torch.Tensor, with_ours: bool) -> list[float]:
    torch.manual_seed(0)  # the same dropout for both
    model = AutoModelForCausalLM.from_pretrained(name).to(batches.device).train()
    if with_ours:
        model.loss_function = torch_gradops.causal_lm_loss
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    curve = []
    for tokens in batches:
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "LICENSE")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2, help="sequences for each step")
    parser.add_argument("--tokens", type=int, default=64, help="for each sequence")
    options = parser.parse_args()

    try:
        words = " ".join(options.text.read_text(encoding="utf-8-sig").split())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(words, verbose=False).input_ids, dtype=torch.int64)
    if len(tokens) == 0:
        parser.error(f"{options.text} has no text")
    shape = options.steps, options.batch, options.tokens
    # A short text is read again.
    batches = tokens[torch.arange(torch.Size(shape).numel()) % len(tokens)].view(shape)
    batches = batches.to("cuda" if torch.cuda.is_available() else "cpu")

    stock, ours = (losses(options.model, batches, with_ours) for with_ours in (False, True))
    print("step     stock      ours")
    for step, pair in enumerate(zip(stock, ours, strict=True)):
        print(f"{step:4}{pair[0]:10.5f}{pair[1]:10.5f}")


if __name__ == "__main__":
    main()
