"""The steps of a transformer's block between its matrix products and its attention."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_gradops._arguments import checked
from torch_gradops._library import ops

_gate: Callable[..., Tensor] = ops._gate.default
_norm: Callable[..., Tensor] = ops._norm.default
_rotary: Callable[..., Tensor] = ops._rotary.default

# As csrc/core/block/gate.h numbers them.
ACTIVATIONS = {"silu": 0, "gelu": 1, "gelu_tanh": 2}


def _as_shape(given: int | Sequence[int]) -> Sequence[int]:
    return (given,) if isinstance(given, (int, torch.SymInt)) else given


@checked
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
) -> Tensor:
    """`F.rms_norm`, scaled by `weight + weight_offset`. The result is rounded once."""
    return _norm(input, weight, None, _as_shape(normalized_shape), eps, weight_offset, False)


@checked
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`F.layer_norm`. The result is rounded once."""
    if eps is None:
        raise TypeError("eps")  # `checked` writes the full message
    return _norm(input, weight, bias, _as_shape(normalized_shape), eps, 0.0, True)


@checked
def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`, for `"silu"`, `"gelu"` or `"gelu_tanh"`. It saves only the two."""
    if not isinstance(activation, str):
        raise TypeError("activation")  # `checked` writes the full message
    if activation not in ACTIVATIONS:
        known = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(
            f"gated_activation: activation is {activation!r}, but must be one of {known}"
        )
    return _gate(gate, up, ACTIVATIONS[activation])


@checked
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """`x * cos + rotate(x) * sin` on the first `cos.shape[-1]` channels. The rest pass through.

    `rotate` turns the halves `(a, b)` into `(-b, a)`, or with `interleaved` each adjacent pair.
    """
    return _rotary(x, cos, sin, interleaved, False)
