"""What a benchmark is: a named case, its target, and the problem that it builds."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

Call = Callable[[], Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Settings:
    """Decides which cases exist, and where and at what size they are built."""

    device: torch.device
    suite: str
    graphs: Path | None = None
    shrink: int = 1

    @staticmethod
    def for_device(
        device: str | None = None,
        *,
        suite: str | None = None,
        graphs: Path | str | None = None,
        shrink: int = 1,
    ) -> "Settings":
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        suite = suite or ("gpu" if chosen.type == "cuda" else "cpu")
        return Settings(chosen, suite, Path(graphs) if graphs else None, shrink)


@dataclass(frozen=True)
class Baseline:
    """An earlier case of ours, and the most that this one may take as a multiple of its time."""

    case: str
    # Without it the multiple is only recorded.
    factor: float | None = None


@dataclass(frozen=True)
class Target:
    """Every stated condition must hold. A case that states none is only measured."""

    # The least percentage of the limit.
    percent: float | None = None
    most_us: float | None = None
    # The least speed-up over the named peer.
    peer_ratios: Mapping[str, float] = field(default_factory=dict)
    # These two need a problem that measures memory.
    peak_bytes: int | None = None
    # The least factor by which the named peer's peak exceeds ours.
    peer_memory_ratios: Mapping[str, float] = field(default_factory=dict)
    baseline: Baseline | None = None


NO_TARGET = Target()


@dataclass(frozen=True)
class Problem:
    """Inputs on the device, closed over by the calls that compete on them."""

    ours: Call
    # The error of any contestant's result against float64.
    error: Callable[[Any], float]
    dtype: torch.dtype
    # Each input read once and each output written once: the limit on a GPU.
    min_bytes: int
    # An elementwise op on tensors of the same size: the limit on a CPU.
    cpu_limit: Call
    # Each value does a peer's untimed set-up and returns the call to time.
    peers: Mapping[str, Callable[[], Call]]
    # On a GPU too the limit is the time of `cpu_limit`, for calls too short to fill the memory bus.
    times_limit: bool = False
    # If given, it turns that time into the limit, once the contestants have run.
    own_limit: Callable[[float], float] | None = None
    wall_clock: bool = False
    measures_memory: bool = False
    # Our samples stop as a slow peer's do, once there are `MIN_REPEATS` of them.
    is_slow: bool = False
    # Entered around each of our samples, outside the clock, and never around a peer's.
    our_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    # Sets up a bare gather of the rows that the call must fetch. On a GPU the limit is at least
    # its time, plus that of the bytes that are moved in order beside it.
    gather: Callable[[], Call] | None = None
    streamed_bytes: int = 0


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Problem]
    target: Target
    peers: tuple[str, ...]
    # Too costly to run unless asked for by name.
    peers_on_request: tuple[str, ...] = ()
    # Cases with the same key give their peers the same work, which is then timed once.
    shared_peers_key: str | None = None

    def prepare(self) -> Problem:
        torch.manual_seed(0)
        return self.build()

    def select_peers(self, wanted: Sequence[str] | None) -> list[str]:
        if wanted is None:
            return list(self.peers)
        return [peer for peer in self.peers + self.peers_on_request if peer in wanted]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shape_name(shape: Shape, dim: int | None = None) -> str:
    return "x".join(map(str, shape)) + ("" if dim is None else f":{dim}")
