"""A converted model under DDP and FSDP2."""

import sys

import pytest
import torch
from ranks import Checks
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_gradops

pytest.importorskip("transformers")

from language_models import (  # noqa: E402
    assert_blocks_are_fused,
    assert_near,
    assert_same_gradients,
    batch,
    capped_gemma,
    head_row,
    llama,
    twins,
)

check = Checks(__file__)


def train(mesh, pair, tolerance=1e-4):
    """Each rank has its own batches. The last step has a second loss on the logits."""
    torch.manual_seed(mesh.get_rank())
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in pair]
    for has_second_loss in (False, False, True):
        data, outputs = batch(device=mesh.device_type), []
        for model, optimizer in zip(pair, optimizers, strict=True):
            optimizer.zero_grad()
            output = model(**data)
            second = output.logits.square().mean() if has_second_loss else 0
            (0.7 * output.loss + second).backward()
            optimizer.step()
            outputs.append(output)
        assert head_row(pair[0]).status == ("partly fused" if has_second_loss else "fused")
        assert_blocks_are_fused(pair[0])
        assert_same_gradients(*pair, tolerance)
        assert_near(outputs[0].logits, outputs[1].logits, tolerance)


@check
def ddp(mesh):
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        pair = twins(capped_gemma().to(mesh.device_type))
        train(mesh, [DistributedDataParallel(model, **options) for model in pair])


def sharded(mesh, parts_of, **options):
    pair = twins(llama().to(mesh.device_type))
    torch_gradops.revert(pair[0])
    for model in pair:
        for part in (*model.model.layers, *parts_of(model), model):
            fully_shard(part, mesh=mesh, **options)
    return torch_gradops.convert(pair[0]), pair[1]


@check
def fsdp(mesh):
    for reshards in (False, True):
        train(mesh, sharded(mesh, lambda model: [], reshard_after_forward=reshards))


@check
def fsdp_of_the_head_by_itself(mesh):
    train(mesh, sharded(mesh, lambda model: [model.lm_head], reshard_after_forward=True))
    train(mesh, sharded(mesh, lambda model: [[model.model.norm, model.lm_head]]))


@check
def fsdp_of_each_block_after_converting(mesh):
    pair = twins(llama().to(mesh.device_type))
    for model in pair:
        layer = model.model.layers[0]
        for part in (*layer.children(), layer, model):
            fully_shard(part, mesh=mesh)
    train(mesh, pair)


@check
def checkpointing(mesh):
    for reentrant in (False, True):
        replicated = twins(llama(use_cache=False).to(mesh.device_type))
        shards = sharded(mesh, lambda model: [])
        for model in (*replicated, *shards):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        train(mesh, [DistributedDataParallel(model) for model in replicated])
        train(mesh, shards)


@check
def fsdp_in_bfloat16(mesh):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    train(mesh, sharded(mesh, lambda model: [model.lm_head], mp_policy=policy), 0.06)


@pytest.mark.parametrize("name", check.functions)
def test_on_ranks(device, name):
    check.assert_passed(name, device)


if __name__ == "__main__":
    check.run_rank(*sys.argv[1:])
