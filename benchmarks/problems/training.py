"""One training epoch of a two-layer graph attention network, against PyG's `GATConv`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_gradops
from benchmarks.harness.accuracy import Reference
from benchmarks.harness.case import Call, Problem, Settings
from benchmarks.inputs.data import random, stored_bytes
from benchmarks.inputs.edges import Edges, file_edges, generated_edges
from benchmarks.problems import edge_references

HEADS = 8
DROPOUT = 0.6
LEARNING_RATE = 0.005
WEIGHT_DECAY = 5e-4


@dataclass(frozen=True)
class Task:
    edges: Edges
    features: Tensor
    train_nodes: Tensor
    train_labels: Tensor
    classes: int
    head_width: int


def cora_task(settings: Settings, path: Path) -> Task:
    """With self-loops and row-normalised features, as in the paper."""
    loaded = importlib.import_module("examples.graph_file").load_arrays(path)
    arrays = {key: array.to(settings.device) for key, array in loaded.items()}
    links = file_edges(path, settings.device)
    node = torch.arange(links.rows, device=settings.device)
    edges = Edges(torch.cat([links.row, node]), torch.cat([links.col, node]), len(node), len(node))
    features = torch.zeros(arrays["x_shape"].tolist(), device=settings.device)
    owner = torch.repeat_interleave(arrays["x_indptr"].diff())
    features[owner, arrays["x_indices"]] = arrays["x_data"]
    train, labels = node[arrays["train_mask"]], arrays["y"]
    classes = int(labels.max()) + 1
    return Task(edges, F.normalize(features, p=1), train, labels[train], classes, head_width=8)


def generated_task(settings: Settings, inputs: int = 128, classes: int = 40) -> Task:
    edges = generated_edges("skewed", settings.shrink, settings.device)
    features = random((edges.rows, inputs), torch.float32, settings)
    train = torch.arange(0, edges.rows, 2, device=settings.device)
    return Task(edges, features, train, torch.randint_like(train, classes), classes, head_width=32)


class FusedLayer(nn.Module):
    """Names its parameters as `GATConv` does, so that each loads the other's state."""

    def __init__(self, inputs: int, width: int, heads: int) -> None:
        super().__init__()
        self.lin = nn.Linear(inputs, heads * width, bias=False)
        self.att_dst = nn.Parameter(torch.randn(1, heads, width) * width**-0.5)
        self.att_src = nn.Parameter(torch.randn(1, heads, width) * width**-0.5)
        self.bias = nn.Parameter(torch.zeros(heads * width))

    def forward(self, x: Tensor, graph: "torch_gradops.Pattern | Edges") -> Tensor:
        """Given `Edges`, it is the float64 reference, which has no dropout."""
        v = self.lin(x).unflatten(1, self.att_src.shape[1:])
        scores = (v * self.att_dst).sum(-1), (v * self.att_src).sum(-1)
        if isinstance(graph, Edges):
            out = edge_references.gat_output(graph, *scores, v)
        else:
            out = torch_gradops.gat_attention(*scores, v, graph, dropout_p=DROPOUT * self.training)
        return out.flatten(1) + self.bias


class Network(nn.Module):
    def __init__(self, task: Task, layer: Callable[..., nn.Module], graph: object) -> None:
        super().__init__()
        self.hidden = layer(task.features.shape[1], task.head_width, HEADS)
        self.output = layer(HEADS * task.head_width, task.classes, 1)
        self.dropout = nn.Dropout(DROPOUT)
        self.graph = graph
        self.to(task.features.device)

    def forward(self, x: Tensor) -> Tensor:
        x = F.elu(self.hidden(self.dropout(x), self.graph))
        logits: Tensor = self.output(self.dropout(x), self.graph)
        return logits


def _epoch(task: Task, network: Network) -> Call:
    """The call returns the network that it trains."""
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    def call() -> Network:
        logits = network(task.features).index_select(0, task.train_nodes)
        torch.autograd.backward(F.cross_entropy(logits, task.train_labels))
        optimizer.step()
        # Last, so that the gradients count as extra memory.
        optimizer.zero_grad()
        return network

    return call


def _error(task: Task, network: Network) -> float:
    """Of the logits, without dropout, at the weights that training has reached."""
    exact_network = Network(task, FusedLayer, task.edges).double().eval()
    exact_network.load_state_dict(network.state_dict())
    with torch.no_grad():
        exact, logits = exact_network(task.features.double()), network.eval()(task.features)
    network.train()
    return Reference(exact, exact.abs().max()).error(logits)


def gat(source: Callable[[], Task]) -> Problem:
    task = source()
    ours = Network(task, FusedLayer, task.edges.prepared())
    initial_state = {name: tensor.clone() for name, tensor in ours.state_dict().items()}

    def gatconv() -> Call:
        conv = importlib.import_module("torch_geometric.nn").GATConv
        # By default it would add the self-loops again in every call.
        layer = partial(conv, dropout=DROPOUT, add_self_loops=False)
        network = Network(task, layer, torch.stack([task.edges.col, task.edges.row]))
        network.load_state_dict(initial_state)
        return _epoch(task, network)

    return Problem(
        ours=_epoch(task, ours),
        error=partial(_error, task),
        dtype=torch.float32,
        min_bytes=stored_bytes(task.features, *ours.parameters()) + task.edges.csr_bytes,
        cpu_limit=task.features.clone,
        peers={"pyg_gatconv": gatconv},
        wall_clock=True,
        measures_memory=True,
    )
