"""What a user meets on installing and importing the package."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
from helpers import ROOT, ops, run_python

import torch_gradops as tg

PACKAGE = Path(tg.__file__).parent
TESTED_TORCH = "2.11.0"
installs = pytest.mark.skipif(
    not os.environ.get("GRADOPS_TEST_INSTALL"), reason="builds for minutes; run `make test-install`"
)
TRAINING_STEP = """
import pathlib, torch, torch_gradops as tg
assert pathlib.Path(tg.__file__).is_relative_to(pathlib.Path.cwd())
assert pathlib.Path(tg.__file__).with_name("py.typed").exists()
from torch_geometric.nn import GAT
device = "cuda" if torch.cuda.is_available() and torch.ops.gradops._has_cuda() else "cpu"
torch.manual_seed(0)
model = tg.convert(GAT(8, 16, num_layers=2, out_channels=3, heads=2)).to(device)
x, edges = torch.randn(20, 8, device=device), torch.randint(20, (2, 90), device=device)
labels, optimizer = x[:, :3].argmax(1), torch.optim.Adam(model.parameters(), 0.02)
losses = []
for _ in range(30):
    optimizer.zero_grad()
    losses.append(tg.cross_entropy(model(x, edges), labels))
    losses[-1].backward()
    optimizer.step()
assert losses[-1] < losses[0] * 0.7, losses
with torch.profiler.profile() as profile:
    model(x, edges)
assert any("gradops::" in event.name and "attention" in event.name for event in profile.events())
"""


def test_version_and_types():
    assert re.fullmatch(r"\d+\.\d+\.\d+", tg.__version__)
    assert (PACKAGE / "py.typed").exists()


def test_self_check(device):
    result = run_python("-m", "torch_gradops")
    assert result.returncode == 0, result.stdout + result.stderr
    for fact in (tg.__version__, torch.__version__, ops._cpu_isa(), f"{device}: ok"):
        assert fact in result.stdout
    assert bool(re.search(r"\nCUDA: .*(sm|compute)_\d+", result.stdout)) == ops._has_cuda()


@pytest.fixture
def copy(tmp_path):
    """The package with a library that can't be loaded."""
    package = tmp_path / "torch_gradops"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    (package / "_C.abi3.so").write_bytes(b"not a library")
    return package


def import_error(package):
    code = f"import sys; sys.path.insert(0, {str(package.parent)!r}); import torch_gradops"
    result = run_python("-c", code)
    assert result.returncode != 0
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("field", "value"), [("torch", "2.4.1"), ("cuda", "11.8")])
def test_import_under_another_torch(copy, field, value):
    record = json.loads((copy / "_build.json").read_text())
    (copy / "_build.json").write_text(json.dumps({**record, field: value}))
    message = import_error(copy)
    assert message.startswith("ImportError: torch_gradops was built for")
    for fact in (value, torch.__version__, "Install that", "pip install --force-reinstall"):
        assert fact in message


def test_sources_that_hide_an_installed_copy(copy):
    (copy / "_C.abi3.so").unlink()
    assert re.search(
        f"not built in {copy.parent}.*leave that folder.*make build", import_error(copy)
    )


def test_a_library_that_does_not_load(copy):
    assert re.match("ImportError: .*does not load.*pip install", import_error(copy))


def test_a_cuda_tensor_in_a_cpu_only_build():
    if ops._has_cuda() or not torch.cuda.is_available():
        pytest.skip("needs a GPU, and a build with GRADOPS_CUDA=0")
    with pytest.raises(RuntimeError, match="built for the CPU only.*GRADOPS_CUDA=1 pip install"):
        tg.softmax(torch.ones(3, device="cuda"), 0)


def run(*command, cwd, **environment):
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": "", **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_the_package_needs_nothing_else_of_the_checkout(tmp_path, pyg):
    shutil.copytree(PACKAGE, tmp_path / "site" / "torch_gradops")
    run(sys.executable, "-c", TRAINING_STEP, cwd=tmp_path, PYTHONPATH="site")


@installs
@pytest.mark.parametrize(
    ("form", "installed"),
    [("wheel", None), ("git", None), ("git", "2.10.0"), ("sdist", "2.10.0")],
)
def test_install_in_a_new_environment(tmp_path, form, installed):
    """Installs the last commit with plain pip, beside another PyTorch or where there is none."""
    source, dist = tmp_path / "source", tmp_path / "source" / "dist"
    run("git", "clone", "--quiet", ROOT, source, cwd=tmp_path)
    expected = installed or TESTED_TORCH
    if form == "wheel":
        run("make", "wheel", f"PYTHON={sys.executable}", cwd=source)
        expected = torch.__version__.partition("+")[0]
        release = re.escape(f"{tg.__version__}+torch{expected}")
        assert re.match(rf"torch_gradops-{release}\.(cpu|cu\d+)-", next(dist.iterdir()).name)
    elif form == "sdist":
        code = "from building.backend import build_sdist; build_sdist('dist')"
        run(sys.executable, "-c", code, cwd=source, PYTHONPATH="tools")
    what = f"git+{source.as_uri()}" if form == "git" else next(dist.iterdir())
    python = tmp_path / "venv" / "bin" / "python"
    venv.create(tmp_path / "venv", symlinks=True, with_pip=True)
    try:
        if installed:
            run(python, "-m", "pip", "install", f"torch=={installed}", cwd=tmp_path)
        # That PyTorch need not be for this machine's CUDA toolkit.
        cuda = {"GRADOPS_CUDA": "0"} if installed else {}
        run(python, "-m", "pip", "install", what, "torch_geometric", cwd=tmp_path, **cuda)
        shutil.rmtree(source)
        run(python, "-m", "pip", "check", cwd=tmp_path)
        check = f"assert torch.__version__.partition('+')[0] == {expected!r}, torch.__version__"
        run(python, "-c", TRAINING_STEP + check, cwd=tmp_path)
    finally:
        # It holds gigabytes.
        shutil.rmtree(tmp_path / "venv")
