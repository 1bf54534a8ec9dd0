"""One training step of a model of `torch_geometric.nn.models`: forward, loss, backward and Adam."""

import copy
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_gradops
from benchmarks.harness.accuracy import Reference
from benchmarks.harness.case import Call, Problem, Settings
from benchmarks.inputs.data import random, stored_bytes
from benchmarks.inputs.edges import Edges, molecule_edges
from benchmarks.problems.layers import PEER

HEADS, DROPOUT, LEARNING_RATE = 8, 0.5, 1e-3
# These run an MLP on every edge, so they are narrow, and a linear map first embeds the features.
EDGE_MLP_MODELS, EDGE_MLP_WIDTH = ("PNA", "EdgeCNN"), 64
MOLECULES, ATOMS, ATOM_FEATURES, BOND_FEATURES = 128, 25, 39, 10


@dataclass(frozen=True)
class Sizes:
    features: int
    width: int
    depth: int
    classes: int


def _published(name: str, *sizes: int, **options: object) -> nn.Module:
    models = importlib.import_module("torch_geometric.nn.models")
    return cast(nn.Module, getattr(models, name)(*sizes, **options))


class NodeClassifier(nn.Module):
    def __init__(self, name: str, sizes: Sizes, edges: Edges) -> None:
        super().__init__()
        options: dict[str, object] = {"dropout": DROPOUT}
        if name in ("GAT", "GATv2"):
            options |= {"heads": HEADS, "v2": name == "GATv2"}
        if name == "PNA":
            options |= {
                "aggregators": ["mean", "min", "max", "std"],
                "scalers": ["identity", "amplification", "attenuation"],
                "deg": edges.row.bincount(minlength=edges.rows).bincount().cpu(),
            }
        features, width = sizes.features, sizes.width
        self.embed: nn.Module = nn.Identity()
        if name in EDGE_MLP_MODELS:
            features = width = EDGE_MLP_WIDTH
            self.embed = nn.Linear(sizes.features, width)
        kind = name.removesuffix("v2")
        self.body = _published(kind, features, width, sizes.depth, sizes.classes, **options)

    def forward(self, edge_index: Tensor, x: Tensor) -> Tensor:
        return cast(Tensor, self.body(self.embed(x), edge_index))


class MoleculeGIN(nn.Module):
    """It has the depth and width of the Open Graph Benchmark's baseline, and reads no bonds."""

    def __init__(self) -> None:
        super().__init__()
        self.body = _published("GIN", ATOM_FEATURES, 300, 5, dropout=DROPOUT, norm="batch_norm")
        self.pool = importlib.import_module("torch_geometric.nn").global_mean_pool
        self.head = nn.Linear(300, 2)

    def forward(self, edge_index: Tensor, x: Tensor, bonds: Tensor, batch: Tensor) -> Tensor:
        return cast(Tensor, self.head(self.pool(self.body(x, edge_index), batch)))


class MoleculeAttentiveFP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        options = {"num_layers": 2, "num_timesteps": 2, "dropout": 0.2}
        self.body = _published("AttentiveFP", ATOM_FEATURES, 200, 2, BOND_FEATURES, **options)

    def forward(self, edge_index: Tensor, x: Tensor, bonds: Tensor, batch: Tensor) -> Tensor:
        return cast(Tensor, self.body(x, edge_index, bonds, batch))


MOLECULE_MODELS: dict[str, Callable[[], nn.Module]] = {
    "GIN": MoleculeGIN,
    "AttentiveFP": MoleculeAttentiveFP,
}


def _problem(
    stock: nn.Module, edges: Edges, inputs: Sequence[Tensor], labels: Tensor, is_new_graph: bool
) -> Problem:
    """What is checked is the loss before training, without dropout.

    PNA rounds a small deviation down to 0, so single logits can differ from those of float64.
    """
    edge_index = torch.stack([edges.col, edges.row])

    @torch.no_grad()
    def first_loss(network: nn.Module, given: Sequence[Tensor]) -> Tensor:
        return F.cross_entropy(network.eval()(edge_index, *given), labels)

    def training(network: nn.Module) -> Call:
        checked = first_loss(network, inputs)
        optimizer = torch.optim.Adam(network.train().parameters(), LEARNING_RATE)

        def step() -> Tensor:
            graph = edge_index.clone() if is_new_graph else edge_index
            torch.autograd.backward(F.cross_entropy(network(graph, *inputs), labels))
            optimizer.step()
            # Last, so that the gradients count as extra memory.
            optimizer.zero_grad()
            return checked

        return step

    wide_inputs = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
    exact = first_loss(copy.deepcopy(stock).double(), wide_inputs)
    return Problem(
        ours=training(torch_gradops.convert(copy.deepcopy(stock))),
        error=Reference(exact, exact).error,
        dtype=torch.float32,
        min_bytes=stored_bytes(*inputs, *stock.parameters()) + edge_index.nbytes,
        cpu_limit=labels.clone,
        peers={PEER: lambda: training(copy.deepcopy(stock))},
        wall_clock=True,
        measures_memory=True,
        is_slow=True,
    )


def node_step(settings: Settings, name: str, source: Callable[[], Edges], sizes: Sizes) -> Problem:
    """Classifies every node of a graph that stays."""
    edges = source()
    x = random((edges.rows, sizes.features), torch.float32, settings)
    labels = torch.randint(sizes.classes, (edges.rows,), device=settings.device)
    model = NodeClassifier(name, sizes, edges).to(settings.device)
    return _problem(model, edges, [x], labels, is_new_graph=False)


def molecule_step(settings: Settings, name: str) -> Problem:
    """Classifies the molecules of a batch that is new at every step."""
    molecules = max(MOLECULES // settings.shrink, 2)
    edges = molecule_edges(settings.device, molecules, ATOMS)
    x = random((edges.rows, ATOM_FEATURES), torch.float32, settings)
    bonds = random((edges.nnz, BOND_FEATURES), torch.float32, settings)
    batch = torch.arange(edges.rows, device=settings.device) // ATOMS
    labels = torch.randint(2, (molecules,), device=settings.device)
    model = MOLECULE_MODELS[name]().to(settings.device)
    return _problem(model, edges, [x, bonds, batch], labels, is_new_graph=True)
