"""Finds out what a piece of Python computes, by running it on a twin of its module.

Code that calls only smooth operators, and agrees with a formula and its gradients at random points,
is that formula.
What is found holds for as long as the code and the plain attributes of the module stay the same.
"""

import contextlib
import copy
import dis
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from torch_gradops.conversion.blocks.steps import MARK, without_wrapper

Found = TypeVar("Found")

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.Size)
_OF_EVERY_MODULE = frozenset(vars(Module())) - {"training"}
_SMOOTH = frozenset(
    """
    _fused_rms_norm _to_copy _unsafe_view add alias cat clone detach div erf expand gelu mean mul
    native_layer_norm neg pow reciprocal rsqrt rsub select sigmoid silu slice split
    split_with_sizes sqrt squeeze stack sub sum tanh unbind unsqueeze var view
    """.split()
)
_PURE_BUILTINS = frozenset(
    """
    AssertionError NotImplementedError RuntimeError ValueError float int isinstance len range super
    tuple
    """.split()
)
_WRITES = ("STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_NAME")


class Unrecognised(Exception):
    """Its text is the reason for the report."""


def _is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (type(value) is tuple and all(map(_is_plain, value)))


def attributes_of(module: Module) -> tuple[object, ...]:
    """The plain attributes, as a key. Of any other it holds only the name."""
    own = [each for each in module.__dict__.items() if each[0] not in _OF_EVERY_MODULE]
    return tuple([each if _is_plain(each[1]) else each[0] for each in own])


def key_of(module: Module, forward: FunctionType) -> tuple[object, ...]:
    """All that what `forward` computes may depend on, besides tensors and child modules."""
    kind = type(module)
    code = found_once((forward, kind), functools.partial(_names_behind, forward, kind))
    if isinstance(code, str):
        return forward, kind
    attributes, globals_ = code
    reached = [getattr(kind, name, None) for name in attributes]
    reached += [scope.get(name) for scope, name in globals_]
    return forward, kind, attributes_of(module), *map(_identity, reached)


def _identity(value: object) -> object:
    return value if _is_plain(value) or callable(value) else type(value)


def _names_behind(
    forward: FunctionType, kind: type
) -> tuple[list[str], list[tuple[dict[str, object], str]]]:
    """The attributes of the class and the globals that its code reads."""
    functions = code_behind(forward, kind)
    names = {name for each in functions for name in each.__code__.co_names}
    scopes = [(f.__globals__, name) for f in functions for name in _names_in(f.__code__)[0]]
    scopes += [
        (vars(torch.nn.functional), name) for name in names if hasattr(torch.nn.functional, name)
    ]
    return [name for name in names if hasattr(kind, name)], scopes


class Unread:
    """Stands for an attribute that could change unnoticed."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Unrecognised("its forward reads more than its own numbers and parameters")

    __getattr__ = __setattr__ = __call__ = __bool__ = __eq__ = __getitem__ = _refuse


@contextlib.contextmanager
def twin_of(
    module: Module, parameters: Mapping[str, object], children: Mapping[str, object]
) -> Iterator[Module]:
    twin = object.__new__(type(module))
    own = vars(twin)
    for name, value in vars(module).items():
        if name in _OF_EVERY_MODULE:
            own[name] = copy.copy(value)
        elif name != MARK:
            own[name] = value if _is_plain(value) else Unread()
    own.update(_parameters=dict(parameters), _modules=dict(children))
    own["_buffers"] = {name: Unread() for name in module._buffers}
    before = dict(own)
    yield twin
    if own.keys() != before.keys() or any(own[name] is not before[name] for name in own):
        raise Unrecognised("its forward changes the module")


@functools.cache
def _names_in(code: CodeType) -> tuple[tuple[str, ...], bool]:
    """The globals that it loads, and whether it might leave a trace of its call."""
    steps = list(dis.get_instructions(code))
    loaded = tuple(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    is_nested = any(isinstance(each, CodeType) for each in code.co_consts)
    writes = any(step.opname.startswith((*_WRITES, "STORE_ATTR")) for step in steps)
    return loaded, writes or is_nested or not set(code.co_freevars) <= {"__class__"}


def _is_harmless(name: str, value: object) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in ("torch", "math")
    return isinstance(value, type) or (value is None and name in _PURE_BUILTINS)


def code_behind(function: FunctionType, kind: type = Module) -> tuple[FunctionType, ...]:
    """It, and the functions and the methods of `kind` that it may call, which use only PyTorch."""
    classes = [vars(each) for each in kind.__mro__ if each not in Module.__mro__]
    found = [function]
    for each in found:
        loaded, has_effects = _names_in(each.__code__)
        if has_effects:
            raise Unrecognised(f"{each.__name__} may do more than compute its result")
        reached = [own[name] for name in each.__code__.co_names for own in classes if name in own]
        for name in loaded:
            value = each.__globals__.get(name)
            if type(value) is FunctionType:
                reached.append(value)
            elif not _is_harmless(name, value):
                raise Unrecognised(f"{each.__name__} reads {name}")
        for value in reached:
            value = without_wrapper(getattr(value, "__func__", getattr(value, "fget", value)))
            if type(value) is FunctionType and value not in found:
                found.append(value)
    return tuple(found)


class _SmoothOnly(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.numbers: list[float] = []

    def __torch_dispatch__(
        self,
        op: torch._ops.OpOverload,
        types: Sequence[type],
        arguments: tuple[object, ...] = (),
        options: dict[str, object] | None = None,
    ) -> object:
        name = op.overloadpacket.__name__
        if name.removesuffix("_") not in _SMOOTH:
            raise Unrecognised(f"it calls {name}")
        self.numbers += [each for each in arguments if type(each) is float]
        return op(*arguments, **(options or {}))


def run_smooth(function: Callable[..., Found], *inputs: Tensor) -> tuple[Found, list[float]]:
    """The result, and the numbers that the operators were given."""
    versions = [each._version for each in inputs]
    with _SmoothOnly() as mode:
        result = function(*inputs)
    if versions != [each._version for each in inputs]:
        raise Unrecognised("it changes its input")
    return result, mode.numbers


def random(shape: Sequence[int], seed: int) -> Tensor:
    """In float64 on the CPU, and with no effect on the program's own random numbers."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float64, device="cpu") + 0.5


def _sampled(function: Callable[..., object], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Its results, and then the gradients of its inputs, which code can alter on their own."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    # Hooks of our own keep a checkpoint's from counting what is saved here.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.enable_grad(), torch.autocast("cpu", enabled=False), own_hooks:
        found = function(*[each.clone() for each in leaves])
        results = cast(list[Tensor], list(found) if type(found) is tuple else [found])
        grads = [random(each.shape, 10 + i).to(each.dtype) for i, each in enumerate(results)]
        return [*results, *torch.autograd.grad(results, leaves, grads, materialize_grads=True)]


def behaves_as(
    function: Callable[..., object], formula: Callable[..., object], *inputs: Tensor
) -> bool:
    """As far as code that computes in float32 can."""
    found = _sampled(lambda *given: run_smooth(function, *given)[0], inputs)
    exact = _sampled(formula, inputs)
    return [each.shape for each in found] == [each.shape for each in exact] and all(
        (a - b).abs().max() <= 4e-6 * b.abs().max() for a, b in zip(found, exact, strict=True)
    )


def in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """The same values, with the dims in that order in memory."""
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


_findings: dict[object, object] = {}
MOST_FINDINGS = 4096


def found_once(key: object, find: Callable[[], Found]) -> Found | str:
    """`find()`, or why the code that it probes is not recognised."""
    found = _findings.get(key)
    if found is None:
        try:
            with torch.inference_mode(False), torch.no_grad():
                found = find()
        except Unrecognised as reason:
            found = str(reason)
        except Exception as error:
            found = f"it fails on a small input, with a {type(error).__name__}"
        if len(_findings) >= MOST_FINDINGS:
            _findings.clear()
        _findings[key] = found
    return found  # type: ignore[return-value]
