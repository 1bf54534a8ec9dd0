"""Train PyG's own two-layer GCN, before and after `convert`.

    python examples/gcn.py [--graph FILE.npz] [--epochs N] [--seed S] [--device D]

The file is one that examples/gat.py takes. Without it, the script generates a graph.
"""

import argparse
import copy
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from gat import generate_arrays, rows_of
from graph_file import Arrays, load_arrays
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GCN

import torch_gradops


def as_data(arrays: Arrays) -> Data:
    x = torch.zeros(arrays["x_shape"].tolist())
    x[rows_of(arrays["x_indptr"]), arrays["x_indices"]] = arrays["x_data"]
    return Data(
        F.normalize(x, p=1),
        torch.stack([arrays["indices"], rows_of(arrays["indptr"])]),
        y=arrays["y"],
        train_mask=arrays["train_mask"],
        test_mask=arrays["test_mask"],
    )


def train(label: str, model: nn.Module, data: Data, epochs: int, seed: int) -> None:
    torch.manual_seed(seed)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    seconds = []
    for _ in range(epochs):
        start = time.perf_counter()
        logits = model(data.x, data.edge_index)
        loss = F.cross_entropy(logits[data.train_mask], data.y[data.train_mask])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        loss.item()  # waits for a GPU
        seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        is_right = model.eval()(data.x, data.edge_index).argmax(1) == data.y
    print(
        f"{label:<10}{1000 * sorted(seconds)[epochs // 2]:7.2f} ms an epoch, "
        f"test accuracy {is_right[data.test_mask].float().mean():.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--graph", type=Path)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        arrays = load_arrays(args.graph) if args.graph else generate_arrays(5000, links=8)
    except ValueError as error:
        parser.error(str(error))

    data = as_data(arrays).to(args.device)
    print(f"PyG's GCN on {data.num_nodes:,} nodes and {data.num_edges:,} edges, on {args.device}")
    torch.manual_seed(args.seed)
    model = GCN(data.num_features, 64, 2, int(data.y.max()) + 1, dropout=0.5).to(args.device)
    train("PyG", copy.deepcopy(model), data, args.epochs, args.seed)

    torch_gradops.convert(model)  # the one line

    train("converted", model, data, args.epochs, args.seed)
    print(torch_gradops.report(model))


if __name__ == "__main__":
    main()
