"""Clocks: device events with a cold L2, and wall time."""

import math
import time
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness.case import Call

COPY_BYTES = 1 << 30
# At least any GPU's clock rate, so a spin never ends early.
SPIN_CYCLES_PER_SECOND = 3e9
PROBE_LEAD_SECONDS = 8e-3
MIN_LEAD_SECONDS = 4e-4
LATE_RETRIES = 3
WALL_BATCH_SECONDS = 1e-3


@dataclass
class Measurement:
    seconds: list[float] = field(default_factory=list)
    error: float | None = None
    # The call waits for the device, so some host time lies inside the events.
    waits_for_device: bool = False
    failure: str | None = None
    peak_bytes: int | None = None

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    def summary(self) -> dict[str, Any]:
        if self.failure:
            return {"failure": self.failure}
        low, median, high = np.quantile(self.seconds, [0.1, 0.5, 0.9]) * 1e6
        return {
            "median_us": round(float(median), 2),
            "q10_us": round(float(low), 2),
            "q90_us": round(float(high), 2),
            "samples": len(self.seconds),
            "error": self.error,
            "waits_for_device": self.waits_for_device,
            **({} if self.peak_bytes is None else {"peak_bytes": self.peak_bytes}),
        }


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class WallClock:
    """Times batches of calls, each long enough to hide the cost of reading the clock."""

    waits_for_device = False

    def __init__(self, call: Call, device: torch.device) -> None:
        self._call, self._device, self._batch = call, device, 1
        call()
        for _ in range(2):
            seconds, _ = self.sample()
            self._batch = math.ceil(WALL_BATCH_SECONDS / seconds)

    def sample(self) -> tuple[float, Any]:
        synchronize(self._device)
        start = time.perf_counter()
        for _ in range(self._batch - 1):
            self._call()
        result = self._call()
        synchronize(self._device)
        return (time.perf_counter() - start) / self._batch, result


@cache
def _flush_buffer(device: torch.device) -> Tensor:
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return torch.zeros(max(4 * l2_bytes, 1 << 28) // 4, dtype=torch.float32, device=device)


class EventClock:
    """Times one call between device events, on a cold L2.

    The device spins while the host queues the whole call, so launch latency stays outside the
    events. A sample for which the host was late is taken again with a longer spin.
    """

    def __init__(self, call: Call, device: torch.device) -> None:
        self._call, self._flush = call, _flush_buffer(device)
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        call()
        torch.cuda.synchronize()
        self._lead = PROBE_LEAD_SECONDS
        self._probe: tuple[float, Any] | None = self._run()
        self.waits_for_device = self._late
        self._lead = MIN_LEAD_SECONDS + (0 if self._late else 1.5 * self._host_seconds)
        # The probe is more warm-up, unless the call is too slow to waste one.
        if self._probe[0] < 0.1:
            self._probe = None

    def _run(self) -> tuple[float, Any]:
        torch.cuda._sleep(int(self._lead * SPIN_CYCLES_PER_SECOND))
        # Flush by reading: a write would leave dirty lines for the timed call to write back.
        self._flush.sum()
        self._start.record()
        queued_from = time.perf_counter()
        result = self._call()
        self._end.record()
        self._host_seconds = time.perf_counter() - queued_from
        self._late = bool(self._start.query())
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1e3, result

    def sample(self) -> tuple[float, Any]:
        if self._probe:
            probe, self._probe = self._probe, None
            return probe
        for _ in range(LATE_RETRIES):
            sample = self._run()
            if not self._late:
                self.waits_for_device = False
            if not self._late or self.waits_for_device:
                return sample
            del sample
            self._lead *= 2
        self.waits_for_device = True
        return self._run()


def kernel_seconds(call: Call, repeats: int = 5) -> float:
    """For how long the GPU works on a call, whatever the gaps between its kernels."""
    with torch.autograd.profiler.profile(use_device="cuda", use_kineto=True) as profile:
        for _ in range(repeats):
            call()
    on_gpu = torch._C._autograd.DeviceType.CUDA
    events = [event for event in profile.function_events if event.device_type == on_gpu]
    return float(sum(event.device_time for event in events)) / repeats / 1e6


def copy_bandwidth(device: torch.device, repeats: int = 21) -> float:
    """Bytes read plus bytes written per second by a 1 GiB device-to-device copy."""
    source = torch.randn(COPY_BYTES // 4, dtype=torch.float32, device=device)
    destination = torch.empty_like(source)
    clock = EventClock(lambda: destination.copy_(source), device)
    # An idle GPU takes a moment to raise its clocks.
    for _ in range(100):
        destination.copy_(source)
    return 2 * COPY_BYTES / Measurement([clock.sample()[0] for _ in range(repeats)]).median
