"""Any of PyG's message-passing layers beside its converted copy."""

import torch
from layer_twins import assert_like_pyg, with_copy

import torch_gradops as tg

WIDTH = 4


def twins(pyg, device, name, *given, **options):
    given = given or (WIDTH, 3)
    return with_copy(getattr(pyg.nn, name)(*given, **options).to(device, torch.float64))


def status_of(layer):
    return tg.report(layer)[0].status


def assert_fused(pair, *arguments, **options):
    assert_like_pyg(pair, *arguments, **options)
    assert status_of(pair[1]) == "fused", tg.report(pair[1])
