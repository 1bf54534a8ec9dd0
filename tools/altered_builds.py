"""Run the tests on an altered build, made in a copy of the tree under `build/`.

`sanitize` builds the CPU code with ASan and UBSan, and expects the tests to pass. `mutate` plants
one fault at a time in the engines, and expects an assertion to fail. Other arguments go to
pytest.
"""

import argparse
import filecmp
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
COPIED = ("csrc", "torch_gradops", "tests", "tools", "examples", "benchmarks", "docs")
BUILT = ("__pycache__", "_build.json", "_C.abi3.so")


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    tests: str


FAULTS = {
    "cpu": [
        Fault(
            "a wrong sign",
            "core/slice/formulas.h",
            "return out * (grad - sum);",
            "return out * (grad + sum);",
            "dense/test_softmax.py",
        ),
        Fault(
            "a dropped tail element",
            "cpu/slice/slabs.h",
            "return M::first_lanes(count) ? x : otherwise;",
            "return M::first_lanes(count - 1) ? x : otherwise;",
            "dense/test_dense_shapes.py",
        ),
        Fault(
            "a lost tile carry",
            "cpu/slice/slices.cpp",
            "panel * panel_bytes, parts,",
            "panel * panel_bytes, parts - 1,",
            "segment/test_segment_tiles.py",
        ),
        Fault(
            "a wrong sign",
            "cpu/pattern/attention_kernels.h",
            "weights_[i] * (grads_[i] - mean)",
            "weights_[i] * (grads_[i] + mean)",
            "attention/test_attention.py",
        ),
        Fault(
            "a dropped tail element",
            "cpu/pattern/features.h",
            "add(0, static_cast<int>(x.width));",
            "add(0, static_cast<int>(larger(x.width - 1, 0)));",
            "attention/test_pattern_products.py",
        ),
        Fault(
            "a lost piece",
            "cpu/pattern/walk.cpp",
            "heavy.pieces, batch, task % heads_);",
            "heavy.pieces - 1, batch, task % heads_);",
            "attention/test_attention.py",
        ),
    ],
    "cuda": [
        Fault(
            "a wrong sign",
            "cuda/mv/mv_strip.cuh",
            "real * parts[1] - imaginary * parts[0]",
            "real * parts[1] + imaginary * parts[0]",
            "dense/test_mv.py",
        ),
        Fault(
            "a dropped tail element",
            "cuda/slice/rows.cuh",
            "if (has_loose(end)) visit(",
            "if (has_loose(end) && end + team_.rank != 1) visit(",
            "dense/test_dense_shapes.py",
        ),
        Fault(
            "a lost tile carry",
            "cuda/segment/entering_group.cuh",
            "i / W * team.size <= last_piece",
            "i / W * team.size < last_piece",
            "segment/test_segment_cuda.py",
        ),
        Fault(
            "a lost piece",
            "cuda/pattern/task_merge.cuh",
            "child = node; child < end;",
            "child = node + step; child < end;",
            "attention/test_attention.py",
        ),
    ],
}


def copy_tree(name: str) -> Path:
    """Files that are already there keep their times, so that a build need not start over."""
    tree = ROOT / "build" / name
    files = [ROOT / file for file in ("setup.py", "pyproject.toml", "README.md")]
    files += [path for folder in COPIED for path in (ROOT / folder).rglob("*") if path.is_file()]
    # A source that has since been renamed would be built twice.
    for copy in [path for folder in COPIED for path in (tree / folder).rglob("*.*")]:
        if not set(copy.parts) & set(BUILT) and not (ROOT / copy.relative_to(tree)).exists():
            copy.unlink()
    for file in files:
        copy = tree / file.relative_to(ROOT)
        if set(file.parts) & set(BUILT) or (copy.exists() and filecmp.cmp(file, copy, False)):
            continue
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    return tree


def python(tree: Path, *arguments: str, **environment: str) -> int:
    environment = {**os.environ, "PYTHONPATH": str(tree), **environment}
    return subprocess.call([sys.executable, *arguments], cwd=tree, env=environment)


def build(tree: Path, **environment: str) -> None:
    if python(tree, "setup.py", "--quiet", "build_ext", "--inplace", **environment):
        sys.exit(f"the build in {tree} failed")


def sanitize(options: list[str]) -> int:
    tree = copy_tree("sanitize")
    build(tree, GRADOPS_CUDA="0", GRADOPS_SANITIZE="1")
    # Python is not built with ASan, which must come first and must see C++ exceptions.
    libraries = (
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    # A report ends the process, so pytest must not hold stderr back.
    arguments = ["-m", "pytest", "--capture=sys", "-k", "not cuda", *options]
    settings = "detect_leaks=0:allocator_may_return_null=1"
    return python(tree, *arguments, LD_PRELOAD=" ".join(libraries), ASAN_OPTIONS=settings)


def outcome(tree: Path, *arguments: str) -> str:
    """Of pytest: "passed", "failed" if only assertions did, or else "inconclusive".

    Its exit status is not enough: that is 1 for any exception, and 0 if every test is skipped.
    """
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        status = python(
            tree, "-m", "pytest", "-qx", "--tb=line", f"--junitxml={report}", *arguments
        )
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    if status == 0 and any(case.find("skipped") is None for case in cases):
        return "passed"
    problems = [part for case in cases for part in case if part.tag in ("failure", "error")]
    asserted = [
        part.tag == "failure" and part.get("message", "").startswith(("assert ", "AssertionError"))
        for part in problems
    ]
    return "failed" if status == 1 and asserted and all(asserted) else "inconclusive"


def mutate(device: str, options: list[str]) -> int:
    def run(tests: list[str], fault: Fault | None = None) -> str:
        tree = copy_tree(f"mutate_{device}")
        if fault:
            file = tree / "csrc" / fault.file
            source = file.read_text()
            if source.count(fault.right) != 1:
                sys.exit(f"{fault.file} must have `{fault.right}` once")
            file.write_text(source.replace(fault.right, fault.wrong))
        build(tree, GRADOPS_CUDA=str(int(device == "cuda")))
        return outcome(tree, "-k", device, *(f"tests/{name}" for name in tests), *options)

    if run(sorted({fault.tests for fault in FAULTS[device]})) != "passed":
        sys.exit("the tests must run and pass without a fault")
    verdicts = {"failed": "caught", "passed": "NOT CAUGHT", "inconclusive": "INCONCLUSIVE"}
    missed = 0
    for fault in FAULTS[device]:
        result = run([fault.tests], fault)
        print(f"{fault.name} in {fault.file}: {verdicts[result]}", flush=True)
        missed += result != "failed"
    return int(missed > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("sanitize", "mutate"))
    parser.add_argument("--device", choices=list(FAULTS), default="cpu", help="for `mutate`")
    args, options = parser.parse_known_args()
    return sanitize(options) if args.task == "sanitize" else mutate(args.device, options)


if __name__ == "__main__":
    sys.exit(main())
