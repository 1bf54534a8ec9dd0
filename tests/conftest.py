"""Fixtures shared by every test: the device, the dtype and a fixed seed."""

import importlib
import os

import pytest
import torch

pytest.register_assert_rewrite("helpers", "oracles", "patterns", "sparse_checks", "workloads")

from helpers import threshold  # noqa: E402  (its assertions must be registered first)


def pytest_addoption(parser):
    parser.addoption(
        "--threshold",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="change an entry of csrc/cuda/common/tuning.h for the whole run",
    )


def pytest_configure(config):
    for setting in config.getoption("threshold"):
        name, value = setting.split("=")
        torch.ops.gradops._exchange_threshold(name, int(value))
    # Or `patch()` would leave the tests' small tensors with PyTorch.
    torch.ops.gradops._exchange_least_rerouted(0)
    # Parallel workers that each start a thread per core spend their time spinning.
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_itemcollected(item):
    # The sanitizers select with `-k cuda`, which does not look at fixtures.
    if "cuda" in item.fixturenames:
        item.extra_keyword_matches.add("cuda")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device is present")
    if not torch.ops.gradops._has_cuda():
        pytest.skip("torch_gradops was built without CUDA")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def cuda_without_clusters(cuda):
    """As before Hopper: every slice that is too long for one block takes two passes."""
    with threshold("most_cluster_blocks", 1):
        yield cuda


@pytest.fixture
def as_if_large():
    """Small groups of entries take the CUDA kernels that are meant for millions."""
    with (
        threshold("tile_least_blocks", 0),
        threshold("grid_sort_most_blocks", 0),
        threshold("table_least_entries", 0),
    ):
        yield


@pytest.fixture
def cuda_as_if_large(cuda, as_if_large):
    return cuda


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue(request.param)


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def pyg():
    try:
        return importlib.import_module("torch_geometric")
    except Exception as error:
        pytest.skip(f"PyG does not import: {error}")
