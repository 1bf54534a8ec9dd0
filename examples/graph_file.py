"""Reads and checks the `.npz` file of a graph whose nodes have features and labels.

| arrays | hold |
|---|---|
| `indptr`, `indices` | the adjacency as CSR, in which row `i` lists the sources of node `i` |
| `x_indptr`, `x_indices`, `x_data`, `x_shape` | the features as CSR |
| `y` | a label for each node, or a one-hot row |
| `train_mask`, `val_mask`, `test_mask` | a flag for each node, or the ids of nodes |

The adjacency may instead be the arrays that `scipy.sparse.save_npz` writes, in any of its formats.
A repeated edge counts once, and repeated features are summed.
"""

import importlib
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_gradops import Pattern

if TYPE_CHECKING:
    from scipy.sparse import sparray

Array = NDArray[Any]
Arrays = dict[str, Tensor]
SPLITS = ("train", "val", "test")
MASKS = tuple(f"{split}_mask" for split in SPLITS)
KEYS = ("indptr", "indices", "x_indptr", "x_indices", "x_data", "x_shape", "y", *MASKS)


def _vector(name: str, array: Array) -> Array:
    """A single column or row stands for a vector."""
    if array.squeeze().ndim > 1:
        raise ValueError(f"{name} must be a vector, but has shape {list(array.shape)}")
    return array.ravel()


def whole_numbers(name: str, array: Array, may_be_flags: bool = False) -> Array:
    array = _vector(name, array)
    kinds = "biuf" if may_be_flags else "iuf"
    if array.dtype.kind not in kinds or not (np.isfinite(array) & (array == array // 1)).all():
        raise ValueError(f"{name} must hold whole numbers, but has other {array.dtype} values")
    return array.astype(np.int64)


def _csr(
    file: Mapping[str, Array], prefix: str, shape: tuple[int, int]
) -> tuple[dict[str, Array], Array]:
    """The arrays of the distinct entries in order, and where each stored entry went."""
    arrays = {key: whole_numbers(key, file[key]) for key in (f"{prefix}indptr", f"{prefix}indices")}
    offsets, columns = arrays.values()
    try:
        if len(offsets) != shape[0] + 1:
            raise ValueError(f"x_shape gives {shape[0]} nodes, but it has {len(offsets) - 1} rows")
        Pattern.from_csr(offsets, columns, shape)
    except ValueError as error:
        raise ValueError(
            f"{' and '.join(arrays)} must be a {shape[0]} x {shape[1]} CSR matrix that counts "
            f"from 0 ({error})"
        ) from None
    rows = np.repeat(np.arange(shape[0]), np.diff(offsets))
    cells, places = np.unique(rows * shape[1] + columns, return_inverse=True)
    offsets = np.searchsorted(cells, np.arange(shape[0] + 1) * shape[1])
    return dict(zip(arrays, (offsets, cells % shape[1]), strict=True)), places


def _mask(name: str, array: Array, nodes: int) -> Array:
    values = whole_numbers(name, array, may_be_flags=True)
    if len(values) == nodes and np.isin(values, (0, 1)).all():
        mask = values.astype(bool)
    elif array.dtype == bool or len(np.unique(values)) < len(values):
        raise ValueError(
            f"{name} must hold a 0 or 1 for each of {nodes} nodes, or distinct ids, but has "
            f"{len(values)} values from {values.min(initial=0)} to {values.max(initial=0)}"
        )
    elif len(outside := values[(values < 0) | (values >= nodes)]):
        raise ValueError(f"{name} names node {outside[0]}, but ids run from 0 to {nodes - 1}")
    else:
        mask = np.isin(np.arange(nodes), values)
    if not mask.any():
        raise ValueError(f"{name} selects no node")
    return mask


def _classes(y: Array, is_used: Array) -> Array:
    """Numbers the classes from 0. The label of a node in no split is not read."""
    nodes = len(is_used)
    if y.ndim == 2 and min(y.shape) > 1:
        if not np.isin(y, (0, 1)).all() or y.sum(1).max() > 1:
            raise ValueError(f"y has shape {list(y.shape)}, but its rows are not one-hot")
        y = np.where(y.any(1), y.argmax(1), -1)
    y = _vector("y", y)
    if len(y) != nodes:
        raise ValueError(f"y has {len(y)} labels, but x_shape gives {nodes} nodes")
    is_text = y.dtype.kind in "SU"
    has_label = np.char.str_len(np.char.strip(y)) > 0 if is_text else y >= 0
    if len(lost := np.flatnonzero(is_used & ~has_label)):
        raise ValueError(f"node {lost[0]} is in a split, but its y is {y[lost[0]].item()!r}")
    labels = y[is_used] if is_text else whole_numbers("y", y[is_used], may_be_flags=True)
    classes = np.zeros(nodes, np.int64)
    classes[is_used] = np.unique(labels, return_inverse=True)[1]
    return classes


def _array(file: Mapping[str, Array], key: str) -> Array:
    try:
        return file[key]
    except ValueError as error:
        raise ValueError(f"save {key} as an array of numbers or of str ({error})") from None


def check_offsets(matrix: "sparray", file: Mapping[str, Array]) -> None:
    """Raises a `ValueError` unless SciPy's `matrix` is well formed and has all of its `file`."""
    if matrix.format in ("csr", "csc", "bsr"):
        matrix.check_format(full_check=True)
        # SciPy drops the indices past the last offset without a word.
        if len(matrix.indices) != (stored := file["indices"].size):
            raise ValueError(f"indptr ends before the last of {stored} indices")


def _read(path: Path) -> dict[str, Array]:
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
        arrays = {key: _array(file, key) for key in KEYS if key in file}
        if "format" in file:
            matrix = importlib.import_module("scipy.sparse").load_npz(path)
            check_offsets(matrix, file)
            # A stored zero is no edge, because some formats are filled up with them.
            matrix = (matrix != 0).tocsr()
            arrays |= {"indptr": matrix.indptr, "indices": matrix.indices}
    if missing := [key for key in KEYS if key not in arrays]:
        raise ValueError(f"it lacks the arrays {', '.join(missing)}")
    return arrays


def _checked(file: Mapping[str, Array]) -> dict[str, Array]:
    shape = whole_numbers("x_shape", file["x_shape"])
    if len(shape) != 2 or shape.min() < 1:
        raise ValueError(f"x_shape must count the nodes and the features, but is {shape.tolist()}")
    nodes, features = shape.tolist()
    edges, _ = _csr(file, "", (nodes, nodes))
    cells, places = _csr(file, "x_", (nodes, features))
    data = _vector("x_data", file["x_data"])
    if data.dtype.kind not in "biuf" or len(data) != len(places):
        raise ValueError(f"x_data must hold a number for each of {len(places)} x_indices")
    data = np.bincount(places, data.astype(np.float64))
    if not (np.abs(data) <= np.finfo(np.float32).max).all():
        raise ValueError("x_data must hold numbers that are finite in float32")
    masks = {name: _mask(name, file[name], nodes) for name in MASKS}
    for name in MASKS[1:]:
        if len(both := np.flatnonzero(masks["train_mask"] & masks[name])):
            raise ValueError(f"node {both[0]} is in both train_mask and {name}")
    y = _classes(file["y"], np.logical_or.reduce([*masks.values()]))
    return edges | cells | masks | {"x_shape": shape, "x_data": data.astype(np.float32), "y": y}


def load_arrays(path: Path) -> Arrays:
    """Indices and classes are int64, and masks bool. A bad file raises a `ValueError`."""
    try:
        return {key: torch.from_numpy(array) for key, array in _checked(_read(path)).items()}
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"cannot use {path}: it is not an .npz file, or is cut short ({error})"
        ) from None
    except (OSError, ImportError, KeyError, ValueError) as error:
        raise ValueError(f"cannot use {path}: {error}") from None
