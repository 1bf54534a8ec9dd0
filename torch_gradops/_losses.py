"""Drop-in cross-entropy and log-sum-exp."""

import functools
import inspect
from collections.abc import Callable, Container, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, Parameter

from torch_gradops import _scripted
from torch_gradops._arguments import checked, scripts_as, wide
from torch_gradops._library import ops
from torch_gradops._recording import is_recorded
from torch_gradops._rules import is_distributed, replicated_beside

_logsumexp: Callable[..., Tensor] = ops._logsumexp_over.default
_segment_logsumexp: Callable[..., Tensor] = ops._segment_logsumexp.default


# What a Hugging Face model takes for its own use, and hands on to its loss function.
_MODEL_ARGUMENTS = frozenset(
    "cache_position cu_seq_lens_k cu_seq_lens_q is_causal logits_to_keep max_length_k max_length_q "
    "pad_token_id past_key_values position_ids return_dict seq_idx use_cache".split()
)


def _may_overwrite(logits: Tensor) -> bool:
    return not (
        is_recorded()
        or is_distributed(logits)
        or logits.layout is not torch.strided
        or isinstance(logits, Parameter)
        or isinstance(logits._base, Parameter)
    )


@functools.cache
def _guard_is_shared() -> None:
    """Makes `is_shared` raise for memory that a backward pass took over, instead of aborting."""
    stock = torch.UntypedStorage.is_shared

    def is_shared(storage: torch.UntypedStorage) -> bool:
        if storage.device.type == "cpu" and not storage.resizable():
            storage.data_ptr()  # raises properly
        return bool(stock(storage))

    torch.UntypedStorage.is_shared = is_shared  # type: ignore[method-assign, assignment]


@scripts_as(_scripted.cross_entropy)
@checked
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
    inplace_backward: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`F.cross_entropy`, for one read of `input` each way and one write of its gradient.

    `dtype=torch.float32` gives what `input.float()` would, with no copy. With `inplace_backward`,
    the backward pass may write the gradient over `input`; any later use of `input` then raises.
    The logits are multiplied by `logit_scale`, and then capped as `softcap * tanh(z / softcap)`.
    `z_loss` weighs each row's squared log-sum-exp. Probabilities as targets go to PyTorch.
    """
    if is_distributed(input):
        target, weight = replicated_beside(input, target), replicated_beside(input, weight)
    if inplace_backward not in (False, True):
        raise TypeError("inplace_backward")  # `checked` writes the full message
    inplace_backward = inplace_backward and _may_overwrite(input)
    if inplace_backward and input.is_cpu:
        _guard_is_shared()
    return _scripted.cross_entropy(
        input,
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        dtype,
        inplace_backward,
        logit_scale,
        softcap,
        z_loss,
    )


def _handed_on_by_the_model() -> Container[str]:
    """The keywords that the calling module took as `**kwargs`, such as a batch's other columns."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Module):
        frame = frame.f_back
    arguments = frame and inspect.getargvalues(frame)
    return arguments.locals[arguments.keywords] if arguments and arguments.keywords else ()


def _refuse_unknown_options(given: dict[str, object]) -> None:
    for name, value in given.items():
        if value is None or name in _MODEL_ARGUMENTS or name.startswith("output_"):
            continue
        if torch.compiler.is_dynamo_compiling():
            # Dynamo has no frames to inspect. Unlike a batch's column, an option is a single value.
            is_option = (
                value.dim() == 0
                if isinstance(value, Tensor)
                else not isinstance(value, (list, dict))
            )
        else:
            is_option = name not in _handed_on_by_the_model()
        if is_option:
            raise TypeError(
                f"causal_lm_loss has no option {name}. Its options are class_weight, ignore_index, "
                "inplace_backward and label_smoothing"
            )


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    inplace_backward: bool = False,
    *,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    **_model_arguments: object,
) -> Tensor:
    """A `loss_function` for Hugging Face's causal language models, which casts no logits.

    Each position predicts the next label. `inplace_backward` and `label_smoothing` are those of
    `cross_entropy`, and `class_weight` is its `weight`. Any other option raises a `TypeError`.
    """
    _refuse_unknown_options(_model_arguments)
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if logits.shape[-1] != vocab_size:
        logits = logits.reshape(-1, vocab_size)
    loss = cross_entropy(
        logits.movedim(-1, 1),
        shift_labels.reshape(logits.shape[:-1]).to(logits.device),
        class_weight,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction="mean" if num_items_in_batch is None else "sum",
        dtype=torch.promote_types(logits.dtype, torch.float32),
        inplace_backward=inplace_backward,
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


@scripts_as(_scripted.logsumexp)
@checked
def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """`torch.logsumexp`. Inputs that are not real floating point go to PyTorch."""
    if not input.is_floating_point():
        return torch.logsumexp(input, list(dim) if isinstance(dim, Sequence) else dim, keepdim)
    dims = dim if isinstance(dim, Sequence) else [dim]
    if len(dims) > 1 and is_distributed(input):
        # A sharded dim can't be merged with another.
        _logsumexp(torch.empty(input.shape, device="meta"), dims, keepdim)  # checks the dims
        result = wide(input)
        for each in sorted((d % input.dim() for d in dims), reverse=True):
            result = _logsumexp(result, [each], keepdim)
        return result.to(input.dtype)
    return _logsumexp(input, dims, keepdim)


@scripts_as(_scripted.segment_logsumexp)
@checked
def segment_logsumexp(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Tensor:
    """The log-sum-exp of each group of `segment_softmax`, which takes the place of `dim`.

    A group that is empty, or all `-inf`, gives `-inf` and gradient 0. With `index` alone, finding
    the number of groups waits for the device.
    """
    return _segment_logsumexp(src, index, _scripted.usable_ptr(index, ptr), num_nodes, dim)
