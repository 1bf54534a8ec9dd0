"""Time torch_gradops against the memory limit and its peers, and check it against float64.

Each line gives our median time, its percentage of the limit / the target, the speed-up over the
best peer, our time as a multiple of a baseline case's if it has one, our peak extra memory and that
peer's where it is measured, the error and the verdict. A case without a target is MEASURED.
The exit status is 1 if a case was wrong or raised.
"""

import argparse
import collections
import math
import os
import re
import sys
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness.case import Case, Settings
from benchmarks.harness.peers import PEER_NAMES, is_installed
from benchmarks.harness.runner import MIN_REPEATS, Harness
from benchmarks.harness.timing import synchronize
from benchmarks.harness.verdict import Row
from benchmarks.harness.warm import warm_compile_cache
from benchmarks.inputs.files import GraphFileError
from benchmarks.reporting.report import ResultsFile, current_commit, describe_run, format_row
from benchmarks.suites.catalog import DTYPE_NAMES, list_cases
from benchmarks.suites.recorded import SAMPLING, SUITES, device_kind, suite_of

USUAL_SAMPLING = (11, 1.0)


def _names(text: str, known: tuple[str, ...]) -> list[str]:
    names = text.split(",")
    if not set(names) <= set(known):
        raise argparse.ArgumentTypeError(f"got {text}, expected some of {','.join(known)}")
    return names


def _peers(text: str) -> list[str] | None:
    return None if text == "all" else [] if text == "none" else _names(text, PEER_NAMES)


def _dtypes(text: str) -> list[str]:
    return _names(text, DTYPE_NAMES)


def _suites(text: str) -> list[str]:
    whole_device = [suite for suite in SUITES if device_kind(suite) == text]
    suites = whole_device or _names(text, tuple(SUITES))
    if len(set(map(device_kind, suites))) > 1:
        raise argparse.ArgumentTypeError(f"got {text}, expected the suites of one device")
    return suites


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", help="default: cuda if present, else cpu")
    add("--suite", choices=("gpu", "cpu"), help="which cases and targets; default: the device's")
    add("--filter", action="append", default=[], metavar="REGEX", help="repeat to add cases")
    add("--exclude", action="append", default=[], metavar="REGEX", help="repeat to drop cases")
    add("--dtypes", type=_dtypes, help="default: float32,bfloat16 and any that a filter names")
    add("--peers", type=_peers, help=f"all (default), none, or some of {','.join(PEER_NAMES)}")
    add("--list", action="store_true", help="print the selected cases and stop")
    add("--json", type=Path, metavar="FILE", help="write results here, after every case")
    add("--record", type=_suites, metavar="SUITES", help=f"gpu, cpu or some of {', '.join(SUITES)}")
    add("--into", type=Path, metavar="DIR", help="where --record writes each SUITE.json")
    add("--commit", help="the commit to note in the results; default: git's")
    add("--graphs", type=Path, metavar="DIR", help="add cases for its .npz and .mtx patterns")
    add("--budget", type=float, default=math.inf, metavar="SECONDS", help="start no case later")
    add("--peer-seconds", type=float, help="stop sampling a slow peer after this")
    add("--repeats", type=int, help=f"samples per contestant, at least {MIN_REPEATS}")
    add("--shrink", type=int, default=1, metavar="N", help="N times less data, for smoke tests")
    add("--jobs", type=int, default=1, metavar="N", help="first compile the peers in N processes")
    add("--restarts", type=int, default=3, help="how many device faults to carry on after")
    add("--resume-at", type=int, default=0, help=argparse.SUPPRESS)
    return parser


def _device_works(device: torch.device) -> bool:
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


def _restart(args: argparse.Namespace, next_case: int, seconds_left: float) -> None:
    """A device fault spoils the process's CUDA context for good, so carry on in a new process."""
    print("device fault: restarting at the next case", flush=True)
    state = [f"--resume-at={next_case}", f"--restarts={args.restarts - 1}", "--jobs=1"]
    command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], *state]
    os.execv(sys.executable, [*command, f"--budget={seconds_left}"])


def _results_paths(args: argparse.Namespace, settings: Settings, case: Case) -> list[Path]:
    paths = [args.json] if args.json else []
    if args.record:
        paths.append(args.into / f"{suite_of(case.name, settings.suite)}.json")
    return paths


def _run(args: argparse.Namespace, settings: Settings, cases: list[Case]) -> int:
    deadline = time.monotonic() + args.budget
    if args.jobs > 1:
        compiling = [case for case in cases if "compiled" in case.select_peers(args.peers)]
        warm_compile_cache(compiling, settings, args.jobs, args.budget / 2)

    harness = Harness(settings.device, args.repeats, args.peer_seconds)
    run = describe_run(settings, harness.bandwidth, args.commit)
    paths = partial(_results_paths, args, settings)
    begun = {path for case in cases[: args.resume_at] for path in paths(case)}
    files = {
        path: ResultsFile(path, run, append=path in begun)
        for path in {path for case in cases for path in paths(case)}
    }
    copy = f", copy {harness.bandwidth / 1e12:.3f} TB/s" if harness.bandwidth else ""
    print(f"{run['device']}, torch {torch.__version__}{copy}", flush=True)
    wanted = {peer for case in cases for peer in case.select_peers(args.peers)}
    if absent := sorted(peer for peer in wanted if not is_installed(peer)):
        print(f"peers not installed: {', '.join(absent)}")

    rows: dict[str, Row] = {}
    name_width = max(len(case.name) for case in cases)
    for number, case in enumerate(cases[args.resume_at :], args.resume_at):
        started = time.monotonic()
        if started > deadline:
            break
        row = harness.run(case, args.peers)
        row["case_seconds"] = round(time.monotonic() - started, 2)
        rows[case.name] = row
        print(format_row(row, name_width), flush=True)
        for path in paths(case):
            files[path].add(row)
        if not _device_works(settings.device):
            if args.restarts > 0 and number + 1 < len(cases):
                _restart(args, number + 1, deadline - time.monotonic())
            break

    counts = collections.Counter(row["status"] for row in rows.values())
    counts["not run"] = len(cases) - args.resume_at - counts.total()
    counts["before the last restart"] = args.resume_at
    print(", ".join(f"{count} {status}" for status, count in counts.items() if count))
    return int(counts["WRONG"] + counts["FAIL"] + args.resume_at > 0)


def _arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    args.commit = args.commit or current_commit()
    repeats, peer_seconds = USUAL_SAMPLING
    if args.record:
        args.suite = device_kind(args.record[0])
        args.device = args.device or ("cuda" if args.suite == "gpu" else "cpu")
        args.dtypes = args.dtypes or DTYPE_NAMES
        repeats, peer_seconds = SAMPLING[args.suite]
        if not args.list and not (args.into and args.commit):
            parser.error("--record needs --into, and --commit outside a git checkout")
    elif args.into:
        parser.error("--into needs --record")
    args.repeats = repeats if args.repeats is None else args.repeats
    args.peer_seconds = peer_seconds if args.peer_seconds is None else args.peer_seconds
    if args.repeats < MIN_REPEATS or args.shrink < 1:
        parser.error(f"--repeats must be at least {MIN_REPEATS}, and --shrink at least 1")
    if args.graphs and not args.graphs.is_dir():
        parser.error(f"--graphs: {args.graphs} is not a directory")
    return args


def main() -> int:
    parser = _parser()
    args = _arguments(parser)
    settings = Settings.for_device(
        args.device, suite=args.suite, graphs=args.graphs, shrink=args.shrink
    )
    try:
        cases = list_cases(settings, args.filter, args.exclude, args.dtypes)
    except re.error as error:
        parser.error(f"bad regular expression {error.pattern!r}: {error}")
    except GraphFileError as error:
        parser.error(f"--graphs: {error}")
    if args.record:
        cases = [case for case in cases if suite_of(case.name, settings.suite) in args.record]
    if not cases:
        parser.error("no case matches; see --list")
    if args.list:
        print("\n".join(case.name for case in cases))
        return 0
    if settings.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    return _run(args, settings, cases)


if __name__ == "__main__":
    sys.exit(main())
