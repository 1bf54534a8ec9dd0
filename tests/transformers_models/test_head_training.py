"""A converted model in `Trainer` and under PEFT."""

import contextlib
import copy

import pytest
import torch

import torch_gradops

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from language_models import (  # noqa: E402
    assert_blocks_are_fused,
    assert_near,
    assert_same_gradients,
    assert_same_updates,
    batch,
    head_row,
    llama,
    training_on_kernels,
    twins,
)

TOGETHER = {"bf16": True, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
REENTRANT = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
TRAININGS = {
    "plain": ({}, "fused"),
    "bf16": ({"bf16": True}, "fused"),
    "accumulation": ({"gradient_accumulation_steps": 2}, "fused"),
    "checkpointing": ({"gradient_checkpointing": True}, "fused"),
    "reentrant checkpointing": ({"gradient_checkpointing": True} | REENTRANT, "fused"),
    "together": (TOGETHER, "fused"),
    # Trainer keeps the labels from the model, and takes the loss itself.
    "smoothing": ({"label_smoothing_factor": 0.1}, "stock"),
    "together with smoothing": (TOGETHER | {"label_smoothing_factor": 0.1}, "stock"),
}


@pytest.mark.parametrize("training", TRAININGS)
def test_trainer(tmp_path, training):
    options, status = TRAININGS[training]
    data = batch(rows=8)
    rows = [{name: column[i] for name, column in data.items()} for i in range(8)]
    pair, results = twins(llama()), []
    start = copy.deepcopy(pair[1].state_dict())
    for model in pair:
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=3,
            optim="sgd",
            learning_rate=0.5,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
            **options,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=rows,
            compute_metrics=lambda found: {"spread": found.predictions.std()},
        )
        with training_on_kernels(model) if model is pair[0] else contextlib.nullcontext():
            trainer.train()
        if model is pair[0]:
            assert head_row(model).status == status
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        metrics = trainer.evaluate(rows)
        results.append(torch.tensor([*losses, metrics["eval_loss"], 10 * metrics["eval_spread"]]))
    assert_blocks_are_fused(pair[0])
    assert head_row(pair[0]).status == ("partly fused" if status == "fused" else status)
    tolerance = 2e-2 if "bf16" in options else 1e-4
    assert_near(*results, tolerance / 10)
    assert_same_updates(*pair, start, 3 * tolerance)


ADAPTERS = {
    "body": ({"target_modules": ["q_proj", "v_proj"]}, "fused"),
    "head": ({"target_modules": ["q_proj", "lm_head"]}, "stock"),
    "saved head": ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, "stock"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_lora(adapter, converts_first):
    options, status = ADAPTERS[adapter]
    (ours, stock), data = twins(llama()), batch()
    ours(**data)
    if not converts_first:
        torch_gradops.revert(ours)

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    pair = (
        adapted(ours) if converts_first else torch_gradops.convert(adapted(ours)),
        adapted(stock),
    )
    losses = [model(**data).loss for model in pair]
    for loss in losses:
        loss.backward()
    assert head_row(pair[0]).status == status
    assert (head_row(pair[0]).reason == "") == (status == "fused")
    assert_blocks_are_fused(pair[0])
    assert_near(*losses)
    assert_same_gradients(*pair)
    merged = pair[0].merge_and_unload()
    assert_near(merged(**data).loss, losses[1])
    assert head_row(merged).status == "fused"


def test_prompt_tuning():
    data, pair = batch(), []
    for model in twins(llama()):
        torch.manual_seed(1)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        pair.append(peft.get_peft_model(model, config))
        pair[-1](**data).loss.backward()
    assert head_row(pair[0])[2:] == ("fused", "")
    assert_blocks_are_fused(pair[0])
    assert_same_gradients(*pair)
