"""Dropout of attention weights. The mask is never stored, so the tests recover it."""

import math

import pytest
import torch
from attention_oracles import (
    Graph,
    assert_attention,
    attention,
    attentions,
    check_derivatives,
    gradients,
    tiny,
)
from errors import raises

SIDE = 140  # above a piece, and narrow enough for an identity to be a fused `v`


def cross(device, shuffle=True):
    """Distinct pairs, with a full row and a full column."""
    mask = torch.rand(SIDE, SIDE) < 0.05
    mask[3] = mask[:, 5] = True
    entries = mask.nonzero()
    entries = entries[torch.randperm(len(entries))] if shuffle else entries
    return Graph(*entries.T, mask.shape, device)


def seeded(function, seed=1):
    def call(*operands):
        torch.manual_seed(seed)
        return function(*operands)

    return call


def revealing(kind, graph, heads, batch=(), width=SIDE, dtype=torch.float32):
    """Operands whose `v` is an identity, so that the output is the matrix of weights."""
    a, b, v, _ = kind.operands(graph, heads, 4, width, dtype, batch)
    return a, b, torch.eye(SIDE, width, device=graph.device, dtype=dtype)[:, None].expand_as(v)


def kept(graph, out):
    """`[*batch, nnz, H]`"""
    return out.movedim(-2, -1)[..., graph.row, graph.col, :] != 0


def mask(kind, graph, p, heads=2, seed=1, **options):
    operands = revealing(kind, graph, heads, **options)
    return kept(graph, seeded(kind.on(graph, dropout_p=p), seed)(*operands))


def assert_rate(events, p):
    """Within five standard deviations."""
    deviation = math.sqrt(p * (1 - p) / events.numel())
    assert events.double().mean().item() == pytest.approx(p, abs=5 * deviation)


@attentions
@pytest.mark.parametrize("form", ["fused", "sorted", "create_graph", "composed"])
def test_forward_and_backward_use_one_mask(device, dtype, kind, form):
    graph, p = cross(device, shuffle=form != "sorted"), 0.3
    keep = mask(kind, graph, p).double() / (1 - p)
    operands = kind.operands(graph, 2, 8, 1025 if form == "composed" else 8, dtype)
    grad, twice = kind.upstream(graph, operands[2]), form == "create_graph"
    results = gradients(seeded(kind.on(graph, dropout_p=p)), operands, grad, twice)
    expected = attention(kind, graph, operands, grad, keep)
    assert_attention(kind, results, expected, operands)


@attentions
@pytest.mark.parametrize("width", [4, 512, 1025])
def test_each_batch_uses_its_own_seed(device, kind, width):
    graph = cross(device)
    operands = kind.operands(graph, 2, 4, width, torch.float64, (2, 2))
    grad, seeds = (
        kind.upstream(graph, operands[2]),
        torch.tensor([[5, 7], [-1, 2**62]]).to(device).T,
    )

    def run(seed, grad, *operands):
        options = {"dropout_p": 0.5, "seed": seed}
        out, stats = kind.op(*operands, graph.pattern.tensors, **options)
        return out, *kind.grad_op(grad, *operands, out, stats, graph.pattern.tensors, **options)

    together = run(seeds, grad, *operands)
    for at in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        alone = run(*(t[at] for t in (seeds, grad, *operands)))
        torch.testing.assert_close([t[at] for t in together], list(alone))


@attentions
@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_share_kept(device, kind, p):
    assert_rate(mask(kind, cross(device), p, heads=4, batch=(4,)), 1 - p)


@attentions
def test_masks_are_independent(device, kind):
    graph = cross(device, shuffle=False)
    first, second = (mask(kind, graph, 0.5, 5, seed, batch=(2,)) for seed in (1, 2))
    assert_rate(first == second, 0.5)
    assert_rate(first[0] == first[1], 0.5)
    for step in (1, 2, 4):
        assert_rate(first[..., step:] == first[..., :-step], 0.5)
    for step in (1, 4, 128):
        assert_rate(first[:, step:] == first[:, :-step], 0.5)


@attentions
def test_repeated_pairs_are_dropped_separately(device, kind):
    graph = Graph([0] * 2000, [0] * 2000, (1, 1), device)
    a, b, v, _ = kind.operands(graph, 64, 2, 1)
    # Each head gives twice the share of its entries that were kept.
    out = kind.on(graph, dropout_p=0.5)(a, b, torch.ones_like(v))
    deviation = 1 / math.sqrt(2000)
    assert out.mean().item() == pytest.approx(1, abs=deviation)
    assert out.std().item() == pytest.approx(deviation, rel=0.5)


@attentions
def test_follows_manual_seed(device, kind):
    graph = cross(device)
    operands, function = revealing(kind, graph, 2), kind.on(graph, dropout_p=0.5)
    runs = []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(torch.stack([function(*operands), function(*operands)]))
    assert torch.equal(*runs)
    assert_rate(torch.eq(*kept(graph, runs[0])), 0.5)


@attentions
def test_no_dropout_draws_no_random_numbers(device, kind):
    graph = tiny(device)
    operands = kind.operands(graph, 2, 4, 4)
    expected = seeded(lambda: torch.rand(4, device=device))()
    seeded(kind.on(graph, dropout_p=0.0))(*operands)
    assert torch.equal(torch.rand(4, device=device), expected)


@attentions
def test_the_composed_path_has_the_fused_mask(device, kind):
    graph = cross(device)
    fused, composed = (mask(kind, graph, 0.4, 3, batch=(2,), width=w) for w in (256, 1025))
    assert torch.equal(fused, composed)


@attentions
@pytest.mark.parametrize("form", ["fused", "create_graph", "composed"])
def test_dropping_everything_gives_zeros(device, kind, form):
    graph = cross(device)
    operands = kind.operands(graph, 2, 4, 1025 if form == "composed" else 4)
    grad = kind.upstream(graph, operands[2])
    results = gradients(kind.on(graph, dropout_p=1.0), operands, grad, form == "create_graph")
    assert not any(t.any() for t in results)


@attentions
def test_derivatives(device, kind):
    graph = tiny(device)
    options = {"dropout_p": 0.4, "seed": torch.tensor(11, device=device)}
    check_derivatives(
        lambda *operands: kind.op(*operands, graph.pattern.tensors, **options)[0],
        kind.operands(graph, 2, 2, 3, torch.float64),
    )


@attentions
def test_no_mask_is_saved(device, kind):
    graph, saved = cross(device), []
    operands = [t.requires_grad_() for t in kind.operands(graph, 2, 2, 2)[:3]]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        kind.on(graph, dropout_p=0.5)(*operands)
    # The pattern's own arrays have nnz elements; a mask would have that for each head.
    assert 0 < max(saved) <= graph.nnz


@attentions
def test_bad_probability_or_seed(device, kind):
    graph = tiny(device)
    operands = kind.operands(graph, 2, 4, 4, batch=(2,))
    for p in (-0.1, 1.5, math.nan):
        with raises(kind.name, "dropout_p", str(p)):
            kind.on(graph, dropout_p=p)(*operands)
    seed = torch.tensor([1, 2], device=device)
    for bad in (None, seed[:1], seed.float(), *([seed.cpu()] if seed.is_cuda else [])):
        with raises(kind.name, "seed"):
            kind.op(*operands, graph.pattern.tensors, dropout_p=0.5, seed=bad)


@attentions
@pytest.mark.parametrize("width", [SIDE, 1025])
def test_graph_replays_draw_new_masks(cuda, kind, width):
    graph = cross(cuda)
    operands = [*revealing(kind, graph, 2, width=width), None]
    grad, function = kind.upstream(graph, operands[2]), kind.on(graph, dropout_p=0.5)
    gradients(function, operands, grad)  # loads the kernels before capture
    recording = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        recording.capture_begin()
        try:
            results = gradients(function, operands, grad)
        finally:
            recording.capture_end()
    masks = []
    for _ in range(2):
        recording.replay()
        masks.append(kept(graph, results[0]))
        expected = attention(kind, graph, operands, grad, 2 * masks[-1].double())
        assert_attention(kind, results, expected, operands)
    assert_rate(torch.eq(*masks), 0.5)
