"""examples/split_graph.py gives each rank the gradients that one rank would get."""

import re
import runpy
import sys

import torch
import torch.nn.functional as F
from helpers import ROOT, run_python
from ranks import Checks, assert_same, draw

import torch_gradops as tg

EXAMPLE = ROOT / "examples" / "split_graph.py"
check = Checks(__file__)


@check
def gradients(mesh):
    example, nodes = runpy.run_path(str(EXAMPLE)), 20
    x = draw(mesh, (nodes, example["WIDTH"])).requires_grad_()
    edge_index = torch.randint(nodes, (2, 90)).to(x.device)
    labels = torch.randint(example["CLASSES"], (nodes,)).to(x.device)
    model = example["SplitSAGE"]().to(x.device, x.dtype)

    first, second = model.layers
    whole = F.cross_entropy(second(first(x, edge_index).relu(), edge_index), labels)
    x_grad, *expected = torch.autograd.grad(whole, [x, *model.parameters()])

    own, edges, own_labels = example["own_part"](x.detach(), edge_index, labels)
    loss = example["backward"](tg.convert(model), own.requires_grad_(), edges, own_labels)
    assert [row.status for row in tg.report(model)] == ["fused", "fused"]
    assert_same(loss, whole.detach())
    assert_same(example["AllRows"].apply(own.grad), x_grad, floor=0)
    for parameter, right in zip(model.parameters(), expected, strict=True):
        assert_same(parameter.grad, right, floor=0)


def test_the_gradients_are_one_ranks(pyg, device):
    check.assert_passed("gradients", device)


def test_it_trains_under_torchrun(pyg):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    result = run_python(*launcher, "--nproc-per-node", 2, EXAMPLE, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 4 and losses[-1] < losses[0] / 2


if __name__ == "__main__":
    check.run_rank(*sys.argv[1:])
