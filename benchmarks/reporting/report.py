"""Results as printed lines and as a JSON file."""

import importlib.metadata
import itertools
import json
import math
import platform
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.case import Settings
from benchmarks.harness.memory import format_bytes
from benchmarks.harness.verdict import Row

PACKAGES = ("torch", "triton", "torch_geometric", "liger_kernel", "trl")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} CPU ({capability}), threads: {torch.get_num_threads()}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def current_commit() -> str | None:
    """With `-dirty` if a tracked file has changed, and None outside a git checkout."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _command() -> str:
    """Results are shared, so the folders of this machine get the names that the docs use."""
    names = {"--graphs": "GRAPHS", "--into": "new"}
    given = [names.get(before, each) for before, each in itertools.pairwise(sys.argv)]
    return shlex.join(["python", "-m", "benchmarks", *given])


def describe_run(settings: Settings, bandwidth: float | None, commit: str | None) -> dict[str, Any]:
    return {
        "command": _command(),
        "commit": commit,
        "date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "device": device_name(settings.device),
        "copy_bytes_per_second": bandwidth,
        "shrink": settings.shrink,
        "versions": {
            "python": platform.python_version(),
            "cuda": torch.version.cuda,
            **{package: _version(package) for package in PACKAGES},
        },
    }


def format_peaks(row: Row) -> str:
    """Our peak extra memory, then the fastest peer's; empty if it was not measured."""
    results = row["ours"], row["peers"].get(row["best_peer"], {})
    return " vs ".join(format_bytes(r["peak_bytes"]) for r in results if "peak_bytes" in r)


def format_row(row: Row, name_width: int = 0) -> str:
    name = row["name"].ljust(name_width)
    if row["status"] == "FAIL":
        return f"{name} FAIL {row['failure']}"
    goal = f"{row['target']['percent']:.3g}" if "percent" in row["target"] else "-"
    peer = f"{row['ratio']:.2f}x {row['best_peer']}" if row["best_peer"] else "no peer"
    notes = [f"needs {miss}" for miss in row["misses"] if not miss.endswith("of limit")]
    notes += [f"unchecked: {item}" for item in row["unchecked"]]
    notes += [f"{key} failed" for key, result in row["peers"].items() if "failure" in result]
    if "failure" in row.get("gather", {}):
        notes.append(f"the limit is a copy's, as the gather failed: {row['gather']['failure']}")
    notes += ["waits for device"] * row["ours"]["waits_for_device"]
    peaks = f"peak {text} " if (text := format_peaks(row)) else ""
    relative = f"{row['of_baseline']:.2f} of baseline " if "of_baseline" in row else ""
    return (
        f"{name} {row['ours']['median_us']:8.1f}us {row['percent']:5.1f}%/{goal:<2} {peer:>16} "
        f"{relative}{peaks}err {row['ours']['error']:.1e} {row['status']} {'; '.join(notes)}"
    ).rstrip()


def _portable(value: Any) -> Any:
    """JSON has no infinity, so an infinite error becomes the string "inf"."""
    if isinstance(value, dict):
        return {key: _portable(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


class ResultsFile:
    """`{"run": ..., "rows": [...]}`, one row to a line, complete and valid after every row."""

    def __init__(self, path: Path, run: dict[str, Any], append: bool = False) -> None:
        self._path, self._run = path, run
        self._lines: list[str] = []
        if append and path.exists():
            earlier = json.loads(path.read_text())
            self._run = earlier["run"]
            self._lines = [json.dumps(row) for row in earlier["rows"]]
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def add(self, row: Row) -> None:
        self._lines.append(json.dumps(_portable(row)))
        self._write()

    def _write(self) -> None:
        rows = ",\n".join(self._lines)
        draft = self._path.with_name(self._path.name + ".tmp")
        draft.write_text(f'{{"run": {json.dumps(self._run)},\n"rows": [\n{rows}\n]}}\n')
        draft.replace(self._path)
