"""The adapter for a module whose `forward` calls a function that turns queries and keys.

The module runs its own code, in which the global name of that function is bound to ours.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import operator
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module

from torch_gradops._library import ops
from torch_gradops._ordinary import suits_kernels
from torch_gradops.conversion.adapter import FUSED, Outcome
from torch_gradops.conversion.blocks import probing
from torch_gradops.conversion.blocks.reading import Reading, Unrecognised, reading_of
from torch_gradops.conversion.blocks.steps import (
    Step,
    StepAdapter,
    autocast_dtypes,
    form_of,
    memory_order,
    stock_forward,
)

_rotary = ops._rotary.default
_SETTINGS = frozenset((bool, int, type(None)))
_NO_ROTATION = "its function of cos and sin is no rotation that the kernel takes"

# A function that rotates `q` and `k`, given `q`, `k`, `cos` and `sin`.
Turn = Callable[..., object]


class Rotation(NamedTuple):
    heads_dim: int
    interleaved: bool
    # For each of the two results. A result that does not keep its input's order is contiguous.
    dtypes: tuple[torch.dtype, ...]
    keep_order: tuple[bool, ...]
    # For each of the four inputs, whether a program may change it, so that we must save a copy.
    unsaved: tuple[bool, ...]


class Plan(NamedTuple):
    """How the kernel stands in for one form of call."""

    rotation: Rotation
    copied: tuple[bool, ...]  # of the four inputs, if a gradient is recorded
    casts: bool


@functools.cache
def _globals_of(code: CodeType) -> tuple[str, ...]:
    steps = list(dis.get_instructions(code))
    if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in steps):
        return ()
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"))


def _code_of(turn: object) -> FunctionType | None:
    """Hugging Face's `kernels` wraps a function in a module that a context variable can divert."""
    if not isinstance(turn, Module):
        return turn if type(turn) is FunctionType else None
    forward = type(turn).forward
    read = map(forward.__globals__.get, _globals_of(forward.__code__))
    if any([isinstance(each, ContextVar) and each.get(None) for each in read]):
        return None
    if "forward" in vars(turn) or turn._forward_hooks or turn._forward_pre_hooks:
        return None
    held = [cell.cell_contents for cell in forward.__closure__ or ()]
    functions = [each for each in held if type(each) is FunctionType]
    return functions[0] if len(functions) == 1 else None


def _name_of_turn(forward: FunctionType) -> str | None:
    for name in _globals_of(forward.__code__):
        function = _code_of(forward.__globals__.get(name))
        if function is not None and function.__code__.co_varnames[2:4] == ("cos", "sin"):
            return name
    return None


def _with_global(function: FunctionType, name: str, value: object) -> FunctionType | None:
    """A copy in which `name` means `value`, under copies of its decorators."""
    scope, cells = function.__globals__, function.__closure__
    inner = vars(function).get("__wrapped__")
    if inner is None:
        scope = {**scope, name: value}
    else:
        changed = _with_global(inner, name, value) if type(inner) is FunctionType else None
        holds = [cell.cell_contents is inner for cell in cells or ()]
        if changed is None or not any(holds):
            return None
        cells = tuple(
            [
                CellType(changed) if held else cell
                for cell, held in zip(cells or (), holds, strict=True)
            ]
        )
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def _turned(
    heads_dim: int, interleaved: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    rest = cos.unsqueeze(heads_dim), sin.unsqueeze(heads_dim), interleaved, False
    return _rotary(q, *rest), _rotary(k, *rest)


def _rotation_of(code: Reading, turn: Turn, given: tuple[Tensor, ...]) -> Rotation:
    code.require_a_probe()
    q, _, cos, _ = given
    small = [probing.small_like(each, 1, seed) for seed, each in enumerate(given)]
    results = probing.run_smooth(turn, *small)[0]
    if type(results) is not tuple or [r.shape for r in results] != [x.shape for x in small[:2]]:
        raise Unrecognised(_NO_ROTATION)
    dtypes = tuple(result.dtype for result in results)
    keep_order = tuple(not result.is_contiguous() for result in results)
    for result, x in zip(results, small, strict=False):
        if not result.is_contiguous() and memory_order(result) != memory_order(x):
            raise Unrecognised("its results lie in memory in an order of their own")
    for heads_dim, interleaved in itertools.product((1, 2), (False, True)):
        xs = [probing.random([2, 3, 5, q.shape[-1]], seed) for seed in (0, 1)]
        angles = [
            probing.random([2, xs[0].shape[3 - heads_dim], cos.shape[-1]], seed) for seed in (2, 3)
        ]
        ours = partial(_turned, heads_dim, interleaved)
        # `turn` raises if it expects the heads along the other dim.
        with contextlib.suppress(RuntimeError):
            if probing.behaves_as(turn, ours, *xs, *angles):
                pairs = zip(results, ours(*[x.double() for x in small]), strict=True)
                if all(probing.is_near(*pair, *small) for pair in pairs):
                    unsaved = probing.unsaved_by(turn, *small)
                    return Rotation(heads_dim, interleaved, dtypes, keep_order, unsaved)
    raise Unrecognised(_NO_ROTATION)


def _plan(
    code: Reading, turn: Turn, arguments: tuple[object, ...], options: dict[str, object]
) -> Plan | str:
    given, rest = tuple([x for x in arguments[:4] if suits_kernels(x)]), arguments[4:]
    if (
        len(given) < 4
        or [x.dim() for x in given] != [4, 4, 3, 3]
        or len({x.device for x in given}) > 1
    ):
        return "its queries, keys and angles are not ordinary tensors of the usual ranks"
    q, k, cos, sin = given
    if 0 in (q.numel(), k.numel()):
        return "its input is empty"
    if q.shape[-1] != k.shape[-1] or cos.shape != sin.shape:
        return _NO_ROTATION
    key = (
        *(code, type(turn), rest, tuple(options.items()), q.device.type, autocast_dtypes()),
        *[(x.dtype, x.requires_grad, x.shape[-1], memory_order(x)) for x in given],
        *[n == 1 for x in given for n in x.shape],
    )
    found = probing.found_once(
        key, partial(_rotation_of, code, lambda *xs: turn(*xs, *rest, **options), given)
    )
    if isinstance(found, str):
        return found
    sizes = cos.unsqueeze(found.heads_dim).shape[:3]
    if any([n not in (1, size) for x in (q, k) for n, size in zip(sizes, x.shape, strict=False)]):
        return "its angles don't broadcast against its queries and keys"
    is_read = [cos.requires_grad or sin.requires_grad] * 2 + [
        q.requires_grad or k.requires_grad
    ] * 2
    copied = tuple(map(operator.and_, found.unsaved, is_read))
    return Plan(found, copied, found.dtypes != (q.dtype, k.dtype))


def _fused(
    turn: Turn, arguments: tuple[object, ...], options: dict[str, object]
) -> tuple[Tensor, ...] | str:
    rest, function = arguments[4:], _code_of(turn)
    if not _SETTINGS.issuperset(map(type, (*rest, *options.values()))):
        return "its function of cos and sin takes more tensors"
    if function is None:
        return _NO_ROTATION
    code, forms = reading_of(function), tuple(map(form_of, arguments[:4]))
    key = code, type(turn), forms, rest, tuple(options.items()), autocast_dtypes()
    plan = probing.planned(key, _plan, code, turn, arguments, options)
    if isinstance(plan, str):
        return plan
    (heads_dim, interleaved, dtypes, keep_order, _), copied, casts = plan
    given = cast("list[Tensor]", list(arguments[:4]))
    if True in copied and torch.is_grad_enabled():
        given = [x.clone() if copies else x for x, copies in zip(given, copied, strict=True)]
    if casts:
        given[:2] = [given[i].to(torch.promote_types(given[i].dtype, dtypes[i])) for i in (0, 1)]
    q, k = _turned(heads_dim, interleaved, *given)
    q, k = q if keep_order[0] else q.contiguous(), k if keep_order[1] else k.contiguous()
    return (q.to(dtypes[0]), k.to(dtypes[1])) if casts else (q, k)


class RotaryStep(Step):
    def run(
        self,
        module: Module,
        stock: FunctionType,
        arguments: tuple[object, ...],
        options: dict[str, object],
    ) -> object:
        inner = inspect.unwrap(stock) if "__wrapped__" in vars(stock) else stock
        name = _name_of_turn(inner)
        forward = (
            None
            if name is None
            else _with_global(stock, name, partial(self._turn, inner.__globals__[name]))
        )
        self.outcome = Outcome(
            "stock", "it turned no queries and keys" if forward else _NO_ROTATION
        )
        return (forward or stock)(module, *arguments, **options)

    def _turn(self, stock: Turn, /, *arguments: object, **options: object) -> object:
        result = _fused(stock, arguments, options)
        if isinstance(result, str):
            self.outcome = Outcome("stock", result)
            return stock(*arguments, **options)
        self.outcome = FUSED
        return result


class RotaryAttention(StepAdapter):
    step = RotaryStep

    def recognises(self, module: Module) -> bool:
        if self.is_marked(module):
            return True
        stock = stock_forward(type(module))
        inner = stock and inspect.unwrap(stock)
        return type(inner) is FunctionType and _name_of_turn(inner) is not None
