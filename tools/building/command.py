"""Compiles and links the library with PyTorch's flags, and records what it was built for."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from setuptools import Extension
from torch.utils import cpp_extension

from building.machine import check_compiler, count_jobs, note, refuse
from building.progress import Progress, clock, failures_in, output_to
from building.units import IS_X86, SANITIZERS, Unit, list_units

CSRC = Path("csrc").absolute()
LOG = Path("build", "build.log")


def library(architectures: list[str]) -> Extension:
    # ninja compiles again when a command changes. The headers of another PyTorch need not be newer.
    macros = [("GRADOPS_TORCH", f"{torch.__version__}-{torch.version.git_version}")]
    macros += [("GRADOPS_X86_KERNELS", "1")] * IS_X86
    # At run time these are the copies that PyTorch has already loaded.
    libraries = ["gomp"] * (sys.platform == "linux")
    if architectures:
        macros.append(("GRADOPS_WITH_CUDA", "1"))
        libraries.append("cusparse")
    make: Callable[..., Extension] = (
        cpp_extension.CUDAExtension if architectures else cpp_extension.CppExtension
    )
    extension = make(
        "torch_gradops._C",
        # Only for PyTorch, which checks the compiler against nvcc if it sees such a file.
        ["csrc/cuda/common/card.cu"] if architectures else [],
        include_dirs=[str(CSRC)],
        libraries=libraries,
        define_macros=macros,
        # The library uses no Python API at all, so one build serves every interpreter.
        py_limited_api=True,
    )
    extension.architectures = architectures
    return extension


class BuildLibrary(cpp_extension.BuildExtension):
    def run(self) -> None:
        if not self.use_ninja:
            refuse("ninja was not found. Install it: pip install ninja")
        check_compiler()
        self.jobs = count_jobs()
        (ext,) = self.extensions
        devices = ", ".join(["the CPU", *ext.architectures])
        if ext.architectures:
            note(f"building for {devices}. GRADOPS_CUDA=0 would leave CUDA out")
        began = time.monotonic()
        try:
            with output_to(LOG) as self.console:
                super().run()
        except Exception as error:
            print(failures_in(LOG), file=sys.stderr)
            refuse(f"the build failed: {error}\nAll its output is in {LOG}")
        # Read before the library is loaded, which under another PyTorch would fail or crash.
        record = {
            "torch": torch.__version__,
            "cuda": torch.version.cuda if ext.architectures else None,
            "architectures": ext.architectures,
        }
        path = Path(self.get_ext_fullpath(ext.name))
        path.with_name("_build.json").write_text(json.dumps(record) + "\n")
        took = clock(time.monotonic() - began)
        note(f"built for {devices} with PyTorch {torch.__version__} in {took}")

    def build_extension(self, ext: Extension) -> None:
        objects: dict[tuple[int, str], str] = {}

        def compile_unit(unit: Unit) -> None:
            # One run of ninja takes one set of flags, so each unit has a folder of its own.
            (objects[unit.link_order, unit.name],) = self.compiler.compile(
                [os.path.relpath(unit.source)],
                output_dir=str(Path(self.build_temp, unit.name)),
                macros=ext.define_macros,
                include_dirs=ext.include_dirs,
                extra_postargs=unit.flags,
            )

        units = list_units(CSRC, Path(self.build_temp, "batches"), ext.architectures)
        Progress(units, self.jobs).run(compile_unit, self.console)
        self.compiler.link_shared_object(
            [objects[place] for place in sorted(objects)],
            self.get_ext_fullpath(ext.name),
            libraries=ext.libraries,
            library_dirs=ext.library_dirs,
            extra_postargs=SANITIZERS,
            target_lang="c++",
        )
