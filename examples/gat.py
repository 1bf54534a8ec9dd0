"""Train the graph attention network of Veličković et al. (2018) with `gat_attention`.

    python examples/gat.py [--graph FILE.npz] [--epochs N] [--seed S] [--device D]

The file holds the adjacency as CSR (`indptr`, `indices`), the features as CSR (`x_indptr`,
`x_indices`, `x_data`, `x_shape`), the labels `y`, and `train_mask`, `val_mask` and `test_mask`.
examples/graph_file.py says which other forms these may take.
Without a file, the script generates a citation-like graph.
"""

import argparse
import copy
import math
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from graph_file import SPLITS, Arrays, load_arrays
from torch import Tensor, nn

from torch_gradops import Pattern, gat_attention, spmm

HEADS = 8
HEAD_WIDTH = 8
DROPOUT = 0.6
LEARNING_RATE = 0.005
WEIGHT_DECAY = 5e-4
PATIENCE = 100


@dataclass
class Graph:
    """Edges with self-loops, and row-normalised sparse features."""

    edges: Pattern
    features: Pattern
    feature_values: Tensor
    labels: Tensor
    splits: dict[str, Tensor]


def offsets_of(sorted_rows: Tensor, num_rows: int) -> Tensor:
    return torch.searchsorted(sorted_rows, torch.arange(num_rows + 1, device=sorted_rows.device))


def rows_of(offsets: Tensor) -> Tensor:
    return torch.repeat_interleave(offsets.diff())


def generate_arrays(
    nodes: int = 1500, classes: int = 5, words_per_class: int = 60, links: int = 2
) -> Arrays:
    """A graph whose links, and less so whose words, tend to stay within a class."""
    generator = torch.Generator().manual_seed(0)
    node = torch.arange(nodes)
    labels = node % classes

    def draw(per_node: int, choices: int, affinity: float) -> Tensor:
        """Picks from `range(choices)`, where choice `i` belongs to class `i % classes`."""
        pick = torch.randint(choices, (nodes, per_node), generator=generator)
        own_class = torch.rand(nodes, per_node, generator=generator) < affinity
        return torch.where(own_class, pick - pick % classes + labels[:, None], pick)

    cited = draw(links, nodes, affinity=0.8)
    pairs = torch.cat([node[:, None] * nodes + cited, cited * nodes + node[:, None]]).unique()
    vocabulary = classes * words_per_class
    words = (node[:, None] * vocabulary + draw(12, vocabulary, affinity=0.25)).unique()
    return {
        "indptr": offsets_of(pairs // nodes, nodes),
        "indices": pairs % nodes,
        "x_indptr": offsets_of(words // vocabulary, nodes),
        "x_indices": words % vocabulary,
        "x_data": torch.ones(len(words)),
        "x_shape": torch.tensor([nodes, vocabulary]),
        "y": labels,
        "train_mask": node < 20 * classes,
        "val_mask": (node >= 20 * classes) & (node < nodes // 3),
        "test_mask": node >= nodes // 3,
    }


def build_graph(arrays: Arrays, device: torch.device) -> Graph:
    arrays = {key: array.to(device) for key, array in arrays.items()}
    nodes = len(arrays["y"])
    self_loops = torch.arange(nodes, device=device) * (nodes + 1)
    edges = torch.cat([rows_of(arrays["indptr"]) * nodes + arrays["indices"], self_loops]).unique()
    feature_node = rows_of(arrays["x_indptr"])
    value = arrays["x_data"]
    row_sum = value.new_zeros(nodes).index_add_(0, feature_node, value.abs())
    return Graph(
        edges=Pattern.from_coo(edges // nodes, edges % nodes, (nodes, nodes)),
        features=Pattern.from_coo(feature_node, arrays["x_indices"], arrays["x_shape"].tolist()),
        feature_values=value / row_sum.clamp_min(1e-12)[feature_node],
        labels=arrays["y"],
        splits={split: arrays[f"{split}_mask"].nonzero().flatten() for split in SPLITS},
    )


def glorot(*shape: int, fan_in: int, fan_out: int) -> nn.Parameter:
    bound = math.sqrt(6 / (fan_in + fan_out))
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class Attention(nn.Module):
    """Replaces each node's `[heads, width]` features by a weighted mean over its neighbours."""

    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.target_weight = glorot(heads, width, fan_in=width, fan_out=1)
        self.source_weight = glorot(heads, width, fan_in=width, fan_out=1)
        self.score_bias = nn.Parameter(torch.zeros(heads))
        self.bias = nn.Parameter(torch.zeros(heads, width))
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, features: Tensor, edges: Pattern) -> Tensor:
        target_score = (features * self.target_weight).sum(-1) + self.score_bias
        source_score = (features * self.source_weight).sum(-1)
        values = self.dropout(features)
        dropout_p = DROPOUT if self.training else 0.0
        mean: Tensor = gat_attention(target_score, source_score, values, edges, dropout_p=dropout_p)
        return mean + self.bias


class GAT(nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        hidden = HEADS * HEAD_WIDTH
        self.hidden_weight = glorot(
            features, HEADS, HEAD_WIDTH, fan_in=features, fan_out=HEAD_WIDTH
        )
        self.hidden_attention = Attention(HEADS, HEAD_WIDTH)
        self.output_weight = glorot(hidden, classes, fan_in=hidden, fan_out=classes)
        self.output_attention = Attention(1, classes)
        self.dropout = nn.Dropout(DROPOUT)

    def project_inputs(self, graph: Graph) -> Tensor:
        # Each head drops its own inputs. Dropping a zero changes nothing, so zeros are skipped.
        values = self.dropout(graph.feature_values[:, None].expand(-1, HEADS))
        return spmm(graph.features, values, self.hidden_weight)

    def forward(self, graph: Graph) -> Tensor:
        hidden = F.elu(self.hidden_attention(self.project_inputs(graph), graph.edges)).flatten(1)
        projected = self.dropout(hidden) @ self.output_weight
        logits: Tensor = self.output_attention(projected.unsqueeze(1), graph.edges)
        return logits.squeeze(1)


def loss_and_accuracy(model: GAT, graph: Graph, split: str) -> tuple[Tensor, Tensor]:
    nodes = graph.splits[split]
    logits, labels = model(graph).index_select(0, nodes), graph.labels[nodes]
    return F.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()


def evaluate(model: GAT, graph: Graph, split: str) -> tuple[float, float]:
    model.eval()
    with torch.no_grad():
        loss, accuracy = loss_and_accuracy(model, graph, split)
    return loss.item(), accuracy.item()


def train(model: GAT, graph: Graph, epochs: int) -> None:
    """Trains until neither validation loss nor accuracy improves, then restores the best model."""
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    best_loss, best_accuracy, last_gain = math.inf, 0.0, 0
    best_state = copy.deepcopy(model.state_dict())
    for epoch in range(1, epochs + 1):
        model.train()
        optimizer.zero_grad()
        train_loss, _ = loss_and_accuracy(model, graph, "train")
        torch.autograd.backward(train_loss)
        optimizer.step()

        loss, accuracy = evaluate(model, graph, "val")
        if loss <= best_loss and accuracy >= best_accuracy:
            best_state = copy.deepcopy(model.state_dict())
        if loss <= best_loss or accuracy >= best_accuracy:
            last_gain = epoch
        best_loss, best_accuracy = min(loss, best_loss), max(accuracy, best_accuracy)

        exhausted = epoch - last_gain >= PATIENCE
        if epoch % 50 == 0 or epoch in (1, epochs) or exhausted:
            print(
                f"epoch {epoch:4d}  train loss {train_loss.item():.3f}  "
                f"validation loss {loss:.3f}  validation accuracy {accuracy:.3f}",
                flush=True,
            )
        if exhausted:
            break
    model.load_state_dict(best_state)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--graph", type=Path, metavar="FILE.npz")
    parser.add_argument("--epochs", type=int, default=2000, help="at most this many (default 2000)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    try:
        arrays = load_arrays(args.graph) if args.graph else generate_arrays()
    except ValueError as error:
        parser.error(str(error))
    device = torch.device(args.device)
    graph = build_graph(arrays, device)
    nodes, features = graph.features.shape
    print(f"{nodes} nodes, {graph.edges.nnz} edges with self-loops, on {device}")

    torch.manual_seed(args.seed)
    model = GAT(features, int(graph.labels.max()) + 1).to(device)
    train(model, graph, args.epochs)
    print(f"test accuracy: {evaluate(model, graph, 'test')[1]:.3f}")


if __name__ == "__main__":
    main()
