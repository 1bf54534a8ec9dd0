"""Train a stock PyG model with edge features on mini-batches, before and after `convert`.

    python examples/convert_pyg.py [--steps N] [--hidden WIDTH] [--device D]

The graphs are generated point clouds. The task is to predict the mean distance from each point to
its neighbours.
"""

import argparse
import copy
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GAT

import torch_gradops

POINTS, NEIGHBOURS, GRAPHS, BATCH_SIZE = 100, 16, 64, 16


def point_cloud() -> Data:
    points = torch.randn(POINTS, 3) * (0.5 + torch.rand(()))
    distances, nearest = torch.cdist(points, points).topk(NEIGHBOURS + 1, largest=False)
    sources, targets = nearest[:, 1:].flatten(), torch.arange(POINTS).repeat_interleave(NEIGHBOURS)
    edge_attr = torch.cat([points[sources] - points[targets], distances[:, 1:].reshape(-1, 1)], 1)
    edge_index = torch.stack([sources, targets])
    return Data(points, edge_index, edge_attr, y=distances[:, 1:].mean(1, keepdim=True))


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """The most memory that a step holds beyond what was there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.function_events, key=lambda event: event.time_range.start)
    return int(max(itertools.accumulate(event.self_cpu_memory_usage for event in events)))


def train(label: str, model: nn.Module, batches: list[Any], steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    upcoming, device = itertools.cycle(batches), next(model.parameters()).device

    def step() -> Tensor:
        # A copy, as a loader would give: the graph is new at every step.
        batch = next(upcoming).clone()
        out = model(batch.x, batch.edge_index, edge_attr=batch.edge_attr)
        loss = nn.functional.mse_loss(out, batch.y)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    first = step().item()
    peak = peak_bytes(step, device)
    start = time.perf_counter()
    last = [step() for _ in range(steps)][-1].item()
    milliseconds = 1000 * (time.perf_counter() - start) / steps
    print(
        f"{label:<10}{milliseconds:7.2f} ms a step, peak {peak / 1e6:.1f} MB, "
        f"loss {first:.4f} -> {last:.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--hidden", type=int, default=256, help="a multiple of the 8 heads")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    loader = DataLoader([point_cloud() for _ in range(GRAPHS)], BATCH_SIZE)
    batches = [batch.to(args.device) for batch in loader]
    model = GAT(3, args.hidden, 3, out_channels=1, heads=8, edge_dim=4).to(args.device)

    train("PyG", copy.deepcopy(model), batches, args.steps)
    torch_gradops.convert(model)
    train("converted", model, batches, args.steps)


if __name__ == "__main__":
    main()
