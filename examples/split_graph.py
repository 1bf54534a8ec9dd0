"""Train on one graph whose rows are split between ranks: one for each GPU, or on the CPU.

    torchrun --standalone --nproc-per-node 2 examples/split_graph.py

Each rank owns an equal range of nodes, and the edges that end in them. Before each layer it
collects every node's features, and then computes only its own rows.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import SAGEConv

import torch_gradops

WIDTH, CLASSES = 32, 4


class AllRows(torch.autograd.Function):
    """Joins the rows of all ranks. Each row's gradient is summed at its owner."""

    @staticmethod
    def forward(ctx: object, own: Tensor) -> Tensor:
        joined = own.new_empty(dist.get_world_size() * len(own), *own.shape[1:])
        dist.all_gather_into_tensor(joined, own.contiguous())
        return joined

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:
        own = grad.new_empty(len(grad) // dist.get_world_size(), *grad.shape[1:])
        dist.reduce_scatter_tensor(own, grad.contiguous())
        return own


class SplitSAGE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([SAGEConv(WIDTH, WIDTH), SAGEConv(WIDTH, CLASSES)])

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        for depth, layer in enumerate(self.layers):
            x = x.relu() if depth else x
            x = layer((AllRows.apply(x), x), edges)  # type: ignore[no-untyped-call]
        return x


def own_part(x: Tensor, edge_index: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The number of nodes must be a multiple of that of the ranks. Targets count from 0."""
    count = len(x) // dist.get_world_size()
    first = dist.get_rank() * count
    sources, targets = edge_index[:, edge_index[1] // count == dist.get_rank()]
    own = slice(first, first + count)
    return x[own], torch.stack([sources, targets - first]), labels[own]


def backward(model: nn.Module, x: Tensor, edges: Tensor, labels: Tensor) -> Tensor:
    """Leaves every rank with the gradients of the whole graph's mean loss, and returns that."""
    loss = F.cross_entropy(model(x, edges), labels) / dist.get_world_size()
    torch.autograd.backward(loss)
    for tensor in (loss.detach(), *(parameter.grad for parameter in model.parameters())):
        dist.all_reduce(tensor)
    return loss.detach()


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    dist.init_process_group("nccl" if has_gpus else "gloo", device_id=device if has_gpus else None)

    # Every rank draws the same graph and the same weights. A node's class shows in its neighbours.
    torch.manual_seed(0)
    nodes = 1000 * dist.get_world_size()
    x, edge_index = torch.randn(nodes, WIDTH), torch.randint(nodes, (2, 10 * nodes))
    votes = torch_gradops.segment_reduce(x[edge_index[0], :CLASSES], edge_index[1], num_nodes=nodes)
    part = [tensor.to(device) for tensor in own_part(x, edge_index, votes.argmax(1))]
    model = torch_gradops.convert(SplitSAGE().to(device))

    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(61):
        optimizer.zero_grad()
        loss = backward(model, *part)
        optimizer.step()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
