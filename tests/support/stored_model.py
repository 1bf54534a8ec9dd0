"""The model in `data/release_0_3`. Its pickle names this module and this class."""

from functools import partial

import torch
import torch_geometric.nn as pyg

import torch_gradops as tg

NODES, EDGES, WIDTH, EDGE_DIM, CLASSES = 6, 14, 4, 3, 5


class LayersAndLosses(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            kind(WIDTH, WIDTH // 2, heads=2, edge_dim=edge_dim)
            for edge_dim in (None, EDGE_DIM)
            for kind in (pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv)
        )
        self.head = torch.nn.Linear(WIDTH, CLASSES)
        self.loss_function = tg.causal_lm_loss
        self.keeping_loss_function = partial(tg.causal_lm_loss, inplace_backward=False)

    def forward(self, x, edge_attr, edge_index, labels):
        for layer in self.layers:
            x = x + layer(x, edge_index, edge_attr if layer.edge_dim else None).tanh()
        logits = self.head(x)
        sequence = 2 * logits[None]
        return (
            sequence,
            self.loss_function(sequence, labels[None], CLASSES),
            self.keeping_loss_function(logits[None], labels[None], CLASSES, num_items_in_batch=4),
            tg.cross_entropy(logits, labels, label_smoothing=0.1, reduction="none"),
            tg.logsumexp(logits, 1),
            tg.segment_logsumexp(edge_attr, edge_index[1], num_nodes=NODES),
        )


def draw_inputs():
    edge_index = torch.stack([torch.randint(NODES, (EDGES,)), torch.arange(EDGES) % NODES])
    x, edge_attr = torch.randn(NODES, WIDTH).double(), torch.randn(EDGES, EDGE_DIM).double()
    return x, edge_attr, edge_index, torch.randint(CLASSES, (NODES,))
