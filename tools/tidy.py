"""Run clang-tidy on the given C++ files, or on all of them, with PyTorch's headers."""

import argparse
import importlib.util
import platform
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each process holds a parse of PyTorch's headers.
JOBS = 2
# The clang-tidy wheel has no <omp.h>, and GCC's does not parse under clang.
OPENMP_HEADER = """extern "C" {
int omp_get_max_threads();
int omp_get_num_threads();
int omp_get_thread_num();
int omp_in_parallel();
void omp_set_num_threads(int);
}
"""


def compiler_flags(stub_directory: str) -> list[str]:
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        sys.exit("PyTorch is not installed; run `make lint`")
    include = Path(spec.origin).parent / "include"
    flags = ["-std=c++17", "-fopenmp", f"-I{ROOT / 'csrc'}", "-idirafter", stub_directory]
    for directory in (include, include / "torch/csrc/api/include"):
        flags += ["-isystem", str(directory)]
    if platform.machine() == "x86_64":
        # Check the vectorised build of the CPU kernels, which is the one that most users run.
        flags += ["-mavx2", "-mfma", "-mf16c", "-DCPU_CAPABILITY=AVX2", "-DCPU_CAPABILITY_AVX2"]
    return flags


def check(source: Path, flags: list[str]) -> bool:
    program = Path(sys.executable).with_name("clang-tidy")
    run = subprocess.run(
        [program, "--quiet", source, "--", *flags], capture_output=True, check=False, text=True
    )
    outcome = f"failed\n{run.stdout}{run.stderr}" if run.returncode else "ok"
    print(f"clang-tidy {source}: {outcome}", flush=True)
    return run.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path)
    sources = parser.parse_args().sources or sorted((ROOT / "csrc").rglob("*.cpp"))
    with tempfile.TemporaryDirectory() as stubs, ThreadPoolExecutor(JOBS) as pool:
        Path(stubs, "omp.h").write_text(OPENMP_HEADER)
        passed = list(pool.map(partial(check, flags=compiler_flags(stubs)), sources))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
