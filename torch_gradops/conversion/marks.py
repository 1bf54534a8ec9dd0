"""The mark that a converted module carries, and the wrappers on its class that look for it."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import TypeVar, cast

import torch

from torch_gradops._recording import has_saved_tensor_hooks
from torch_gradops.conversion.adapter import Outcome

Found = TypeVar("Found")


class Mark:
    """Marks a module as converted. A pickle holds only the mark's class, and none of its state."""

    outcome: Outcome | None = None
    # The outcome of the last compilation. Compiled code records no outcome when it runs.
    compiled: Outcome | None = None

    def __init__(self) -> None:
        # What `recalled` found in the last call that a checkpoint may repeat.
        self.remembered: dict[object, object] = {}

    def __reduce__(self) -> tuple[type["Mark"], tuple[()]]:
        return type(self), ()


def _may_be_recomputed() -> bool:
    if torch.is_grad_enabled():
        return has_saved_tensor_hooks()
    # A reentrant checkpoint runs in a Function's `forward`, which turns off both modes of autograd.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def recalled(mark: Mark, find: Callable[..., Found], *arguments: object) -> Found:
    """`find(*arguments)`, or in a checkpoint's recomputation its result from the forward pass.

    Routes save different tensors, so both passes must take the same route, whatever has changed.
    """
    if torch.compiler.is_compiling():
        return find(*arguments)
    if torch._C._current_graph_task_id() >= 0 and find in mark.remembered:
        return cast(Found, mark.remembered[find])
    found = find(*arguments)
    if _may_be_recomputed():
        mark.remembered[find] = found
    return found


def note(mark: Mark, status: str, reason: str) -> None:
    if not torch.compiler.is_dynamo_compiling():
        mark.outcome = Outcome(status, reason)  # type: ignore[arg-type]
        return
    # An assignment would be a side effect, which a compiled checkpoint refuses.
    from torch._dynamo.comptime import comptime

    comptime(_note_while_compiling)


def _note_while_compiling(frame: "torch._dynamo.comptime.ComptimeContext") -> None:
    mark = frame.get_local("mark")._i_will_not_complain_if_bc_breaks_VariableTracker()
    texts = [frame.get_local(name).as_python_constant() for name in ("status", "reason")]
    real = mark.realize().value  # type: ignore[attr-defined]
    real.outcome = real.compiled = Outcome(*texts)


def passing_for(stock: FunctionType, wrapper: Callable[..., Found]) -> Callable[..., Found]:
    """`wrapper`, which must use no global name, made fit to stand on a class in place of `stock`.

    A wrapper on the class leaves a module's type alone, is reached through `super()`, and is right
    for copies and replicas. A module that is not converted passes straight through it.
    """
    # Dynamo keeps its cache, and its limit on recompiling, for each code object. TorchScript
    # compiles the stock source, and looks its names up in the globals of the wrapper.
    code = wrapper.__code__.replace(co_name=stock.__qualname__.replace(".", "_"))
    inner = FunctionType(code, stock.__globals__, closure=wrapper.__closure__)
    if stock.__name__ == "forward":
        inner = _with_parameters_of(stock, inner)
    vars(inner)["__signature__"] = inspect.signature(stock)
    return functools.wraps(stock)(inner)


def _with_parameters_of(stock: FunctionType, function: FunctionType) -> FunctionType:
    """Programs read the code object of a `forward` to learn whether it takes, say, edge weights."""
    found = inspect.signature(stock, follow_wrapped=False).parameters.values()
    bare = [p.replace(annotation=p.empty, default=p.empty) for p in found]
    passed = ", ".join(f"{p}={p}" if p.kind is p.KEYWORD_ONLY else str(p) for p in bare)
    name, scope = function.__code__.co_name, dict[str, Callable[..., FunctionType]]()
    source = f"def make(_run):\n def forward{inspect.Signature(bare)}: return _run({passed})\n"
    exec(compile(source + " return forward", f"<{name}>", "exec"), stock.__globals__, scope)
    made = scope["make"](function)
    made.__defaults__, made.__kwdefaults__ = stock.__defaults__, stock.__kwdefaults__
    return made
