"""Loads the compiled operators."""

import importlib.util

import torch


def _load() -> None:
    spec = importlib.util.find_spec("torch_gradops._C")
    if spec is None or spec.origin is None:
        raise ImportError("torch_gradops is not built; run `make build` in its source folder")
    torch.ops.load_library(spec.origin)


_load()
ops = torch.ops.gradops
