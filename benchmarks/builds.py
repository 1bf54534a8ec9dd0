"""Time the builds of a commit, which docs/installing.md quotes. It needs nvcc, but no GPU."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.reporting.report import device_name

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "builds" / "times.json"
BUILDS = {
    "cpu": {"GRADOPS_CUDA": "0"},
    "sm_90": {"GRADOPS_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "9.0"},
}


def _output(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[0]


def _seconds_to_build(folder: Path, variables: dict[str, str]) -> int:
    command = [sys.executable, "-W", "ignore", "setup.py", "--quiet", "build_ext", "--inplace"]
    start = time.monotonic()
    subprocess.check_call(command, cwd=folder, env=os.environ | variables | {"CCACHE_DISABLE": "1"})
    return round(time.monotonic() - start)


def _measure(commit: str, variables: dict[str, str]) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
        first = _seconds_to_build(folder, variables)
        # These are the objects whose commands name PyTorch.
        shutil.rmtree(folder / "build" / "objects" / "ops")
        return {"first": first, "after_upgrading_torch": _seconds_to_build(folder, variables)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.builds", description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD")
    commit = _output("git", "rev-parse", "--short", parser.parse_args().commit)
    run = {
        "command": f"{parser.prog} {commit}",
        "date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "device": device_name(torch.device("cpu")),
        "torch": torch.__version__,
        "compiler": _output("c++", "--version"),
    }
    seconds = {name: _measure(commit, variables) for name, variables in BUILDS.items()}
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps({"run": run, "seconds": seconds}, indent=1) + "\n")


if __name__ == "__main__":
    main()
