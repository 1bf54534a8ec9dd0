"""Prints how the package was built, and checks a few gradients on each device."""

import platform
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import torch_gradops
from torch_gradops._library import build, ops

Function = Callable[[Tensor], Tensor]
SIZE = 24


def _pairs(device: str) -> Iterator[tuple[str, Function, Function]]:
    """One function of a square matrix for each engine, beside PyTorch's own."""
    yield "softmax", lambda x: torch_gradops.softmax(x, 0), lambda x: x.softmax(0)
    yield "normalize", torch_gradops.normalize, torch.nn.functional.normalize
    yield "mv", lambda x: torch_gradops.mv(x, x[0]), lambda x: x.mv(x[0])
    ptr = torch.arange(SIZE + 1, device=device) * SIZE
    yield (
        "segment_softmax",
        lambda x: torch_gradops.segment_softmax(x.flatten(), ptr=ptr),
        lambda x: x.softmax(1).flatten(),
    )
    col = torch.arange(SIZE, device=device).repeat(SIZE)
    pattern = torch_gradops.Pattern.from_csr(ptr, col, (SIZE, SIZE))
    yield (
        "sparse_attention",
        lambda x: torch_gradops.sparse_attention(x[:, None], x[:, None], x[:, None], pattern)[:, 0],
        lambda x: (x @ x.T / SIZE**0.5).softmax(1) @ x,
    )


def _gradient(function: Function, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    # PyTorch aborts if a GPU's autograd thread is still freeing tensors when Python exits.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(function(x).square().sum(), x)[0]


def _wrong_gradients(device: str) -> Iterator[str]:
    x = torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(0)).to(device)
    # A unit vector's length has no gradient, so the elements are weighted.
    weights = torch.linspace(1, 2, SIZE, device=device)
    for name, ours, stock in _pairs(device):
        actual, expected = (
            _gradient(lambda t, f=f: f(t).view(-1, SIZE) * weights, t)  # type: ignore[misc]
            for f, t in ((ours, x), (stock, x.double()))
        )
        if not (actual - expected).abs().max() <= 1e-4 * expected.abs().max():
            yield name


def _describe_gpu(index: int) -> str:
    card, (major, minor) = ops._card(index), torch.cuda.get_device_capability(index)
    name = f"cuda:{index} is {torch.cuda.get_device_name(index)}, sm_{major}{minor}"
    if not card["built_for"]:
        return f"{name}; this build has no code for it, so patch() and convert() leave it to stock"
    return (
        f"{name}; it runs the code for sm_{card['built_for']}, with {card['l2_bytes'] >> 20} MB of "
        f"L2 and clusters of {card['cluster_blocks']}"
    )


def main() -> int:
    cuda = f"{build['cuda']}, for {' '.join(build['architectures'])}" if build["cuda"] else None
    print(f"torch_gradops {torch_gradops.__version__}, Python {platform.python_version()}")
    print(f"built for PyTorch {build['torch']}, running {torch.__version__}")
    print(f"CUDA: {cuda or 'none, this is a CPU-only build'}")
    print(f"CPU instruction set: {ops._cpu_isa()}")
    failed = False
    gpus = range(torch.cuda.device_count())
    for index in gpus:
        print(_describe_gpu(index))
    for device in ["cpu", *(f"cuda:{i}" for i in gpus if ops._card(i)["built_for"])]:
        try:
            wrong = ", ".join(_wrong_gradients(device))
            problem = wrong and f"wrong gradient of {wrong}"
        except RuntimeError as error:
            problem = str(error)
        print(f"self-check on {device}: {f'FAILED: {problem}' if problem else 'ok'}")
        failed |= bool(problem)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
