"""Reads and checks the `.npz` file of a graph whose nodes have features and labels.

| arrays | hold |
|---|---|
| `indptr`, `indices` | the adjacency as CSR, in which row `i` lists the sources of node `i` |
| `x_indptr`, `x_indices`, `x_data`, `x_shape` | the features as CSR |
| `y` | a label for each node, or a one-hot row |
| `train_mask`, `val_mask`, `test_mask` | a flag for each node, or the ids of nodes |

The adjacency may instead be the arrays that `scipy.sparse.save_npz` writes, in any of its formats.
"""

import importlib
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_gradops import Pattern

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


def _integers(name: str, array: Array) -> Array:
    array = _vector(name, array)
    if array.dtype.kind not in "biuf" or not (np.isfinite(array) & (array == array // 1)).all():
        raise ValueError(f"{name} must hold whole numbers, but has other {array.dtype} values")
    return array.astype(np.int64)


def _csr(file: Mapping[str, Array], prefix: str, shape: tuple[int, int]) -> dict[str, Array]:
    arrays = {key: _integers(key, file[key]) for key in (f"{prefix}indptr", f"{prefix}indices")}
    offsets, columns = arrays.values()
    try:
        Pattern.from_csr(offsets, columns, shape)
    except ValueError as error:
        raise ValueError(
            f"{' and '.join(arrays)} must be a {shape[0]} x {shape[1]} CSR matrix that counts "
            f"from 0 ({error})"
        ) from None
    return arrays


def _mask(name: str, array: Array, nodes: int) -> Array:
    values = _integers(name, array)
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
    labels = y[is_used]
    if y.dtype.kind not in "SU":
        if len(unlabelled := np.flatnonzero(is_used & ~(y >= 0))):
            raise ValueError(f"node {unlabelled[0]} is in a split, but its y is {y[unlabelled[0]]}")
        labels = _integers("y", labels)
    classes = np.zeros(nodes, np.int64)
    classes[is_used] = np.unique(labels, return_inverse=True)[1]
    return classes


def _read(path: Path) -> dict[str, Array]:
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
        arrays = {key: file[key] for key in KEYS if key in file}
        if "format" in file:
            matrix = importlib.import_module("scipy.sparse").load_npz(path)
            if matrix.format in ("csr", "csc", "bsr"):
                matrix.check_format(full_check=True)
            # The zeros that fill up a block are no edges.
            matrix = (matrix != 0 if matrix.format == "bsr" else matrix).tocsr()
            arrays |= {"indptr": matrix.indptr, "indices": matrix.indices}
    if missing := [key for key in KEYS if key not in arrays]:
        raise ValueError(f"it lacks the arrays {', '.join(missing)}")
    return arrays


def _checked(file: Mapping[str, Array]) -> dict[str, Array]:
    shape = _integers("x_shape", file["x_shape"])
    if len(shape) != 2 or shape.min() < 1:
        raise ValueError(f"x_shape must count the nodes and the features, but is {shape.tolist()}")
    nodes, features = shape.tolist()
    arrays = _csr(file, "", (nodes, nodes)) | _csr(file, "x_", (nodes, features))
    data, entries = _vector("x_data", file["x_data"]), len(arrays["x_indices"])
    if data.dtype.kind not in "biuf" or len(data) != entries or not np.isfinite(data).all():
        raise ValueError(f"x_data must hold a finite number for each of {entries} x_indices")
    masks = {name: _mask(name, file[name], nodes) for name in MASKS}
    y = _classes(file["y"], np.logical_or.reduce([*masks.values()]))
    return arrays | masks | {"x_shape": shape, "x_data": data.astype(np.float32), "y": y}


def load_arrays(path: Path) -> Arrays:
    """Indices and classes are int64, and masks bool. A bad file raises a `ValueError`."""
    try:
        return {key: torch.from_numpy(array) for key, array in _checked(_read(path)).items()}
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot use {path}: it is no whole .npz file ({error})") from None
    except (OSError, ImportError, KeyError, ValueError) as error:
        raise ValueError(f"cannot use {path}: {error}") from None
