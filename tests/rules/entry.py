"""A row of the interface's table."""

import importlib
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import pytest
import torch
from helpers import ops

import torch_gradops as tg


class Entry(NamedTuple):
    name: str  # in `torch_gradops`, or the whole path of an operator or of a patched function
    arguments: Callable  # of a `Draw`: every argument by name, in order
    formula: Callable | None  # of the draw and the arguments, with operands strided and in float64
    form: str = "strided"
    variant: str = ""
    inert: tuple = ()  # the arguments in which the results have no derivative

    @property
    def id(self):
        return "-".join(filter(None, (self.name, self.variant, self.form)))

    @property
    def is_operator(self):
        return self.name.startswith("ops.")

    @property
    def is_class(self):
        return self.name.startswith("functions.")

    @property
    def is_patched(self):
        return self.name.startswith("torch")

    @property
    def scores_rows(self):
        """Its results have a number for each row of logits, in at least float32."""
        return self.name.startswith(("linear_", "token_", "softmax_divergence"))

    @property
    def is_view(self):
        return self.name in ("values", "sparse_coo_tensor", "sparse_csr_tensor")

    @property
    def function(self):
        first, *path = self.name.split(".")
        if path in (["cuda"], ["pin_memory"]) and not torch.cuda.is_available():
            pytest.skip("no CUDA device is present")
        if self.is_patched:
            try:
                return reduce(getattr, path, importlib.import_module(first))
            except Exception as error:
                pytest.skip(f"{first} does not import: {error}")
        found = reduce(getattr, path, ops if self.is_operator else getattr(tg, first))
        return found.apply if self.is_class else found

    def __call__(self, arguments):
        """The results, as a list."""
        function = self.function
        results = function(*arguments.values()) if self.is_class else function(**arguments)
        if self.name in ("ops.sparse_attention", "ops.gat_attention"):
            return [results[0]]
        return list(results) if isinstance(results, tuple) else [results]


def sliced(name, **options):
    return lambda d: {name: d.matrix(), "dim": d.dim, **options}
