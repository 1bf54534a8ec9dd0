"""How to compute logits that were put off: a linear layer, and the steps that followed it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_gradops._ordinary import is_ordinary

aten = torch.ops.aten


class Window(NamedTuple):
    """The place of a view in contiguous memory, as `as_strided` takes it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "Window":
        return Window(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @staticmethod
    def whole(shape: Sequence[int]) -> "Window":
        return Window(tuple(shape), tuple(math.prod(shape[d + 1 :]) for d in range(len(shape))), 0)

    def has_whole_rows(self, classes: int) -> bool:
        """Whether the view has whole rows in order, so an elementwise result is contiguous."""
        if self.shape[-1:] != (classes,) or self.strides[-1] != 1 or 0 in self.shape:
            return False
        strides = [s for n, s in zip(self.shape[:-1], self.strides[:-1], strict=True) if n > 1]
        in_order = strides == sorted(set(strides), reverse=True) and 0 not in strides
        return in_order and all(each % classes == 0 for each in (self.offset, *strides))

    def rows_of(self, hidden: Tensor) -> Tensor:
        """The hidden states of the rows of logits that this window shows."""
        classes, width = self.shape[-1], hidden.shape[-1]
        shape = (*self.shape[:-1], width)
        if math.prod(shape) == hidden.numel():
            return hidden.view(shape)
        strides = (*(each // classes * width for each in self.strides[:-1]), 1)
        return hidden.as_strided(shape, strides, self.offset // classes * width).contiguous()


class Step(NamedTuple):
    """An elementwise operator on a view of the step before."""

    window: Window
    operator: Callable[..., Tensor]
    operands: tuple[object, ...]
    options: Mapping[str, object]


class Formula(NamedTuple):
    """What the steps amount to: `outer * tanh(inner * (z + shift))`, or no `tanh` and `outer`."""

    shift: Tensor | None = None
    inner: float = 1.0
    outer: float | None = None

    def times(self, factor: float) -> "Formula":
        if self.outer is None:
            return self._replace(inner=self.inner * factor)
        return self._replace(outer=self.outer * factor)


class Recipe(NamedTuple):
    # Copies that no one else can reach, and that autograd follows to their originals.
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    steps: tuple[Step, ...] = ()
    formula: Formula = Formula()

    def logits(self) -> Tensor:
        """Computed by the very operators that the model called, so they have the stock bits."""
        with torch.autocast(self.hidden.device.type, enabled=False):
            result = F.linear(self.hidden, self.weight, self.bias)
            for window, operator, operands, options in self.steps:
                result = operator(result.as_strided(*window), *operands, **options)
        return result

    def hidden_under(self, window: Window) -> Tensor:
        hidden = self.hidden
        for each in (*(step.window for step in self.steps), window):
            hidden = each.rows_of(hidden)
        return hidden

    def followed_by(self, step: Step) -> "Recipe | None":
        """This recipe and then `step`, or `None` if `linear_cross_entropy` can't express that."""
        if not step.window.has_whole_rows(len(self.weight)):
            return None
        operator, formula, dtype = step.operator, self.formula, self.dtype
        operand = step.operands[0] if step.operands else None
        if operator in (aten.mul.Tensor, aten.div.Tensor):
            if not (isinstance(operand, int | float) and 0 < operand < math.inf):
                return None
            formula = formula.times(operand if operator is aten.mul.Tensor else 1 / operand)
        elif operator is aten.tanh.default and formula.outer is None:
            formula = formula._replace(outer=1.0)
        elif operator is aten.add.Tensor and isinstance(operand, Tensor) and not step.options:
            if not self._can_shift_by(operand, step.window):
                return None
            shift = operand.clone()
            step, formula = step._replace(operands=(shift,)), Formula(shift.reshape(-1))
            dtype = torch.promote_types(dtype, shift.dtype)
        elif operator in (aten.clone.default, aten._to_copy.default):
            wanted = step.options.get("dtype") or dtype
            if not (isinstance(wanted, torch.dtype) and self._is_only_a_cast(step.options, wanted)):
                return None
            dtype = wanted
        else:
            return None
        return self._replace(dtype=dtype, steps=(*self.steps, step), formula=formula)

    def _can_shift_by(self, operand: Tensor, window: Window) -> bool:
        return (
            self.formula.shift is None
            and (self.formula.inner, self.formula.outer) == (1.0, None)
            and is_ordinary(operand)
            and operand.is_floating_point()
            and not operand.requires_grad
            and operand.device == self.hidden.device
            and 0 < operand.dim() <= len(window.shape)
            and operand.numel() == operand.shape[-1] == len(self.weight)
        )

    def _is_only_a_cast(self, options: Mapping[str, object], dtype: torch.dtype) -> bool:
        return (
            dtype in (self.hidden.dtype, torch.float32, torch.float64)
            and options.get("device") in (None, self.hidden.device)
            and options.get("layout") in (None, torch.strided)
            and options.get("memory_format")
            in (None, torch.preserve_format, torch.contiguous_format)
            and not options.get("pin_memory")
        )
