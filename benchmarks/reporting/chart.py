"""Draw the chart of the time and memory of converted layers beside PyG's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.harness.verdict import Row

# A contestant's label and colour.
BARS = {
    "pyg_layers": ("PyG", "0.65"),
    "compiled": ("PyG under torch.compile", "C1"),
    "ours": ("after torch_gradops.convert", "C0"),
}
# A result's field, its axis label, its unit, and the digits to show.
PANELS = (("median_us", "time, ms", 1e3, 1), ("peak_bytes", "peak memory, MB", 1e6, 0))


def layer_rows(results: Mapping[str, Any]) -> dict[str, Row]:
    return {row["name"]: row for row in results["rows"] if row["name"].startswith("layer/")}


def draw(rows: Mapping[str, Row], title: str) -> Figure:
    results = [{"ours": row["ours"], **row["peers"]} for row in rows.values()]
    shown = [name for name in BARS if any("median_us" in r.get(name, {}) for r in results)]
    height = 0.84 / len(shown)
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (field, axis_label, unit, digits) in zip(panels, PANELS, strict=True):
        for place, name in enumerate(shown):
            values = [result.get(name, {}).get(field, 0) / unit for result in results]
            places = [i + (place - (len(shown) - 1) / 2) * height for i in range(len(values))]
            bars = axes.barh(places, values, height, color=BARS[name][1], label=BARS[name][0])
            texts = [f"{value:.{digits}f}" if value else "no result" for value in values]
            axes.bar_label(bars, texts, padding=2, fontsize=8)
        axes.set(xlabel=axis_label, ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    labels = [name.split("/")[1].replace("+edges", "\nwith edge features") for name in rows]
    panels[0].set_yticks(range(len(rows)), labels, fontsize=9)
    handles = panels[0].containers
    figure.legend(handles=handles, loc="outside lower center", ncols=len(shown), frameon=False)
    figure.suptitle(title, fontsize=11)
    return figure


def save(results: Mapping[str, Any], output: Path) -> None:
    # A run without PyG has no layers to draw.
    if rows := layer_rows(results):
        run = results["run"]
        graphs = " and ".join(sorted({name.split("/")[2] for name in rows}))
        title = f"One layer on {graphs}, forward and backward in float32\n"
        title += f"{run['device']}, torch {run['versions']['torch']}"
        draw(rows, title).savefig(output, dpi=110)
