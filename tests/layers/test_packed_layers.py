"""The usual eager call of a layer is two operators. Whatever follows it still works."""

import pytest
import torch
from layer_twins import (
    EDGE_DIM,
    EDGES,
    INPUTS,
    LAYERS,
    NODES,
    assert_fused_like_pyg,
    assert_same,
    draw,
    edges,
    step,
    twins,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

each_layer = pytest.mark.parametrize("name", LAYERS)
PACKED = {"GradopsProjectBackward", "GradopsPackedAttentionBackward"}


def node_names(result):
    nodes = [result.grad_fn]
    for node in nodes:
        nodes += [after for after, _ in node.next_functions if after and after not in nodes]
    return [node.name() for node in nodes if "AccumulateGrad" not in node.name()]


def inputs(device):
    return draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, EDGE_DIM)


def pair_with_edges(name, device):
    skip = {} if name == "TransformerConv" else {"residual": True}
    return twins(name, device, edge_dim=EDGE_DIM, **skip)


@each_layer
def test_a_layer_is_two_autograd_nodes(device, name):
    layer = twins(name, device)[1]
    assert sorted(node_names(layer(*inputs(device)[:2]))) == sorted(PACKED)


@each_layer
@pytest.mark.parametrize("heads", [1, 3])
def test_bias_gradients_of_many_rows(device, name, heads):
    nodes = 3000
    index = torch.randint(nodes, (2, 4 * nodes)).to(device)
    assert_fused_like_pyg(twins(name, device, heads=heads), draw(device, nodes, INPUTS), index)


@pytest.mark.parametrize("edge_dim", [1, 3, 16, 65])
@pytest.mark.usefixtures("regime")
def test_edge_features_of_each_width_and_dtype(device, dtype, edge_dim):
    stock, ours = twins("TransformerConv", device, edge_dim=edge_dim)
    x, index, features = draw(device, NODES, INPUTS), edges(device), draw(device, EDGES, edge_dim)
    narrow = [tensor.detach().to(dtype).requires_grad_() for tensor in (x, features)]
    x, features = (tensor.detach().double().requires_grad_() for tensor in narrow)
    actual = step(ours.to(dtype), narrow[0], index, narrow[1])
    stock.load_state_dict(ours.state_dict())
    for results, expected in zip(actual, step(stock, x, index, features), strict=True):
        error = 30 * torch.finfo(dtype).eps * max(tensor.abs().max().item() for tensor in expected)
        torch.testing.assert_close(results, expected, check_dtype=False, rtol=0, atol=error)


@each_layer
@pytest.mark.usefixtures("regime")
def test_second_derivatives(device, name):
    x, index, features = inputs(device)

    def curvature(layer):
        leaves = [x, features, *layer.parameters()]
        first = torch.autograd.grad(
            layer(x, index, features).sin().sum(), leaves, create_graph=True
        )
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    stock, ours = pair_with_edges(name, device)
    torch.testing.assert_close(curvature(ours), curvature(stock), rtol=1e-8, atol=1e-9)


@each_layer
def test_a_batch_of_upstream_gradients(device, name):
    x, index, features = inputs(device)
    stock, ours = pair_with_edges(name, device)
    upstream = draw(device, 3, *stock(x, index, features).shape).detach()

    def gradients(layer):
        leaves = [x, features, *layer.parameters()]
        out = layer(x, index, features)
        return torch.autograd.grad(out, leaves, upstream, is_grads_batched=True)

    assert_same(gradients(ours), gradients(stock))


@each_layer
def test_forward_mode(device, name):
    x, index, features = inputs(device)
    tangent = torch.randn_like(x)

    def change(layer):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent), index, features))

    stock, ours = pair_with_edges(name, device)
    assert_same(tuple(change(ours)), tuple(change(stock)))


@each_layer
def test_compiled_autograd_follows_an_eager_call(device, name):
    x, index, features = inputs(device)
    stock, ours = pair_with_edges(name, device)
    out = ours(x, index, features)
    assert set(node_names(out)) >= PACKED
    torch._dynamo.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        out.sin().sum().backward()
    expected = torch.autograd.grad(stock(x, index, features).sin().sum(), [x, *stock.parameters()])
    assert_same([x.grad, *(p.grad for p in ours.parameters())], list(expected))


@each_layer
def test_each_gradient_alone(device, name):
    x, index, features = inputs(device)
    stock, ours = pair_with_edges(name, device)
    _, expected = step(stock, x, index, features)
    leaves = [x, features, *ours.parameters()]
    for wanted, gradient in zip(leaves, expected, strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        out = ours(x, index, features)
        generator = torch.Generator().manual_seed(1)
        upstream = (torch.randn(out.shape, generator=generator) + 0.5).to(out)
        assert_same(torch.autograd.grad(out, wanted, upstream)[0], gradient)


@each_layer
def test_the_result_may_be_changed_in_place_and_checkpointed(device, name):
    x, index, features = inputs(device)

    def gradients(layer):
        out = checkpoint(lambda h: layer(h, index, features).relu_(), x, use_reentrant=False)
        return torch.autograd.grad(out.sum(), [x, *layer.parameters()])

    stock, ours = pair_with_edges(name, device)
    assert_same(gradients(ours), gradients(stock))


@each_layer
def test_a_weight_changed_before_the_backward_pass_raises(device, name):
    layer = twins(name, device)[1]
    out = layer(*inputs(device)[:2])
    with torch.no_grad():
        next(p for key, p in layer.named_parameters() if key.endswith("weight")).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
