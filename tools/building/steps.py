"""What is compiled, and by which command.

ninja compiles a file again when its command changes. Only the commands of `csrc/ops` mention
PyTorch, so the engines outlast an upgrade of it.
"""

import os
import platform
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from setuptools import Extension
from torch.utils import cpp_extension

from building import machine

IS_X86 = platform.machine() == "x86_64"
SANITIZERS = ["-fsanitize=address,undefined"] if os.environ.get("GRADOPS_SANITIZE") == "1" else []
# A switch over an enum has no `default:`, so a forgotten case stops the build.
EVERY_CASE = "-Werror=switch"
CXX_FLAGS = ["-O3", "-g0", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math"]
CXX_FLAGS += ["-fno-strict-aliasing", "-Wno-psabi", EVERY_CASE]
# GCC 12 says these of its own intrinsics, at length.
CXX_FLAGS += ["-Wno-uninitialized", "-Wno-maybe-uninitialized"]
# GCC keeps a struct in registers only up to this size. The default is too small for the CPU's Box.
CXX_FLAGS += ["--param=sra-max-scalarization-size-Ospeed=256"]
if "clang" in os.environ.get("CXX", ""):
    # It would warn of GCC's flags once for each file.
    CXX_FLAGS += ["-Wno-unknown-warning-option", "-Wno-unused-command-line-argument"]
if SANITIZERS:
    CXX_FLAGS += [*SANITIZERS, "-fno-sanitize-recover=all", "-O1", "-g1"]

# Each `simd_*.cpp` is built once for each of these; the library chooses at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if IS_X86:
    # Hardly any x86 runs this one, and so it takes half as long to build.
    INSTRUCTION_SETS["baseline"] = ["-O1"]
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
    INSTRUCTION_SETS["avx512"] += ["-mfma", "-mf16c", "-mbmi2"]

# With these, arithmetic on a 16-bit number does not compile unless it is converted by name.
NVCC_FLAGS = ["-D__CUDA_NO_HALF_OPERATORS__", "-D__CUDA_NO_HALF_CONVERSIONS__"]
NVCC_FLAGS += ["-D__CUDA_NO_BFLOAT16_CONVERSIONS__", "-D__CUDA_NO_HALF2_OPERATORS__"]
NVCC_FLAGS += ["--expt-relaxed-constexpr", "--compiler-options", "'-fPIC'"]

# PyTorch's headers take far longer to compile than an operator does, so the files of `csrc/ops` are
# compiled in batches, within which their private names must differ. A folder that is not named here
# joins the last batch. The first batch has every file that includes all of ATen, and takes about as
# long as the other two, so that two cores finish together.
BATCHES = (
    ("framework", "head", "layer", "loss", "message", "patch"),
    ("attention", "block", "dense", "index"),
    ("segment", "sparse"),
)


class Step(NamedTuple):
    name: str
    source: Path
    command: list[str]
    # The linker keeps the first copy of an inline function, and every CPU must be able to run that.
    link_order: int = 0


def _cxx(source: Path, common: list[str], *own: str, standard: int = 17) -> list[str]:
    flags = [*CXX_FLAGS, *own, f"-std=c++{standard}"]
    return [*machine.cxx(), "-MMD", *common, "-c", str(source), *flags]


def _batch_of(folder: str) -> tuple[str, ...]:
    return next((batch for batch in BATCHES if folder in batch), BATCHES[-1])


def _write_batch(source: Path, files: list[Path]) -> Path:
    text = "".join(f'#include "{file}"\n' for file in files)
    # A file that is left as it was is not compiled again.
    if not source.exists() or source.read_text() != text:
        source.write_text(text)
    return source


def _operators(csrc: Path, generated: Path, ext: Extension, common: list[str]) -> Iterator[Step]:
    # The headers of another PyTorch need not be newer, so its version is part of the command.
    flags = [f"-DGRADOPS_TORCH={torch.__version__}-{torch.version.git_version}"]
    flags += ["-DGRADOPS_X86_KERNELS"] * IS_X86 + ["-DGRADOPS_WITH_CUDA"] * bool(ext.architectures)
    # With this, most of PyTorch's headers declare only the operators that they use.
    flags.append("-DAT_PER_OPERATOR_HEADERS")
    flags += [f"-isystem{folder}" for folder in ext.include_dirs]
    standard = 20 if machine.torch_release() >= (2, 12) else 17
    files = [file.relative_to(csrc) for file in sorted(csrc.glob("ops/**/*.cpp"))]
    for number, batch in enumerate(BATCHES, 1):
        own = [file for file in files if _batch_of(file.parts[1]) == batch]
        source = _write_batch(generated / f"batch_{number}.cpp", own)
        yield Step(f"ops/{source.stem}", source, _cxx(source, common, *flags, standard=standard))


def _cuda_sources(csrc: Path, generated: Path) -> Iterator[tuple[str, Path]]:
    """A file for one dtype is large, and is compiled alone. A folder's others share a batch."""
    for folder in sorted({file.parent for file in csrc.glob("cuda/**/*.cu")}):
        alone = sorted(folder.glob("*float*.cu"))
        yield from ((str(file.relative_to(csrc)), file) for file in alone)
        others = [file.relative_to(csrc) for file in sorted({*folder.glob("*.cu")} - {*alone})]
        yield f"cuda/{folder.name}/batch", _write_batch(generated / f"{folder.name}.cu", others)


def _cuda_engines(csrc: Path, generated: Path, ext: Extension, common: list[str]) -> Iterator[Step]:
    nvcc = shlex.split(os.environ.get("PYTORCH_NVCC", "")) or [str(machine.find_nvcc())]
    # The headers of another toolkit need not be newer either.
    toolkit = [f"-DGRADOPS_NVCC={machine.nvcc_release()}"]
    torch_folders = cpp_extension.include_paths()
    toolkit += [f"-I{folder}" for folder in ext.include_dirs if folder not in torch_folders]
    flags = ["-Xfatbin=-compress-all", f"-Xcompiler={EVERY_CASE}"]
    flags += [f"-gencode=arch=compute_{a.partition('_')[2]},code={a}" for a in ext.architectures]
    if host_compiler := os.environ.get("CC"):
        flags += ["-ccbin", host_compiler]
    for name, source in _cuda_sources(csrc, generated):
        # For the host's code. Attention's chooses among a hundred kernels, and builds slowly.
        level = "-O1" if source.match("attention_*float*") else "-O3"
        command = [*nvcc, "-MD", f"-I{csrc}", *toolkit, "-c", str(source), *NVCC_FLAGS, level]
        yield Step(name, source, [*command, *flags, "-std=c++17"])
    for source in sorted(csrc.glob("cuda/**/*.cpp")):
        yield Step(str(source.relative_to(csrc)), source, _cxx(source, common, *toolkit))


def _cpu_engines(csrc: Path, common: list[str]) -> Iterator[Step]:
    vectorised = sorted(csrc.glob("cpu/**/simd_*.cpp"))
    for source in vectorised:
        for order, (isa, flags) in enumerate(INSTRUCTION_SETS.items()):
            command = _cxx(source, common, *flags, f"-DGRADOPS_ISA={isa}")
            yield Step(f"{source.relative_to(csrc)}.{isa}", source, command, order)
    for source in sorted({*csrc.glob("cpu/**/*.cpp")} - {*vectorised}):
        yield Step(str(source.relative_to(csrc)), source, _cxx(source, common))


def list_steps(csrc: Path, generated: Path, ext: Extension, flags: list[str]) -> list[Step]:
    """ninja starts them in this order, so a build ends with the CPU's small files.

    The batches' sources are written to `generated`. `flags` are the ones that setuptools gives
    every extension, with `CFLAGS` among them.
    """
    common = [*flags, f"-I{csrc}"]
    return [
        *_operators(csrc, generated, ext, common),
        *(_cuda_engines(csrc, generated, ext, common) if ext.architectures else ()),
        *_cpu_engines(csrc, common),
    ]
