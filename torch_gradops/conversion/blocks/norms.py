"""The adapter for any module that computes an RMS or layer norm over its input's last dims."""

import itertools
import math
from functools import partial
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_gradops._library import ops
from torch_gradops.conversion.adapter import FUSED, Outcome
from torch_gradops.conversion.blocks import probing
from torch_gradops.conversion.blocks.probing import Unrecognised
from torch_gradops.conversion.blocks.steps import (
    Step,
    StepAdapter,
    is_ordinary,
    memory_order,
    stock_forward,
)

_norm = ops._norm.default
_NO_NORM = "it is no RMS or layer norm over the last dims"


class Formula(NamedTuple):
    centres: bool
    eps: float
    weight_offset: float


class Call(NamedTuple):
    """What the module's own code does with such an input."""

    formula: Formula
    dtype: torch.dtype
    keeps_order: bool  # or else its result is contiguous


def _parameters(module: Module) -> dict[str, Tensor]:
    return {name: each for name, each in module._parameters.items() if each is not None}


def _shape_of(module: Module, x: Tensor | None = None) -> tuple[int, ...]:
    weight, stated = module._parameters.get("weight"), module.__dict__.get("normalized_shape")
    if weight is not None:
        return tuple(weight.shape)
    return stated if type(stated) is tuple else (8 if x is None else x.shape[-1],)


def _run_twin(module: Module, stock: FunctionType, x: Tensor, *values: Tensor) -> object:
    """With `values` in place of the module's parameters."""
    replaced = dict(zip(_parameters(module), values, strict=True))
    with probing.twin_of(module, dict.fromkeys(module._parameters) | replaced, {}) as twin:
        return stock(twin, x)


def _run_formula(
    module: Module, shape: tuple[int, ...], formula: Formula, x: Tensor, *values: Tensor
) -> Tensor:
    given = dict(zip(_parameters(module), values, strict=True))
    centres, eps, offset = formula
    result: Tensor = _norm(x, given.get("weight"), given.get("bias"), shape, eps, offset, centres)
    return result


def _has_default_eps(module: Module) -> bool:
    """Then PyTorch takes that of the type in which it computes."""
    return type(module).forward is torch.nn.RMSNorm.forward and module.eps is None


def _formula_of(module: Module, stock: FunctionType, shape: tuple[int, ...], rank: int) -> Formula:
    probing.code_behind(stock, type(module))
    own, names = partial(_run_twin, module, stock), _parameters(module).keys()
    drawn = [probing.random(shape, 1 + i) for i in range(len(names))]
    x = probing.random([2 + dim % 2 for dim in range(rank - len(shape))] + list(shape), 0)
    numbers = probing.run_smooth(own, x, *drawn)[1]
    for eps in [torch.finfo(x.dtype).eps] if _has_default_eps(module) else dict.fromkeys(numbers):
        if not 0 < eps < 0.5:
            continue
        for centres, offset in itertools.product((False, True), (0.0, 1.0)):
            formula = Formula(centres, eps, offset)
            ours = partial(_run_formula, module, shape, formula)
            # At the size of its root, a wrong eps shows.
            fits = (probing.behaves_as(own, ours, x * size, *drawn) for size in (1, eps**0.5))
            if (centres or "bias" not in names) and all(fits):
                return formula
    raise Unrecognised(_NO_NORM)


def _call_of(module: Module, stock: FunctionType, x: Tensor, shape: tuple[int, ...]) -> Call:
    formula = _formula_of(module, stock, shape, x.dim())
    sizes = [min(size, 2) for size in x.shape[: -len(shape)]] + list(shape)
    small = probing.in_order(x.new_ones(sizes), memory_order(x))
    ones = map(torch.ones_like, _parameters(module).values())
    result, numbers = probing.run_smooth(partial(_run_twin, module, stock), small, *ones)
    if not isinstance(result, Tensor) or result.shape != small.shape:
        raise Unrecognised(_NO_NORM)
    if _has_default_eps(module):
        formula = formula._replace(eps=torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps)
    elif not any(math.isclose(each, formula.eps, rel_tol=1e-6) for each in numbers):
        raise Unrecognised("its eps depends on the dtype")
    return Call(formula, result.dtype, not result.is_contiguous())


def _fused(module: Module, stock: FunctionType, x: object) -> Tensor | str:
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    given = [each for each in (weight, bias) if each is not None]
    if not (is_ordinary(x) and all([is_ordinary(p) and p.device == x.device for p in given])):
        return "its input or a parameter is not an ordinary floating-point tensor on one device"
    shape, order = _shape_of(module, x), memory_order(x)
    if x.dim() == 0 or x.shape[-len(shape) :] != shape or x.numel() == 0:
        return _NO_NORM
    device = x.device.type
    key = (
        probing.key_of(module, stock),
        *(shape, order, x.dtype, device, *[(each.dtype, each.shape) for each in given]),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
    )
    call = probing.found_once(key, partial(_call_of, module, stock, x, shape))
    if isinstance(call, str):
        return call
    if call.keeps_order and order[-len(shape) :] != tuple(range(x.dim()))[-len(shape) :]:
        return "the normalised dims are not the innermost in memory"
    centres, eps, offset = call.formula
    if call.dtype is not x.dtype:
        x = x.to(torch.promote_types(x.dtype, call.dtype))
    result: Tensor = _norm(
        x.permute(order) if call.keeps_order else x, weight, bias, shape, eps, offset, centres
    )
    if call.keeps_order:
        result = result.permute([order.index(dim) for dim in range(x.dim())])
    return result if result.dtype is call.dtype else result.to(call.dtype)


class NormStep(Step):
    def run(
        self,
        module: Module,
        stock: FunctionType,
        arguments: tuple[object, ...],
        options: dict[str, object],
    ) -> object:
        is_usual = len(arguments) == 1 and not options and _has_a_norms_parts(module)
        result = _fused(module, stock, arguments[0]) if is_usual else "it has more than one input"
        if not isinstance(result, str):
            self.outcome = FUSED
            return result
        self.outcome = Outcome("stock", result)
        return stock(module, *arguments, **options)


def _has_a_norms_parts(module: Module) -> bool:
    return not module._modules and module._parameters.keys() <= {"weight", "bias"}


class Norms(StepAdapter):
    step = NormStep

    def recognises(self, module: Module) -> bool:
        if self.is_marked(module):
            return True
        stock, parameters = stock_forward(type(module)), _parameters(module)
        if stock is None or not _has_a_norms_parts(module):
            return False
        if any(map(torch.nn.parameter.is_lazy, parameters.values())):
            return False
        shape = _shape_of(module)
        # The probe draws parameters, which for a linear map or an embedding would take long.
        if not shape or (len(shape) > 1 and "normalized_shape" not in vars(module)):
            return False
        key = probing.key_of(module, stock), shape, *parameters
        found = probing.found_once(key, partial(_formula_of, module, stock, shape, len(shape) + 2))
        return not isinstance(found, str)
