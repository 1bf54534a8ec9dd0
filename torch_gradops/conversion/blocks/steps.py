"""What the three adapters share: the mark on a module, and the wrapper that looks for it."""

import threading
from collections.abc import Callable
from types import FunctionType

import torch
from torch import Tensor
from torch.nn import Module

from torch_gradops._ordinary import is_ordinary
from torch_gradops._recording import is_recorded
from torch_gradops.conversion.adapter import UNREACHED, Outcome
from torch_gradops.conversion.interference import foreign_mode
from torch_gradops.conversion.marks import Mark, passing_for, recalled

MARK = "_gradops_step"
NOT_ONE_INPUT = "it was not called with just one tensor, by position"

_lock = threading.Lock()
# The stock function of each wrapper.
_stock: dict[object, FunctionType] = {}


def without_wrapper(value: object) -> object:
    return _stock.get(value, value) if type(value) is FunctionType else value


def stock_forward(kind: type[Module]) -> FunctionType | None:
    forward = without_wrapper(kind.forward)
    return forward if type(forward) is FunctionType else None


def wrap_forward(kind: type[Module], wrap: Callable[[FunctionType], Callable[..., object]]) -> None:
    """Wraps `forward` once, on the class that defines it for `kind`."""
    with _lock:
        owner = next(each for each in kind.__mro__ if "forward" in vars(each))
        forward = vars(owner)["forward"]
        if type(forward) is FunctionType and forward not in _stock:
            wrapper = passing_for(forward, wrap(forward))
            _stock[wrapper] = forward
            owner.forward = wrapper  # type: ignore[attr-defined]


class WrappingMark(Mark):
    """Wraps the `forward` of a module's class. Its pickle names that class, so loading does too."""

    def __init__(
        self, kind: type[Module], wrapper: Callable[[FunctionType], Callable[..., object]]
    ) -> None:
        super().__init__()
        self.kind = kind
        wrap_forward(kind, wrapper)

    def __reduce__(self) -> tuple[type["WrappingMark"], tuple[type[Module]]]:  # type: ignore[override]
        return type(self), (self.kind,)


class Step(WrappingMark):
    """A converted block's mark."""

    def __init__(self, kind: type[Module]) -> None:
        super().__init__(kind, _wrapper)

    def run(
        self,
        module: Module,
        stock: FunctionType,
        arguments: tuple[object, ...],
        options: dict[str, object],
    ) -> object:
        """Stands in for `stock`, and records the outcome for `report`."""
        raise NotImplementedError


def _reason_for_stock() -> str | None:
    if is_recorded():
        return "a trace, a transform or a dispatch mode is recording it"
    return foreign_mode()


def _run(
    module: Module, stock: FunctionType, arguments: tuple[object, ...], options: dict[str, object]
) -> object:
    step: Step = module.__dict__[MARK]
    reason = recalled(step, _reason_for_stock)
    if stock_forward(type(module)) is not stock:
        reason = "its forward has been replaced"
    if reason is None:
        return step.run(module, stock, arguments, options)
    step.outcome = Outcome("stock", reason)
    return stock(module, *arguments, **options)


def _wrapper(stock: FunctionType) -> Callable[..., object]:
    mark, run, is_compiling = MARK, _run, torch.compiler.is_compiling

    def forward(self: Module, /, *arguments: object, **options: object) -> object:
        # The compiler fuses these steps by itself, and with their neighbours.
        if is_compiling() or mark not in self.__dict__:
            return stock(self, *arguments, **options)
        return run(self, stock, arguments, options)

    return forward


def form_of(x: object) -> object:
    """An ordinary tensor's metadata, as a key. For anything else, whether it is None."""
    if is_ordinary(x):
        return x.dtype, x.device, x.requires_grad, x.shape, x.stride()
    return x is None


def autocast_dtypes() -> tuple[torch.dtype | bool, ...]:
    if not torch._C._is_any_autocast_enabled():
        return ()
    return tuple(
        [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
    )


def memory_order(x: Tensor) -> tuple[int, ...]:
    """The dims, from the outermost in memory. Those of size 1 keep their places."""
    if x.is_contiguous():
        return tuple(range(x.dim()))
    moving = [dim for dim, size in enumerate(x.shape) if size != 1]
    ordered = iter(sorted(moving, key=x.stride().__getitem__, reverse=True))
    return tuple([next(ordered) if dim in moving else dim for dim in range(x.dim())])


class StepAdapter:
    step: type[Step]

    def put_in(self, module: Module) -> str | None:
        if MARK not in vars(module):
            vars(module)[MARK] = self.step(type(module))
        return None

    def take_out(self, module: Module) -> None:
        vars(module).pop(MARK, None)

    def is_marked(self, module: Module) -> bool:
        return type(vars(module).get(MARK)) is self.step

    def outcome(self, module: Module) -> Outcome:
        step: Step | None = vars(module).get(MARK)
        if step is None:
            return Outcome("stock", "it is not converted")
        if step.outcome is None and "forward" in vars(module):
            return Outcome("stock", "a forward has been set on the module itself")
        return step.outcome or UNREACHED
