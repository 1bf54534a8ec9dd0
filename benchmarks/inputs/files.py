"""Graphs that a user keeps in a folder, as SciPy reads them."""

import collections
import importlib
import io
import zipfile
import zlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.lib.npyio import NpzFile

from benchmarks.inputs.patterns import Sparsity

if TYPE_CHECKING:
    from scipy.sparse import sparray


class GraphFileError(ValueError):
    """Its message names the file and what is wrong with it."""


def _matrix_market(path: Path) -> "sparray":
    # Only the comments may hold other characters than ASCII's.
    text = path.read_text(encoding="utf-8-sig", errors="replace").lstrip()
    scipy_io = importlib.import_module("scipy.io")
    size, _, _, layout, _, symmetry = scipy_io.mminfo(io.StringIO(text))
    # SciPy fills up a dense triangle that is cut short with zeros.
    if layout == "array" and symmetry != "general":
        found = sum(line.strip()[:1] not in "%" for line in text.splitlines()) - 1
        if found < size * (size + (-1 if symmetry == "skew-symmetric" else 1)) // 2:
            raise ValueError(f"Truncated file, with only {found} values")
    return scipy_io.mmread(io.StringIO(text))


def _npz(path: Path) -> "sparray":
    sparse = importlib.import_module("scipy.sparse")
    checks = importlib.import_module("examples.graph_file")
    with path.open("rb") as stream, NpzFile(stream) as file:
        if "format" in file:
            matrix = sparse.load_npz(path)
        else:
            keys = "indices", "indptr", "shape"
            indices, indptr, shape = (checks.whole_numbers(key, file[key]) for key in keys)
            if len(shape) != 2:
                raise ValueError(f"shape must count the rows and columns, but is {shape.tolist()}")
            matrix = sparse.csr_array((np.ones(len(indices), bool), indices, indptr), tuple(shape))
        checks.check_offsets(matrix, file)
    # The zeros that fill up a block are no entries.
    return matrix != 0 if matrix.format == "bsr" else matrix


# Each suffix's reader, and what it expects.
_FORMATS = {
    ".mtx": (
        _matrix_market,
        "Matrix Market text in UTF-8, with its banner, its sizes and indices that count from 1",
    ),
    ".npz": (
        _npz,
        "a file of scipy.sparse.save_npz, or the arrays indptr, indices and shape of a CSR matrix",
    ),
}


def graph_files(directory: Path | None) -> list[Path]:
    if directory is None:
        return []
    paths = sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in _FORMATS)
    if not paths:
        raise GraphFileError(f"{directory} holds no {' or '.join(_FORMATS)} file")
    ((name, count),) = collections.Counter(path.stem for path in paths).most_common(1)
    if count > 1:
        raise GraphFileError(f"{directory} holds {count} graphs that are named {name}")
    return paths


@cache
def file_pattern(path: Path, device: torch.device) -> Sparsity:
    """The stored entries, whatever their values. A repeated pair counts once."""
    read, expected = _FORMATS[path.suffix.lower()]
    try:
        matrix = importlib.import_module("scipy.sparse").coo_array(read(path))
        if matrix.ndim != 2 or matrix.nnz == 0:
            raise ValueError(f"it has shape {matrix.shape} and {matrix.nnz} entries")
    except ImportError as error:
        raise GraphFileError(f"reading {path} needs SciPy: {error}") from None
    except (OSError, KeyError, ValueError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error).strip("'.")
        raise GraphFileError(f"cannot read {path}: {cause}. Expected {expected}") from None
    rows, cols = map(int, matrix.shape)
    keys = matrix.row.astype(np.int64) * cols + matrix.col
    return Sparsity.from_keys(torch.from_numpy(keys).to(device), rows, cols)


def file_entries(path: Path) -> int:
    return file_pattern(path, torch.device("cpu")).nnz
