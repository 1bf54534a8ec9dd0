"""Programs whose own norms, MLPs and rotations do more than a probe could see."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_gradops as tg

pytestmark = pytest.mark.filterwarnings("ignore:convert found nothing")
WIDTH = 8


class Shared:
    scale = 1.0
    seen = []


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.act = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.SiLU()
        self.register_buffer("absent", None)

    def forward(self, x):
        return self.gated(x)

    def gated(self, x):
        return self.act(self.gate(x)) * self.up(x)


class Norm(nn.Module):
    settings = SimpleNamespace(eps=1e-3)

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return self.normed(x)

    def normed(self, x):
        wide = x.float()
        unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-3)
        return (unit * (1 + self.weight)).to(x.dtype)


def untracked_scale(self, x):
    y = self.gated(x)
    with torch.no_grad():
        scale = y.abs().amax()
    return y / scale


def added_in_place(self, x):
    x += self.gated(x.clone())
    return x * 2


def collected(self, x):
    Shared.seen.append(x)
    return self.normed(x)


FORWARDS = {
    "with": (Mlp, untracked_scale),
    "function": (Mlp, lambda self, x: Rounded.apply(self.gated(x))),
    "checkpoint": (Mlp, lambda self, x: checkpoint(self.gated, x, use_reentrant=False)),
    "in place": (Mlp, added_in_place),
    "isinstance": (Mlp, lambda self, x: self.gated(x) * (1 + isinstance(x, torch.Tensor))),
    "is": (Mlp, lambda self, x: self.gated(x) * (1 + (x.dtype is torch.float32))),
    "absent buffer": (Mlp, lambda self, x: self.gated(x) * (1 + (self.absent is None))),
    "dropped": (Mlp, lambda self, x: x if torch.rand(1).item() < 0.5 else self.gated(x)),
    "noise": (Mlp, lambda self, x: self.gated(x) + torch.randn(1).item()),
    "grad mode": (Mlp, lambda self, x: self.gated(x) * (1 + torch.is_grad_enabled())),
    "global class": (Mlp, lambda self, x: self.gated(x) * Shared.scale),
    "scaled norm": (Norm, lambda self, x: self.normed(x) * Shared.scale),
    "class setting": (Norm, lambda self, x: F.rms_norm(x, [WIDTH], self.weight, self.settings.eps)),
    "collected": (Norm, collected),
    "batch size": (Norm, lambda self, x: x if x.size(0) == 7 else self.normed(x)),
    "dtype": (Norm, lambda self, x: self.normed(x / 64 if x.dtype == torch.float32 else x)),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_the_program_computes_the_same(name, device, monkeypatch):
    base, forward = FORWARDS[name]
    stock = type("Own", (base,), {"forward": forward})().to(device)
    x, runs = torch.randn(7, WIDTH, device=device), []
    for prepare in (lambda model: model, tg.convert):
        torch.manual_seed(0)
        Shared.seen.clear()
        model, found = prepare(copy.deepcopy(stock)), []
        for number in (1.0, 0.5, 0.25, 0.125):
            monkeypatch.setattr(Shared, "scale", number)
            monkeypatch.setattr(Norm.settings, "eps", number)
            leaf = x.clone().requires_grad_()
            given = leaf * 1
            out = model(given)
            found += [out, given, *torch.autograd.grad(out.sin().sum(), leaf)]
        runs.append([*found, *Shared.seen, torch.rand(1)])
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize(
    ("build", "owner", "name"),
    [
        (Norm, torch, "rsqrt"),
        (Norm, torch.Tensor, "square"),
        (lambda: nn.LayerNorm(WIDTH), F, "layer_norm"),
        (lambda: nn.LayerNorm(WIDTH), torch, "layer_norm"),
        (Mlp, F, "silu"),
    ],
)
def test_a_function_that_is_replaced_later_takes_effect(build, owner, name, monkeypatch):
    stock, x = build(), torch.randn(3, WIDTH)
    ours, function = tg.convert(copy.deepcopy(stock)), getattr(owner, name)
    ours(x)
    monkeypatch.setattr(owner, name, lambda *args, **kw: function(*args, **kw) * Shared.scale)
    for scale in (1.0, 2.0):
        monkeypatch.setattr(Shared, "scale", scale)
        torch.testing.assert_close(ours(x), stock(x))


def quarter_turn(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def turn(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1) * 1, sin.unsqueeze(1) * 1
    return q * cos + quarter_turn(q) * sin, k * cos + quarter_turn(k) * sin


def turn_and_scale(q, k, cos, sin):
    q, k = turn(q, k, cos, sin)
    return q * (1 + q.shape[2] // 8), k


class Attention(nn.Module):
    def forward(self, x, angles):
        return torch.add(*turn(x, x, angles, angles))


class LongAttention(nn.Module):
    def forward(self, x, angles):
        return torch.add(*turn_and_scale(x, x, angles, angles))


@pytest.mark.parametrize(("kind", "status"), [(Attention, "fused"), (LongAttention, "stock")])
def test_rotations_whose_angles_change_before_the_backward_pass(kind, status, device):
    x, angles = torch.randn(2, 2, 16, WIDTH, device=device), torch.randn(1, 16, WIDTH)
    ours, grads = tg.convert(kind()), []
    for model in (ours, kind()):
        leaf, own_angles = x.clone().requires_grad_(), angles.to(device, copy=True)
        out = model(leaf, own_angles)
        own_angles.zero_()
        grads += torch.autograd.grad(out.sin().sum(), leaf)
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    assert [row.status for row in tg.report(ours)] == [status]


def test_a_norms_input_and_weight_may_change_if_stock_does_not_save_them(device):
    stock, x = Norm().to(device), torch.randn(3, WIDTH, device=device).bfloat16()
    ours, grads = tg.convert(copy.deepcopy(stock)), []
    for model in (ours, stock):
        leaf = x.clone().requires_grad_()
        residual = leaf * 1
        residual += model(residual)
        model.weight.detach().zero_()
        grads.append(torch.autograd.grad(residual.float().sin().sum(), (leaf, model.weight)))
    torch.testing.assert_close(*grads, atol=0.05, rtol=0.05)
    assert [row.status for row in tg.report(ours)] == ["fused"]


def test_a_constant_gate_may_change_before_the_backward_pass(device):
    stock, x = Mlp().to(device), torch.randn(3, WIDTH, device=device)
    stock.gate.requires_grad_(False)
    ours, grads, gates = tg.convert(copy.deepcopy(stock)), [], []
    for model in (ours, stock):
        model.gate.register_forward_hook(lambda _, given, out: gates.append(out))
        out = model(x)
        gates.pop().zero_()
        grads += torch.autograd.grad(out.sum(), model.up.weight)
    torch.testing.assert_close(*grads)
    assert [row.status for row in tg.report(ours)] == ["fused"]
