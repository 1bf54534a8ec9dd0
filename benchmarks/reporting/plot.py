"""Plot the sweeps in a results file: percentage of the limit against width or inner extent."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.harness.verdict import Row

# By (operator, x-axis label), then by (dtype, contestant): points (extent, percentage).
Panels = dict[tuple[str, str], dict[tuple[str, str], list[tuple[int, float]]]]
COLOURS = {"float32": "C0", "bfloat16": "C1", "float16": "C2", "float64": "C3"}
STYLES = {"ours": ".-", "eager": ":", "compiled": "--"}


def collect(rows: list[Row]) -> Panels:
    panels: Panels = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in rows:
        if not row["name"].startswith("sweep/") or row["status"] in ("FAIL", "WRONG"):
            continue
        _, axis, op, shape, dtype = row["name"].split("/")
        extents = [int(extent) for extent in shape.partition(":")[0].split("x")]
        label = "row width" if axis == "width" else f"inner extent, slices of {extents[1]}"
        for contestant, result in {"ours": row["ours"], **row["peers"]}.items():
            if "median_us" in result:
                percent = 100 * row["limit_us"] / result["median_us"]
                panels[op, label][dtype, contestant].append((extents[-1], percent))
    return panels


def draw(panels: Panels, title: str) -> Figure:
    ops = list(dict.fromkeys(op for op, _ in panels))
    labels = list(dict.fromkeys(label for _, label in panels))
    figure = Figure(figsize=(5.5 * len(labels), 3 * len(ops) + 0.8), layout="constrained")
    grid = figure.subplots(len(ops), len(labels), sharey=True, squeeze=False)
    legend = {}
    for (op, label), curves in panels.items():
        axes = grid[ops.index(op), labels.index(label)]
        for (dtype, contestant), points in curves.items():
            extents, percents = zip(*sorted(points), strict=True)
            (line,) = axes.plot(extents, percents, STYLES[contestant], color=COLOURS[dtype])
            legend[f"{'torch_gradops' if contestant == 'ours' else contestant}, {dtype}"] = line
        axes.set_xscale("log", base=2)
        axes.set(title=op, xlabel=label, ylabel="% of the memory limit")
        axes.grid(alpha=0.3)
    grid[0, 0].set_ylim(bottom=0)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=2 * len(labels))
    figure.suptitle(title)
    return figure


def save(results: Mapping[str, Any], output: Path) -> None:
    run = results["run"]
    title = f"{run['device']}, torch {run['versions']['torch']}"
    draw(collect(results["rows"]), title).savefig(output, dpi=110)
