"""A converted model in Lightning."""

import copy

import pytest
import torch

pytest.importorskip("transformers")
lightning = pytest.importorskip("lightning")

from language_models import (  # noqa: E402
    assert_blocks_are_fused,
    assert_near,
    assert_same_updates,
    batch,
    head_row,
    llama,
    training_on_kernels,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.losses = model, []

    def training_step(self, data):
        loss = self.model(**data).loss
        self.losses.append(loss.item())
        return loss

    def validation_step(self, data):
        output = self.model(**data)
        self.losses += [output.loss.item(), 10 * output.logits.std().item()]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def loader(count):
    return torch.utils.data.DataLoader([batch() for _ in range(count)], batch_size=None)


def trainer(device, folder, **options):
    return lightning.Trainer(
        accelerator=device.type,
        devices=1,
        default_root_dir=folder,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


TRAININGS = {
    "plain": ({}, 1e-4),
    "accumulation": ({"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}, 1e-4),
    "mixed": ({"precision": "bf16-mixed"}, 2e-2),
    "bfloat16": ({"precision": "bf16-true"}, 5e-2),
}


@pytest.mark.parametrize("training", TRAININGS)
def test_fitting_and_validating(device, tmp_path, training):
    options, tolerance = TRAININGS[training]
    ours, stock = (Task(model) for model in twins(llama()))
    start, batches = copy.deepcopy(stock.state_dict()), loader(4)
    # The first calls come in inference mode, as in Lightning's sanity check.
    for task in (ours, stock):
        trainer(device, tmp_path, **options).validate(task, batches, verbose=False)
    assert head_row(ours)[2:] == ("stock", "inference mode is on")
    assert_blocks_are_fused(ours)
    with training_on_kernels(ours):
        trainer(device, tmp_path, **options).fit(ours, batches)
    trainer(device, tmp_path, **options).fit(stock, batches)
    assert head_row(ours)[2:] == ("fused", "")
    assert_near(torch.tensor(ours.losses), torch.tensor(stock.losses), tolerance / 10)
    assert_same_updates(ours, stock, start, 3 * tolerance)


def test_a_checkpoint_needs_nothing_of_ours(tmp_path):
    ours, stock = (Task(model) for model in twins(llama()))
    fitter = trainer(torch.device("cpu"), tmp_path)
    fitter.fit(ours, loader(1))
    fitter.save_checkpoint(tmp_path / "last.ckpt")
    loaded = Task.load_from_checkpoint(tmp_path / "last.ckpt", model=stock.model, weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), ours.state_dict(), rtol=0, atol=0)
