"""The front door of the public interface.

It refuses a tensor whose gradient would be dropped, and records a call that `torch.fx` is tracing
as one node. The operators' schemas check the kinds of the arguments, so this only words their
failures as a `TypeError`.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.fx import Proxy

from torch_gradops._kinds import alternatives, is_followed, require_kind

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type[torch.autograd.Function])
Named = Iterable[tuple[str, object]]

_CONSTANTS = frozenset((NoneType, bool, int, float, str, torch.dtype))


def _refuse_if_followed(op: str, name: str, value: Any) -> None:
    if is_followed(value):
        came = "is" if isinstance(value, Tensor) else "holds"
        cure = "" if isinstance(value, Tensor) else ", or join the list with torch.stack"
        raise TypeError(
            f"{op}: {name} {came} a tensor that autograd follows, but would get no gradient. "
            f"Detach it{cure}"
        )


def _parameters(function: Callable[..., Any]) -> dict[str, bool]:
    """For each parameter in order, whether a tensor that is given for it gets a gradient."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: Tensor in alternatives(p.annotation) for p in parameters}


def _screen(op: str, takes_gradient: dict[str, bool], given: Named) -> Proxy | None:
    """Refuses a gradient that would be lost. Returns any argument that `torch.fx` is tracing."""
    for name, value in given:
        if type(value) in _CONSTANTS or (isinstance(value, Tensor) and takes_gradient.get(name)):
            continue
        for item in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(item, Proxy):
                return item
        _refuse_if_followed(op, name, value)
    return None


def _explain(op: str, function: Callable[..., Any], given: Named) -> None:
    """After a call has failed, raises a `TypeError` if the kind of an argument accounts for it."""
    for name, value in given:
        if name in function.__annotations__:
            require_kind(op, name, function.__annotations__[name], value)


def checked(function: Function) -> Function:
    """Decorates a public function or method, going by its annotations."""
    op, parameters = function.__qualname__, _parameters(function)

    def call(*arguments: Any, **options: Any) -> Any:
        proxy = _screen(op, parameters, zip(parameters, arguments))  # noqa: B905
        if proxy is None and options:
            proxy = _screen(op, parameters, options.items())
        if proxy is not None:
            target = call
            if op != function.__name__:  # a method, which is recorded bound to its first argument
                options = inspect.signature(function).bind(*arguments, **options).arguments
                owner = options.pop(next(iter(parameters)))
                target, arguments = getattr(owner, function.__name__), ()
            return proxy.tracer.create_proxy("call_function", target, arguments, options)
        try:
            return function(*arguments, **options)
        except Exception:
            _explain(op, function, [*zip(parameters, arguments, strict=False), *options.items()])
            raise

    # Dynamo keeps its cache, and its limit on recompiling, for each code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.update_wrapper(call, function))


def checked_apply(owner: Class) -> Class:
    """Decorates an autograd Function, going by the annotations of its `forward`."""
    op, parameters = f"{owner.__name__}.apply", _parameters(owner.forward)

    def apply(cls: Any, *arguments: Any, **options: Any) -> Any:
        # Dynamo meets this frame only after giving up on the call, and fails on its `super()`.
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(apply)(cls, *arguments, **options)
        run = super(owner, cls).apply  # type: ignore[arg-type]
        # A subclass may take other arguments, or give them gradients.
        if cls.forward is not owner.forward or cls.backward is not owner.backward:
            return run(*arguments, **options)
        given = [*zip(parameters, arguments, strict=False), *options.items()]
        if (proxy := _screen(op, parameters, given)) is not None:
            return proxy.tracer.create_proxy("call_function", cls.apply, arguments, options)
        try:
            return run(*arguments, **options)
        except Exception:
            _explain(op, owner.forward, given)
            raise

    owner.apply = classmethod(apply)  # type: ignore[assignment, method-assign]
    return owner


def scripts_as(twin: Callable[..., Any]) -> Callable[[Function], Function]:
    """Has `torch.jit.script` compile `twin` for a call of the decorated function."""

    def decorate(function: Function) -> Function:
        vars(function)["__prepare_scriptable__"] = lambda: twin
        return function

    return decorate


def guard_floats(packet: Any) -> None:
    """Has a public operator refuse a tensor that autograd follows, where it takes a float.

    The operator's binding calls `float()` on it, so no kernel can see that a gradient is dropped.
    """
    op, schema = packet.__name__, packet.default._schema
    floats = [
        (at, argument.name)
        for at, argument in enumerate(schema.arguments)
        if str(argument.type) in ("float", "Optional[float]")
    ]

    def guarded(binding: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(binding)
        def call(*arguments: Any, **options: Any) -> Any:
            for at, name in floats:
                value = arguments[at] if at < len(arguments) else options.get(name)
                if value is not None and type(value) is not float:
                    _refuse_if_followed(op, name, value)
            return binding(*arguments, **options)

        return call

    if floats:
        packet._op, packet.default._op = guarded(packet._op), guarded(packet.default._op)
        # TorchScript knows an operator by the identity of its binding.
        torch.jit._builtins._register_builtin(packet._op, schema.name)


def wide(x: Tensor) -> Tensor:
    """In at least float32, for formulas of several steps."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
