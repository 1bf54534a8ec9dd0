"""Has ninja compile and link the library, and records what it was built for."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from setuptools import Extension
from setuptools.command.build_ext import build_ext
from torch.utils import cpp_extension

from building import machine, steps

CSRC = Path("csrc").absolute()
# It is the same for every Python, and for pip and make, so that they share what is compiled.
FOLDER = Path("build", "objects")
RULES = """\
rule compile
  command = $arguments -MF $out.d -o $out
  description = compiling $name
  depfile = $out.d
  deps = gcc
rule link
  command = $arguments $in $libraries -o $out
  description = linking
"""


def library(architectures: list[str]) -> Extension:
    """It has PyTorch's folders and libraries. `steps` finds the sources."""
    # At run time these are the copies that PyTorch has already loaded.
    libraries = ["gomp"] * (sys.platform == "linux") + ["cusparse"] * bool(architectures)
    make: Callable[..., Extension] = (
        cpp_extension.CUDAExtension if architectures else cpp_extension.CppExtension
    )
    # The library uses no Python API at all, so one build serves every interpreter.
    extension = make("torch_gradops._C", [], libraries=libraries, py_limited_api=True)
    extension.architectures = architectures
    return extension


def _escaped(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _ninja_file(ext: Extension, compiler_flags: list[str]) -> str:
    lines, objects = [RULES], []
    for step in steps.list_steps(CSRC, FOLDER.absolute(), ext, compiler_flags):
        objects.append((step.link_order, f"{step.name}.o"))
        source = str(step.source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
        lines.append(f"build {step.name}.o: compile {source}")
        lines += [f"  name = {step.name}", f"  arguments = {_escaped(step.command)}"]
    linker = [*machine.cxx(), "-shared", *shlex.split(os.environ.get("LDFLAGS", ""))]
    libraries = [f"-L{folder}" for folder in ext.library_dirs]
    libraries += [f"-l{name}" for name in ext.libraries]
    lines.append(f"build library.so: link {' '.join(name for _, name in sorted(objects))}")
    lines.append(f"  arguments = {_escaped([*linker, *steps.SANITIZERS])}")
    lines.append(f"  libraries = {_escaped(libraries)}")
    return "\n".join(lines) + "\n"


class BuildLibrary(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        (ext,) = self.extensions
        # Read before the library is loaded, which under another PyTorch would fail or crash.
        record = {
            "torch": torch.__version__,
            "cuda": torch.version.cuda if ext.architectures else None,
            "architectures": ext.architectures,
        }
        path = Path(self.get_ext_fullpath(ext.name))
        path.with_name("_build.json").write_text(json.dumps(record) + "\n")
        devices = ", ".join(["the CPU", *ext.architectures])
        machine.note(f"built for {devices} with PyTorch {torch.__version__}")

    def build_extension(self, ext: Extension) -> None:
        machine.check_programs()
        if ext.architectures:
            cards = ", ".join(ext.architectures)
            machine.note(f"building for the CPU, {cards}. GRADOPS_CUDA=0 would leave CUDA out")
        FOLDER.mkdir(parents=True, exist_ok=True)
        (FOLDER / "build.ninja").write_text(_ninja_file(ext, self.compiler.compiler_so[1:]))
        if subprocess.call(["ninja", "-j", str(machine.count_jobs())], cwd=FOLDER):
            machine.refuse("the build failed, for the reason given above")
        path = Path(self.get_ext_fullpath(ext.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(FOLDER / "library.so", path)
