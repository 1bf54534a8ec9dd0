"""One call of each of PyG's `MessagePassing` classes. Running it rewrites the docs' table."""

import importlib
import pkgutil
import re
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from helpers import ROOT
from torch import nn

import torch_gradops as tg

WIDTH, EDGE_WIDTH, RELATIONS = 8, 3, 3
METADATA = ["a", "b"], [("a", "to", "b"), ("b", "to", "b"), ("b", "back", "a")]
# These have a table of their own.
ATTENTION = ("GATConv", "GATv2Conv", "TransformerConv")


class Inputs:
    """Arguments by name. The graph has a hub, self-loops, repeated edges and a lonely node."""

    def __init__(self, device, dtype=torch.float64, nodes=12, edges=60):
        self.device, self.dtype, self.nodes, self.edges = device, dtype, nodes, edges
        self.edge_index = self.graph()

    def graph(self):
        index = torch.randint(self.nodes - 1, (2, self.edges))
        index[1, self.edges * 3 // 4 :] = 1
        index[:, :4] = torch.tensor([[2, 1, 1, 0], [2, 3, 3, 0]])
        return index.to(self.device)

    def draw(self, *shape, then=lambda t: t):
        return then(torch.randn(shape) + 0.5).to(self.device, self.dtype).requires_grad_()

    def labels(self, count, kinds):
        return torch.randint(kinds, (count,)).to(self.device)

    def __call__(self, name):
        n, e = self.nodes, self.edges
        return {
            "x": lambda: self.draw(n, WIDTH),
            "layers": lambda: self.draw(n, 2, WIDTH),
            "vectors": lambda: self.draw(n, 8, WIDTH),
            "pos": lambda: self.draw(n, 3),
            "pair": lambda: self.draw(n, 2 * WIDTH),
            "z": lambda: self.labels(n, 2),
            "index": lambda: self.edge_index,
            "other": self.graph,
            "mesh": lambda: torch.stack(
                [self.labels(4 * n, n), torch.arange(4 * n, device=self.device) // 4]
            ),
            "weight": lambda: self.draw(e, then=torch.sigmoid),
            "column": lambda: self.draw(e, 1),
            "attr": lambda: self.draw(e, EDGE_WIDTH, then=torch.sigmoid),
            "wide": lambda: self.draw(e, WIDTH),
            "type": lambda: self.labels(e, RELATIONS),
            "xs": lambda: {kind: self.draw(n, WIDTH) for kind in METADATA[0]},
            "indices": lambda: {relation: self.graph() for relation in METADATA[1]},
        }[name]()


class Case(NamedTuple):
    build: Callable  # of the class
    arguments: str = "x index"


def mlp(inputs, outputs=WIDTH):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh())


def sized(arguments="x index", *rest, **options):
    return Case(lambda kind: kind(WIDTH, WIDTH, *rest, **options), arguments)


def made(arguments, *given, **options):
    """A callable among `given` makes an argument anew."""
    return Case(lambda k: k(*(g() if callable(g) else g for g in given), **options), arguments)


def of(inputs, outputs=WIDTH):
    return lambda: mlp(inputs, outputs)


def graphgym(*rest):
    def build(kind):
        options = {"agg": "add", "normalize_adj": True, "self_msg": "add", "msg_direction": "both"}
        config = SimpleNamespace(gnn=SimpleNamespace(**options))
        module = importlib.import_module(kind.__module__)
        module.cfg = module.cfg or config
        with mock.patch.object(module, "cfg", config):
            return kind(WIDTH, WIDTH, *rest)

    return build


def without_loops(build):
    def unnormalised(kind):
        layer = build(kind)
        layer.normalize = False
        return layer

    return unnormalised


PNA = ["mean", "min", "max", "std"], ["identity", "amplification"], torch.tensor([1, 3, 5, 2])
VISNET = made("x vectors index weight wide wide", 2, WIDTH, 5.0, None, False)
CASES = {
    "AGNNConv": made("x index"),
    "APPNP": made("x index", 3, 0.2),
    "ARMAConv": sized(num_stacks=2, num_layers=2),
    "CFConv": sized("x index weight attr", WIDTH, mlp(EDGE_WIDTH), 5.0),
    "CGConv": made("x index attr", WIDTH, EDGE_WIDTH),
    "ChebConv": sized("x index weight", 3),
    "ClusterGCNConv": sized(diag_lambda=0.5),
    "DNAConv": made("layers index", WIDTH, heads=2),
    "Decoder": made("x index wide x column", 4 * WIDTH, WIDTH, 0.0),
    "DynamicEdgeConv": made("x", of(2 * WIDTH), 3),
    "EGConv": sized(aggregators=["symnorm", "max", "mean"], num_heads=2),
    "EdgeConv": made("x index", of(2 * WIDTH)),
    "Encoder": made("x index wide", 3 * WIDTH, WIDTH, 0.0),
    "FAConv": made("x x index", WIDTH),
    "FastRGCNConv": sized("x index type", RELATIONS),
    "FeaStConv": sized(heads=2),
    "FiLMConv": sized("x index type", RELATIONS),
    "FusedGATConv": Case(lambda kind: kind(WIDTH, WIDTH, add_self_loops=False)),
    "GATConv": sized(heads=2),
    "GATEConv": sized("x index attr", EDGE_WIDTH),
    "GATv2Conv": sized(heads=2),
    "GCN2Conv": made("x x index", WIDTH, 0.1),
    "GCNConv": sized(),
    "GENConv": sized("x index attr", edge_dim=EDGE_WIDTH, learn_t=True, norm="layer"),
    "GINConv": made("x index", of(WIDTH), train_eps=True),
    "GINEConv": made("x index wide", of(WIDTH)),
    "GMMConv": sized("x index attr", EDGE_WIDTH, 2),
    "GatedGraphConv": made("x index weight", WIDTH, 2),
    "GeneralConv": sized("x index attr", EDGE_WIDTH, attention=True, heads=2),
    "GeneralConvLayer": Case(graphgym(), "x index weight"),
    "GeneralEdgeConvLayer": Case(without_loops(graphgym(WIDTH)), "x index weight wide"),
    "GraphConv": sized("x index weight"),
    "GravNetConv": sized("x", 3, 4, 3),
    "HANConv": sized("xs indices", METADATA, heads=2),
    "HEATConv": sized("x index z type attr", 2, RELATIONS, 4, EDGE_WIDTH, 4, heads=2),
    "HGTConv": sized("xs indices", METADATA, heads=2),
    "HypergraphConv": sized(),
    "LEConv": sized("x index weight"),
    "LGConv": made("x index"),
    "LPAttLayer": sized("index pair x wide", None, 1, 0.0),
    "LabelPropagation": made("x index", 2, 0.5),
    "MFConv": sized(),
    "MeshCNNConv": sized("x mesh"),
    "MixHopConv": sized(),
    "NNConv": sized("x index attr", mlp(EDGE_WIDTH, WIDTH * WIDTH)),
    "NeighborEmbedding": made("z x index weight attr", WIDTH, EDGE_WIDTH, 5.0),
    "PANConv": sized("x index", 2),
    "PDNConv": sized("x index attr", EDGE_WIDTH, 4),
    "PNAConv": sized("x index attr", *PNA, edge_dim=EDGE_WIDTH, towers=2),
    "PPFConv": made("x pos pos index", of(WIDTH + 4), add_self_loops=False),
    "PointGNNConv": made("x pos index", of(WIDTH, 3), of(WIDTH + 3), of(WIDTH)),
    "PointNetConv": made("x pos index", of(WIDTH + 3)),
    "PointTransformerConv": sized("x pos index"),
    "RGATConv": sized("x index type", RELATIONS, heads=2),
    "RGCNConv": sized("x index type", RELATIONS),
    "ResGatedGraphConv": sized(),
    "SAGEConv": sized(),
    "SGConv": sized(K=2),
    "SSGConv": sized("x index", 0.1, K=2),
    "SignedConv": sized("x index other", True),
    "SimpleConv": made("x index weight"),
    "SparseLinear": made("index weight", 12, WIDTH),
    "SplineConv": sized("x index attr", EDGE_WIDTH, 2),
    "SuperGATConv": sized("x index other", heads=2),
    "TAGConv": sized(),
    "TransformerConv": sized(heads=2),
    "ViS_MP": VISNET,
    "ViS_MP_Vertex": VISNET,
    "WLConvContinuous": made("x index weight"),
}


def installed_classes():
    import torch_geometric

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for found in pkgutil.walk_packages(torch_geometric.__path__, "torch_geometric."):
            file = getattr(found.module_finder.find_spec(found.name), "origin", None)
            with open(file) as source:
                if "(MessagePassing)" in source.read():
                    importlib.import_module(found.name)
    classes, waiting = {}, [torch_geometric.nn.MessagePassing]
    while waiting:
        below = waiting.pop().__subclasses__()
        waiting += below
        classes |= {k.__name__: k for k in below if k.__module__.startswith("torch_geometric.")}
    return classes


def layer_and_arguments(kind, inputs):
    """Raises an ImportError if the class needs a package that is not there."""
    case = CASES[kind.__name__]
    layer = case.build(kind).to(inputs.device, inputs.dtype)
    arguments = [inputs(name) for name in case.arguments.split()]
    if kind.__name__ == "PANConv":
        layer(*arguments)  # it finds out only now
    return layer, arguments


def table():
    """Of the classes that `torch_geometric.nn` exports."""
    import torch_geometric.nn

    rows = {}
    for name, kind in sorted(installed_classes().items()):
        if getattr(torch_geometric.nn, name, None) is not kind:
            continue
        try:
            layer, arguments = layer_and_arguments(kind, Inputs("cpu", torch.float32))
        except ImportError:
            continue
        tg.convert(layer)(*arguments)
        [row] = [row for row in tg.report(layer) if row.name == ""]
        rows.setdefault((row.status, row.reason), []).append(f"`{name}`")
    lines = [f"| {' | '.join(key)} | {', '.join(names)} |" for key, names in sorted(rows.items())]
    return "\n".join(["| status | reason | layers |", "|---|---|---|", *lines]).replace(
        "|  |", "| |"
    )


DOC = ROOT / "docs" / "layers.md"
TABLE_IN_DOC = re.compile(r"\| status \| reason \| layers \|(\n\|.*)+")

if __name__ == "__main__":
    DOC.write_text(TABLE_IN_DOC.sub(table(), DOC.read_text()))
