"""TRL's trainers keep their own head, and gain the norms, gates and rotations."""

import contextlib
import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")
trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
datasets = pytest.importorskip("datasets")

import huggingface_hub  # noqa: E402
import tokenizers  # noqa: E402
from language_models import (  # noqa: E402
    VOCABULARY,
    assert_near,
    assert_same_updates,
    head_row,
    llama,
    training_on_kernels,
    twins,
)


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """Each of TRL's trainers would report its use to the Hub."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def texts():
    rows = [torch.randint(3, VOCABULARY, (4 + row % 3,)).tolist() for row in range(8)]
    return ["".join(f"w{word} " for word in row) for row in rows]


def lengths(completions, **_):
    return [float(len(each)) for each in completions]


COLUMNS = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}
TRAININGS = {
    "SFT": {},
    "SFT in bfloat16": {"bf16": True, "gradient_accumulation_steps": 2},
    "SFT with LoRA": {},
    "DPO with LoRA": {},
    "GRPO": {"num_generations": 2, "max_completion_length": 6},
}


@pytest.mark.parametrize("training", TRAININGS)
def test_trainers(tmp_path, training):
    method, options = training.split()[0], {"bf16": False} | TRAININGS[training]
    data = datasets.Dataset.from_dict({name: texts() for name in ("prompt", *COLUMNS[method])})
    pair, models, losses = twins(llama()), [], []
    for model in pair:
        extras = {"reward_funcs": lengths} if method == "GRPO" else {}
        if "LoRA" in training:
            extras["peft_config"] = peft.LoraConfig(
                task_type="CAUSAL_LM", target_modules="all-linear"
            )
        arguments = getattr(trl, f"{method}Config")(
            str(tmp_path),
            max_steps=3,
            per_device_train_batch_size=2,
            optim="sgd",
            learning_rate=0.5,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
            **options,
        )
        torch.manual_seed(1)
        trainer = getattr(trl, f"{method}Trainer")(
            model, args=arguments, train_dataset=data, processing_class=tokenizer(), **extras
        )
        start = copy.deepcopy(trainer.model.state_dict())
        with training_on_kernels(model) if model is pair[0] else contextlib.nullcontext():
            trainer.train()
        models.append(trainer.model)
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    row = head_row(models[0])
    assert row.status == "stock" and "output layer was not called" in row.reason
    tolerance = 2e-2 if options["bf16"] else 1e-4
    # GRPO's loss is close to zero, though its gradient is not.
    assert_near(*torch.tensor(losses), tolerance / 10, floor=1)
    assert_same_updates(*models, start, 3 * tolerance)
