"""What the build decides on machines that this one is not, and what it tells the user."""

import importlib.metadata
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
from building import command, machine, steps
from helpers import ROOT
from torch.utils import cpp_extension


@pytest.fixture
def record(monkeypatch, tmp_path):
    """The path of the last build's record, on a machine with CUDA 13.0 and no GPU."""
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho Cuda compilation tools, release 13.0, V13.0.88\n")
    nvcc.chmod(0o755)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("GRADOPS_CUDA", "")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "")
    return tmp_path / "_build.json"


@pytest.fixture
def ninja(monkeypatch):
    """Puts it on PATH, also where the environment is not activated."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("asked", "built", "dropped"),
    [
        ("", "sm_80 sm_90 compute_90", None),
        ("native", "sm_80 sm_90 compute_90", None),
        ("7.5", "sm_75", None),
        ("7.0 7.5 8.0 10.0+PTX", "sm_75 sm_80 sm_100 compute_100", "sm_70"),
        ("6.1;9.0a", "sm_90a", "sm_61"),
        ("Volta", "compute_75", "sm_70"),
        ("7.0+PTX;9.0+PTX", "sm_90 compute_90", "compute_70"),
        ("6.0", "", "sm_60"),
    ],
)
def test_architectures(record, monkeypatch, capsys, asked, built, dropped):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", asked)
    assert sorted(machine.cuda_architectures(record)) == sorted(built.split())
    said = capsys.readouterr().err
    assert re.search(f"leaving out .*{dropped}", said) if dropped else said == ""


@pytest.mark.parametrize("asked", ["sm_90", "8.0,9.0", "90"])
def test_a_malformed_list_of_architectures(record, monkeypatch, asked):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", asked)
    with pytest.raises(SystemExit, match=f"{asked}.*TORCH_CUDA_ARCH_LIST.*8.0 9.0"):
        machine.cuda_architectures(record)


def test_a_toolkit_without_nvcc_is_named(record, capsys):
    (record.parent / "bin" / "nvcc").unlink()
    assert machine.cuda_architectures(record) == []
    assert f"{record.parent} has no bin/nvcc" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("check", "variable", "value"),
    [
        *((machine.count_jobs, "MAX_JOBS", value) for value in ("0", "-1", "lots")),
        (machine.check_programs, "CXX", "no-such-compiler"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, ninja, check, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match=f"(?=.*{variable})(?=.*{value})"):
        check()


def test_insisting_on_cuda_with_only_old_cards(record, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0")
    monkeypatch.setenv("GRADOPS_CUDA", "1")
    with pytest.raises(SystemExit, match="no architecture is left"):
        machine.cuda_architectures(record)


def test_without_a_gpu_cuda_is_neither_built_nor_taken_away(record, monkeypatch, capsys):
    monkeypatch.setenv("GRADOPS_CUDA", "if-gpu")
    assert machine.cuda_architectures(record) == []
    assert "CPU only, because there is no GPU" in capsys.readouterr().err
    record.write_text(json.dumps({"cuda": "13.0", "architectures": ["sm_86"]}))
    assert machine.cuda_architectures(record) == ["sm_86"]


def test_nvcc_of_another_major_version(record, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(SystemExit, match="CUDA 13.0.*CUDA 12.8.*CUDA_HOME.*GRADOPS_CUDA=0"):
        machine.cuda_architectures(record)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    assert machine.cuda_architectures(record)


@pytest.mark.parametrize("version", ["2.9.0a0+git1a2b3c", "2.10.0+cpu", "2.17.0.dev20261201"])
def test_versions_of_torch_that_build(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    machine.check_platform()
    assert machine.version_tag(False) == f"+torch{version.partition('+')[0]}.cpu"


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (torch, "__version__", "2.8.0", "2.9 or later.*2.8.0"),
        (sys, "platform", "win32", "Windows.*WSL"),
        (machine.sysconfig, "get_config_var", {"Py_GIL_DISABLED": 1}.get, "free-threaded"),
    ],
)
def test_machines_that_are_refused(monkeypatch, owner, name, value, message):
    with pytest.raises(SystemExit, match=message), monkeypatch.context() as changed:
        changed.setattr(owner, name, value)
        machine.check_platform()


@pytest.mark.parametrize(
    ("installed", "with_cuda", "required"),
    [
        ("2.11.0", True, "torch==2.11.0"),
        ("2.10.0+cu128", True, "torch==2.10.0+cu128"),
        ("2.10.0+cu128", False, "torch==2.10.0"),
        ("2.9.0a0+git1a2b3c", False, "torch==2.9.0a0"),
    ],
)
def test_the_required_torch(monkeypatch, installed, with_cuda, required):
    monkeypatch.setattr(importlib.metadata, "version", {"torch": installed}.get)
    assert machine.torch_requirement(with_cuda) == required


@pytest.mark.parametrize("place", ["nowhere", "site-packages", "behind a .pth file"])
def test_pip_is_asked_for_torch_only_where_none_is_installed(tmp_path, place):
    """The hook runs as pip runs it, with a `sitecustomize` that hides what is installed."""
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    if place == "site-packages":
        (packages / "torch.py").touch()
    elif place == "behind a .pth file":
        (tmp_path / "torch.py").touch()
        (packages / "more.pth").write_text(str(tmp_path))
    isolated = tmp_path / "isolated"
    (isolated / "setuptools").mkdir(parents=True)
    (isolated / "setuptools" / "build_meta.py").write_text("def __getattr__(name): return print")
    hidden = str(packages), str(tmp_path)
    hide = f"import sys; sys.path = [path for path in sys.path if path not in {hidden}]"
    (isolated / "sitecustomize.py").write_text(hide)
    code = "from building import backend; print(*backend.get_requires_for_build_wheel())"
    asked = subprocess.check_output(
        [tmp_path / "venv" / "bin" / "python", "-c", code],
        cwd=ROOT / "tools",
        env={**os.environ, "PYTHONPATH": str(isolated)},
        text=True,
    )
    settings = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())
    assert asked.split() == (settings["dependency-groups"]["torch"] if place == "nowhere" else [])
    assert not any("torch" in need for need in settings["build-system"]["requires"])


def commands(folder, architectures=("sm_90",)):
    """Of the real sources. It needs the `record` fixture's toolkit."""
    listed = steps.list_steps(ROOT / "csrc", folder, command.library(list(architectures)), [])
    return {step.name: step.command for step in listed}


def changed_folders(before, after):
    return {name.partition("/")[0] for name in after if after[name] != before.get(name)}


def test_another_torch_changes_only_the_commands_of_the_operators(record, monkeypatch):
    before = commands(record.parent)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert changed_folders(before, commands(record.parent)) == {"ops"}
    monkeypatch.setattr(cpp_extension, "_TORCH_PATH", "/elsewhere/torch")
    after = commands(record.parent)
    assert changed_folders(before, after) == {"ops"}
    assert all("-std=c++20" in after[name] for name in after if name.startswith("ops/"))


def test_another_toolkit_or_none_leaves_the_cpu_engines(record):
    before = commands(record.parent)
    assert changed_folders(before, commands(record.parent, [])) == {"ops"}
    (record.parent / "bin" / "nvcc").write_text("#!/bin/sh\necho release 13.2, V13.2.51\n")
    after = commands(record.parent)
    assert {name for name in after if after[name] != before[name]} == {
        name for name in after if name.startswith("cuda/")
    }


def test_the_compilers_can_be_wrapped(record, monkeypatch):
    monkeypatch.setenv("CXX", "ccache g++")
    monkeypatch.setenv("PYTORCH_NVCC", "ccache nvcc")
    for name, words in commands(record.parent).items():
        assert words[:2] == ["ccache", "nvcc" if name.endswith((".cu", "/batch")) else "g++"]


def test_every_source_is_compiled(record, monkeypatch):
    csrc = ROOT / "csrc"
    # This leaves some folders of `csrc/ops` unnamed, as a new one would be.
    monkeypatch.setattr(steps, "BATCHES", steps.BATCHES[1:])
    compiled = set()
    for step in steps.list_steps(csrc, record.parent, command.library(["sm_90"]), []):
        included = re.findall(r'#include "(.*\.(?:cpp|cu))"', step.source.read_text())
        compiled |= {csrc / name for name in included} or {step.source}
    assert compiled == {*csrc.rglob("*.cpp"), *csrc.rglob("*.cu")}


@pytest.mark.parametrize(("version", "is_called"), [(12200, False), (12300, True)])
def test_cusparse_prepares_a_product_only_from_cuda_12_4(version, is_called):
    """CUDA 12.3 has cuSPARSE 12.2. The file is only preprocessed, without its headers."""
    source = (ROOT / "csrc" / "ops" / "sparse" / "cusparse_product.cpp").read_text()
    code = subprocess.check_output(
        [
            *machine.cxx(),
            "-E",
            "-xc++",
            "-DGRADOPS_WITH_CUDA",
            f"-DCUSPARSE_VERSION={version}",
            "-",
        ],
        input=re.sub("#include .*", "", source),
        text=True,
    )
    assert "cusparseSpMV_bufferSize" in code
    assert ("cusparseSpMV_preprocess" in code) == is_called


@pytest.fixture
def project(tmp_path, ninja):
    """The real build with two tiny sources, in a folder whose name needs quoting."""
    root = tmp_path / "a $project"
    files = {
        "torch_gradops/__init__.py": "",
        "torch_gradops/_version.py": '__version__ = "0"',
        "csrc/cpu/new/engine.h": "int engine();",
        "csrc/cpu/new/engine.cpp": '#include "cpu/new/engine.h"\nint engine() { return 1; }',
        "csrc/ops/new/operator.cpp": "#include <torch/version.h>\nint v = TORCH_VERSION_MAJOR;",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, root)
    (root / "tools").symlink_to(ROOT / "tools")
    return root


def python(project, *arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=project,
        env={**os.environ, "GRADOPS_CUDA": "0", "NINJA_STATUS": "[%f/%t] "},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


IN_PLACE = ("setup.py", "--quiet", "build_ext", "--inplace")


def compiled_by(project, *arguments):
    result = python(project, *arguments)
    assert result.returncode == 0, result.stdout
    return set(re.findall(r"\[\d+/\d+\] compiling (\S+)", result.stdout))


def test_only_what_changed_is_compiled_again(project):
    batches = {f"ops/batch_{i + 1}" for i in range(len(steps.BATCHES))}
    assert compiled_by(project, *IN_PLACE) == {"cpu/new/engine.cpp", *batches}
    upgraded = "import torch; torch.__version__ += '1'; exec(open('setup.py').read())"
    assert compiled_by(project, "-c", upgraded, *IN_PLACE[1:]) == batches
    built = json.loads((project / "torch_gradops" / "_build.json").read_text())
    assert built["torch"] == f"{torch.__version__}1"
    (project / "csrc" / "cpu" / "new" / "engine.h").write_text("int engine();  // edited\n")
    assert compiled_by(project, "-c", upgraded, *IN_PLACE[1:]) == {"cpu/new/engine.cpp"}


def test_the_package_requires_the_torch_that_built_it(project):
    result = python(project, "setup.py", "--quiet", "egg_info")
    assert result.returncode == 0, result.stdout
    needs = (project / "torch_gradops.egg-info" / "requires.txt").read_text().splitlines()
    assert needs[0] == f"torch=={importlib.metadata.version('torch').partition('+')[0]}"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("int x = undeclared;", "error: .*undeclared"),
        ("#include <ATen/Parallel.h>", "error: .*ATen/Parallel.h"),
    ],
    ids=["a mistake", "an engine that includes PyTorch"],
)
def test_a_failed_build_shows_the_compilers_words_and_stamps_nothing(project, code, words):
    (project / "csrc" / "cpu" / "new" / "engine.cpp").write_text(code)
    result = python(project, *IN_PLACE)
    assert result.returncode == 1 and "Traceback" not in result.stdout
    assert re.search(f"(?s){words}.*torch_gradops: the build failed", result.stdout)
    assert not list(project.glob("torch_gradops/_build.json"))
