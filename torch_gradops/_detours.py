"""Sends the calls of another library's Python function through routes of ours."""

import contextlib
import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterator
from types import FunctionType

# A route takes the function to fall back on, and then all of that function's arguments.
Route = Callable[..., object]

_lock = threading.Lock()


class _Detour:
    """Swaps a function's code and keeps its identity.

    So every alias follows, whenever it was made, and tables that are keyed by the function, as
    those of `__torch_function__` and Dynamo are, still find it.
    """

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        code = function.__code__
        self.stock = FunctionType(code, function.__globals__, code.co_name, function.__defaults__)
        self.stock.__annotations__ = function.__annotations__
        self.routes: list[Route] = []
        # The detour takes the function's own parameters, because Dynamo remembers those.
        self.parameters = code.co_varnames[: code.co_argcount]
        self.entry = f"_gradops_{code.co_name}"
        listed = ", ".join(self.parameters)
        source = f"def {code.co_name}({listed}): return {self.entry}({listed})"
        self.code = compile(source, f"<torch_gradops: {code.co_name}>", "exec").co_consts[0]

    def connect(self) -> None:
        function, stock = self.function, self.stock
        if not self.routes:
            # The global `self.entry` stays, for another thread that is already inside the detour.
            function.__code__ = stock.__code__
            del vars(function)["__prepare_scriptable__"], vars(function)["__wrapped__"]
            return
        chain: Route = stock
        for route in self.routes:
            chain = functools.partial(route, chain)
        # TorchScript compiles the stock source.
        vars(function).setdefault("__prepare_scriptable__", lambda: stock)
        vars(function)["__wrapped__"] = stock
        function.__globals__[self.entry] = chain
        function.__code__ = self.code


_active: dict[FunctionType, _Detour] = {}


def add_route(module: str, name: str, route: Route) -> _Detour | None:
    """Returns None, with nothing done, unless the route takes the function's parameters."""
    found = getattr(importlib.import_module(module), name)
    with _lock:
        function = inspect.unwrap(found, stop=_active.__contains__)
        if not isinstance(function, FunctionType) or function.__closure__:
            return None
        known = inspect.getargs(route.__code__)
        if inspect.getargs(function.__code__) != known._replace(args=known.args[1:]):
            return None
        detour = _active[function] = _active.get(function) or _Detour(function)
        detour.routes.append(route)
        detour.connect()
    return detour


@contextlib.contextmanager
def routed(module: str, name: str, route: Route) -> Iterator[bool]:
    """`add_route` for the length of a `with` block. Yields whether the route was added."""
    detour = add_route(module, name, route)
    try:
        yield detour is not None
    finally:
        with _lock:
            if detour is not None:
                detour.routes.remove(route)
                detour.connect()
                if not detour.routes:
                    del _active[detour.function]
