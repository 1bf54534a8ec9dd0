"""The steps of one call of `propagate` or `edge_updater`, on the pattern of its graph."""

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing, aggr

from torch_gradops._messages import SUM
from torch_gradops._pattern import Pattern
from torch_gradops.conversion.adapter import FUSED, Outcome
from torch_gradops.conversion.pyg.graph import is_adjacency, targets_and_sources
from torch_gradops.conversion.pyg.inputs import is_floating
from torch_gradops.conversion.pyg.passing import reducing, utilities
from torch_gradops.conversion.pyg.passing.calls import Call
from torch_gradops.conversion.pyg.passing.hetero import attention_of
from torch_gradops.conversion.pyg.passing.lazy import Form, LazyMessage, computed, spread
from torch_gradops.conversion.pyg.passing.nodes import Nodes
from torch_gradops.conversion.pyg.passing.screening import is_inert, takes_lazy_messages
from torch_gradops.conversion.pyg.passing.selecting import selecting_in_order
from torch_gradops.conversion.pyg.passing.signatures import Signature

OWN_MESSAGE = Outcome("partly fused", "its own message runs on gathered features")
OWN_AGGREGATION = Outcome("partly fused", "its own aggregation runs on the messages")
_OWN_EDGE_UPDATE = Outcome("partly fused", "its own edge_update runs on gathered features")


class Steps:
    def __init__(
        self,
        layer: MessagePassing,
        signature: Signature,
        edges: Tensor,
        nodes: Nodes,
        pattern: Pattern,
        passed: dict[str, object],
        call: Call | None,
    ) -> None:
        self.layer, self.signature, self.edges, self.nodes = layer, signature, edges, nodes
        self.pattern, self.values, self.call = pattern, passed, call
        self.outcome, self.version = FUSED, utilities.version_of(edges)

    def _is_same_graph(self) -> bool:
        return self.version == utilities.version_of(self.edges)

    def update_edges(self) -> object:
        self._gather(is_lazy=False)
        self.outcome = _OWN_EDGE_UPDATE
        return self.layer.edge_update(**self._arguments(0))

    def propagate(self, has_fusable_aggregation: bool) -> object:
        layer, out = self.layer, None
        module = layer._modules.get("aggr_module")
        reducers = reducing.reducers_of(module) if has_fusable_aggregation else []
        attend = attention_of(layer) if len(reducers) == 1 else None
        if attend is not None and reducers[0].reduction == SUM and not self.signature.steps[2]:
            out = attend(layer, self.pattern, {**self.values, **self.nodes.features})
        if out is not None:
            return layer.update(out)

        is_lazy = has_fusable_aggregation and all([is_inert(each) for each in self.values.values()])
        self._gather(is_lazy and takes_lazy_messages(layer))
        arguments = self._arguments(0)
        with selecting_in_order(type(layer).message, self.edges):
            messages = layer.message(**arguments)
        outs = self._reduce(messages, reducers) if self._is_same_graph() else []
        if not outs:
            self.outcome = OWN_AGGREGATION
            out = layer.aggregate(computed(messages), **self._arguments(1))
        else:
            out = module.combine(outs) if type(module) is aggr.MultiAggregation else outs[0]
        if not self.signature.steps[2]:
            return layer.update(out)
        return layer.update(out, **{n: computed(v) for n, v in self._arguments(2).items()})

    def _reduce(self, messages: object, reducers: list[reducing.Reducer]) -> list[Tensor]:
        if isinstance(messages, LazyMessage) and messages.can_be_fused():
            if all([reducing.can_fuse(messages, each) for each in reducers]):
                return [reducing.fuse(messages, each) for each in reducers]
        self.outcome = OWN_MESSAGE
        src, dim = computed(messages), self.layer.node_dim
        if not is_floating(src) or not -src.dim() <= dim < src.dim():
            return []
        dim %= src.dim()
        if src.shape[dim] != self.pattern.nnz or src.device != self.edges.device:
            return []
        if not all([each.fits(src, dim) for each in reducers]):
            return []
        return [reducing.reduce_entries(self.pattern, src, dim, each) for each in reducers]

    def _gather(self, is_lazy: bool) -> None:
        for name, x in self.nodes.features.items():
            is_source = name[-1] == "j"
            found: Tensor | LazyMessage | None = None
            if x is not None:
                dim = self.layer.node_dim % x.dim()
                if not is_floating(x):
                    found = x.index_select(dim, self._indices(is_source))
                elif is_lazy:
                    found = LazyMessage(self.pattern, x, dim, is_source, Form(x.dtype))
                else:
                    found = spread(self.pattern.t() if is_source else self.pattern, x, dim)
            self.values[name] = found

    def _arguments(self, step: int) -> dict[str, object]:
        values = self.values
        names = self.signature.steps[step]
        return {name: values[name] if name in values else self._special(name) for name in names}

    def _indices(self, of_sources: bool) -> Tensor:
        name, edges = "edge_index_j" if of_sources else "edge_index_i", self.edges
        if name not in self.values:
            if is_adjacency(edges):
                index = targets_and_sources(edges)[int(of_sources)]
            else:
                index = edges[int(of_sources != (self.layer.flow == "source_to_target"))]
            if not of_sources and self._is_same_graph():
                utilities.group_by(index, self.pattern, self.call)
            self.values[name] = index
        return self.values[name]  # type: ignore[return-value]

    def _special(self, name: str) -> object:
        """An argument that PyG derives from the graph."""
        nodes = self.nodes
        if name in ("index", "edge_index_i", "edge_index_j"):
            return self._indices(name == "edge_index_j")
        if name in ("size_i", "dim_size", "size_j"):
            return nodes.sources if name == "size_j" else nodes.targets
        if name == "size":
            counts = [nodes.sources, nodes.targets if nodes.are_targets_counted else None]
            return counts if self.layer.flow == "source_to_target" else counts[::-1]
        return self.edges if name == "edge_index" else None


def takes_ptr(edges: Tensor) -> bool:
    """Whether PyG might derive offsets from these edges."""
    return edges.layout is torch.sparse_csr or getattr(edges, "is_sorted", False)
