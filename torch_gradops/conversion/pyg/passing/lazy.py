"""Gathered node features that are computed only if `message` does what `aggregate` can't."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_gradops._library import ops
from torch_gradops._ordinary import FLOATS
from torch_gradops._pattern import Pattern
from torch_gradops.conversion.pyg.linear import ORDINARY

_spread: Callable[..., Tensor] = ops._spread.default


def as_matrices(x: Tensor, dim: int) -> Tensor:
    """`x` with all the dims after `dim` merged into one."""
    if x.dim() == dim + 2:
        return x
    return x.unsqueeze(-1) if x.dim() == dim + 1 else x.flatten(dim + 1)


def with_dims_of(matrices: Tensor, x: Tensor, dim: int) -> Tensor:
    """Undoes `as_matrices(x, dim)`."""
    if x.dim() == dim + 2:
        return matrices
    return matrices.view(*matrices.shape[:-1], *x.shape[dim + 1 :])


def spread(lines: Pattern, x: Tensor, dim: int) -> Tensor:
    """`x.index_select(dim, rows)`, for the rows of the pattern's entries."""
    return with_dims_of(_spread(as_matrices(x, dim), lines._tensors), x, dim)


class Form(NamedTuple):
    """`weights * (relu(x_j + edge) + shift)`. Each tensor has the rank of `x`."""

    dtype: torch.dtype
    edge: Tensor | None = None
    relu: bool = False
    shift: float = 0.0
    weights: Tensor | None = None


class LazyMessage:
    """Stands for a floating-point tensor. `screening` says what code it may be given to."""

    def __init__(self, pattern: Pattern, x: Tensor, dim: int, is_source: bool, form: Form) -> None:
        self.pattern, self.x, self.node_dim, self.is_source = pattern, x, dim, is_source
        self.form = form
        self.computed: Tensor | None = None

    def compute(self) -> Tensor:
        if self.computed is None:
            lines, form = self.pattern.t() if self.is_source else self.pattern, self.form
            result = spread(lines, self.x, self.node_dim)
            result = result if form.edge is None else result + form.edge
            result = result.relu() if form.relu else result
            result = result + form.shift if form.shift else result
            self.computed = result if form.weights is None else form.weights * result
        return self.computed

    def can_be_fused(self) -> bool:
        return self.is_source and self.computed is None

    @property
    def shape(self) -> torch.Size:
        sizes, dim = self.x.shape, self.node_dim
        return torch.Size([*sizes[:dim], self.pattern.nnz, *sizes[dim + 1 :]])

    @property
    def dtype(self) -> torch.dtype:
        return self.form.dtype

    @property
    def device(self) -> torch.device:
        return self.x.device

    def dim(self) -> int:
        return self.x.dim()

    def size(self, dim: int | None = None) -> torch.Size | int:
        if dim is None:
            return self.shape
        size = self.x.size(dim)
        return self.pattern.nnz if dim % self.x.dim() == self.node_dim else size

    def _with(self, form: Form) -> "LazyMessage":
        return LazyMessage(self.pattern, self.x, self.node_dim, True, form)

    def _by_entry(self, operand: object) -> Tensor | None:
        """`operand` with the rank of `x`, if it has a row for each edge and broadcasts to us."""
        if not (isinstance(operand, Tensor) and type(operand) in ORDINARY):
            return None
        is_usual = operand.layout is torch.strided and not operand.is_nested
        if not is_usual or operand.is_complex() or operand.device != self.x.device:
            return None
        sizes, node_dim = self.x.shape, self.node_dim
        missing = len(sizes) - operand.dim()
        if not 0 <= missing <= node_dim:
            return None
        operand = operand[(None,) * missing] if missing else operand
        for dim, size in enumerate(operand.shape):
            if size != self.pattern.nnz if dim == node_dim else size != sizes[dim] and size != 1:
                return None
        return operand if self._promoted(operand) in FLOATS else None

    def _promoted(self, operand: Tensor) -> torch.dtype:
        own, other = self.form.dtype, operand.dtype
        return own if own is other else torch.promote_types(own, other)

    def __add__(self, other: object) -> object:
        _, edge, relu, shift, weights = self.form
        if self.can_be_fused() and weights is None and not shift:
            if type(other) is float or type(other) is int:
                return self._with(Form(self.dtype, edge, relu, float(other)))
            found = self._by_entry(other) if edge is None and not relu else None
            after = self.node_dim + 1
            if found is not None and found.shape[after:] == self.x.shape[after:]:
                return self._with(Form(self._promoted(found), found))
        return operator.add(self.compute(), computed(other))

    def __mul__(self, other: object) -> object:
        _, edge, relu, shift, weights = self.form
        found = self._by_entry(other) if self.can_be_fused() and weights is None else None
        if found is not None:
            return self._with(Form(self._promoted(found), edge, relu, shift, found))
        return operator.mul(self.compute(), computed(other))

    __radd__, __rmul__ = __add__, __mul__

    def relu(self) -> "LazyMessage | Tensor":
        dtype, edge, _, shift, weights = self.form
        if self.can_be_fused() and weights is None and not shift:
            return self._with(Form(dtype, edge, True))
        return self.compute().relu()

    def add(self, *arguments: object, **options: object) -> object:
        return self.__torch_function__(torch.add, (), (self, *arguments), options)

    def mul(self, *arguments: object, **options: object) -> object:
        return self.__torch_function__(torch.mul, (), (self, *arguments), options)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        arguments: tuple[object, ...] = (),
        options: dict[str, object] | None = None,
    ) -> object:
        first, last = (arguments[0], arguments[-1]) if arguments else (None, None)
        options = options or {}
        if function in _RELUS and isinstance(first, LazyMessage) and len(arguments) == 1:
            if not options.get("inplace"):
                return first.relu()
        elif len(arguments) == 2 and not options:
            own, other = (first, last) if isinstance(first, LazyMessage) else (last, first)
            if isinstance(own, LazyMessage) and function in _SUMS:
                return own.__add__(other)
            if isinstance(own, LazyMessage) and function in _PRODUCTS:
                return own.__mul__(other)
        return function(*computed(arguments), **{n: computed(v) for n, v in options.items()})  # type: ignore[misc]


_RELUS = (F.relu, torch.relu)
_SUMS = (torch.add, Tensor.add, Tensor.__add__)
_PRODUCTS = (torch.mul, Tensor.mul, Tensor.__mul__)


def computed(value: object) -> object:
    if type(value) is tuple:
        return tuple([computed(each) for each in value])
    return value.compute() if isinstance(value, LazyMessage) else value


def _on_computed(function: Callable[..., object], is_reflected: bool = False) -> object:
    def method(*arguments: object, **options: object) -> object:
        given = [computed(each) for each in (arguments[::-1] if is_reflected else arguments)]
        return function(*given, **{name: computed(each) for name, each in options.items()})

    return method


# The other operators that screened code may apply to a LazyMessage. They compute the real tensor.
for _name in ("sub", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(LazyMessage, f"__{_name}__", _on_computed(getattr(operator, _name)))
    setattr(LazyMessage, f"__r{_name}__", _on_computed(getattr(operator, _name), True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "getitem"):
    setattr(LazyMessage, f"__{_name}__", _on_computed(getattr(operator, _name)))
for _name in ("__bool__", "__format__", "reshape", "sigmoid", "to", "unsqueeze", "view"):
    setattr(LazyMessage, _name, _on_computed(getattr(Tensor, _name)))
