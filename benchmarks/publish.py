"""Adopt the suites in a folder as the project's results, and redo the docs' tables and images."""

import argparse
import shutil
from pathlib import Path

from benchmarks.reporting import chart, plot, tables
from benchmarks.suites.recorded import SUITES

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"


def _check(files: tables.Files) -> None:
    for suite, file in files.items():
        if file["run"]["shrink"] != 1:
            raise SystemExit(f"{suite} is of a shrunken run")
        for row in file["rows"]:
            if row["status"] in ("FAIL", "WRONG"):
                raise SystemExit(f"{suite} has no right result for {row['name']}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=RESULTS)
    folder = parser.parse_args().folder
    fresh = tables.load(path for path in folder.glob("*.json") if path.stem in SUITES)
    if not fresh:
        parser.error(f"{folder} has no suite's results; write them with --record")
    _check(fresh)
    for suite, file in tables.load(RESULTS.glob("*.json")).items():
        measured = {row["name"] for row in fresh.get(suite, file)["rows"]}
        if lost := [row["name"] for row in file["rows"] if row["name"] not in measured]:
            print(f"{suite} loses {len(lost)} cases, such as {lost[0]}")
    if not folder.samefile(RESULTS):
        for suite in fresh:
            shutil.copyfile(folder / f"{suite}.json", RESULTS / f"{suite}.json")

    files, page = tables.load(sorted(RESULTS.glob("*.json"))), DOCS / "benchmarks.md"
    page.write_text(tables.rewritten(page.read_text(encoding="utf-8"), files), encoding="utf-8")
    plot.save(files["gpu_sweep"], DOCS / "sweep.png")
    chart.save(files["gpu_model"], DOCS / "speed.png")


if __name__ == "__main__":
    main()
