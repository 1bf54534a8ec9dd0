"""The usual eager call of a layer as two operators: all its linear maps, and then the rest.

Composed of PyTorch's operators, a layer has some 25 autograd nodes, and the GPU waits for the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from torch_gradops._library import ops
from torch_gradops._pattern import Pattern
from torch_gradops._recording import is_recorded
from torch_gradops._seeds import draw_seeds
from torch_gradops.nn._graph import Graph
from torch_gradops.nn._layer import dropout_of
from torch_gradops.nn._linear import is_plain

_project: Callable[..., tuple[Tensor, Tensor]] = ops._project.default
_packed_attention: Callable[..., tuple[Tensor, Tensor]] = ops._packed_attention.default

MOST_MAPS = 4
# The widest head that the fused kernels take.
MOST_CHANNELS = 256
PLAIN_TENSORS = (Tensor, Parameter)


def can_pack(layer: Any, graph: Graph, x: Tensor, features: Any, lins: Sequence[Any]) -> bool:
    """Whether `x`, on both sides of the edges, and any edge features may go through `lins` so."""
    return (
        not is_recorded()
        and forward_ad._current_level < 0
        and type(x) in PLAIN_TENSORS
        and x.layout is torch.strided
        and x.numel() > 0
        and 0 < layer.out_channels <= MOST_CHANNELS
        and all([is_plain(lin) for lin in lins])
        and (features is None or (type(features) in PLAIN_TENSORS and is_plain(layer.lin_edge)))
        and not (isinstance(graph.given, Pattern) and graph.given._uncoalesced)
    )


def product(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] = (),
    atts: Sequence[Tensor | None] = (None, None),
    spare: bool = False,
    scores_only: bool = False,
) -> Tensor:
    """Side by side, each linear map of `x`, and then the first one's scores for each of `atts`."""
    device = "cpu" if x.is_cpu else "cuda"
    casts = torch.is_autocast_enabled(device) and x.dtype is not torch.float64
    if casts:
        x = x.to(torch.get_autocast_dtype(device))
    absent = [None] * MOST_MAPS
    maps = *weights, *absent[len(weights) :], *atts, *biases, *absent[len(biases) :]
    return _project(x, *maps, scores_only, spare, casts)[0]


def pack(x: Tensor, lins: Sequence[Any], **options: Any) -> Tensor:
    # A module's attributes are slow to look up.
    parameters = [lin._parameters for lin in lins]
    return product(
        x, [own["weight"] for own in parameters], [own["bias"] for own in parameters], **options
    )


def attend(
    layer: Any,
    graph: Graph,
    score: int,
    packed: Tensor,
    dtype: torch.dtype,
    *,
    has_skip: bool,
    factor: float | None = None,
    bias: Tensor | None = None,
    edge: Tensor | None = None,
    att: Tensor | None = None,
    out_bias: Tensor | None = None,
    return_weights: bool = False,
) -> tuple[Tensor, Tensor]:
    """The `[targets, H * C]` result in `dtype`, with the skip block and `out_bias` added."""
    dropout = dropout_of(layer)
    return _packed_attention(
        *(packed, bias, edge, att, out_bias, graph.pattern._tensors),
        *(score, layer.heads, layer.out_channels, factor, dropout, draw_seeds(packed, dropout)),
        *(has_skip, graph.has_spare, dtype, return_weights),
    )
