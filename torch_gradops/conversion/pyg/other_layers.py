"""Gives the report a row for each of PyG's layers that has no fused form."""

from torch.nn import Module
from torch_geometric.nn import MessagePassing

from torch_gradops.conversion.adapter import Outcome

REASON = "only GATConv, GATv2Conv and TransformerConv have a fused form"


class OtherLayers:
    def recognises(self, module: Module) -> bool:
        return isinstance(module, MessagePassing)

    def put_in(self, module: Module) -> str:
        return REASON

    def take_out(self, module: Module) -> None:
        pass

    def outcome(self, module: Module) -> Outcome:
        return Outcome("stock", REASON)
