"""The same input gives the same bits."""

import pytest
import torch
from workloads import WORKLOADS, assert_same_bits


@pytest.mark.parametrize("name", WORKLOADS)
def test_from_run_to_run(device, name):
    run = WORKLOADS[name](device).run
    first = run()
    for _ in range(5 if device.type == "cuda" else 1):
        assert_same_bits(run(), first)


@pytest.mark.parametrize("name", WORKLOADS)
def test_across_thread_counts(name):
    run = WORKLOADS[name](torch.device("cpu")).run
    original = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(run())
    finally:
        torch.set_num_threads(original)
    for result in results[1:]:
        assert_same_bits(result, results[0])
