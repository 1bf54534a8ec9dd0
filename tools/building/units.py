"""What is compiled, with which flags, and about how long each part takes."""

import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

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
if SANITIZERS:
    CXX_FLAGS += [*SANITIZERS, "-fno-sanitize-recover=all", "-O1", "-g1"]

# The SIMD sources are built once for each of these; the library chooses at run time.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if IS_X86:
    # Hardly any x86 runs this one, and so it takes half as long to build.
    INSTRUCTION_SETS["baseline"] = ["-O1"]
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
    INSTRUCTION_SETS["avx512"] += ["-mfma", "-mf16c", "-mbmi2"]

# PyTorch's headers take far longer to compile than an operator does, so the files of these folders
# of `csrc/ops` are compiled as one. Their private names must differ.
BATCHES = (
    ("attention", "index"),
    ("block", "dense", "layer", "message"),
    ("head", "loss", "patch"),
    ("segment", "sparse", "framework"),
)

# Seconds on one core. They order the work, longest first, and give the estimate.
BATCH_SECONDS = 24
SIMD_SECONDS = {
    "cpu/common/simd_kernels.cpp": 52,
    "cpu/pattern/simd_patterns.cpp": 16,
    "cpu/pattern/simd_messages.cpp": 12,
    "cpu/block/simd_blocks.cpp": 6,
}
KERNEL_SECONDS = {
    "attention_*float*": 36,
    "slices_*": 35,
    "solo.cu": 30,
    "messages.cu": 30,
    "segments_*": 13,
    "*": 5,
}
OTHER_SECONDS = 2


class Unit(NamedTuple):
    name: str
    source: Path
    flags: list[str]
    seconds: float
    # The linker keeps the first copy of an inline function, and every CPU must be able to run that.
    link_order: int = 0


def nvcc_flags(architectures: list[str]) -> list[str]:
    targets = [f"-gencode=arch=compute_{a.partition('_')[2]},code={a}" for a in architectures]
    return ["-Xfatbin=-compress-all", f"-Xcompiler={EVERY_CASE}", *targets]


def _batches(csrc: Path, generated: Path) -> Iterator[Unit]:
    generated.mkdir(parents=True, exist_ok=True)
    for folders in BATCHES:
        files = [file for folder in folders for file in sorted(csrc.glob(f"ops/{folder}/*.cpp"))]
        text = "".join(f'#include "{file.relative_to(csrc)}"\n' for file in files)
        source = generated / f"{'_'.join(folders)}.cpp"
        if not source.exists() or source.read_text() != text:
            source.write_text(text)
        yield Unit(f"ops/{source.stem}", source, CXX_FLAGS, BATCH_SECONDS)


def _engines(csrc: Path, architectures: list[str]) -> Iterator[Unit]:
    folders = ["cpu", "cuda"] if architectures else ["cpu"]
    generations = len({code.partition("_")[2] for code in architectures})
    for source in (file for folder in folders for file in sorted(csrc.glob(f"{folder}/*/*.c*"))):
        name = source.relative_to(csrc).as_posix()
        if name in SIMD_SECONDS:
            for order, (isa, flags) in enumerate(INSTRUCTION_SETS.items()):
                flags = [*CXX_FLAGS, *flags, f"-DGRADOPS_ISA={isa}"]
                yield Unit(f"{name}.{isa}", source, flags, SIMD_SECONDS[name], order)
        elif source.suffix == ".cpp":
            yield Unit(name, source, CXX_FLAGS, OTHER_SECONDS)
        elif source.suffix == ".cu":
            seconds = next(s for pattern, s in KERNEL_SECONDS.items() if source.match(pattern))
            # For the host's code. Attention's chooses among a hundred kernels, and builds slowly.
            level = "-O1" if source.match("attention_*float*") else "-O3"
            flags = [level, *nvcc_flags(architectures)]
            yield Unit(name, source, flags, seconds * generations)


def list_units(csrc: Path, generated: Path, architectures: list[str]) -> list[Unit]:
    """Longest first. The batches' sources are written to `generated`."""
    units = [*_batches(csrc, generated), *_engines(csrc, architectures)]
    return sorted(units, key=lambda unit: -unit.seconds)
