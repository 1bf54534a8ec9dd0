"""The usual eager call of a layer as two operators: all its linear maps, and then the rest.

Composed of PyTorch's operators, a layer has some 25 autograd nodes, and the GPU waits for the host.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch_geometric.nn import Linear, MessagePassing

from torch_gradops._library import ops
from torch_gradops.conversion.adapter import FUSED, Outcome
from torch_gradops.conversion.pyg.graph import Graph, Result
from torch_gradops.conversion.pyg.inputs import dropout_of
from torch_gradops.conversion.pyg.linear import weight_to_fold
from torch_gradops.conversion.pyg.obstacles import Surroundings

_project: Callable[..., tuple[Tensor, Tensor, Tensor]] = ops._project.default
_packed_attention: Callable[..., tuple[Tensor, Tensor]] = ops._packed_attention.default

MOST_MAPS = 4
# The widest heads that the fused kernels take, as in csrc/core/pattern/attention.h.
MOST_CHANNELS, MOST_FLOAT64_CHANNELS = 1024, 256
# Stacking copies the weights. Up to this many of them, that takes less time than one more call.
FEW_WEIGHTS_ON_CPU, FEW_WEIGHTS_ON_GPU = 1 << 15, 1 << 18
_TOO_WIDE = Outcome("partly fused", "its heads are too wide for one kernel, and take three")


def _has_narrow_heads(layer: MessagePassing, dtype: torch.dtype) -> bool:
    most = MOST_FLOAT64_CHANNELS if dtype is torch.float64 else MOST_CHANNELS
    return bool(layer.out_channels <= most)


def outcome_of(layer: MessagePassing, result: Result) -> Outcome:
    out = result if isinstance(result, Tensor) else result[0]
    return FUSED if _has_narrow_heads(layer, out.dtype) else _TOO_WIDE


def _width_of(lin: Module) -> int:
    weight = lin._parameters["weight"]
    return 0 if weight is None else weight.shape[0]


def can_pack(
    layer: MessagePassing, around: Surroundings, x: Tensor, lins: Sequence[Module]
) -> bool:
    """Whether `x`, on both sides of the edges, may go through `lins` in one product."""
    if around.is_recorded or forward_ad._current_level >= 0:
        return False
    rows, inputs = x.shape
    width = layer.heads * layer.out_channels
    weights = inputs * width * len(lins)
    if not (
        x.layout is torch.strided
        and rows * weights > 0
        # With no more inputs than rows, the copy is no larger than the product.
        and (inputs <= rows or weights <= (FEW_WEIGHTS_ON_CPU if x.is_cpu else FEW_WEIGHTS_ON_GPU))
        and _has_narrow_heads(layer, x.dtype)
        and all([around.is_plain(lin) and _width_of(lin) == width for lin in lins])
    ):
        return False
    parameters = [each for owner in (layer, *lins) for each in owner._parameters.values()]
    return len({each.dtype for each in parameters if each is not None}) == 1


def can_stack(around: Surroundings, lins: Sequence[Linear]) -> bool:
    """Whether compiled code may take one product for maps of the same input, as `project` does."""
    if not (torch.compiler.is_compiling() and all([around.is_plain(lin) for lin in lins])):
        return False
    first = lins[0]
    kind = first.weight.dtype, first.weight.shape, first.bias is None
    return all([(lin.weight.dtype, lin.weight.shape, lin.bias is None) == kind for lin in lins])


def stacked(x: Tensor, lins: Sequence[Linear]) -> tuple[Tensor, ...]:
    bias = None if lins[0].bias is None else torch.cat([lin.bias for lin in lins])
    return F.linear(x, torch.cat([lin.weight for lin in lins]), bias).chunk(len(lins), 1)


def project(
    x: Tensor,
    lins: Sequence[Module],
    atts: Sequence[Tensor | None] = (None, None),
    spare: bool = False,
    scores_only: bool = False,
    returns_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Side by side, each linear map of `x`, and then the first one's scores for each of `atts`.

    With `returns_first`, the second result is the first map's block.
    """
    device = "cpu" if x.is_cpu else "cuda"
    casts = torch.is_autocast_enabled(device) and x.dtype is not torch.float64
    if casts:
        x = x.to(torch.get_autocast_dtype(device))
    absent = [None] * (MOST_MAPS - len(lins))
    # A module's attributes are slow to look up.
    weights: list[Tensor | None] = [lin._parameters["weight"] for lin in lins]
    biases = [lin._parameters["bias"] for lin in lins]
    if atts[0] is not None:
        weights[0] = weight_to_fold(lins[0], x)
    options = scores_only, spare, casts, returns_first
    packed, _, first = _project(x, *weights, *absent, *atts, *biases, *absent, *options)
    return packed, first


def attend(
    layer: MessagePassing,
    graph: Graph,
    score: int,
    packed: Tensor,
    dtype: torch.dtype,
    seeds: Tensor | None,
    has_skip: bool,
    factor: float | None = None,
    bias: Tensor | None = None,
    edge: Tensor | None = None,
    att: Tensor | None = None,
    out_bias: Tensor | None = None,
    return_weights: bool = False,
) -> tuple[Tensor, Tensor]:
    """The `[targets, H * C]` result in `dtype`, with the skip block and `out_bias` added."""
    return _packed_attention(
        *(packed, bias, edge, att, out_bias, graph.pattern._tensors),
        *(score, layer.heads, layer.out_channels, factor, dropout_of(layer), seeds),
        *(has_skip, graph.has_spare, dtype, return_weights),
    )
