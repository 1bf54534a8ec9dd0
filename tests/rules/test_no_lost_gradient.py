"""A tensor that requires grad, wherever it is accepted, gets its gradient or is refused."""

import pytest
import torch
from errors import raises
from interface import CALLS, TABLE, over
from operands import Draw, assert_near, strided
from table_case import Case
from torch.autograd import forward_ad

import torch_gradops as tg


def by_backward(function, t):
    t.requires_grad_()
    return torch.autograd.grad(function(t), t)[0]


def by_dual(function, t):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(t, torch.ones_like(t)))).tangent


def inside_grad(function):
    """Hides an outer transform's tensor from `requires_grad` and `unpack_dual`."""
    return lambda t: torch.func.grad(lambda one: one * function(t))(t.new_ones(()))


def by_jvp(function, t):
    return torch.func.jvp(function, (t,), (torch.ones_like(t),))[1]


WAYS = {
    "backward": by_backward,
    "dual": by_dual,
    "grad": lambda function, t: torch.func.grad(function)(t),
    "jvp": by_jvp,
    "outer_grad": lambda function, t: torch.func.grad(inside_grad(function))(t),
    "outer_jvp": lambda function, t: by_jvp(inside_grad(function), t),
}


# Floats for which a tensor does get its gradient.
LEARNED = {"normalize": "eps", "sparse_attention": "scale"}


def names_of(entry, kinds):
    arguments = entry.arguments(Draw(entry.form, "cpu", torch.float64))
    return [n for n, value in arguments.items() if type(value) in kinds and n not in entry.inert]


def short(entry):
    return entry.name.rpartition(".")[2]


@over(CALLS)
def test_each_operand_alone_gets_its_gradient(entry, device):
    case = Case(entry, device)
    for name in case.operands:
        assert_near(case.step(names=[name]), case.expected([name]), 1e-11, name, floor=1e-13)


@over(CALLS)
def test_second_derivatives_are_not_cut(entry, device):
    case = Case(entry, device)

    def second(run, leaves):
        loss = case.loss(run(leaves)).square()
        first = torch.autograd.grad(loss, [*leaves.values()], create_graph=True, allow_unused=True)
        return case.gradients(loss + case.loss(first, use=1), leaves)

    wide = {name: strided(leaf).detach().requires_grad_() for name, leaf in case.leaves().items()}
    assert_near(second(case.run, case.leaves()), second(case.formula, wide), 1e-10, floor=1e-12)


@over(CALLS, lambda entry: not entry.is_class)
def test_each_strided_operand_passes_its_tangent_on_or_is_refused(entry, device):
    case = Case(entry, device)
    for name in case.operands:
        x = case.arguments[name]
        if x.layout == torch.strided:
            right = by_dual(lambda t, name=name: case.loss(case.formula({name: t.square()})), x)
            try:
                got = by_dual(lambda t, name=name: case.loss(case.run({name: t.square()})), x)
            except NotImplementedError:
                assert entry.form != "strided"
            else:
                assert_near([got], [right], 1e-10, name, floor=1e-12)


@pytest.mark.parametrize("way", WAYS)
@over(CALLS, lambda entry: not entry.is_patched and names_of(entry, [float]))
def test_a_followed_tensor_for_a_float_is_refused(entry, way, device):
    case = Case(entry, device)
    for name in set(names_of(entry, [float])) - {LEARNED.get(entry.name)}:
        t = torch.tensor(case.arguments[name], dtype=torch.float64, device=device)
        with raises(short(entry), name, "gradient", error=TypeError):
            WAYS[way](lambda t, name=name: case.loss(case.run({name: t})), t)


@pytest.mark.parametrize("way", WAYS)
@over(CALLS, lambda entry: short(entry) == "normalize")
def test_a_learned_eps_gets_its_gradient_as_in_pytorch(entry, way, device):
    case, eps = Case(entry, device), torch.tensor(50.0, dtype=torch.float64, device=device)
    right = by_backward(lambda t: case.loss(case.formula({"eps": t})), eps.clone())
    assert right != 0
    assert_near([WAYS[way](lambda t: case.loss(case.run({"eps": t})), eps)], [right], 1e-11)


@over(CALLS, lambda entry: not entry.is_patched and names_of(entry, [float]))
def test_a_tensor_that_is_not_followed_stands_for_its_float(entry, device):
    case = Case(entry, device)
    right = case.run({})
    for name in names_of(entry, [float]):
        t = torch.tensor(case.arguments[name], dtype=torch.float64)
        assert_near(case.run({name: t}), right, 1e-12, name)
        with torch.no_grad():
            assert_near(case.run({name: t.requires_grad_()}), right, 1e-12, name)


@over(TABLE, lambda entry: not (entry.is_patched or entry.is_operator))
def test_a_followed_tensor_for_an_index_or_an_option_is_refused(entry, device):
    case = Case(entry, device)
    for name, value in case.arguments.items():
        if type(value) in (int, bool):
            followed = torch.tensor(float(value), requires_grad=True)
        elif torch.is_tensor(value) and not value.is_floating_point():
            followed = value.double().requires_grad_()
        else:
            continue
        # A class may leave this to the function that it calls.
        with raises(f"({short(entry)}|segment_softmax)" if entry.is_class else short(entry), name):
            case.run({name: followed})


@over(CALLS, lambda entry: entry.name.endswith("_tensor") and entry.form in ("coo", "csr"))
def test_a_list_of_followed_values_is_refused(entry):
    case = Case(entry, "cpu")
    entries = case.arguments["values"]
    assert_near(case.run({"values": list(entries)}), case.run({}), 0)
    with raises(entry.name, "values", "torch.stack", error=TypeError):
        case.run({"values": list(entries.requires_grad_())})


def test_both_forms_of_an_operator_refuse_by_position_and_by_name():
    x, t = torch.ones(2, 3), torch.tensor(0.5, requires_grad=True)
    pattern = tg.Pattern.from_coo(torch.arange(2), torch.arange(2), (2, 2)).tensors
    for op in (torch.ops.gradops.gat_attention, torch.ops.gradops.gat_attention.default):
        with raises("gat_attention", "negative_slope", error=TypeError):
            op(x, x, x[..., None], None, pattern, t)
        with raises("gat_attention", "dropout_p", error=TypeError):
            op(x, x, x[..., None], None, pattern, dropout_p=t)


def test_a_class_refuses_by_name_too():
    with raises("L2Normalize", "eps", error=TypeError):
        tg.functions.L2Normalize.apply(torch.ones(2), 0, eps=torch.tensor(0.5, requires_grad=True))


def test_a_subclass_may_learn_what_its_base_refuses():
    class LearnedEps(tg.functions.L2Normalize):
        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return None, None, -(grad * x).sum() / 2 / (x.square().sum() + ctx.eps) ** 1.5

    eps = torch.tensor(11.0, requires_grad=True)
    LearnedEps.apply(torch.tensor([3.0, 4.0]), 0, eps).sum().backward()
    assert eps.grad.item() == pytest.approx(-7 / 432)
