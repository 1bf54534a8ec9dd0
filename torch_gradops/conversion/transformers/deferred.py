"""A tensor of logits whose values are computed only when something reads them.

It works below autograd, so each view, cast or scaling of it gets PyTorch's own node in the graph.
"""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, FunctionType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._ops import OpOverload
from torch.autograd.function import Function, FunctionCtx
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_gradops._ordinary import is_ordinary
from torch_gradops._recording import is_recorded
from torch_gradops.conversion.transformers.history import History, is_from_fsdp
from torch_gradops.conversion.transformers.loss import Options, fused_loss
from torch_gradops.conversion.transformers.recipe import Recipe, Step, Window, aten

_VIEWS = frozenset(
    getattr(getattr(aten, name), overload)
    for name, _, overload in (
        each.partition(".")
        for each in "_unsafe_view.default alias.default detach.default permute.default select.int "
        "slice.Tensor squeeze.dim transpose.int unsqueeze.default view.default".split()
    )
)
# These reach a tensor's memory without an operator, or hand it to code that may.
_NEED_A_PLAIN_TENSOR = frozenset(
    "__array__ __cuda_array_interface__ __deepcopy__ __dlpack__ __format__ __reduce_ex__ __repr__ "
    "apply_ data data_ptr detach is_set_to is_shared map2_ map_ numpy share_memory_ storage tolist "
    "untyped_storage".split()
)
_NO_MEMORY = (
    "the deferred logits of a model that torch_gradops converted have no memory of their own. "
    "Pass logits.detach(), or logits + 0 to keep the gradient"
)
_CHANGE_THE_GRAPH = frozenset(("detach_", "requires_grad_"))


class Contents:
    """The memory that a tensor shares with its views. Once it is filled, it may be written to."""

    def __init__(self, source: Recipe | Tensor, history: History) -> None:
        self.source, self.history = source, history

    def filled(self, reader: str) -> Tensor:
        if isinstance(self.source, Recipe):
            self.history.first_reader = self.history.first_reader or reader
            with torch.inference_mode(False), torch.no_grad():
                self.source = self.source.logits()
        return self.source


class DeferredLogits(Tensor):
    _contents: Contents
    # Whether autograd has followed every step from the output layer to this tensor.
    _is_followed: bool

    @staticmethod
    def __new__(
        cls, contents: Contents, window: Window, is_followed: bool = True
    ) -> "DeferredLogits":
        recipe = contents.source
        assert isinstance(recipe, Recipe)
        # A view shares the version counter of its base, and an inference tensor can have none.
        with torch.inference_mode(False):
            self = Tensor._make_wrapper_subclass(
                cls, *window, dtype=recipe.dtype, device=recipe.hidden.device
            )
        # Without this message, code that bypasses the dispatcher would read a null pointer.
        with torch._C.DisableTorchFunctionSubclass():
            storage = self.untyped_storage()
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, _NO_MEMORY)
        self._contents, self._is_followed = contents, is_followed
        contents.history.tensors.append(weakref.ref(self))
        return self

    def as_subclass(self, cls: type[Tensor]) -> Tensor:  # type: ignore[override]
        return _plain_alias(self, "as_subclass").as_subclass(cls)

    @classmethod
    @_disable_dynamo
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        func = _as_called(func)
        kwargs, name = kwargs or {}, _name_of(func)
        if any(func is each for each in (torch.autograd.grad, torch.autograd.backward)):
            _watch((args, kwargs))
        elif name == "register_hook":
            if not is_from_fsdp(args[-1]):
                _watch(args)
        elif name == "grad_fn":
            # Whoever reads `grad_fn` may go on to put a hook on that node.
            if not _is_asked_by_ddp():
                _watch(args)
        elif name == "data=":
            _assign_data(*args)  # type: ignore[arg-type]
            return None
        elif name in _CHANGE_THE_GRAPH:
            tree_map_only(cls, lambda t: t._contents.filled(name), args)
        elif name in _NEED_A_PLAIN_TENSOR or not set(types) <= {cls, Tensor}:
            args, kwargs = tree_map_only(cls, lambda t: _plain_alias(t, name), (args, kwargs))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:  # type: ignore[arg-type]
                return loss
            return func(*args, **kwargs)

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if args and isinstance(args[0], cls):
                if (result := _put_off(func, args[0], tuple(args[1:]), kwargs)) is not None:
                    return result
        return _run_on_values(func, args, kwargs)


def _name_of(func: Callable[..., object]) -> str:
    """The function's name. A property's getter gives the property's, and its setter adds `=`."""
    name = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    descriptor = getattr(func, "__self__", None)
    own = getattr(getattr(descriptor, "fget", descriptor), "__name__", "")
    return own if name == "__get__" else f"{own}="


def _caller() -> FrameType | None:
    frame = inspect.currentframe()
    between = (__name__, "torch._compile", "torch._dynamo.eval_frame", "torch.overrides")
    while frame and frame.f_globals.get("__name__") in between:
        frame = frame.f_back
    return frame


def _is_asked_by_ddp() -> bool:
    """DDP reads each output's `grad_fn` only to see whether there is one."""
    frame = _caller()
    return frame is not None and frame.f_globals is vars(torch.nn.parallel.distributed)


def _as_called(func: Callable[..., object]) -> Callable[..., object]:
    """The function of `F` that is running. `func` may be a wrapper of it that has already run."""
    frame = _caller()
    if frame is None or frame.f_globals is not vars(F):
        return func
    code = frame.f_code
    is_wrapped = vars(F).get(code.co_name) is func and getattr(func, "__code__", None) is not code
    return FunctionType(code, vars(F)) if is_wrapped else func


def _assign_data(logits: DeferredLogits, data: Tensor) -> None:
    values = data.detach()
    with torch._C.DisableTorchFunctionSubclass():
        logits.data = values
    logits._contents = Contents(values, logits._contents.history)


def _watch(arguments: object) -> None:
    for each in tree_leaves(arguments):
        if isinstance(each, DeferredLogits):
            each._contents.history.is_gradient_watched = True


def _plain_alias(logits: DeferredLogits, reader: str) -> Tensor:
    """An ordinary tensor with the same memory, whose gradient goes to `logits`."""
    logits._contents.filled(reader)
    with torch._C.DisableTorchFunctionSubclass():
        alias: Tensor = aten.alias.default(logits)
    return alias


def _put_off(
    operator: OpOverload,
    logits: DeferredLogits,
    operands: tuple[object, ...],
    options: Mapping[str, object],
) -> DeferredLogits | None:
    contents, window = logits._contents, Window.of(logits)
    if not isinstance(contents.source, Recipe):
        return None
    is_cut = operator is aten.detach.default or not torch.is_grad_enabled()
    is_followed = logits._is_followed and not (is_cut and logits.requires_grad)
    if operator in _VIEWS:
        size = contents.source.hidden.shape[:-1].numel() * len(contents.source.weight)
        stand_in = torch.empty(size, device="meta").as_strided(*window)
        view = Window.of(operator(stand_in, *operands, **options))
        return DeferredLogits(contents, view, is_followed)
    longer = contents.source.followed_by(Step(window, operator, operands, options))
    if longer is None:
        return None
    return DeferredLogits(
        Contents(longer, contents.history), Window.whole(logits.shape), is_followed
    )


def _run_on_values(
    operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    pairs: list[tuple[DeferredLogits, Tensor]] = []

    def values_of(logits: DeferredLogits) -> Tensor:
        values = logits._contents.filled(str(operator.overloadpacket))
        pairs.append((logits, values.as_strided(*Window.of(logits))))
        return pairs[-1][1]

    args, kwargs = tree_map_only(DeferredLogits, values_of, (args, kwargs))
    result = operator(*args, **kwargs)
    if not operator._schema.is_mutable:
        return result
    for logits, values in pairs:
        # An operator such as `squeeze_` or `set_` changes which memory a tensor shows.
        _assign_data(logits, values)
    return next((logits for logits, values in pairs if values is result), result)


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """The fused loss, or `None` if PyTorch's own function must run."""
    if not (isinstance(input, DeferredLogits) and isinstance(input._contents.source, Recipe)):
        return None
    recipe, history = input._contents.source, input._contents.history
    tensors = (recipe.hidden, recipe.weight, recipe.bias)
    is_learning = any(each is not None and each.requires_grad for each in tensors)
    if not (
        input._is_followed
        and input.requires_grad == is_learning
        and input.dim() == 2
        and Window.of(input).has_whole_rows(len(recipe.weight))
        and is_ordinary(target)
        and (target.dtype, target.device) == (torch.int64, input.device)
        and target.shape == input.shape[:1]
        and all(each is None for each in (weight, size_average, reduce))
        and reduction in ("mean", "sum", "none")
        and isinstance(label_smoothing, int | float)
        and 0 <= label_smoothing <= 1
        and not (history.is_gradient_watched or is_recorded())
    ):
        input._contents.filled("a cross-entropy that can't be fused")
        return None
    options = Options(ignore_index, reduction, label_smoothing)
    return fused_loss(input, target, recipe, options, history)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, Tensor]
    needs_input_grad: tuple[bool, ...]


class DeferredLinear(Function):
    """`F.linear`, whose product is put off."""

    @staticmethod
    def forward(
        ctx: _Context, hidden: Tensor, weight: Tensor, bias: Tensor | None, history: History
    ) -> Tensor:
        # A fused loss sends no gradient this way, and zeros would be as large as the logits.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        contents = Contents(Recipe(hidden, weight, bias, hidden.dtype), history)
        return DeferredLogits(contents, Window.whole((*hidden.shape[:-1], len(weight))))

    @staticmethod
    def backward(ctx: _Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        hidden, weight = ctx.saved_tensors
        rows, wanted = grad.reshape(-1, len(weight)), ctx.needs_input_grad
        return (
            (rows @ weight).view(hidden.shape) if wanted[0] else None,
            rows.T @ hidden.view(len(rows), -1) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
        )
