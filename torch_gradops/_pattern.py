"""A validated sparsity pattern, grouped by rows and by columns."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.utils import _pytree

from torch_gradops._arguments import checked
from torch_gradops._kinds import Array, SciPyMatrix, is_scipy_matrix
from torch_gradops._pattern_arrays import build_arrays, plain, prepare_plans, seal, unseal
from torch_gradops._saved_pattern import ARRAYS, arrays_of, check_contents, contents_come_later
from torch_gradops._sparse import SPARSE_LAYOUTS

FORMAT = 1


def _ordinary(array: Any) -> Tensor:
    """`array` as neither a subclass nor an inference tensor. Its memory is shared and not read."""
    array = array.as_tensor() if hasattr(type(array), "as_tensor") else array
    if not array.is_inference():
        return cast(Tensor, array)
    fresh = torch.empty(0, dtype=array.dtype, device=array.device)
    return fresh.set_(array.untyped_storage(), array.storage_offset(), array.shape, array.stride())


def _is_in_coalesced_order(row: Tensor, col: Tensor) -> bool:
    return bool(torch.where(row[1:] == row[:-1], col[1:] > col[:-1], row[1:] > row[:-1]).all())


def _edge_arrays(
    op: str,
    edge_index: Any,
    shape: Sequence[int],
    check: bool,
    flip: bool = False,
    loops: int | None = None,
) -> list[Tensor]:
    edge_index = plain(edge_index)
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(
            f"{op}: edge_index must have shape [2, edges], but has {list(edge_index.shape)}"
        )
    first, second = edge_index.unbind()
    if flip:
        named = {"edge_index[0]": first, "edge_index[1]": second}
    else:
        named = {"edge_index[1]": second, "edge_index[0]": first}
    return build_arrays(op, named, shape, check, loops=loops)


def _stored_indices(op: str, sparse: Any) -> tuple[str, dict[str, Any]]:
    """A matrix's format, and its two index arrays by name, any offsets first."""
    if is_scipy_matrix(sparse):
        if sparse.format not in ("coo", "csr", "csc") or sparse.ndim != 2:
            raise ValueError(
                f"{op}: sparse must be a COO, CSR or CSC matrix, but has format {sparse.format} "
                f"and shape {list(sparse.shape)}. Convert it with .tocsr()"
            )
        names = ("row", "col") if sparse.format == "coo" else ("indptr", "indices")
        return sparse.format, {f"sparse.{name}": getattr(sparse, name) for name in names}
    if sparse.layout not in SPARSE_LAYOUTS:
        raise ValueError(
            f"{op}: sparse must be COO, CSR or CSC, but has layout {sparse.layout}. "
            "Convert it with .to_sparse()"
        )
    if sparse.dim() - sparse.dense_dim() != 2:
        raise ValueError(
            f"{op}: sparse must have two sparse dims and no batch dim, but has shape "
            f"{list(sparse.shape)} with {sparse.dense_dim()} dense dims"
        )
    rows, cols = "the row indices", "the column indices"
    if sparse.layout is torch.sparse_csr:
        return "csr", {"crow_indices": sparse.crow_indices(), cols: sparse.col_indices()}
    if sparse.layout is torch.sparse_csc:
        return "csc", {"ccol_indices": sparse.ccol_indices(), rows: sparse.row_indices()}
    return "coo", dict(zip((rows, cols), sparse._indices(), strict=True))


def _as_listed(partners: Tensor, order: Tensor) -> Tensor:
    listed = partners.to(torch.int64, copy=True)
    return listed if order.shape[0] == 0 else listed.scatter(0, order.long(), listed)


class _CheckedOnFirstUse:
    """Stands in for the tensors of a pattern that unpickling could not read yet."""

    def __get__(self, pattern: "Pattern | None", owner: type) -> Any:
        if pattern is None:
            return self
        check_contents(*pattern._unchecked)
        if not torch.compiler.is_compiling():
            pattern._tensors = pattern._unchecked
            seal(pattern._tensors)
        return pattern._unchecked


class Pattern:
    """Which (row, column) pairs take part in `sddmm`, `edge_softmax`, `spmm` and the attentions.

    Build it once, with one of the `from_*` methods, and use it for every step. It checks and copies
    its indices. Repeated pairs stay separate entries, and per-entry tensors are in the order in
    which the entries were given.

    With `check=False`, building never waits for a GPU, and can be compiled or captured. A bad index
    then trips a device assertion.
    """

    # Pickles name the class by its `__module__`, which must therefore not be private.
    __module__ = "torch_gradops"
    # Set in a pickled pattern that an earlier release made of an uncoalesced tensor. `values` of
    # that tensor has the entries in another order than the pattern.
    _uncoalesced = False
    _unchecked: list[Tensor]
    _tensors: list[Tensor] = _CheckedOnFirstUse()  # type: ignore[assignment]

    def __init__(self, *arguments: NoReturn) -> None:
        raise TypeError("use Pattern.from_csr, from_coo, from_tensor or from_edge_index")

    @classmethod
    @checked
    def from_coo(
        cls, row: Tensor | Array, col: Tensor | Array, shape: Sequence[int], *, check: bool = True
    ) -> "Pattern":
        """Entry `e` is `(row[e], col[e])`, in any order."""
        return cls._of(build_arrays("Pattern.from_coo", {"row": row, "col": col}, shape, check))

    @classmethod
    @checked
    def from_csr(
        cls, crow: Tensor | Array, col: Tensor | Array, shape: Sequence[int], *, check: bool = True
    ) -> "Pattern":
        """Row `i` has the columns `col[crow[i]:crow[i + 1]]`, in any order."""
        named = {"crow": crow, "col": col}
        return cls._of(build_arrays("Pattern.from_csr", named, shape, check, compressed=True))

    @classmethod
    @checked
    def from_tensor(cls, sparse: Tensor | SciPyMatrix, *, check: bool = True) -> "Pattern":
        """The stored entries of a COO, CSR or CSC matrix, PyTorch's or SciPy's, as stored."""
        op = "Pattern.from_tensor"
        layout, named = _stored_indices(op, sparse)
        shape = sparse.shape[:2]
        if layout == "csc":
            return cls._of(build_arrays(op, named, shape[::-1], check, compressed=True)).t()
        pattern = cls._of(build_arrays(op, named, shape, check, compressed=layout == "csr"))
        if not isinstance(sparse, Tensor) or not sparse.is_sparse or sparse.is_coalesced():
            return pattern
        # Whether a GPU's entries happen to be in order is checked only if the call may wait.
        if not ((check or sparse.is_cpu) and _is_in_coalesced_order(*named.values())):
            raise ValueError(
                f"{op}: sparse is uncoalesced, so the pattern's entries would not be in the order "
                "of values(sparse), or of any result computed from it. Call .coalesce() first, or "
                "keep the stored order with Pattern.from_coo(*sparse._indices(), shape)"
            )
        return pattern

    @classmethod
    @checked
    def from_edge_index(
        cls, edge_index: Tensor | Array, num_nodes: int | tuple[int, int], *, check: bool = True
    ) -> "Pattern":
        """PyG's `[2, edges]` of sources and targets. A row is a target.

        For a bipartite graph, `num_nodes` is `(sources, targets)`.
        """
        shape = num_nodes[::-1] if isinstance(num_nodes, Sequence) else (num_nodes, num_nodes)
        return cls._of(_edge_arrays("Pattern.from_edge_index", edge_index, shape, check))

    @classmethod
    def _with_self_loops(
        cls,
        edge_index: Tensor,
        sources: int,
        targets: int,
        loops: int,
        flip: bool = False,
        check: bool = False,
    ) -> "Pattern":
        """The edges and then `(i, i)` for each `i < loops`, in shape `(targets + 1, sources + 1)`.

        A given self-loop moves to the spare last row and column, so that no size depends on the
        data. `flip` swaps the rows of `edge_index`.
        """
        op = "Pattern.from_edge_index"
        return cls._of(_edge_arrays(op, edge_index, (targets, sources), check, flip, loops))

    @classmethod
    def _of(cls, tensors: Iterable[Tensor]) -> "Pattern":
        pattern = object.__new__(cls)
        pattern._tensors = list(tensors)
        return pattern

    @property
    def shape(self) -> tuple[int, int]:
        return self._tensors[0].shape[0] - 1, self._tensors[3].shape[0] - 1

    @property
    def nnz(self) -> int:
        return self._tensors[1].shape[0]

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    @property
    def tensors(self) -> list[Tensor]:
        """The `pattern` argument of the `torch.ops.gradops` operators. Its contents may change.

        The caller could now write to them, so a GPU plans every later call on this pattern anew.
        """
        unseal(self._tensors)
        return list(self._tensors)

    def indices(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each entry, as int64, in the order in which they were given."""
        return _as_listed(*self._tensors[4:]), _as_listed(*self._tensors[1:3])

    def t(self) -> "Pattern":
        """The transpose, whose entries are in the same order. It shares this pattern's memory."""
        return self._with(self._tensors[3:] + self._tensors[:3])

    @checked
    def to(
        self,
        device: torch.device | str | int | torch.dtype | Tensor | None = None,
        non_blocking: bool | torch.dtype = False,
        *,
        dtype: torch.dtype | None = None,
        copy: bool = False,
    ) -> "Pattern":
        """The same pattern on `device`, or on a tensor's. A dtype, in any place, is ignored."""
        if not (dtype is None or isinstance(dtype, torch.dtype)):
            raise TypeError("dtype")  # `checked` writes the full message
        if device is None or isinstance(device, torch.dtype):
            device = self.device
        target = device.device if isinstance(device, Tensor) else torch.device(device)
        hurried = False if isinstance(non_blocking, torch.dtype) else non_blocking
        return self._moved(lambda t: t.to(target, non_blocking=hurried, copy=copy), hurried)

    def cpu(self) -> "Pattern":
        """The same pattern on the CPU."""
        return self.to("cpu")

    @checked
    def cuda(
        self, device: torch.device | str | int | None = None, non_blocking: bool = False
    ) -> "Pattern":
        """The same pattern on a GPU: the current one, unless `device` names another."""
        return self._moved(lambda t: t.cuda(device, non_blocking), non_blocking)

    def pin_memory(self) -> "Pattern":
        """The same pattern in pinned memory, from which `non_blocking` copies don't wait."""
        return self._moved(Tensor.pin_memory, True)

    def _moved(self, move: Callable[[Tensor], Tensor], non_blocking: bool) -> "Pattern":
        with torch.inference_mode(False):
            tensors = [move(t) for t in self._tensors]
            if tensors[0] is self._tensors[0]:
                return self
            seal(tensors)
            if not non_blocking:
                prepare_plans(tensors)
        return self._with(tensors)

    def _with(self, tensors: list[Tensor]) -> "Pattern":
        """A pattern with the same entries in the same order, held in `tensors`."""
        pattern = self._of(tensors)
        pattern._uncoalesced = self._uncoalesced
        return pattern

    def __fx_create_arg__(self, tracer: Any) -> torch.fx.Node:
        """`torch.fx` reads a constant pattern from an attribute of the traced module."""
        for path, module in tracer.root.named_modules():
            for name, value in vars(module).items():
                if value is self:
                    target = f"{path}.{name}" if path else name
                    return cast(torch.fx.Node, tracer.create_node("get_attr", target, (), {}))
        names = (f"_pattern{i}" for i in itertools.count())
        setattr(tracer.root, next(n for n in names if not hasattr(tracer.root, n)), self)
        return self.__fx_create_arg__(tracer)

    def __repr__(self) -> str:
        return f"Pattern(shape={self.shape}, nnz={self.nnz}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        # Copies, because the state may go to a shallow copy or to another process.
        tensors = [t.clone() if t.is_cuda else t for t in self._tensors]
        state = {"format": FORMAT, **dict(zip(ARRAYS, tensors, strict=True))}
        return {**state, "uncoalesced": True} if self._uncoalesced else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format") != FORMAT:
            raise ValueError(
                f"this Pattern was saved in format {state.get('format')!r}, but this version of "
                f"torch_gradops reads format {FORMAT}; upgrade it"
            )
        self._uncoalesced = bool(state.get("uncoalesced"))
        tensors = arrays_of(state)
        with torch.inference_mode(False):
            if contents_come_later():
                self._unchecked = [_ordinary(t) for t in tensors]
            else:
                self._tensors = [_ordinary(t) for t in tensors]
                check_contents(*self._tensors)
                seal(self._tensors)


torch.serialization.add_safe_globals([Pattern])
# So that an exported function can take a pattern as an argument.
_pytree.register_pytree_node(
    Pattern,
    lambda pattern: (pattern.tensors, None),
    lambda tensors, _: Pattern._of(tensors),
    serialized_type_name="torch_gradops.Pattern",
    flatten_with_keys_fn=lambda pattern: (
        [(_pytree.SequenceKey(i), tensor) for i, tensor in enumerate(pattern.tensors)],
        None,
    ),
)
