"""Gives the rows that a converted layer selects on a GPU a gradient without an atomic sum."""

import contextlib
from collections.abc import Callable
from types import FunctionType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Embedding, Module
from torch.overrides import TorchFunctionMode

from torch_gradops.conversion.pyg.inputs import is_floating
from torch_gradops.conversion.pyg.passing import utilities
from torch_gradops.conversion.pyg.passing.lazy import spread

# PyG replaces `torch.index_select`, and a mode sees the original.
_SELECTIONS = (torch._C._VariableFunctions.index_select, Tensor.index_select)
_NOTHING = contextlib.nullcontext()


class SelectingInOrder(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        arguments: tuple[object, ...] = (),
        options: dict[str, object] | None = None,
    ) -> object:
        options, result = options or {}, None
        if function in _SELECTIONS and len(arguments) == 3 and not options:
            result = _selected(*arguments)
        elif function is F.embedding and len(arguments) == 2:
            result = _embedded(*arguments, **options)
        return function(*arguments, **options) if result is None else result


def _selected(x: object, dim: object, index: object) -> Tensor | None:
    if not (is_floating(x) and isinstance(index, Tensor) and type(dim) is int):
        return None
    if not (x.requires_grad and torch.is_grad_enabled()) or utilities.acting_call() is None:
        return None
    if index.dim() != 1 or index.device != x.device or not -x.dim() <= dim < x.dim():
        return None
    lines = utilities.sorted_groups(index, x.shape[dim])
    return None if lines is None else spread(lines, x, dim % x.dim())


def _embedded(
    index: object, table: object, norm_type: object = None, **options: object
) -> Tensor | None:
    is_plain = all(each is None or each is False for each in options.values())
    if not (is_plain and type(index) is Tensor and is_floating(table) and table.dim() == 2):
        return None
    rows = _selected(table, 0, index.reshape(-1))
    return None if rows is None else rows.view(*index.shape, table.shape[1])


def selecting_in_order(
    function: object, edges: object
) -> contextlib.AbstractContextManager[object]:
    """The mode, if needed, in which to call `function` on `edges`. None means any function."""
    if torch.compiler.is_compiling() or not isinstance(edges, Tensor):
        return _NOTHING
    selects = function is None or (
        isinstance(function, FunctionType) and "index_select" in function.__code__.co_names
    )
    return SelectingInOrder() if selects and utilities.adds_in_any_order(edges) else _NOTHING


def embeds_in_any_order(layer: Module) -> bool:
    for child in layer._modules.values():
        if type(child) is Embedding and utilities.adds_in_any_order(child.weight):
            return True
    return False
