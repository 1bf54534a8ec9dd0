"""Routes stock PyTorch and PyG calls to these kernels, until undone."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_gradops import _dense, _scripted, _softmax
from torch_gradops._detours import routed
from torch_gradops._library import ops
from torch_gradops._ordinary import suits_kernels
from torch_gradops._recording import has_saved_tensor_hooks, is_recorded

Function = Callable[..., Any]
MOST_GROUPS = 1 << 31
_grouped: Callable[..., Tensor] = ops._grouped_softmax.default


def _may_reroute() -> bool:
    """False under a trace or a checkpoint, either of which may run again after the patch ends."""
    return not (is_recorded() or has_saved_tensor_hooks())


def _is_covered(x: Any, dim: Any) -> bool:
    return (
        suits_kernels(x)
        and type(dim) is int
        and -x.dim() <= dim < x.dim()
        # Autocast would give our operators a float32 copy to save.
        and not (x.is_cuda and x.dtype.itemsize == 2 and torch.is_autocast_enabled("cuda"))
    )


@contextlib.contextmanager
def _aten_kernels() -> Iterator[None]:
    try:
        ops._route_stock(True)
        yield
    finally:
        ops._route_stock(False)
        # Tracing remembers which key had a kernel, and would go on asking for the one that is gone.
        for name in ("mm", "mv", "cross_entropy_loss", "logsumexp"):
            getattr(torch.ops.aten, name).default._dispatch_cache.clear()


def _normalize(stock: Function, input: Any, p: Any, dim: Any, eps: Any, out: Any) -> Any:
    if (
        _may_reroute()
        and _is_covered(input, dim)
        and not torch.overrides.has_torch_function_unary(input)
        and isinstance(p, (int, float))
        and p == 2
        and isinstance(eps, (int, float))
        and out is None
    ):
        return _dense.normalize(input, p, dim, eps)
    return stock(input, p, dim, eps, out)


def _is_index_vector(groups: Any, src: Tensor) -> bool:
    return (
        type(groups) is Tensor
        and (groups.layout, groups.dim(), groups.device) == (torch.strided, 1, src.device)
        and groups.dtype in (torch.int32, torch.int64)
    )


def _pyg_softmax(stock: Function, src: Any, index: Any, ptr: Any, num_nodes: Any, dim: Any) -> Any:
    is_ptr = ptr is None or isinstance(ptr, Tensor)
    if _may_reroute() and _is_covered(src, dim) and src.numel() > 0 and is_ptr:
        by_ptr = _scripted.usable_ptr(index, ptr) is not None
        groups = ptr if by_ptr else index
        # PyG's own `Index` wraps a plain tensor.
        groups = groups.as_tensor() if hasattr(type(groups), "as_tensor") else groups
        if _is_index_vector(groups, src):
            if by_ptr:
                # By `ptr`, PyG gives zeros for a group of `-inf`.
                weights = _softmax.segment_softmax(src, None, groups, None, dim, safe=True)
                return _softmax.as_pygs(weights, src)
            is_counted = type(num_nodes) is int and num_nodes >= 0
            if len(groups) == src.shape[dim] and (num_nodes is None or is_counted):
                # `_grouped` saves the index, as PyG does. `segment_softmax` saves its sorting.
                bound = [num_nodes if is_counted else MOST_GROUPS]
                weights = _grouped(src, groups, bound, None, dim % src.dim(), False, False)
                return _softmax.as_pygs(weights, src)
    return stock(src, index, ptr, num_nodes, dim)


@contextlib.contextmanager
def _rerouted(module: str, name: str, route: Function) -> Iterator[None]:
    with routed(module, name, route) as is_known:
        if not is_known:
            warnings.warn(
                f"patch() skips {module}.{name}: it is not the known function", stacklevel=1
            )
        yield


@functools.cache
def _import_pyg() -> bool:
    """Imports PyG now, so that a model that imports it later is routed too."""
    with warnings.catch_warnings():
        # PyG's use of deprecated parts of PyTorch is not the caller's doing.
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        try:
            importlib.import_module("torch_geometric")
        except Exception:
            # PyG is absent, or at odds with this PyTorch. Either way no model is using it.
            return False
    return True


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

    That is `torch.sparse.softmax`, `log_softmax` and `mm`, `@` on a sparse result of this package,
    the dense softmax and log-softmax backward, `F.normalize`, `F.cross_entropy` and its module,
    `torch.logsumexp` and, if PyG is installed, its `softmax`.

    Arguments that the kernels don't cover still go to the stock code, as do calls that are being
    compiled, traced or transformed by `torch.func`.
    """
    handle = Patch()
    with _lock, contextlib.ExitStack() as steps:
        if not _active:
            take = steps.enter_context
            take(_aten_kernels())
            take(_rerouted("torch.nn.functional", "normalize", _normalize))
            if _import_pyg():
                take(_rerouted("torch_geometric.utils", "softmax", _pyg_softmax))
            _installed.push(steps.pop_all())
        _active.add(handle)
    return handle
