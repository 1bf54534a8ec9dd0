"""Rewrite the tables of a Markdown page from results files.

The text between `<!-- results: REGEX; show: FIELD, ... -->` and `<!-- end -->` becomes a table of
the cases whose names match. A name is `FILE:CASE`; groups named `row…` and `column…` say where the
case goes, and one named `row_case` is put into words. A field is `time`, `memory`, `limit`,
`relative` (the time over the baseline case's), `peer` (the fastest one's name), `best` (the
speed-up over it), PEER (the speed-up over the fastest peer whose name starts so) or `PEER memory`.
With `; below: RATIO` last, only cases with a smaller speed-up are shown. `<!-- machines -->` lists
the files.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.memory import format_bytes
from benchmarks.harness.peers import PEER_NAMES
from benchmarks.harness.verdict import Row
from benchmarks.reporting.descriptions import describe

# The contents of results files, by their names without the suffix.
Files = Mapping[str, Mapping[str, Any]]

RESULTS = re.compile(
    r"(?P<start><!-- results: (?P<cases>[^\n]+?)(; show: (?P<fields>[^;\n]+?))?"
    r"(; below: (?P<below>[\d.]+))? -->\n).*?(?=<!-- end -->)",
    re.DOTALL,
)
MACHINES = re.compile(r"(?<=<!-- machines -->\n).*?(?=<!-- end -->)", re.DOTALL)
SHORT_NAMES = {
    r"bfloat16": "bf16",
    r"float(\d\d)": r"fp\1",
    r"(?<=\d)x(?=\d)": " × ",
    r":(\d)": r", dim \1",
    r"\bh1\b": "1 head",
    r"\bh(\d+)\b": r"\1 heads",
    r"(?<!other)_pattern": "",
    r"/": " ",
}
PEER_TITLES = {
    "adjacency": "PyG with CSR",
    "spmm": "`spmm`",
    "compiled": "`torch.compile`",
    "converted": "converted, eager",
    "cusparse": "cuSPARSE",
    "dense": "masked dense",
    "hugging": "stock",
    "liger": "Liger",
    "pyg": "PyG",
    "stock": "stock COO",
    "trl": "TRL",
}
TITLES = {
    "time": "time",
    "memory": "memory",
    "limit": "% of limit",
    "relative": "relative time",
    "peer": "fastest peer",
    "best": "speed-up",
}


def load(paths: Iterable[Path]) -> Files:
    return {path.stem: json.loads(path.read_text()) for path in paths}


def _label(text: str) -> str:
    for pattern, short in SHORT_NAMES.items():
        text = re.sub(pattern, short, text)
    return text


def _peer_title(name: str) -> str:
    return PEER_TITLES.get(name.partition("_")[0], name)


def _title(field: str) -> str:
    if field in TITLES:
        return TITLES[field]
    peer = field.removesuffix(" memory")
    if not any(name.startswith(peer) for name in PEER_NAMES):
        raise ValueError(f"{field!r} is neither a peer nor one of {', '.join(TITLES)}")
    return f"vs {_peer_title(peer)}" if peer == field else f"{_peer_title(peer)} memory"


def _time(microseconds: float) -> str:
    if microseconds < 100:
        return f"{microseconds:.0f} µs"
    return f"{microseconds / 1e3:.{2 if microseconds < 1e4 else 0}f} ms"


def _factor(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 0}f}×"


def _peak(result: Mapping[str, Any]) -> str:
    return format_bytes(result["peak_bytes"]) if "peak_bytes" in result else ""


def _peer_cell(row: Row, field: str) -> str:
    prefix = "" if field == "best" else field.removesuffix(" memory")
    timed = [r for name, r in row["peers"].items() if name.startswith(prefix) and "median_us" in r]
    if not timed:
        return ""
    fastest = min(timed, key=lambda result: result["median_us"])
    if field.endswith(" memory"):
        return _peak(fastest)
    return _factor(fastest["median_us"] / row["ours"]["median_us"])


def _cell(row: Row | None, field: str) -> str:
    if row is None:
        return ""
    if row["status"] in ("FAIL", "WRONG"):
        return str(row["status"])
    match field:
        case "time":
            return _time(row["ours"]["median_us"])
        case "memory":
            return _peak(row["ours"])
        case "limit":
            return f"{row['percent']:.0f}"
        case "relative":
            return _factor(row["of_baseline"]) if "of_baseline" in row else ""
        case "peer":
            return _peer_title(row["best_peer"] or "")
    return _peer_cell(row, field)


def _markdown(titles: Sequence[str], lines: Iterable[Sequence[str]], align: str = "--:") -> str:
    rule = ["---", *[align] * (len(titles) - 1)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (titles, rule, *lines))


def table(rows: Mapping[str, Row], cases: str, fields: Sequence[str]) -> str:
    cells: dict[str, dict[str, Row]] = {}
    for name, row in rows.items():
        if match := re.fullmatch(cases, name):
            groups = match.groupdict()
            if "row_case" in groups:
                groups["row_case"] = describe(groups["row_case"])
            line, column = (
                " ".join(text for group, text in groups.items() if text and group.startswith(side))
                for side in ("row", "column")
            )
            cells.setdefault(_label(line), {})[_label(column)] = row
    headings = dict.fromkeys(column for line in cells.values() for column in line)
    columns = {
        (heading, field): f"{heading} {_title(field)}".strip()
        for heading in headings
        for field in fields
        if any(_cell(line.get(heading), field) for line in cells.values())
    }
    # One field under several headings needs no repeating.
    titles = [h if h and len(fields) == 1 else title for (h, _), title in columns.items()]
    lines = ([name, *(_cell(line.get(h), f) for h, f in columns)] for name, line in cells.items())
    return _markdown(["", *titles], lines)


def machines(files: Files) -> str:
    suites: dict[tuple[str, ...], list[str]] = {}
    for name, file in sorted(files.items()):
        run = file["run"]
        bandwidth = run["copy_bytes_per_second"]
        device = run["device"] + (f", copy {bandwidth / 1e12:.2f} TB/s" if bandwidth else "")
        key = device, run["versions"]["torch"], run["commit"]
        suites.setdefault(key, []).append(f"`{name}`")
    lines = ([", ".join(names), *key] for key, names in suites.items())
    return _markdown(["suites", "device", "PyTorch", "commit"], lines, "---")


def rewritten(page: str, files: Files) -> str:
    rows = {f"{name}:{row['name']}": row for name, file in files.items() for row in file["rows"]}

    def section(marker: re.Match[str]) -> str:
        shown = rows
        if marker["below"]:
            below = float(marker["below"])
            shown = {name: row for name, row in rows.items() if (row.get("ratio") or below) < below}
        fields = (marker["fields"] or "time, best").split(", ")
        return marker["start"] + table(shown, marker["cases"], fields)

    return MACHINES.sub(lambda _: machines(files), RESULTS.sub(section, page))
