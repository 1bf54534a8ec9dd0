"""Puts the fused kernels into a model, takes them out again, and says what runs."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from typing import TypeVar

from torch.nn import Module

from torch_gradops.conversion.adapter import Adapter
from torch_gradops.conversion.reports import Report, Row

Model = TypeVar("Model", bound=Module)

# The library that a kind of module comes from, and the module and name of its adapter. The first
# adapter that recognises a module converts it.
ADAPTERS = (
    ("torch_geometric", "pyg.attention", "AttentionLayers"),
    ("torch_geometric", "pyg.passing", "PassingLayers"),
    ("transformers", "transformers.head", "LanguageModelHeads"),
    ("torch", "blocks.norms", "Norms"),
    ("torch", "blocks.gates", "GatedMlps"),
    ("torch", "blocks.rotary", "RotaryAttention"),
)


def _adapters() -> Iterator[Adapter]:
    for library, module, name in ADAPTERS:
        # If the library is not imported, no model uses it.
        if sys.modules.get(library) is not None:
            yield getattr(importlib.import_module(f"{__name__}.{module}"), name)()


def _recognised(op: str, model: Module) -> list[tuple[str, Module, Adapter]]:
    if not isinstance(model, Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module, but is {type(model).__name__}")
    adapters = list(_adapters())
    found = []
    for name, module in model.named_modules():
        adapter = next((each for each in adapters if each.recognises(module)), None)
        if adapter is not None:
            found.append((name, module, adapter))
    return found


def convert(model: Model) -> Model:
    """Moves the modules of `model` onto the fused kernels, in place, and returns `model`.

    Types, parameters and hooks stay, so an optimizer goes on working. A call that the kernels can't
    express runs the module's own code, and `report` says why. It warns if nothing is converted.
    """
    refusals = [adapter.put_in(module) for _, module, adapter in _recognised("convert", model)]
    if None not in refusals:
        reasons = "; ".join(dict.fromkeys(filter(None, refusals)))
        warnings.warn(
            f"convert found nothing to convert in this {type(model).__name__}: "
            + (reasons or "it has no graph layer, norm, gated MLP or rotary attention"),
            stacklevel=2,
        )
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns `model`."""
    for _, module, adapter in _recognised("revert", model):
        adapter.take_out(module)
    return model


def report(model: Module) -> Report:
    """A row for each module that `convert` looks at: what its last call ran, and why."""
    return Report(
        Row(name, type(module).__name__, *adapter.outcome(module))
        for name, module, adapter in _recognised("report", model)
    )
