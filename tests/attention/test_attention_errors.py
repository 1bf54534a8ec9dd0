"""Wrong operands and damaged patterns get an error that names the function and the argument."""

import pytest
import torch
from attention_options import FORMS, forms, leaves_of, main_forms, run
from attention_oracles import DOT, attentions, hubs, tiny
from errors import DOUBLE, FLOAT, LONG, raises

import torch_gradops as tg


@attentions
def test_bad_operands(device, kind):
    graph = tiny(device)
    operands = kind.operands(graph, 2, 5, 7)

    def call(i, bad):
        kind.on(graph)(*operands[:i], bad, *operands[i + 1 :])

    for i, (name, t) in enumerate(zip(kind.names, operands, strict=True)):
        with raises(kind.name, name, rf"\b{2 * len(t)}\b", rf"\b{len(t)}\b"):
            call(i, torch.cat([t, t]))
        for bad in (t.flatten(), t.to_sparse()):
            with raises(kind.name, name):
                call(i, bad)
        # Of two head counts that differ, either may be called the wrong one.
        with raises(kind.name, "|".join(kind.names), r"\d, 3\b", r"\d, 2\b"):
            call(i, torch.cat([t, t[:, :1]], 1))
        with raises(kind.name, name, DOUBLE, FLOAT):
            call(i, t.double())
    with raises(kind.name, "|".join(kind.names), LONG):
        kind.on(graph)(*(t.long() for t in operands))
    a, b, v, _ = operands
    with raises(kind.name, kind.names[1]):
        kind.on(graph)(a.expand(2, *a.shape), b.expand(3, *b.shape), v.expand(2, *v.shape))
    with raises(kind.name, "pattern", "Pattern", "Tensor", error=TypeError):
        kind.function(a, b, v, graph.row)


def test_q_and_k_must_have_one_width(device):
    graph = tiny(device)
    q, k, v, _ = DOT.operands(graph, 2, 5, 7)
    with raises("sparse_attention", "k", r"2\D+4\]", r"2\D+5\]"):
        tg.sparse_attention(q, k[..., :4], v, graph.pattern)


@attentions
def test_bad_arguments_of_the_gradient_operator(device, kind):
    graph = tiny(device)
    operands, pattern = kind.operands(graph, 2, 5, 7), graph.pattern.tensors
    out, stats = kind.op(*operands, pattern)
    good = {"grad": out, "out": out, "stats": stats}
    for name, t in good.items():
        for bad in (t[1:], t.half()):
            grad, *saved = {**good, name: bad}.values()
            with raises(kind.name + "_grad", name):
                kind.grad_op(grad, *operands, *saved, pattern)
    with raises(kind.name + "_grad", "pattern"):
        kind.grad_op(out, *operands, out, stats, pattern[:-1])


@attentions
def test_mixed_devices(cuda, kind):
    graph = tiny(cuda)
    operands = kind.operands(graph, 2, 5, 7)
    for i, name in enumerate(kind.names):
        with raises(kind.name, name, "cpu", "cuda"):
            kind.on(graph)(*operands[:i], operands[i].cpu(), *operands[i + 1 :])
    with raises(kind.name, "pattern", "cpu", "cuda"):
        kind.function(*operands[:3], graph.pattern.to("cpu"))
    with raises(kind.name, "pattern", "cpu", "cuda"):
        kind.function(*(t.cpu() for t in operands[:3]), graph.pattern)


@forms("dot_key", "dot_grouped", "dot_all", "gat", "gatv2_edge")
def test_each_dim_of_each_operand_is_checked(device, form):
    graph = tiny(device)
    given = form.operands(graph, 8, 5, 7)
    for name, t in given.items():
        has_any_width = name == "v" and "edge_value" not in given
        for dim in range(t.dim() - has_any_width):
            bad = t.new_ones(*t.shape[:dim], 11, *t.shape[dim + 1 :])
            # The other operands are held against these, so either side may be called wrong.
            blamed = "|".join(given) if name in ("q", "v", "col_x") else name
            with raises(form.name, blamed, r"\b11\b"):
                form.on(graph)(given | {name: bad})
        foreign = [t.long(), t.to_sparse(), *([t.cpu()] if t.is_cuda else [])]
        for bad in foreign if t.dim() else []:
            with raises(form.name, name):
                form.on(graph)(given | {name: bad})


def test_a_scale_has_no_batch_dims(device):
    form, graph = FORMS["dot"], tiny(device)
    with raises(form.name, "scale", r"\[4, 1\]", r"\[4\]"):
        form.on(graph, scale=torch.ones(4, 1, device=device))(form.operands(graph, 4, 5))


def test_the_heads_of_k_and_v_must_divide_those_of_q(device):
    form, graph = FORMS["dot"], tiny(device)
    given = form.operands(graph, 4, 5)
    for heads in (0, 3):
        with raises(form.name, "q", "multiple"):
            form.on(graph)(given | {name: given[name][:, :heads] for name in "kv"})
    with raises(form.name, "k"):
        form.on(graph)(given | {"v": given["v"][:, :2]})


def test_bad_upstream_gradients_of_gatv2(device):
    graph = tiny(device)
    given = FORMS["gatv2"].operands(graph, 2, 5)
    arguments = given["row_x"], given["col_x"], given["att"], None, graph.pattern.tensors
    out, weights = torch.ops.gradops.gatv2_attention(*arguments, return_weights=True)
    for name, grad, weights_grad in [
        ("grad", out[1:], None),
        ("grad", out.double(), weights),
        ("weights_grad", out, weights[1:]),
        ("weights_grad", None, weights.half()),
        ("weights_grad", None, None),
    ]:
        with raises("gatv2_attention_grad", name):
            torch.ops.gradops.gatv2_attention_grad(grad, *arguments, weights_grad=weights_grad)


@main_forms
@pytest.mark.parametrize("path", ["fused", "create_graph", "wide"])
def test_damaged_patterns(form, path):
    """On a GPU these trip a device assertion, which ends the process's use of it."""
    graph = hubs("cpu")
    given, good = form.operands(graph, 2, 1025 if path == "wide" else 4), graph.pattern.tensors
    for at in range(len(good)):
        for wrong in (-1, 2**30):
            graph.pattern = tg.Pattern._of(t.clone() for t in good)
            graph.pattern.tensors[at][8] = wrong
            with pytest.raises(RuntimeError, match="indices|offsets"):
                run(form, graph, given, create_graph=path == "create_graph")


@main_forms
def test_a_pattern_changed_between_the_passes_is_refused(device, form):
    graph = tiny(device)
    out = form.on(graph)(leaves_of(form.operands(graph, 2, 4)))
    graph.pattern.tensors[1].zero_()
    with pytest.raises(RuntimeError, match="pattern was modified"):
        out.sum().backward()
