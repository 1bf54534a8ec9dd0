"""A short table of each gradient's error and speed beside stock PyTorch, in float32."""

import argparse
import sys
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness.case import NO_TARGET, Case, Settings
from benchmarks.harness.runner import Harness
from benchmarks.inputs.edges import window_edges
from benchmarks.inputs.patterns import generated_pattern
from benchmarks.problems import attention, losses, mv_trunc, slices, sparse
from benchmarks.reporting.report import device_name

COLUMNS = "{:<18}{:<22}{:>9}{:>13}{:>11}{:>12}{:>10}"
WINDOW_REACH = 64


def _cases(settings: Settings) -> Iterator[Case]:
    """Each is named `operator/input`."""
    dtype = torch.float32
    rows, cols, entries = (
        (16384, 4096, 1 << 23) if settings.device.type == "cuda" else (2048, 1024, 1 << 17)
    )
    shape, size = (rows, cols), f"{rows} x {cols}"
    dense = partial(Case, target=NO_TARGET, peers=("eager",))
    # Stock's mask grows with the square of this, and must fit a small card.
    tokens = min(rows, 4096)
    window = partial(window_edges, tokens, WINDOW_REACH, settings.device)
    yield Case(
        f"sparse_attention/{tokens} windows of {2 * WINDOW_REACH + 1}",
        partial(attention.forward_backward, settings, attention.DOT, window, dtype),
        NO_TARGET,
        ("dense",),
    )
    yield dense(f"cross_entropy/{size}", partial(losses.cross_entropy, settings, shape, dtype))
    for op in ("softmax_grad", "norm_grad"):
        yield dense(f"{op}/{size}", partial(slices.gradient, settings, op, shape, 1, dtype))
    source = partial(generated_pattern, "deg32", entries, settings.device)
    for layout in ("csr", "coo"):
        yield Case(
            f"softmax_{layout}_grad/{entries // 32} rows of ~32",
            partial(sparse.gradient, settings, source, layout, 1, dtype),
            NO_TARGET,
            ("stock_coo",),
        )
    yield dense(f"mv_grad/{size}", partial(mv_trunc.mv_grad, settings, shape, dtype, False))
    yield dense(f"trunc_grad/{size}", partial(mv_trunc.trunc_grad, settings, shape, dtype))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.demo", description=__doc__)
    parser.add_argument("--device", help="default: cuda if present, else cpu")
    settings = Settings.for_device(parser.parse_args().device)
    harness = Harness(settings.device, peer_seconds=0.3)

    print(f"float32 on {device_name(settings.device)}; errors are against float64")
    titles = ("gradient", "input", "error", "stock error", "time", "stock time", "speed-up")
    print(COLUMNS.format(*titles))
    failed = False
    for case in _cases(settings):
        row = harness.run(case)
        if row["status"] in ("FAIL", "WRONG") or not row["best_peer"]:
            failed = True
            print(f"{case.name} failed: {row}")
            continue
        both = row["ours"], row["peers"][row["best_peer"]]
        errors = [f"{result['error']:.1e}" for result in both]
        times = [f"{result['median_us'] / 1e3:.3f} ms" for result in both]
        print(COLUMNS.format(*case.name.split("/"), *errors, *times, f"{row['ratio']:.1f}x"))
    print("The first two rows include the forward pass. Stock attention is dense, with a mask.")
    print("PyTorch has no CSR softmax, so both sparse rows compare with its COO backward.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
