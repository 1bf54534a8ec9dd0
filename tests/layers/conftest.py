"""Every test here needs PyG."""

import pytest


@pytest.fixture(autouse=True)
def needs_pyg(pyg):
    # PyG generates a class's driver for its first layer, and leaves the product with an adjacency
    # out if that layer has several aggregations.
    if "SAGEConv" not in pyg.nn.SAGEConv.propagate.__module__:
        pyg.nn.SAGEConv(1, 1)


@pytest.fixture(params=["composed", "composed-folded", "packed", "packed-folded"])
def regime(request, monkeypatch):
    """The usual eager call is packed into two operators, and any other is composed.

    `TransformerConv` folds its edge features on a large graph.
    """
    home = "torch_gradops.conversion.pyg"
    if request.param.startswith("composed"):
        monkeypatch.setattr(f"{home}.packed.can_pack", lambda *_: False)
    folds = request.param.endswith("folded")
    monkeypatch.setattr(f"{home}.transformer.folding_pays", lambda *_: folds)
