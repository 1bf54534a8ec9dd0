"""Runs the contestants of a case and turns their times into one row of results."""

import gc
import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from benchmarks.harness.case import Call, Case, Problem
from benchmarks.harness.memory import peak_extra_bytes
from benchmarks.harness.peers import is_installed
from benchmarks.harness.timing import EventClock, Measurement, WallClock, copy_bandwidth
from benchmarks.harness.verdict import Row, judged, measured

OURS = "ours"
CPU_LIMIT = "limit"
GATHER = "gather"
MIN_REPEATS = 9
# Wall time is noisier than device time.
WALL_REPEAT_FACTOR = 3
COLLECT_ABOVE_BYTES = 16 << 30


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class Harness:
    def __init__(self, device: torch.device, repeats: int = 11, peer_seconds: float = 1.0) -> None:
        """A peer stops short of `repeats` samples once they add up to `peer_seconds`."""
        self.device, self.repeats, self.peer_seconds = device, repeats, peer_seconds
        self.bandwidth: float | None = None
        self._shared_peers: dict[tuple[str, str], Measurement] = {}
        self._our_seconds: dict[str, float] = {}
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
            self.bandwidth = copy_bandwidth(device)

    def time_ours(self, problem: Problem, check: bool = True) -> Measurement:
        """Raises if our call does."""
        return self._race(problem, {OURS: lambda: problem.ours}, check)[OURS]

    def percent_of_limit(self, problem: Problem, measurement: Measurement) -> float:
        return 100 * self.limit_seconds(problem) / measurement.median

    def limit_seconds(self, problem: Problem) -> float:
        if self._counts_bytes(problem):
            return self._gpu_limit(problem, self._time_gather(problem))
        return self._race(problem, {CPU_LIMIT: lambda: problem.cpu_limit})[CPU_LIMIT].median

    def _counts_bytes(self, problem: Problem) -> bool:
        return bool(self.bandwidth) and not problem.times_limit

    def _time_gather(self, problem: Problem) -> Measurement | None:
        if not (self.bandwidth and problem.gather):
            return None
        bare = replace(problem, measures_memory=False)
        return self._race(bare, {GATHER: problem.gather}, check=False)[GATHER]

    def _gpu_limit(self, problem: Problem, gather: Measurement | None) -> float:
        assert self.bandwidth
        copy = problem.min_bytes / self.bandwidth
        if gather is None or gather.failure:
            return copy
        return max(copy, gather.median + problem.streamed_bytes / self.bandwidth)

    def run(self, case: Case, peers: Sequence[str] | None = None) -> Row:
        """Times and checks a case against the named peers, or its usual ones. Never raises."""
        try:
            return self._run(case, [p for p in case.select_peers(peers) if is_installed(p)])
        except Exception as error:  # noqa: BLE001
            return {"name": case.name, "status": "FAIL", "failure": describe(error)}

    def _run(self, case: Case, peer_names: Sequence[str]) -> Row:
        # The compiler's reference cycles can keep earlier inputs alive, but collecting is slow.
        if self.bandwidth and torch.cuda.memory_allocated(self.device) > COLLECT_ABOVE_BYTES:
            gc.collect()
        problem = case.prepare()
        # Wall times drift, so they compare only within one race.
        key = case.shared_peers_key if self._uses_events(problem) else None
        known = {p: m for (k, p), m in self._shared_peers.items() if k == key and p in peer_names}
        entrants = {OURS: lambda: problem.ours}
        entrants.update({name: problem.peers[name] for name in peer_names if name not in known})
        if not self._counts_bytes(problem):
            entrants[CPU_LIMIT] = lambda: problem.cpu_limit

        peers = self._race(problem, entrants)
        ours = peers.pop(OURS)
        gather = self._time_gather(problem)
        timed_limit = peers.pop(CPU_LIMIT, None)
        limit = timed_limit.median if timed_limit else self._gpu_limit(problem, gather)
        if problem.own_limit:
            limit = problem.own_limit(limit)
        if key:
            self._shared_peers.update({(key, name): peer for name, peer in peers.items()})
        row = measured(case.name, problem, limit, ours, known | peers)
        if gather:
            row[GATHER] = gather.summary()
        if (baseline := case.target.baseline) and baseline.case in self._our_seconds:
            row["of_baseline"] = round(ours.median / self._our_seconds[baseline.case], 3)
        if row["status"] != "WRONG":
            self._our_seconds[case.name] = ours.median
        return judged(row, case.target)

    def _uses_events(self, problem: Problem) -> bool:
        return self.device.type == "cuda" and not problem.wall_clock

    def _race(
        self, problem: Problem, entrants: Mapping[str, Callable[[], Call]], check: bool = True
    ) -> dict[str, Measurement]:
        """Samples the entrants in turn, so that drift in the machine touches all alike."""
        events = self._uses_events(problem)
        clock_type = EventClock if events else WallClock
        measurements = {name: Measurement() for name in entrants}
        clocks: dict[str, EventClock | WallClock] = {}
        order, shuffle = list(measurements.items()), random.Random(0).shuffle
        for _ in range(self.repeats * (1 if events else WALL_REPEAT_FACTOR)):
            if CPU_LIMIT in entrants:
                shuffle(order)  # whoever follows the limit finds its own code cold
            for name, measurement in order:
                is_peer = name not in (OURS, CPU_LIMIT)
                has_enough = problem.is_slow and len(measurement.seconds) >= MIN_REPEATS
                budget = self.peer_seconds if is_peer or has_enough else math.inf
                if measurement.failure or sum(measurement.seconds) > budget:
                    continue
                try:
                    with problem.our_context() if name == OURS else nullcontext():
                        if name not in clocks:
                            call = entrants[name]()
                            clocks[name] = clock_type(call, self.device)
                            # After the clock's warm-up, so that compiling and tuning don't count.
                            if problem.measures_memory:
                                measurement.peak_bytes = peak_extra_bytes(call, self.device)
                        error_of = problem.error if check and name != CPU_LIMIT else None
                        _add_sample(measurement, clocks[name], error_of)
                except Exception as error:
                    if not is_peer:
                        raise
                    measurement.failure = describe(error)
        return measurements


def _add_sample(
    measurement: Measurement,
    clock: EventClock | WallClock,
    error_of: Callable[[Any], float] | None,
) -> None:
    seconds, result = clock.sample()
    measurement.seconds.append(seconds)
    measurement.waits_for_device = clock.waits_for_device
    if error_of and measurement.error is None:
        measurement.error = error_of(result)
