"""Turns a case's measurements into a row, and compares the row with the case's target.

A row's status is PASS, MISS (right, but short of its target), MEASURED (right, and without a
target), WRONG (outside the dtype's tolerance) or FAIL (it raised). `unchecked` lists the conditions
whose peer or baseline did not run, and those on memory where the device keeps no count.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from benchmarks.harness.accuracy import TOLERANCES
from benchmarks.harness.case import Problem, Target
from benchmarks.harness.memory import format_bytes
from benchmarks.harness.timing import Measurement

Row = dict[str, Any]


def measured(
    name: str, problem: Problem, limit: float, ours: Measurement, peers: Mapping[str, Measurement]
) -> Row:
    assert ours.error is not None
    ratios = {name: peer.median / ours.median for name, peer in peers.items() if not peer.failure}
    best_peer = min(ratios, key=ratios.__getitem__, default=None)
    return {
        "name": name,
        "status": "WRONG" if ours.error > TOLERANCES[problem.dtype] else "MEASURED",
        "percent": round(100 * limit / ours.median, 2),
        "best_peer": best_peer,
        "ratio": round(ratios[best_peer], 3) if best_peer else None,
        "min_bytes": problem.min_bytes,
        "limit_us": round(limit * 1e6, 3),
        "ours": ours.summary(),
        "peers": {name: peer.summary() for name, peer in peers.items()},
    }


def _conditions(row: Row, target: Target) -> Iterator[tuple[str, bool | None]]:
    """Each condition, and whether it holds if that is known."""
    time, peak = row["ours"]["median_us"], row["ours"].get("peak_bytes")
    if target.percent is not None:
        yield f"{target.percent:g}% of limit", row["percent"] >= target.percent
    if target.most_us is not None:
        yield f"<= {target.most_us:g}us", time <= target.most_us
    for name, ratio in target.peer_ratios.items():
        theirs = row["peers"].get(name, {}).get("median_us")
        yield f"{ratio:.3g}x {name}", None if theirs is None else theirs >= ratio * time
    if target.peak_bytes is not None:
        condition = f"peak <= {format_bytes(target.peak_bytes)}"
        yield condition, None if peak is None else peak <= target.peak_bytes
    for name, ratio in target.peer_memory_ratios.items():
        theirs = row["peers"].get(name, {}).get("peak_bytes")
        condition = f"peak <= 1/{ratio:g} of {name}'s"
        yield condition, None if peak is None or theirs is None else ratio * peak <= theirs
    if (baseline := target.baseline) and baseline.factor is not None:
        condition = f"<= {baseline.factor:g}x the time of {baseline.case}"
        yield condition, row["of_baseline"] <= baseline.factor if "of_baseline" in row else None


def judged(row: Row, target: Target) -> Row:
    """The row with its verdict. No measured figure changes."""
    conditions = dict(_conditions(row, target))
    misses = [condition for condition, holds in conditions.items() if holds is False]
    status = "MISS" if misses else "PASS" if conditions else "MEASURED"
    return row | {
        "status": "WRONG" if row["status"] == "WRONG" else status,
        "target": {key: value for key, value in asdict(target).items() if value},
        "misses": misses,
        "unchecked": [condition for condition, holds in conditions.items() if holds is None],
    }
