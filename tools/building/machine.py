"""Decides what to build on this machine, and says at once what can't be built here."""

import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

import torch
from torch.utils import cpp_extension

OLDEST_TORCH = (2, 9)
OLDEST_ARCHITECTURE = 75
# Used when there is no GPU to ask and TORCH_CUDA_ARCH_LIST is not set.
DEFAULT_ARCHITECTURES = "8.0 9.0+PTX"
CHOICES = ("", "0", "1", "if-gpu")


def note(text: str) -> None:
    print(f"torch_gradops: {text}", file=sys.stderr, flush=True)


def refuse(text: str) -> NoReturn:
    sys.exit(f"torch_gradops: {text}")


def torch_release() -> tuple[int, ...]:
    return tuple(map(int, torch.__version__.split(".")[:2]))


def check_platform() -> None:
    if sys.platform == "win32":
        refuse("Windows is not supported. Build it in WSL 2")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        refuse("free-threaded Python is not supported. Use the usual build of Python")
    if torch_release() < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        refuse(f"PyTorch {oldest} or later is needed, but this is {torch.__version__}")
    if sys.platform != "linux":
        note("only Linux is tested. Here the kernels, if they build, run on one thread")


def cxx() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def check_programs() -> None:
    if not shutil.which("ninja"):
        refuse("ninja was not found. Install it: pip install ninja")
    if not shutil.which(cxx()[0]):
        refuse(f"the C++ compiler {cxx()[0]} was not found. Install GCC or Clang, or set CXX")


def count_jobs() -> int:
    """ninja's own default is two more than the cores, which only takes more memory."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    jobs = os.environ.get("MAX_JOBS") or str(cores or 1)
    if not jobs.isdecimal() or int(jobs) == 0:
        refuse(f"MAX_JOBS must be a number from 1 up, but is {jobs!r}")
    return int(jobs)


def version_tag(with_cuda: bool) -> str:
    """The local part of a wheel's version, such as `+torch2.11.0.cu130`."""
    cuda = "cu" + str(torch.version.cuda).replace(".", "") if with_cuda else "cpu"
    return f"+torch{torch.__version__.partition('+')[0]}.{cuda}"


def torch_requirement(with_cuda: bool) -> str:
    """The version is the one that pip knows, whose local part, such as `+cu128`, names a CUDA."""
    version = importlib.metadata.version("torch")
    return f"torch=={version if with_cuda else version.partition('+')[0]}"


def find_nvcc() -> str | None:
    return shutil.which("nvcc", path=f"{cpp_extension.CUDA_HOME}/bin")


def nvcc_release() -> str:
    banner = subprocess.check_output([str(find_nvcc()), "-V"], text=True)
    return str(re.findall(r"release (\d+\.\d+)", banner)[0])


def _check_nvcc() -> None:
    nvcc, release = find_nvcc(), nvcc_release()
    ours, torchs = release.partition(".")[0], str(torch.version.cuda).partition(".")[0]
    if ours != torchs:
        refuse(
            f"{nvcc} is from CUDA {release}, but PyTorch {torch.__version__} is built for CUDA "
            f"{torch.version.cuda}, and their major versions must match. Set CUDA_HOME to a CUDA "
            f"{torchs} toolkit, or install a PyTorch for CUDA {ours}. GRADOPS_CUDA=0 builds for "
            "the CPU only"
        )


def _supported_architectures(former: list[str]) -> list[str]:
    asks_the_gpus = os.environ.get("TORCH_CUDA_ARCH_LIST", "") in ("", "native")
    if asks_the_gpus and not torch.cuda.is_available():
        if former:
            return former
        os.environ["TORCH_CUDA_ARCH_LIST"] = DEFAULT_ARCHITECTURES
    try:
        asked = [flag.rpartition("code=")[2] for flag in cpp_extension._get_cuda_arch_flags()]
    except ValueError as error:
        refuse(f'{error}. Set TORCH_CUDA_ARCH_LIST to a list such as "{DEFAULT_ARCHITECTURES}"')
    too_old = [code for code in asked if int(re.sub(r"\D", "", code)) < OLDEST_ARCHITECTURE]
    kept = [code for code in asked if code not in too_old]
    if too_old:
        note(
            f"leaving out {' '.join(too_old)}, because the kernels need sm_{OLDEST_ARCHITECTURE}. "
            "On older cards, patch() and convert() leave the stock code in place"
        )
    if "compute" in "".join(too_old) and "compute" not in "".join(kept):
        # That PTX was there for the newer cards that the list does not name.
        kept.append(f"compute_{OLDEST_ARCHITECTURE}")
    return kept


def _reason_against_cuda(choice: str, former: list[str]) -> str | None:
    if choice == "0":
        return "GRADOPS_CUDA is 0"
    if choice == "if-gpu" and not former and not torch.cuda.is_available():
        return "there is no GPU here"
    if torch.version.cuda is None:
        return "this PyTorch is not a CUDA build"
    if cpp_extension.CUDA_HOME is None:
        return "nvcc was not found; put it on PATH or set CUDA_HOME"
    if not find_nvcc():
        return f"{cpp_extension.CUDA_HOME} has no bin/nvcc; set CUDA_HOME to a CUDA toolkit"
    return None


def cuda_architectures(record: Path) -> list[str]:
    """Such as `sm_90` and `compute_90`; none for a build without CUDA.

    `record` describes the library that this build replaces, if there is one. Without a GPU,
    `if-gpu` keeps its architectures.
    """
    choice = os.environ.get("GRADOPS_CUDA", "")
    if choice not in CHOICES:
        refuse(f"GRADOPS_CUDA must be 0, 1 or if-gpu, but is {choice!r}")
    keeps_former = choice == "if-gpu" and record.exists()
    former = json.loads(record.read_text())["architectures"] if keeps_former else []
    reason = _reason_against_cuda(choice, former)
    if reason is None:
        _check_nvcc()
        if architectures := _supported_architectures(former):
            return architectures
        reason = "no architecture is left"
    if choice == "1":
        refuse(f"GRADOPS_CUDA is 1, but {reason}")
    note(f"building for the CPU only, because {reason}")
    return []
