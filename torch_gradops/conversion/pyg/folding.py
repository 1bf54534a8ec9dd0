"""`TransformerConv`'s `lin_edge`, W, applied at the targets: `q·We = Wᵀq·e`, and `Σ aWe = W Σ ae`.

That spares a vector for each edge and head.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch_geometric.nn import TransformerConv

from torch_gradops._library import ops
from torch_gradops._pattern_arrays import may_exceed_int32
from torch_gradops._recording import is_exporting
from torch_gradops.conversion.pyg.graph import Graph
from torch_gradops.conversion.pyg.inputs import dropout_of

_edge_dots: Callable[..., Tensor] = ops._edge_dots.default
_edge_sums: Callable[..., Tensor] = ops._edge_sums.default
_dropout_factors: Callable[..., Tensor] = ops._dropout_factors.default

# Folding works on `[targets, H, edge_dim]`, at about this many times the cost for each element of
# projecting the edge features to `[edges, H, channels]`.
FOLDING_COST = 8
# The passes over a projected element take as long as this many steps of a matrix product.
ELEMENT_COST = 32
# Up to this many projected elements, the passes over them cost less than folding's extra calls.
FEW_ELEMENTS_ON_CPU, FEW_ELEMENTS_ON_GPU = 1 << 15, 1 << 24


def folding_pays(layer: TransformerConv, targets: int, features: Tensor) -> bool:
    (edges, width), heads, channels = features.shape, layer.heads, layer.out_channels
    few = FEW_ELEMENTS_ON_CPU if features.is_cpu else FEW_ELEMENTS_ON_GPU
    excesses = (
        FOLDING_COST * targets * width - edges * channels,
        # Folding's matrix, and the two products with it, run over every pair of heads.
        (2 * targets + ELEMENT_COST) * heads * width - edges * (width + ELEMENT_COST),
    )
    if is_exporting():
        # An exported program takes one route at every size.
        return not any([statically_known_true(excess >= 0) for excess in excesses])
    is_large = torch.compiler.is_compiling() or edges * heads * channels > few
    return bool(is_large and excesses[0] < 0 and excesses[1] < 0)


def _rows(graph: Graph, heads: int, edges: int) -> list[Tensor]:
    """The two sets of rows of csrc/ops/layer/edge_products.cpp."""
    offsets, _, order = graph.pattern._tensors[:3]

    def build() -> tuple[Tensor, Tensor, Tensor]:
        is_wide = may_exceed_int32(heads * (edges + 1 + graph.targets))
        dtype, device = torch.int64 if is_wide else torch.int32, order.device
        first = graph.edge_targets().to(dtype).unsqueeze(1) * heads
        return (
            torch.arange(0, (edges + 1) * heads, heads, dtype=dtype, device=device),
            (first + torch.arange(heads, dtype=dtype, device=device)).flatten(),
            first.new_empty(0),
        )

    by_edge = graph.shared(("heads of each edge", heads), build)
    numbers = order if order.shape[0] > 0 else by_edge[0][:-1] // heads
    return [offsets, numbers, order, *by_edge]


class Folded:
    """One call's edge features, with which each head of a target is multiplied."""

    def __init__(self, layer: TransformerConv, graph: Graph, features: Tensor) -> None:
        self.layer, self.graph, self.features = layer, graph, features
        heads = layer.heads
        # `[H * C, H * width]`, with zeros between the heads. One product with this is much faster
        # than a narrow one for each head.
        by_head = layer.lin_edge.weight.view(heads, layer.out_channels, -1)
        blocks = torch.diag_embed(by_head.permute(1, 2, 0), dim1=0, dim2=2)
        self.blocks = blocks.reshape(heads * layer.out_channels, -1)
        self.rows = _rows(graph, heads, features.shape[0])

    def scores(self, queries: Tensor) -> Tensor:
        """`[targets, H * C]` → `[edges, H]`."""
        vectors = queries @ (self.blocks * self.layer.out_channels**-0.5)
        by_head = vectors.view(-1, self.layer.heads, self.features.shape[1])
        return _edge_dots(by_head, self.features, self.rows)

    def add_values(self, out: Tensor, weights: Tensor, seeds: Tensor | None) -> Tensor:
        """Adds the weighted sums of the projected features, under the attention's dropout mask."""
        if seeds is not None:
            pattern, dropout = self.graph.pattern, dropout_of(self.layer)
            options = self.graph.sources, self.layer.heads, dropout, weights.dtype
            weights = weights * _dropout_factors(seeds, pattern._tensors, *options)
        sums = _edge_sums(weights, self.features, self.rows)
        return torch.addmm(out, sums.flatten(1), self.blocks.T).to(out.dtype)
