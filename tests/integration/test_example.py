"""The examples, and what `make demo` runs."""

import os
import re
from pathlib import Path

import pytest
from helpers import ROOT, run_python


def test_gat_learns_a_generated_graph(device):
    result = run_python(
        ROOT / "examples/gat.py", "--epochs", 80, "--seed", 0, "--device", device.type
    )
    assert result.returncode == 0, result.stderr
    accuracy = re.fullmatch(r"test accuracy: (\d\.\d{3})", result.stdout.splitlines()[-1])
    # Guessing among the five classes gives 0.2, and five other seeds gave 0.84 to 0.93.
    assert accuracy and float(accuracy[1]) >= 0.7, result.stdout


@pytest.mark.parametrize("graph", ["generated", "cora"])
def test_a_converted_gcn_is_as_accurate_as_pygs(pyg, device, graph):
    cora = Path(os.environ.get("GRADOPS_GRAPHS", ROOT.parent / "shared" / "graphs"), "cora.npz")
    if graph == "cora" and not cora.exists():
        pytest.skip("set GRADOPS_GRAPHS to a folder with cora.npz")
    options = ["--graph", cora] if graph == "cora" else ["--epochs", 40]
    result = run_python(ROOT / "examples/gcn.py", *options, "--device", device.type)
    assert result.returncode == 0, result.stderr
    stock, ours = map(float, re.findall(r"test accuracy (\S+)", result.stdout))
    assert ours >= max(stock - 0.005, 0.79) and result.stdout.count(" fused") == 2


def test_the_table_of_gradients_needs_only_pytorch(device):
    code = (
        "import runpy, sys; sys.modules.update(torch_geometric=None, transformers=None);"
        "runpy.run_module('benchmarks.demo', run_name='__main__')"
    )
    result = run_python("-c", code, "--device", device.type)
    assert result.returncode == 0, result.stdout + result.stderr
    errors = dict(re.findall(r"^(\w+) .*? (\d\.\de[-+]\d+) .*x$", result.stdout, re.MULTILINE))
    assert {"sparse_attention", "cross_entropy", "softmax_csr_grad"} < errors.keys()
    assert max(map(float, errors.values())) < 1e-5
