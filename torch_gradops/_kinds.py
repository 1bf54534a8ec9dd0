"""The kinds of argument that the public interface takes, and which tensors autograd follows."""

import operator
from collections.abc import Callable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Protocol, Union, get_args, get_origin

import torch
from torch import Tensor
from torch.autograd import forward_ad


class Array(Protocol):
    """A NumPy array, without importing NumPy."""

    @property
    def __array_interface__(self) -> dict[str, Any]: ...


class SciPyMatrix(Protocol):
    """A sparse matrix or array of SciPy's, without importing SciPy."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def tocoo(self) -> Any: ...


Data = Tensor | Array | Sequence[Any]
# PyTorch's constructors cast indices to integers, which would drop a gradient.
IndexData = Annotated[Data, "indices"]


def is_array(value: object) -> bool:
    return hasattr(value, "__array_interface__")


def is_scipy_matrix(value: object) -> bool:
    return hasattr(value, "tocoo")


def _converts(convert: Callable[[Any], object], value: object) -> bool:
    try:
        convert(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        return False
    return True


def _is_int(value: object) -> bool:
    return isinstance(value, torch.SymInt) or _converts(operator.index, value)


def _is_number(value: object) -> bool:
    is_symbol = isinstance(value, (torch.SymInt, torch.SymFloat))
    return is_symbol or (not isinstance(value, (str, bytes)) and _converts(float, value))


def _is_ints(value: Any) -> bool:
    is_listed = isinstance(value, (Sequence, Tensor)) or is_array(value)
    return is_listed and _converts(len, value) and all(map(_is_int, value))


def _is_data(value: object) -> bool:
    return isinstance(value, Sequence) and _converts(torch.as_tensor, value)


# What a message calls an annotation, and a test that is as lenient as an operator's schema.
Kind = tuple[str, Callable[[object], bool]]
_KINDS: dict[object, Kind] = {
    Tensor: ("a tensor", lambda value: isinstance(value, Tensor)),
    NoneType: ("None", lambda value: value is None),
    int: ("an int", _is_int),
    float: ("a float", _is_number),
    bool: ("a bool", _is_number),
    Sequence[int]: ("a sequence of ints", _is_ints),
    tuple[int, int]: ("a pair of ints", _is_ints),
    Sequence[Any]: ("a list of numbers", _is_data),
    Array: ("a NumPy array", is_array),
    SciPyMatrix: ("a SciPy sparse matrix", is_scipy_matrix),
}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = get_origin(annotation) in (Union, UnionType)
    return get_args(annotation) if is_union else (annotation,)


def _kind(annotation: Any) -> Kind:
    if annotation in _KINDS:
        return _KINDS[annotation]
    prefix = "torch." if annotation.__module__ == "torch" else ""
    return f"a {prefix}{annotation.__name__}", lambda value: isinstance(value, annotation)


def require_kind(op: str, name: str, annotation: object, value: object) -> None:
    kinds = [_kind(each) for each in alternatives(Data if annotation == IndexData else annotation)]
    if not any(accepts(value) for _, accepts in kinds):
        *others, last = (words for words, _ in kinds)
        wanted = f"{', '.join(others)} or {last}" if others else last
        short = isinstance(value, (list, tuple)) and len(value) < 9
        came = f"{type(value).__name__} {value!r:.60}" if short else type(value).__name__
        raise TypeError(f"{op}: {name} must be {wanted}, but is {came}") from None


class _Followed(Exception):
    pass


class _Probe(torch.autograd.Function):
    """`torch.func` runs this at each of its levels; `requires_grad` shows only the innermost."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        if ctx.next_functions:
            raise _Followed

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        raise _Followed


def is_followed(value: Any) -> bool:
    """Whether autograd expects a derivative through `value`, or through an item of that list."""
    if isinstance(value, (list, tuple)):
        return any(is_followed(item) for item in value)
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return False
    if value.requires_grad and torch.is_grad_enabled():
        return True
    if torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active():
        return forward_ad.unpack_dual(value).tangent is not None
    try:
        _Probe.apply(value)  # type: ignore[no-untyped-call]
    except _Followed:
        return True
    return False
