"""Converted layers and a `Pattern`'s functions under CUDA graphs and selective checkpointing."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from layer_twins import EDGE_DIM, EDGES, INPUTS, LAYERS, NODES, assert_same, draw, edges, twins
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_gradops as tg

aten = torch.ops.aten
ways = pytest.mark.parametrize("way", ["make_graphed_callables", "reduce-overhead"])


def graphed(way, model, inputs):
    if way == "reduce-overhead":
        torch.compiler.reset()
        return torch.compile(model, mode=way, fullgraph=True)
    samples = tuple(x.detach().clone().requires_grad_(x.requires_grad) for x in inputs)
    return torch.cuda.make_graphed_callables(model, samples, allow_unused_input=True)


def assert_trains_alike(model, twin, draw_inputs, **tolerances):
    for _ in range(4):
        inputs, results = draw_inputs(), []
        for each in (model, twin):
            out = each(*inputs)
            leaves = [inputs[0], *each.parameters()]
            gradients = torch.autograd.grad(
                out,
                leaves,
                torch.arange(out.shape[1], device=out.device).cos().expand_as(out).to(out),
            )
            results.append([tensor.detach().clone() for tensor in (out, *gradients)])
            del out, gradients
        torch.testing.assert_close(*results, **tolerances)


@ways
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_in_replays_of_a_cuda_graph(cuda, way, name):
    stock, ours = twins(name, cuda, edge_dim=EDGE_DIM)

    def draw_inputs():
        return draw(cuda, NODES, INPUTS), edges(cuda), draw(cuda, EDGES, EDGE_DIM)

    assert_trains_alike(graphed(way, ours, draw_inputs()), stock, draw_inputs)


class OnAPattern(torch.nn.Module):
    """Its calls would each keep something: a plan, the plan of strips, and cuSPARSE's."""

    def __init__(self, pattern):
        super().__init__()
        self.pattern = pattern
        self.weights = torch.nn.Parameter(torch.rand(pattern.nnz, device=pattern.device))

    def forward(self, x):
        narrow = x.bfloat16()
        attended = tg.sparse_attention(narrow, narrow, narrow, self.pattern)
        summed = tg.spmm(self.pattern, self.weights, x[:, 0, :1].contiguous())
        return torch.cat([attended.flatten(1).float(), summed], 1)


@ways
@pytest.mark.parametrize("check", [False, True])
def test_a_pattern_trains_in_replays_of_a_cuda_graph(cuda, way, check):
    nodes, reach = 8192, 32
    row = torch.arange(nodes, device=cuda)
    col = ((row[:, None] + torch.arange(reach, device=cuda)) % nodes).flatten()
    crow = torch.arange(nodes + 1, device=cuda) * reach
    model = OnAPattern(tg.Pattern.from_csr(crow, col, (nodes, nodes), check=check))
    twin = copy.deepcopy(model)

    def draw_inputs():
        return (torch.randn(nodes, 2, 16, device=cuda, requires_grad=True),)

    assert_trains_alike(graphed(way, model, draw_inputs()), twin, draw_inputs, rtol=0.02, atol=0.05)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("saves_attention", [False, True])
def test_selective_checkpointing_keeps_the_dropout_mask(device, name, saves_attention):
    layer = twins(name, device, dropout=0.5)[1]
    x, index = draw(device, NODES, INPUTS), edges(device)
    saved = [aten.native_dropout.default, aten.rand_like.default]
    saved += [torch.ops.gradops._attention.default] * saves_attention

    def block(t):
        # The CPU's dropout draws in place, which can't be saved.
        dropped = F.dropout(t) if t.is_cuda else t * torch.rand_like(t)
        return layer(dropped, index).sin()

    def step(function):
        torch.manual_seed(1)
        out = function(x)
        return out, torch.autograd.grad(out.sum(), [x, *layer.parameters()])

    contexts = partial(create_selective_checkpoint_contexts, saved)
    checkpointed = partial(checkpoint, block, use_reentrant=False, context_fn=contexts)
    assert_same(step(checkpointed), step(block))
