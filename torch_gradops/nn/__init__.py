"""PyG's attention layers, converted from the start. Importing this package imports PyG."""

import torch_geometric.nn as pyg

from torch_gradops.conversion.pyg.versions import TOO_OLD
from torch_gradops.nn._base import ConvertedLayer

if TOO_OLD:
    raise ImportError(TOO_OLD)

__all__ = ["GATConv", "GATv2Conv", "TransformerConv"]


class GATConv(ConvertedLayer, pyg.GATConv):  # type: ignore[misc]
    """`torch_geometric.nn.GATConv`, fused. `edge_index` may also be a `Pattern`."""

    _stock = pyg.GATConv


class GATv2Conv(ConvertedLayer, pyg.GATv2Conv):  # type: ignore[misc]
    """`torch_geometric.nn.GATv2Conv`, fused. `edge_index` may also be a `Pattern`."""

    _stock = pyg.GATv2Conv


class TransformerConv(ConvertedLayer, pyg.TransformerConv):  # type: ignore[misc]
    """`torch_geometric.nn.TransformerConv`, fused. `edge_index` may also be a `Pattern`."""

    _stock = pyg.TransformerConv
