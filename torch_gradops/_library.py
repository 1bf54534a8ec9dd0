"""Loads the compiled operators, if they were built for this PyTorch."""

import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torch_gradops._arguments import guard_floats

REBUILD = (
    "rebuild it from its source folder or URL: "
    "pip install --force-reinstall --no-deps --no-cache-dir <source>"
)


def _release(version: str, cuda: str | None) -> tuple[str, str | None]:
    return version.partition("+")[0], cuda and cuda.partition(".")[0]


def _describe(version: str, cuda: str | None) -> str:
    return f"PyTorch {version}" + (f" with CUDA {cuda}" if cuda else "")


def _load() -> dict[str, Any]:
    spec = importlib.util.find_spec("torch_gradops._C")
    library = Path(spec.origin) if spec and spec.origin else None
    if library is None or not library.with_name("_build.json").exists():
        raise ImportError(
            f"torch_gradops is not built in {Path(__file__).parents[1]}. If you installed it with "
            "pip, leave that folder, which hides the installed copy. Otherwise run `make build`"
        )
    record: dict[str, Any] = json.loads(library.with_name("_build.json").read_text())
    built = record["torch"], record["cuda"]
    running = torch.__version__, torch.version.cuda if record["cuda"] else None
    if _release(*built) != _release(*running):
        raise ImportError(
            f"torch_gradops was built for {_describe(*built)}, but this is {_describe(*running)}. "
            f"Install that PyTorch, or a wheel of torch_gradops for this one, or {REBUILD}"
        )
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise ImportError(
            f"torch_gradops was built for another build of {_describe(*built)}, and its library "
            f"does not load ({error.__cause__ or error}). Please {REBUILD}"
        ) from None
    return record


build = _load()
ops = torch.ops.gradops
for _qualified in torch._C._dispatch_get_all_op_names():
    if _qualified.startswith("gradops::") and not _qualified.startswith("gradops::_"):
        guard_floats(getattr(ops, _qualified.removeprefix("gradops::")))


@functools.cache
def stands_in_on(device: torch.device) -> bool:
    """Whether `patch` and `convert` may replace stock code on `device`."""
    if device.type == "cuda" and not torch.cuda.is_available():
        return bool(build["cuda"])  # a fake tensor, in a program that is traced for a GPU
    # The question must not become part of a trace.
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return bool(ops._stands_in_on(device))


def omitted_defaults(op: Any, given: int) -> list[Any]:
    """The dispatcher leaves trailing defaults out when it calls a rule written in Python."""
    return [a.default_value for a in op._schema.arguments[given:] if not a.kwarg_only]
