"""Forward and backward of PyG's attention layers, converted and as they are."""

import copy
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_gradops
from benchmarks.harness.accuracy import Reference, worst
from benchmarks.harness.case import Problem, Settings
from benchmarks.harness.peers import compiled
from benchmarks.harness.timing import kernel_seconds
from benchmarks.inputs.data import random, stored_bytes
from benchmarks.inputs.edges import Edges
from benchmarks.problems.patched import coarse

PEER = "pyg_layers"
EAGER_PEER = "converted_eager"
# A step may take this many times the GPU's own work, or else the step of one `nn.Linear`.
MOST_OVER_KERNELS, MOST_OVER_LINEAR = 1.2, 2.0


@dataclass(frozen=True)
class Model:
    layer: str
    has_edge_features: bool
    depth: int = 1
    head_width: int = 32
    heads: int = 8
    inputs: int = 128
    edge_dim: int = 16

    @property
    def name(self) -> str:
        return self.layer + ("+edges" if self.has_edge_features else "")


class Stack(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        kind = getattr(importlib.import_module("torch_geometric.nn"), model.layer)
        edge_dim = model.edge_dim if model.has_edge_features else None
        widths = [model.inputs, *[model.heads * model.head_width] * (model.depth - 1)]
        self.layers = nn.ModuleList(
            kind(width, model.head_width, model.heads, edge_dim=edge_dim) for width in widths
        )

    def forward(self, edge_index: Tensor, x: Tensor, edge_attr: Tensor | None = None) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = layer(F.elu(x) if depth else x, edge_index, edge_attr)
        return x


def forward_backward(
    settings: Settings,
    model: Model,
    source: Callable[[], Edges],
    is_new_graph: bool = False,
    is_compiled: bool = False,
    is_limited_by_host: bool = False,
) -> Problem:
    """The features and every parameter get a gradient."""
    edges = source()
    edge_index = torch.stack([edges.col, edges.row])
    stock = Stack(model).to(settings.device)
    # With few bits, a first layer's scores are exact, so float64 takes the same side of each
    # leaky ReLU. Deeper ones and the means that fill self-loops are not.
    stock.load_state_dict({key: coarse(value, 64) for key, value in stock.state_dict().items()})
    has_exact_slopes = model.layer == "TransformerConv" or (
        model.depth == 1 and not model.has_edge_features
    )
    shapes = [(edges.rows, model.inputs), (edges.nnz, model.edge_dim)][
        : 1 + model.has_edge_features
    ]
    features = [coarse(random(s, torch.float32, settings), 4).requires_grad_() for s in shapes]
    grad = random((edges.rows, model.heads * model.head_width), torch.float32, settings)

    def step(forward: Callable[..., Tensor], leaves: list[Tensor], count: int) -> list[Tensor]:
        """The result and the gradient of `x`. The first `count` leaves are the features."""
        out = forward(edge_index.clone() if is_new_graph else edge_index, *leaves[:count])
        return [out.detach(), torch.autograd.grad(out, leaves, grad.to(out.dtype))[0]]

    def call(
        network: nn.Module, forward: Callable[..., Tensor], inputs: list[Tensor] = features
    ) -> Callable[[], list[Tensor]]:
        return partial(step, forward, [*inputs, *network.parameters()], len(inputs))

    wide, ours = copy.deepcopy(stock).double(), torch_gradops.convert(copy.deepcopy(stock))
    exact = call(wide, wide, [tensor.double() for tensor in features])()
    references = [Reference(tensor, tensor.abs().max()) for tensor in exact[: 1 + has_exact_slopes]]

    linear = nn.Linear(model.inputs, grad.shape[1], device=settings.device)
    has_host_limit = is_limited_by_host and settings.device.type == "cuda"

    def linear_step() -> tuple[Tensor, ...]:
        return torch.autograd.grad(linear(features[0]), [features[0], *linear.parameters()], grad)

    def host_limit(linear_seconds: float) -> float:
        on_gpu = kernel_seconds(call(ours, ours))
        return max(MOST_OVER_KERNELS * on_gpu, MOST_OVER_LINEAR * linear_seconds)

    return Problem(
        ours=call(ours, compiled(ours) if is_compiled else ours),
        times_limit=has_host_limit,
        own_limit=host_limit if has_host_limit else None,
        error=lambda results: worst(map(Reference.error, references, results)),
        dtype=torch.float32,
        min_bytes=2 * stored_bytes(*features, grad, *stock.parameters()) + edge_index.nbytes,
        cpu_limit=linear_step if has_host_limit else grad.clone,
        peers={
            PEER: lambda: call(stock, stock),
            "compiled": lambda: call(stock, compiled(stock)),
            EAGER_PEER: lambda: call(ours, ours),
        },
        wall_clock=True,
        measures_memory=True,
    )
