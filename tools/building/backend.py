"""The hooks that pip calls. They are setuptools' own, with a choice of PyTorch.

A build uses the PyTorch that is installed. Where there is none, it asks pip for the tested one.
"""

import importlib.util
import subprocess
import sys

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

TESTED_TORCH = "torch==2.11.0"


def _installed_paths() -> list[str]:
    """pip hides the installed packages from a build by setting variables, which `-E` ignores."""
    code = "import sys; print(*filter(None, sys.path), sep='\\n')"
    return subprocess.check_output([sys.executable, "-E", "-c", code], text=True).splitlines()


sys.path += _installed_paths()


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return [] if importlib.util.find_spec("torch") else [TESTED_TORCH]


get_requires_for_build_editable = get_requires_for_build_sdist = get_requires_for_build_wheel
