"""Decides from its bytecode whether a probe can tell what a function computes.

It can if the function reads only its arguments, plain values and PyTorch's pure functions, and has
no effect but its result.
"""

import dis
import math
from collections.abc import Iterator, Mapping, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from torch_gradops.conversion.blocks.steps import without_wrapper

_ABSENT = object()
_PLAIN = frozenset((bool, int, float, str, type(None), torch.dtype, torch.Size))
_LIBRARIES = (torch, torch.nn, F, math)
_PURE_FUNCTIONS = frozenset(
    """
    add cat chunk clamp concat div dropout erf finfo flatten gelu layer_norm mean mul neg permute
    pow promote_types reciprocal relu reshape rms_norm rsqrt sigmoid silu split sqrt square squeeze
    stack sub sum tanh transpose unbind unsqueeze var
    """.split()
)
_PURE_BUILTINS = frozenset(
    "AssertionError NotImplementedError RuntimeError ValueError float int super tuple".split()
)
_EFFECTS = tuple("DELETE_ IMPORT_ SETUP_ STORE_ATTR STORE_GLOBAL STORE_SLICE STORE_SUBSCR".split())
# Through these, code reaches a module's tables or changes a gradient.
_STATEFUL = {*dir(Module()), "grad_fn", "register_hook", "requires_grad", "retain_grad"} - {
    *"bfloat16 double float forward half to training type".split()
}
_SIZES = ("nelement", "numel", "shape", "size", "stride")

Steps = Sequence[dis.Instruction]


class Unrecognised(Exception):
    """The code can't be recognised. The message is the reason that `report` gives."""


def is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (type(value) is tuple and all(map(is_plain, value)))


def is_pytorchs(function: object) -> bool:
    """Goes by the globals, because a program's wrapper may copy a function's names."""
    if type(function) is FunctionType:
        return str(function.__globals__.get("__name__")).startswith("torch.")
    return type(function) is BuiltinFunctionType or function is torch.finfo


def _is_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


def _ends_in_own_attribute(steps: Steps, own: str | None) -> bool:
    """Whether the steps end in `self.name`, where `own` is the method's name for `self`."""
    if len(steps) < 2 or not _is_attribute(steps[-1]) or "LOAD_FAST" not in steps[-2].opname:
        return False
    # One instruction may load two variables.
    loaded = steps[-2].argval
    return bool((loaded[-1] if type(loaded) is tuple else loaded) == own)


def _reads_leading_sizes(steps: Steps, own: str | None) -> bool:
    """Whether the code reads a size other than the last, which alone is real in a probe.

    `shape[:-1]` is allowed, because that is how code reshapes the last dim.
    """
    for at, step in enumerate(steps):
        if _is_attribute(step) and step.argval in _SIZES and steps[at - 1].argval != "weight":
            after = [each.argval for each in steps[at + 1 : at + 3]]
            is_last = after[0] in (-1, slice(None, -1)) or after == [None, -1]
            if not (is_last or _ends_in_own_attribute(steps[: at + 1], own)):
                return True
    return False


def _escapes_a_recording(steps: Steps, own: str | None) -> bool:
    """Whether the code uses `is` or `+=`: an fx proxy misses the first and takes `+=` for `+`."""
    for at, step in enumerate(steps):
        if step.opname == "IS_OP" or step.opname.endswith("_NONE"):
            tested = steps[: at - 1] if steps[at - 1].argrepr == "None" else steps[:at]
            if not _ends_in_own_attribute(tested, own):
                return True
        if step.opname.startswith("INPLACE_") or (
            step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        ):
            return True
    return False


def _has_effects(function: FunctionType, steps: Steps) -> bool:
    code = function.__code__
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return (
        bool(getattr(code, "co_exceptiontable", None))  # of a `with` or a `try`
        or any(step.opname.startswith(_EFFECTS) for step in steps)
        or any(_is_attribute(step) and step.argval in _STATEFUL for step in steps)
        or any(isinstance(each, CodeType) for each in code.co_consts)
        or not (is_plain(defaults) and set(code.co_freevars) <= {"__class__"})
    )


class Reading:
    """What the bytecode of a function shows, with the functions and methods of `kind` it may call.

    `reading_of` makes a new Reading when a name that the code reads changes, so it can be a key.
    """

    def __init__(self, function: FunctionType, kind: type) -> None:
        self.obstacle = ""
        self.reads_leading_sizes = self.escapes_a_recording = False
        self._classes = [each for each in kind.__mro__ if each not in Module.__mro__]
        self._seen: list[tuple[Mapping[str, object], str, object]] = []
        functions = [function]
        try:
            for each in functions:
                functions += [f for f in dict.fromkeys(self._called_by(each)) if f not in functions]
        except Unrecognised as reason:
            self.obstacle = str(reason)

    def is_current(self) -> bool:
        for scope, name, value in self._seen:
            if (scope[name] if name in scope else _ABSENT) is not value:
                return False
        return True

    def require_a_probe(self) -> None:
        if self.obstacle or self.reads_leading_sizes:
            raise Unrecognised(self.obstacle or "its code reads a size other than the last")

    def require_a_recording(self) -> None:
        if self.obstacle or self.escapes_a_recording:
            raise Unrecognised(self.obstacle or "its code has an `is` or an in-place operator")

    def _look_up(self, scope: Mapping[str, object], name: str) -> object:
        self._seen.append((scope, name, scope.get(name, _ABSENT)))
        return self._seen[-1][2]

    def _called_by(self, function: FunctionType) -> Iterator[FunctionType]:
        code = function.__code__
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        if _has_effects(function, steps):
            raise Unrecognised(f"{code.co_name} may do more than compute its result")
        methods = [without_wrapper(m) for each in self._classes for m in vars(each).values()]
        own = code.co_varnames[0] if any(each is function for each in methods) else None
        self.reads_leading_sizes |= _reads_leading_sizes(steps, own)
        self.escapes_a_recording |= _escapes_a_recording(steps, own)
        for at, step in enumerate(steps):
            if step.opname == "LOAD_GLOBAL":
                reached = self._behind_global(function, steps[at:])
            else:
                reached = self._behind_attribute(step.argval) if _is_attribute(step) else []
            for value in reached:
                value = without_wrapper(getattr(value, "__func__", getattr(value, "fget", value)))
                if type(value) is FunctionType:
                    yield value
                elif not is_plain(value):
                    raise Unrecognised(f"{code.co_name} reads {step.argval}")

    def _behind_attribute(self, name: str) -> list[object]:
        """What is left to examine of an attribute, which may belong to the module or a tensor."""
        method = self._look_up(vars(Tensor), name)
        if callable(method) and not is_pytorchs(method):
            raise Unrecognised(f"Tensor.{name} has been replaced")
        found = [self._look_up(vars(each), name) for each in self._classes]
        return [each for each in found if each is not _ABSENT]

    def _behind_global(self, function: FunctionType, steps: Steps) -> list[object]:
        """What is left to examine of the global in the first step, or of a member of it."""
        name = steps[0].argval
        value = self._look_up(function.__globals__, name)
        if value is _ABSENT and name in _PURE_BUILTINS:
            return []
        for step in steps[1:]:
            if not (isinstance(value, ModuleType) and value in _LIBRARIES and _is_attribute(step)):
                break
            name = step.argval
            value = self._look_up(vars(value), name)
        if any(value is each for each in self._classes):
            return []
        if not is_pytorchs(value):
            return [value]
        # A function of `F` may call its namesake in `torch`.
        namesake = self._look_up(vars(torch), name)
        if name not in _PURE_FUNCTIONS or not (namesake is _ABSENT or is_pytorchs(namesake)):
            raise Unrecognised(f"{function.__name__} calls {name}")
        return []


_readings: dict[tuple[FunctionType, type], Reading] = {}


def reading_of(function: FunctionType, kind: type = Module) -> Reading:
    known = _readings.get((function, kind))
    if known is None or not known.is_current():
        known = _readings[function, kind] = Reading(function, kind)
    return known
