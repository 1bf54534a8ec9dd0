"""Rewrite the tables of a Markdown page from results files.

The text between `<!-- results: REGEX; show: FIELD, ... -->` and `<!-- end -->` becomes a table of
the cases whose names match. A name is `FILE:CASE`; groups named `row…` and `column…` say where the
case goes. A field is `time`, `memory`, `limit`, `relative` (the time over the baseline case's),
`best` (the speed-up over the fastest peer), PEER (the speed-up over the fastest peer whose name
starts so), `PEER memory` or `PEER saving` (that peer's memory over ours). A cell that several cases
share gives their median and their range.

`<!-- slower -->` sums up the cases in which a peer wins, and `<!-- machines -->` lists the files.
"""

import json
import re
import statistics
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
    r"(?P<start><!-- results: (?P<cases>[^\n]+?); show: (?P<fields>[^;\n]+?) -->\n)"
    r".*?(?=<!-- end -->)",
    re.DOTALL,
)
MACHINES = re.compile(r"(<!-- machines -->\n).*?(?=<!-- end -->)", re.DOTALL)
SLOWER = re.compile(r"(<!-- slower -->\n).*?(?=<!-- end -->)", re.DOTALL)
# A peer wins a case in which our speed-up is below this.
LEVEL = 0.95
SHORT_NAMES = {
    r"bfloat16": "bf16",
    r"float(\d\d)": r"fp\1",
    r"(?<=\d)x(?=\d)": " × ",
    r":(\d)": r", dim \1",
    r"\bh1\b": "1 head",
    r"\bh(\d+)\b": r"\1 heads",
    r"(?<!other)_pattern": "",
    r"\bcpu\b": "CPU",
    r"\bgpu\b": "GPU",
    r"/": " ",
}
PEER_TITLES = {
    "adjacency": "PyG with CSR",
    "spmm": "`spmm`",
    "compiled": "`torch.compile`",
    "converted_compiled": "converted and compiled",
    "converted_eager": "converted, eager",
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
    "best": "speed-up",
}


def load(paths: Iterable[Path]) -> Files:
    return {path.stem: json.loads(path.read_text()) for path in paths}


def _label(text: str) -> str:
    for pattern, short in SHORT_NAMES.items():
        text = re.sub(pattern, short, text)
    return text


def _peer_title(name: str) -> str:
    return PEER_TITLES.get(name) or PEER_TITLES.get(name.partition("_")[0], name)


def _title(field: str) -> str:
    if field in TITLES:
        return TITLES[field]
    peer, _, measure = field.partition(" ")
    if not any(name.startswith(peer) for name in PEER_NAMES):
        raise ValueError(f"{field!r} is neither a peer nor one of {', '.join(TITLES)}")
    form = {"": "vs {}", "memory": "{} memory", "saving": "memory vs {}"}[measure]
    return form.format(_peer_title(peer))


def _time(microseconds: float) -> str:
    if microseconds < 100:
        return f"{microseconds:.0f} µs"
    return f"{microseconds / 1e3:.{2 if microseconds < 1e4 else 0}f} ms"


def _ratio(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 0}f}"


def _peer_figure(row: Row, field: str) -> float | None:
    prefix, _, measure = ("" if field == "best" else field).partition(" ")
    timed = [r for name, r in row["peers"].items() if name.startswith(prefix) and "median_us" in r]
    if not timed:
        return None
    fastest = min(timed, key=lambda result: result["median_us"])
    if not measure:
        return float(fastest["median_us"] / row["ours"]["median_us"])
    peak: float | None = fastest.get("peak_bytes")
    return peak / row["ours"]["peak_bytes"] if peak and measure == "saving" else peak


def _figure(row: Row, field: str) -> float | None:
    own: dict[str, float | None] = {
        "time": row["ours"]["median_us"],
        "memory": row["ours"].get("peak_bytes"),
        "limit": row.get("percent"),
        "relative": row.get("of_baseline"),
    }
    return own[field] if field in own else _peer_figure(row, field)


def _cell(rows: Sequence[Row], field: str) -> str:
    if broken := [row["status"] for row in rows if row["status"] in ("FAIL", "WRONG")]:
        return str(broken[0])
    figures = sorted(figure for row in rows if (figure := _figure(row, field)) is not None)
    if not figures:
        return ""
    summary = statistics.median(figures), figures[0], figures[-1]
    if field == "time":
        median, least, most = map(_time, summary)
    elif field.endswith("memory"):
        median, least, most = (format_bytes(round(figure)) for figure in summary)
    elif field == "limit":
        median, least, most = (f"{figure:.0f}" for figure in summary)
    else:
        median, least, most = map(_ratio, summary)
        median += "×"
    return median if least == most else f"{median} ({least}–{most})"


def _markdown(titles: Sequence[str], lines: Iterable[Sequence[str]], align: str = "--:") -> str:
    rule = "|".join(["", "---", *[align] * (len(titles) - 1), ""])
    header, *body = (f"| {' | '.join(line)} |" for line in (titles, *lines))
    return "\n".join([header, rule, *body, ""])


def table(rows: Mapping[str, Row], cases: str, fields: Sequence[str]) -> str:
    cells: dict[str, dict[str, list[Row]]] = {}
    for name, row in rows.items():
        if match := re.fullmatch(cases, name):
            groups = match.groupdict()
            line, column = (
                " ".join(text for group, text in groups.items() if text and group.startswith(side))
                for side in ("row", "column")
            )
            cells.setdefault(_label(line), {}).setdefault(_label(column), []).append(row)
    headings = dict.fromkeys(column for line in cells.values() for column in line)
    columns = {
        (heading, field): f"{heading} {_title(field)}".strip()
        for heading in headings
        for field in fields
        if any(_cell(line.get(heading, ()), field) for line in cells.values())
    }
    # One field under several headings needs no repeating.
    titles = [h if h and len(fields) == 1 else title for (h, _), title in columns.items()]
    lines = (
        [name, *(_cell(line.get(h, ()), f) for h, f in columns)] for name, line in cells.items()
    )
    return _markdown(["", *titles], lines)


def slower(files: Files) -> str:
    """A line for each suite in which a peer wins a case."""
    lines = []
    for suite, file in sorted(files.items()):
        compared = [row for row in file["rows"] if row.get("ratio")]
        if lost := [row for row in compared if row["ratio"] < LEVEL]:
            worst = min(lost, key=lambda row: row["ratio"])
            speed = f"{_ratio(worst['ratio'])}× {_peer_title(worst['best_peer'])}"
            count = f"{len(lost)}/{len(compared)}"
            lines.append([f"`{suite}`", count, _label(describe(worst["name"])), speed])
    return _markdown(["suite", "cases lost", "worst case", "our speed"], lines, "---")


def machines(files: Files) -> str:
    suites: dict[tuple[str, ...], list[str]] = {}
    for name, file in sorted(files.items()):
        run = file["run"]
        key = run["device"], run["versions"]["torch"]
        suites.setdefault(key, []).append(f"`{name}`")
    lines = ([", ".join(names), *key] for key, names in suites.items())
    return _markdown(["suites", "device", "PyTorch"], lines, "---")


def rewritten(page: str, files: Files) -> str:
    rows = {f"{name}:{row['name']}": row for name, file in files.items() for row in file["rows"]}

    def section(marker: re.Match[str]) -> str:
        return marker["start"] + table(rows, marker["cases"], marker["fields"].split(", "))

    page = SLOWER.sub(lambda marker: marker[1] + slower(files), RESULTS.sub(section, page))
    return MACHINES.sub(lambda marker: marker[1] + machines(files), page)
