"""The adapter for any module that computes an RMS or layer norm over its input's last dims."""

import itertools
from functools import partial
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_gradops._library import ops
from torch_gradops._ordinary import suits_kernels
from torch_gradops.conversion.adapter import FUSED, Outcome
from torch_gradops.conversion.blocks import probing
from torch_gradops.conversion.blocks.reading import Unrecognised, reading_of
from torch_gradops.conversion.blocks.steps import (
    NOT_ONE_INPUT,
    Step,
    StepAdapter,
    autocast_dtypes,
    form_of,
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
    """What the module's own code does with one form of input."""

    formula: Formula
    dtype: torch.dtype
    keeps_order: bool  # or else its result is contiguous
    unsaved: tuple[str, ...]  # a program may change these, so we must save copies


class Plan(NamedTuple):
    """How the kernel stands in for one form of call."""

    constants: tuple[tuple[int, ...], float, float, bool]  # the operator's last arguments
    order: tuple[int, ...] | None  # the order in which the operator takes the dims, if permuted
    dtype: torch.dtype
    widens_to: torch.dtype | None
    # These two apply only if a gradient is recorded.
    copies_input: bool
    copies_weight: bool


def _parameters(module: Module) -> dict[str, Tensor]:
    return {name: each for name, each in module._parameters.items() if each is not None}


def _shape_of(module: Module, x: Tensor | None = None) -> tuple[int, ...]:
    weight, stated = module._parameters.get("weight"), module.__dict__.get("normalized_shape")
    if weight is not None:
        return tuple(weight.shape)
    return stated if type(stated) is tuple else (8 if x is None else x.shape[-1],)


def _run_twin(module: Module, stock: FunctionType, x: Tensor, *values: Tensor) -> object:
    """Runs `stock` on a twin of the module, with `values` in place of its parameters."""
    replaced = dict(zip(_parameters(module), values, strict=True))
    with probing.twin_of(module, replaced, {}) as twin:
        return stock(twin, x)


def _run_formula(
    module: Module, shape: tuple[int, ...], formula: Formula, x: Tensor, *values: Tensor
) -> Tensor:
    given = dict(zip(_parameters(module), values, strict=True))
    centres, eps, offset = formula
    result: Tensor = _norm(x, given.get("weight"), given.get("bias"), shape, eps, offset, centres)
    return result


def _has_default_eps(module: Module) -> bool:
    """Whether PyTorch takes the machine epsilon of the type in which it computes as `eps`."""
    return type(module).forward is torch.nn.RMSNorm.forward and module.eps is None


def _formula_of(module: Module, stock: FunctionType, shape: tuple[int, ...], rank: int) -> Formula:
    reading_of(stock, type(module)).require_a_probe()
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
            # A wrong eps shows only on inputs about as small as its square root.
            fits = (probing.behaves_as(own, ours, x * size, *drawn) for size in (1, eps**0.5))
            if (centres or "bias" not in names) and all(fits):
                return formula
    raise Unrecognised(_NO_NORM)


def _call_of(module: Module, stock: FunctionType, x: Tensor, shape: tuple[int, ...]) -> Call:
    formula = _formula_of(module, stock, shape, x.dim())
    if _has_default_eps(module):
        formula = formula._replace(eps=torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps)
    own, parameters = partial(_run_twin, module, stock), _parameters(module)
    drawn = [probing.small_like(p, p.dim(), 1 + i) for i, p in enumerate(parameters.values())]
    for size in (1, formula.eps**0.5):
        inputs = probing.small_like(x, len(shape), 0, size), *drawn
        result = probing.run_smooth(own, *inputs)[0]
        exact = _run_formula(module, shape, formula, *[each.double() for each in inputs])
        if not (isinstance(result, Tensor) and result.shape == exact.shape):
            raise Unrecognised(_NO_NORM)
        if not probing.is_near(result, exact, *inputs):
            raise Unrecognised("it computes something else in this dtype or on this device")
        dtype, keeps_order = result.dtype, not result.is_contiguous()
    unsaved = itertools.compress(["x", *parameters], probing.unsaved_by(own, *inputs))
    return Call(formula, dtype, keeps_order, tuple(unsaved))


def _plan(module: Module, stock: FunctionType, x: object) -> Plan | str:
    if not _has_a_norms_parts(module):
        return "it has more parts than a weight and a bias"
    weight: Tensor | None = module._parameters.get("weight")
    bias = module._parameters.get("bias")
    given = [each for each in (weight, bias) if each is not None]
    if not (suits_kernels(x) and all([suits_kernels(p) and p.device == x.device for p in given])):
        return "its input or a parameter is not an ordinary floating-point tensor on one device"
    shape, order = _shape_of(module, x), memory_order(x)
    if x.numel() == 0:
        return "its input is empty"
    if x.dim() == 0 or x.shape[-len(shape) :] != shape:
        return _NO_NORM
    tensors = x, *given
    key = (
        probing.key_of(module, stock),
        *(shape, order, x.device.type, *[each.shape for each in given]),
        *[(each.dtype, each.requires_grad) for each in tensors],
        autocast_dtypes(),
    )
    call = probing.found_once(key, partial(_call_of, module, stock, x, shape))
    if isinstance(call, str):
        return call
    if call.keeps_order and order[-len(shape) :] != tuple(range(x.dim()))[-len(shape) :]:
        return "the normalised dims are not the innermost in memory"
    centres, eps, offset = call.formula
    wide = torch.promote_types(x.dtype, call.dtype)
    return Plan(
        (shape, eps, offset, centres),
        order if call.keeps_order else None,
        call.dtype,
        None if wide is x.dtype else wide,
        "x" in call.unsaved and any([each.requires_grad for each in tensors]),
        "weight" in call.unsaved and x.requires_grad,
    )


def _fused(module: Module, stock: FunctionType, x: Tensor) -> Tensor | str:
    parameters = module._parameters
    forms = form_of(x), *parameters, *map(form_of, parameters.values())
    key = probing.key_of(module, stock), forms, len(module._modules), autocast_dtypes()
    plan = probing.planned(key, _plan, module, stock, x)
    if isinstance(plan, str):
        return plan
    constants, order, dtype, widens_to, copies_input, copies_weight = plan
    weight: Tensor | None = parameters.get("weight")
    if copies_weight and weight is not None and torch.is_grad_enabled():
        weight = weight.clone()
    if widens_to is not None:
        x = x.to(widens_to)
    elif copies_input and torch.is_grad_enabled():
        x = x.clone()
    result: Tensor = _norm(
        x.permute(order) if order else x, weight, parameters.get("bias"), *constants
    )
    if order:
        result = result.permute([order.index(dim) for dim in range(x.dim())])
    return result if result.dtype is dtype else result.to(dtype)


class NormStep(Step):
    def run(
        self,
        module: Module,
        stock: FunctionType,
        arguments: tuple[object, ...],
        options: dict[str, object],
    ) -> object:
        x = arguments[0] if len(arguments) == 1 and not options else None
        result = _fused(module, stock, x) if isinstance(x, Tensor) else NOT_ONE_INPUT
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
