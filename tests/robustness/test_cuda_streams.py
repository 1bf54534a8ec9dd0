"""CUDA work stays on the caller's stream and device, and never waits for the host."""

import pytest
import torch
from workloads import ASYNCHRONOUS, GROUPED, assert_same_bits

workloads = pytest.mark.parametrize(
    ("name", "device"),
    [*((name, "cuda") for name in ASYNCHRONOUS), *((name, "cuda_as_if_large") for name in GROUPED)],
    indirect=["device"],
)


def redraw(workload):
    for t in workload.inputs:
        t.normal_()


@workloads
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_wait(device, name):
    run = ASYNCHRONOUS[name](device).run
    expected = run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(actual, expected)


@workloads
def test_graph_capture(device, name):
    workload = ASYNCHRONOUS[name](device)
    workload.run()  # loads the kernels before capture
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    # Not `torch.cuda.graph`, which empties the allocator's cache each time.
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            captured = workload.run()
        finally:
            graph.capture_end()
    # Later replays meet whatever flags and partial sums the earlier ones left behind.
    for _ in range(3):
        redraw(workload)
        graph.replay()
        assert_same_bits(captured, workload.run())


@workloads
def test_side_streams(device, name):
    """Two at once, which also catches scratch memory shared between calls."""
    pair = [ASYNCHRONOUS[name](device) for _ in range(2)]
    pair[0].run()  # loading a kernel would wait for the device
    torch.cuda.synchronize()
    results = []
    for workload in pair:
        with torch.cuda.stream(torch.cuda.Stream()):
            # A kernel on any other stream would overtake this delay and read the old inputs.
            torch.cuda._sleep(10_000_000)
            redraw(workload)
            results.append(workload.run())
    torch.cuda.synchronize()
    for workload, result in zip(pair, results, strict=True):
        assert_same_bits(result, workload.run())


@pytest.mark.parametrize("name", ["split_rows", "mv_tall", "star", "csr_columns"])
def test_a_device_other_than_the_current_one(cuda, name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    other = torch.device("cuda", (cuda.index + 1) % torch.cuda.device_count())
    run = ASYNCHRONOUS[name](other).run
    actual = run()
    assert {t.device for t in actual} == {other}
    with torch.cuda.device(other):
        assert_same_bits(actual, run())
