"""Routes stock PyTorch and PyG calls to these kernels, until undone."""

import contextlib
import functools
import importlib
import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_gradops import _dense, _softmax
from torch_gradops._library import ops
from torch_gradops._sparse import SPARSE_LAYOUTS

Function = Callable[..., Any]
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DEVICES = ("cpu", "cuda") if ops._has_cuda() else ("cpu",)


def _is_covered(tensor: Any, layouts: tuple[torch.layout, ...] = (torch.strided,)) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and not tensor.is_nested
        and tensor.layout in layouts
        and tensor.dtype in FLOATS
        and tensor.device.type in DEVICES
    )


def _sparse_softmax(ours: Function, stock: Any, x: Tensor, dim: int, dtype: Any = None) -> Any:
    if _is_covered(x, SPARSE_LAYOUTS) and dtype in (None, *FLOATS):
        return ours(x, dim, dtype)
    return stock.call_boxed(torch._C._dispatch_keys(x), x, dim, dtype)


def _backward(
    ours: Function, stock: Any, keys: Any, grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype
) -> Any:
    alike = (grad.shape, grad.dtype, grad.device) == (out.shape, out.dtype, out.device)
    if alike and _is_covered(grad) and _is_covered(out) and dtype in FLOATS:
        return ours(grad, out, dim, dtype=dtype)
    return stock.call_boxed(keys, grad, out, dim, dtype)


@contextlib.contextmanager
def _aten_kernels() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in ("softmax", "log_softmax"):
                # Above autograd, so that a backward pass that runs after `undo` is ours too.
                op = f"aten::_sparse_{name}.int"
                stock = torch.library.get_kernel(op, "SparseCPU")
                kernel = functools.partial(_sparse_softmax, getattr(_softmax, name), stock)
                library.impl(op, kernel, "CompositeImplicitAutograd", allow_override=True)
                op, ours = f"aten::_{name}_backward_data", getattr(ops, f"{name}_grad").default
                for key in map(str.upper, DEVICES):
                    kernel = functools.partial(_backward, ours, torch.library.get_kernel(op, key))
                    library.impl(op, kernel, key, with_keyset=True, allow_override=True)
        yield
    finally:
        library._destroy()


def _normalize(stock: Function) -> Function:
    def normalize(
        input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Tensor | None = None
    ) -> Any:
        if out is None and _is_covered(input):
            return _dense.normalize(input, p, dim, eps)
        return stock(input, p, dim, eps, out)

    return normalize


def _pyg_softmax(stock: Function) -> Function:
    def softmax(
        src: Tensor, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: int = 0
    ) -> Any:
        groups = index if ptr is None else ptr
        # PyG's own `Index` wraps a plain tensor.
        groups = groups.as_tensor() if hasattr(groups, "as_tensor") else groups
        if not (
            _is_covered(src)
            and type(groups) is Tensor
            and groups.dim() == 1
            and (num_nodes is None or isinstance(num_nodes, int))
        ):
            return stock(src, index, ptr, num_nodes, dim)
        if ptr is None:
            return _softmax.segment_softmax(src, groups, None, num_nodes, dim)
        return _softmax.segment_softmax(src, None, groups, None, dim)

    return softmax


def _rebind(name: str, old: Function, new: Function) -> None:
    """Also in the modules that did `from ... import name`."""
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", None)
        if isinstance(namespace, dict) and namespace.get(name) is old:
            namespace[name] = new


@contextlib.contextmanager
def _replaced(module: str, name: str, replace: Callable[[Function], Function]) -> Iterator[None]:
    stock = getattr(importlib.import_module(module), name)
    ours = replace(stock)
    # TorchScript can't compile the replacement.
    ours.__prepare_scriptable__ = lambda: stock  # type: ignore[attr-defined]
    _rebind(name, stock, ours)
    try:
        yield
    finally:
        _rebind(name, ours, stock)


_lock = threading.Lock()
_active: set["Patch"] = set()
_installed = contextlib.ExitStack()


class Patch:
    """What `patch` returns. Calls are routed for as long as any of these has not been undone."""

    def undo(self) -> None:
        """Does nothing the second time."""
        with _lock:
            _active.discard(self)
            if not _active:
                _installed.close()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Routes stock calls in every thread to these kernels, until `.undo()` or the end of `with`.

    That is `torch.sparse.softmax` and `log_softmax`, the dense softmax and log-softmax backward,
    `F.normalize` and, if PyG is installed, its `softmax`. Arguments that the kernels don't cover
    still go to the stock code.
    """
    handle = Patch()
    with _lock, contextlib.ExitStack() as steps:
        if not _active:
            steps.enter_context(_aten_kernels())
            steps.enter_context(_replaced("torch.nn.functional", "normalize", _normalize))
            if importlib.util.find_spec("torch_geometric"):
                steps.enter_context(_replaced("torch_geometric.utils", "softmax", _pyg_softmax))
            _installed.push(steps.pop_all())
        _active.add(handle)
    return handle
