"""`convert` takes norms, gated MLPs and rotations by what they compute, and nothing like them."""

import copy
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_gradops as tg

WIDTH = 16
SEEN = []


def randomised(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 4)
    return model


def step(model, *inputs):
    torch.manual_seed(1)
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = model(*leaves)
    out = getattr(out, "last_hidden_state", out)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out) + 0.5
    learned = [x for x in (*leaves, *model.parameters()) if x.requires_grad]
    grads = torch.autograd.grad(out, learned, grad, materialize_grads=True)
    return [out.detach(), *grads]


def assert_same(ours, stock, *inputs, tolerance=2e-5):
    actual, expected = step(ours, *inputs), step(stock, *inputs)
    assert actual[0].is_contiguous() == expected[0].is_contiguous()
    floor = max(each.abs().max() for each in expected[1:]) / 100
    for got, right in zip(actual, expected, strict=True):
        assert got.dtype == right.dtype
        assert (got - right).abs().max() <= tolerance * max(right.abs().max(), floor)


def twins(stock, device):
    stock = randomised(stock).to(device)
    return tg.convert(copy.deepcopy(stock)), stock


def statuses(model):
    return [row.status for row in tg.report(model)]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(WIDTH)), 1e-3

    def unit(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt()

    def forward(self, x):
        return self.weight * self.unit(x.float()).to(x.dtype)


class OffsetNorm(Norm):
    def forward(self, x):
        return (self.unit(x.float()) * (1 + self.weight.float())).type_as(x)


class CentredNorm(Norm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class EpsOutsideTheRoot(Norm):
    def unit(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)


class Unbiased(Norm):
    def unit(self, x):
        return (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + self.eps).rsqrt()


class Clamped(Norm):
    def unit(self, x):
        return super().unit(x.clamp(-1e4, 1e4))


class Detached(Norm):
    def unit(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt().detach()


class UntrackedScale(Norm):
    def unit(self, x):
        with torch.no_grad():
            scale = (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return x * scale


class DataScale(Norm):
    def unit(self, x):
        return x * (x.data.square().mean(-1, keepdim=True) + self.eps).rsqrt()


class Recording(Norm):
    def forward(self, x):
        SEEN.append(x)
        return super().forward(x)


class Remembering(Norm):
    def forward(self, x):
        self.last = x
        return super().forward(x)


class AlongAnotherDim(Norm):
    def unit(self, x):
        return x / (x.square().mean(-2, keepdim=True) + self.eps).sqrt()


NORMS = [
    Norm,
    OffsetNorm,
    CentredNorm,
    lambda: nn.RMSNorm(WIDTH),
    lambda: nn.RMSNorm(WIDTH, 0.01, elementwise_affine=False),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.LayerNorm((5, WIDTH), bias=False),
]


@pytest.mark.parametrize("build", NORMS)
def test_norms(build, device):
    ours, stock = twins(build(), device)
    x = torch.randn(3, 4, 5, WIDTH, device=device)
    for given in (x, x * 1e-2, x[0, 0], x.transpose(0, 1)):
        assert_same(ours, stock, given)
        assert statuses(ours) == ["fused"]
    assert_same(ours, stock, x.mT.contiguous().mT)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same(ours, stock, x.bfloat16(), tolerance=0.05)
    assert_same(ours.bfloat16(), stock.bfloat16(), x.bfloat16(), tolerance=0.05)
    assert statuses(ours) == ["fused"]


@pytest.mark.parametrize(
    "kind",
    [
        *(EpsOutsideTheRoot, Unbiased, Clamped, Detached, UntrackedScale, DataScale),
        *(Recording, Remembering, AlongAnotherDim),
    ],
)
def test_what_only_resembles_a_norm_is_left_alone(kind):
    SEEN.clear()
    with pytest.warns(UserWarning, match="nothing to convert"):
        model = tg.convert(kind())
    assert not tg.report(model) and not SEEN and "last" not in vars(model)


def test_a_norm_follows_its_attributes_and_its_class(device, monkeypatch):
    ours, stock = twins(Norm(), device)
    x = torch.randn(3, WIDTH, device=device)
    assert_same(ours, stock, x)
    ours.eps = stock.eps = 0.3
    assert_same(ours, stock, x)
    assert statuses(ours) == ["fused"]
    monkeypatch.setattr(Norm, "unit", lambda self, x: x.tanh())
    assert_same(ours, stock, x)
    assert statuses(ours) == ["stock"]


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return result * 2 if func is F.layer_norm else result


def with_doubling_bias(norm):
    norm.bias = nn.Parameter(norm.bias.detach())
    norm.bias.__class__ = Doubling


LATER_CHANGES = {
    "eps": (lambda norm: setattr(norm, "eps", 0.25), "fused"),
    "no bias": (lambda norm: setattr(norm, "bias", None), "fused"),
    "no weight": (lambda norm: setattr(norm, "weight", None), "fused"),
    "new data": (lambda norm: setattr(norm.weight, "data", norm.weight.data * 2), "fused"),
    "frozen": (lambda norm: norm.requires_grad_(False), "fused"),
    "subclass": (with_doubling_bias, "stock"),
    "child": (lambda norm: norm.add_module("extra", nn.Identity()), "stock"),
}


@pytest.mark.parametrize("name", LATER_CHANGES)
def test_a_change_between_two_calls_with_the_same_input(name, device):
    pair, (change, status) = twins(nn.LayerNorm(WIDTH), device), LATER_CHANGES[name]
    x = torch.randn(3, WIDTH, device=device)
    assert_same(*pair, x)
    for norm in pair:
        change(norm)
    assert_same(*pair, x)
    assert statuses(pair[0]) == [status]


class Mlp(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.act, self.drop = act, nn.Dropout(0.2)

    def forward(self, x):
        return self.down(self.drop(self.act(self.gate(x)) * self.up(x)))


class JoinedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, dim=-1)
        return self.down(up * F.silu(gate))


@pytest.mark.parametrize(
    ("build", "status"),
    [
        (JoinedMlp, "fused"),
        (lambda: Mlp(nn.SiLU()), "fused"),
        (lambda: Mlp(nn.GELU()), "fused"),
        (lambda: Mlp(nn.GELU("tanh")), "fused"),
        (lambda: Mlp(nn.SiLU(inplace=True)), "stock"),
        (lambda: Mlp(nn.Mish()), "stock"),
    ],
)
def test_gated_mlps(build, status, device):
    ours, stock = twins(build(), device)
    x = torch.randn(2, 3, WIDTH, device=device)
    assert_same(ours, stock, x)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same(ours, stock, x, tolerance=0.05)
    assert statuses(ours) == [status]


def test_hooks_in_a_gated_mlp_take_effect(device):
    ours, stock = twins(Mlp(nn.SiLU()), device)
    for name, status in (("up", "fused"), ("act", "stock")):
        for model in (ours, stock):
            getattr(model, name).register_forward_hook(lambda _, given, out: out + 1)
        assert_same(ours, stock, torch.randn(3, WIDTH, device=device))
        assert statuses(ours) == [status]


def block():
    return nn.Sequential(Norm(), Mlp(nn.SiLU()), nn.LayerNorm(WIDTH))


def test_copies_pickles_and_revert():
    ours, stock = twins(block(), "cpu")
    x = torch.randn(3, WIDTH)
    for same in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(same, stock, x)
        assert statuses(same) == ["fused"] * 3
    assert "Gradops" not in stock(x).grad_fn.name()
    assert ours.state_dict().keys() == stock.state_dict().keys()
    assert b"torch_gradops" not in pickle.dumps(tg.revert(ours))


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_compilers_and_transforms_see_the_modules_own_code(device):
    ours, stock = (model.eval() for model in twins(block(), device))
    x = torch.randn(3, WIDTH, device=device)
    assert_same(torch.compile(ours, backend="aot_eager", fullgraph=True), stock, x)
    for traced in (torch.jit.script(ours), torch.fx.symbolic_trace(ours), torch.vmap(ours)):
        torch.testing.assert_close(traced(x), stock(x))
    assert "gradops" not in str(torch.export.export(ours, (x,)).graph)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant, device):
    ours, stock = (model.eval() for model in twins(block(), device))
    x = torch.randn(3, WIDTH, device=device, requires_grad=True)
    checkpoint(ours, x, use_reentrant=reentrant).sin().sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(stock(x).sin().sum(), x)[0])


def tiny(family, device):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, vocab_size=50)
    heads = dict(num_attention_heads=2, num_key_value_heads=2, head_dim=16, pad_token_id=0)
    config = transformers.AutoConfig.for_model(family, **sizes, **heads)
    return twins(transformers.AutoModel.from_config(config), device)


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "gemma2", "phi3", "cohere", "olmo2", "stablelm"]
)
def test_hugging_face_families(family, device):
    ours, stock = tiny(family, device)
    tokens = torch.randint(1, 50, (2, 7), device=device)
    assert_same(ours, stock, tokens, tolerance=2e-4)
    kinds = {row.kind for row in tg.report(ours)}
    assert all(any(part in kind for kind in kinds) for part in ("Norm", "MLP", "Attention"))
    assert set(statuses(ours)) == {"fused"}, tg.report(ours)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same(ours, stock, tokens, tolerance=0.25)
    assert set(statuses(ours)) == {"fused"}, tg.report(ours)


def test_a_replaced_rotation_takes_effect(device, monkeypatch):
    ours, stock = tiny("llama", device)
    tokens = torch.randint(1, 50, (2, 7), device=device)
    assert_same(ours, stock, tokens, tolerance=2e-4)
    monkeypatch.setattr(sys.modules[type(stock).__module__], "rotate_half", lambda x: x * 2)
    assert_same(ours, stock, tokens, tolerance=2e-4)
    assert [row.kind for row in tg.report(ours) if row.status == "stock"] == ["LlamaAttention"]


def test_the_report_does_not_claim_a_call_that_never_came():
    ours = tg.convert(nn.Sequential(Norm(), Norm()))
    ours[1].forward = torch.tanh
    assert [row.reason for row in tg.report(ours)] == [
        "but no eager call has reached it yet",
        "a forward has been set on the module itself",
    ]
    assert statuses(ours) == ["fused", "stock"]
