"""What `torch.jit.script` compiles for the drop-in functions. It has no keyword-only defaults.

Eager `cross_entropy` runs the same code.
"""

# mypy: disable-error-code="no-any-return"

import torch
from torch import Tensor


def _any_softmax(
    input: Tensor, dim: int, log: bool, safe: bool, dtype: torch.dtype | None
) -> Tensor:
    if input.layout == torch.strided:
        return torch.ops.gradops._softmax(input, dim, log, safe, dtype)
    return torch.ops.gradops._sparse_softmax(input, dim, log, safe, dtype)


def softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, safe: bool = False
) -> Tensor:
    return _any_softmax(input, dim, False, safe, dtype)


def log_softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, safe: bool = False
) -> Tensor:
    return _any_softmax(input, dim, True, safe, dtype)


def usable_ptr(index: Tensor | None, ptr: Tensor | None) -> Tensor | None:
    """PyG's layers give `ptr` leading dims unless `dim` is 0. Its softmax then uses `index`."""
    if index is not None and ptr is not None and ptr.dim() > 1:
        return None
    return ptr


def segment_softmax(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
    safe: bool = False,
) -> Tensor:
    ptr = usable_ptr(index, ptr)
    return torch.ops.gradops._segment_softmax(src, index, ptr, num_nodes, dim, False, safe)


def segment_log_softmax(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
    safe: bool = False,
) -> Tensor:
    ptr = usable_ptr(index, ptr)
    return torch.ops.gradops._segment_softmax(src, index, ptr, num_nodes, dim, True, safe)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    if input.layout != torch.strided:
        layouts = [torch.sparse_coo, torch.sparse_csr]
        if input.layout not in layouts or not (input.is_floating_point() or input.is_complex()):
            return torch.mv(input, vec)
    return torch.ops.gradops._mv(input, vec)


def mm(input: Tensor, other: Tensor) -> Tensor:
    layouts = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]
    is_sparse = input.layout in layouts and other.layout == torch.strided
    if is_sparse and (input.is_floating_point() or input.is_complex()):
        return torch.ops.gradops._mm(input, other)
    return torch.mm(input, other)


def trunc(input: Tensor) -> Tensor:
    return torch.ops.gradops._trunc(input)


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    if p != 2 or not input.is_floating_point():
        return torch.nn.functional.normalize(input, p, dim, eps)
    return torch.ops.gradops._normalize(input, dim, eps)[0]


def l2_normalize(input: Tensor, dim: int = -1, eps: float = 1e-10) -> Tensor:
    return torch.ops.gradops._normalize(input, dim, eps, True)[0]


def values(input: Tensor) -> Tensor:
    return torch.ops.gradops._values(input)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
    inplace_backward: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    is_scaled = logit_scale != 1 or softcap is not None or z_loss != 0
    has_probabilities = target.is_floating_point() and target.shape == input.shape
    widens = False
    if dtype is not None and dtype != input.dtype:
        is_narrow = input.dtype == torch.bfloat16 or input.dtype == torch.float16
        widens = dtype == torch.float32 and is_narrow and not has_probabilities
        if not widens:
            input = input.to(dtype)
    if has_probabilities:
        if is_scaled:
            raise ValueError(
                "cross_entropy: logit_scale, softcap and z_loss need class indices as targets"
            )
        return torch.nn.functional.cross_entropy(
            input, target, weight, None, ignore_index, None, reduction, label_smoothing
        )
    if input.dim() == 1 and target.dim() == 1 and target.shape[0] == 1:
        target = target[0]
    if is_scaled:
        return torch.ops.gradops._scaled_cross_entropy(
            input,
            target,
            weight,
            ignore_index,
            reduction,
            label_smoothing,
            logit_scale,
            softcap,
            z_loss,
            widens,
        )
    # The reduction, as PyTorch's operators number it.
    number = 1 if reduction == "mean" else 0 if reduction == "none" else 2
    if number == 2 and reduction != "sum":
        raise ValueError(
            f"cross_entropy: reduction must be 'none', 'mean' or 'sum', but is '{reduction}'"
        )
    # Scripted code can't guard the logits as `_losses.cross_entropy` does.
    if inplace_backward and not torch.jit.is_scripting():  # type: ignore[attr-defined]
        return torch.ops.gradops._overwriting_cross_entropy(
            input, target, weight, ignore_index, number, label_smoothing, widens, True
        )[0]
    return torch.ops.gradops._cross_entropy(
        input, target, weight, ignore_index, number, label_smoothing, widens, False
    )[0]


def logsumexp(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    if not input.is_floating_point():
        return torch.logsumexp(input, dim, keepdim)
    return torch.ops.gradops._logsumexp_over(input, [dim], keepdim)


def segment_reduce(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
    reduce: str = "sum",
) -> Tensor:
    usable = usable_ptr(index, ptr)
    return torch.ops.gradops._segment_reduce(src, index, usable, num_nodes, dim, reduce)


def segment_logsumexp(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Tensor:
    return torch.ops.gradops._segment_logsumexp(src, index, usable_ptr(index, ptr), num_nodes, dim)
