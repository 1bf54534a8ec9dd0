"""The steps of a transformer's block as plain formulas."""

import torch
import torch.nn.functional as F

ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def rms_norm(x, shape, weight=None, eps=None, weight_offset=0.0):
    dims = tuple(range(-len(shape), 0))
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    unit = x / (x.square().mean(dims, keepdim=True) + eps).sqrt()
    return unit if weight is None else unit * (weight + weight_offset)


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    scaled = rms_norm(x - x.mean(tuple(range(-len(shape), 0)), keepdim=True), shape, weight, eps)
    return scaled if bias is None else scaled + bias


def gated_activation(gate, up, activation="silu"):
    return ACTIVATIONS[activation](gate) * up


def rotary_embedding(x, cos, sin, interleaved=False):
    turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    dim = -1 if interleaved else -2
    a, b = turned.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(dim)
    return torch.cat([turned * cos + torch.stack([-b, a], dim).flatten(-2) * sin, rest], -1)
