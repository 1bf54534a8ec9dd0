"""Forward and backward of `aggregate`, and of PyG's message-passing layers, converted and not."""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_gradops
from benchmarks.harness import peers
from benchmarks.harness.accuracy import Reference, worst
from benchmarks.harness.case import Call, Problem, Settings
from benchmarks.inputs.data import random, stored_bytes
from benchmarks.inputs.edges import Edges
from benchmarks.inputs.patterns import quietly_sparse
from benchmarks.problems.layers import PEER
from benchmarks.problems.patched import coarse

CSR_PEER, SPMM_PEER = "adjacency", "spmm"
HEADS, RELATIONS, DEGREES = 4, 2, torch.ones(20)
# These have a product with a sparse adjacency, and no kink at which float64 could differ.
LINEAR_LAYERS = ("GCNConv", "SAGEConv", "GINConv")
# Their steps depend on the data, so they don't compile as one graph.
BRANCHING = ("HGTConv", "RGCNConv")
_METADATA = ["node"], [("node", f"kind{i}", "node") for i in range(RELATIONS)]


def _layer(name: str, width: int) -> nn.Module:
    kind = getattr(importlib.import_module("torch_geometric.nn"), name.removesuffix("+max"))
    match name:
        case "GINConv" | "GINEConv":
            layer = kind(nn.Linear(width, width))
        case "EdgeConv":
            layer = kind(nn.Linear(2 * width, width))
        case "SAGEConv+max":
            layer = kind(width, width, aggr="max")
        case "HGTConv" | "HANConv":
            layer = kind(width, width, _METADATA, heads=HEADS)
        case "PNAConv":
            layer = kind(width, width, ["mean", "max"], ["identity"], DEGREES)
        case "RGCNConv":
            layer = kind(width, width, RELATIONS)
        case _:
            layer = kind(width, width)
    return cast(nn.Module, layer)


class Stack(nn.Module):
    def __init__(self, name: str, width: int, depth: int) -> None:
        super().__init__()
        self.name, self.layers = name, nn.ModuleList(_layer(name, width) for _ in range(depth))

    def forward(self, graph: Tensor | dict[object, Tensor], x: Tensor, *by_edge: Tensor) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = F.elu(x) if depth else x
            if isinstance(graph, dict):
                x = layer({"node": x}, graph)["node"]
            else:
                x = layer(x, graph, *by_edge)
        return x


def layers(
    settings: Settings,
    name: str,
    source: Callable[[], Edges],
    width: int = 128,
    depth: int = 1,
    is_new_graph: bool = False,
) -> Problem:
    """The features and every parameter get a gradient."""
    edges = source()
    edge_index = torch.stack([edges.col, edges.row])
    graph: Tensor | dict[object, Tensor] = edge_index
    if name in ("HGTConv", "HANConv"):
        parts = (part.contiguous() for part in edge_index.tensor_split(RELATIONS, 1))
        graph = dict(zip(_METADATA[1], parts, strict=True))
    counts = [edges.rows, edges.nnz][: 1 + (name == "GINEConv")]
    features = [random((n, width), torch.float32, settings).requires_grad_() for n in counts]
    kinds = [torch.randint_like(edges.row, RELATIONS)] if name == "RGCNConv" else []
    grad = random((edges.rows, width), torch.float32, settings)
    stock = Stack(name, width, depth).to(settings.device)

    def call(
        network: nn.Module,
        forward: Callable[..., Tensor],
        given: Tensor | dict[object, Tensor] = graph,
        inputs: list[Tensor] = features,
    ) -> Call:
        leaves = [*inputs, *network.parameters()]

        def step() -> list[Tensor]:
            is_copied = is_new_graph and isinstance(given, Tensor)
            out = forward(edge_index.clone() if is_copied else given, *inputs, *kinds)
            grads = torch.autograd.grad(out, leaves, grad.to(out.dtype), allow_unused=True)
            return [out.detach(), grads[0]]

        return step

    def with_adjacency() -> Call:
        """A repeated edge becomes a weight, which a mean counts once."""
        with quietly_sparse():
            ones = torch.ones(edges.nnz, device=settings.device)
            matrix = torch.sparse_coo_tensor(edge_index.flip(0), ones, (edges.rows, edges.cols))
            return call(stock, stock, matrix.coalesce().to_sparse_csr())

    wide, ours = copy.deepcopy(stock).double(), torch_gradops.convert(copy.deepcopy(stock))
    exact = call(wide, wide, graph, [tensor.double() for tensor in features])()
    references = [Reference(t, t.abs().max()) for t in exact[: 1 + (name in LINEAR_LAYERS)]]
    return Problem(
        ours=call(ours, ours),
        error=lambda results: worst(map(Reference.error, references, results)),
        dtype=torch.float32,
        min_bytes=2 * stored_bytes(*features, grad, *stock.parameters()) + edge_index.nbytes,
        cpu_limit=grad.clone,
        peers={
            PEER: lambda: call(stock, stock),
            CSR_PEER: with_adjacency,
            "compiled": lambda: call(stock, peers.compiled(stock, fullgraph=name not in BRANCHING)),
        },
        wall_clock=True,
        measures_memory=True,
    )


def _scattered(edges: Edges, reduce: str, weights: Tensor, x: Tensor) -> Tensor:
    messages = weights[:, None] * x.index_select(0, edges.col)
    zeros = x.new_zeros(edges.rows, x.shape[1])
    if reduce == "sum":
        return zeros.index_add_(0, edges.row, messages)
    index = edges.row[:, None].expand_as(messages)
    return zeros.scatter_reduce_(0, index, messages, "amax", include_self=False)


def aggregate(
    settings: Settings, reduce: str, source: Callable[[], Edges], width: int, dtype: torch.dtype
) -> Problem:
    """By `"sum"` or `"max"`, with constant weights."""
    edges = source()
    pattern = edges.prepared()
    # With few bits the products are exact, so every contestant finds the same maxima.
    x = coarse(random((edges.cols, width), torch.float32, settings), 8).add(1 / 16).to(dtype)
    weights = torch.randint(1, 3, (edges.nnz,), device=settings.device).to(dtype)
    grad = random((edges.rows, width), dtype, settings)
    formula = partial(_scattered, edges, reduce)
    exact = peers.forward_backward(partial(formula, weights.double()), grad.double(), x.double())()
    references = [Reference(tensor.detach(), tensor.detach().abs().max()) for tensor in exact]

    def both_ways(forward: Callable[[Tensor], Tensor]) -> Call:
        return peers.forward_backward(forward, grad, x)

    def bare_gathers() -> Call:
        walk = importlib.import_module("benchmarks.problems.gather").walk
        walks = walk(edges, [x]), walk(edges.transposed, [grad])
        return lambda: [each() for each in walks]

    return Problem(
        ours=both_ways(lambda t: torch_gradops.aggregate(pattern, t, weights, reduce=reduce)),
        error=lambda results: worst(map(Reference.error, references, results)),
        dtype=dtype,
        min_bytes=2 * (stored_bytes(x, grad, weights) + edges.csr_bytes),
        cpu_limit=grad.clone,
        peers={
            SPMM_PEER: lambda: both_ways(partial(torch_gradops.spmm, pattern, weights)),
            "scatter": lambda: both_ways(partial(formula, weights)),
        },
        gather=bare_gathers,
    )
