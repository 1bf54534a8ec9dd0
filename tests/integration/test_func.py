"""`torch.func` and forward-mode AD, against the same transform of a stock float64 formula."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from calls import (
    BACKWARD_OPS,
    CALLS,
    CLASSES,
    DROPOUT,
    FUNCTIONS,
    assert_matches,
    graph,
    group_softmax,
    index_of,
    l2_normalize,
    loss,
    step,
)
from helpers import ops, since_torch
from patterns import to_sparse
from torch import func
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import torch_gradops as tg

EVERYTHING = CALLS | BACKWARD_OPS
WITH_FORWARD_MODE = FUNCTIONS | BACKWARD_OPS
SPARSE_LAYOUTS = [torch.sparse_coo, torch.sparse_csr]


@pytest.fixture(autouse=True)
def without_loop_fallback():
    """An operator that lacks a batching rule raises instead of running once for each member."""
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


def each(operands):
    return tuple(range(len(operands)))


def gradient(f):
    return lambda *xs: func.grad(lambda *xs: loss(f(*xs)), each(xs))(*xs)


def vjp(f, xs):
    out, pull_back = func.vjp(f, *xs)
    return out, pull_back(out.cos())


def jvp(f, xs):
    return func.jvp(f, xs, tuple(x.cos() for x in xs))


def dual_numbers(f, xs):
    """One operand at a time, so that the others have no tangent."""
    with forward_ad.dual_level():
        duals = [
            (*xs[:i], forward_ad.make_dual(x, x.cos()), *xs[i + 1 :]) for i, x in enumerate(xs)
        ]
        return [tuple(forward_ad.unpack_dual(f(*operands))) for operands in duals]


REVERSE = {
    "grad": lambda f, xs: gradient(f)(*xs),
    "vjp": vjp,
    "jacrev": lambda f, xs: func.jacrev(f, each(xs))(*xs),
    "jacrev_of_grad": lambda f, xs: func.jacrev(gradient(f), each(xs))(*xs),
}
FORWARD = {
    "jvp": jvp,
    "jacfwd": lambda f, xs: func.jacfwd(f, each(xs))(*xs),
    "hessian": lambda f, xs: func.hessian(lambda *xs: loss(f(*xs)), each(xs))(*xs),
    "jvp_of_jvp": lambda f, xs: jvp(lambda *xs: jvp(f, xs)[1], xs),
    "grad_of_jvp": lambda f, xs: gradient(lambda *xs: jvp(f, xs)[1])(*xs),
    "dual_numbers": dual_numbers,
}


def check(transform, call, g, operands):
    actual = transform(partial(call.ours, g), operands)
    torch._C._functorch._set_vmap_fallback_enabled(True)  # some stock derivatives need it
    expected = transform(partial(call.stock, g), operands)
    torch._C._functorch._set_vmap_fallback_enabled(False)
    assert_matches(actual, expected)


@pytest.mark.parametrize("transform", REVERSE)
@pytest.mark.parametrize("name", EVERYTHING)
def test_reverse_mode(device, name, transform):
    call, g = EVERYTHING[name], graph(device)
    check(REVERSE[transform], call, g, call.operands(g))


@pytest.mark.parametrize("transform", FORWARD)
@pytest.mark.parametrize("name", WITH_FORWARD_MODE)
def test_forward_mode(device, name, transform):
    call, g = WITH_FORWARD_MODE[name], graph(device)
    check(FORWARD[transform], call, g, call.operands(g))


def mapped(f, xs, in_dims=0):
    """The results, and each member's gradients."""
    return func.vmap(f, in_dims)(*xs), func.vmap(gradient(f), in_dims)(*xs)


@pytest.mark.parametrize("name", EVERYTHING)
def test_vmap_over_any_dim(device, name):
    call, g = EVERYTHING[name], graph(device)
    operands = call.operands(g, batch=[6])
    for first in range(3):
        dims = tuple((0, 1, -1)[(first + i) % 3] for i in each(operands))
        moved = [x.movedim(0, dim).contiguous() for x, dim in zip(operands, dims, strict=True)]
        check(partial(mapped, in_dims=dims), call, g, moved)


@pytest.mark.parametrize("name", [name for name in EVERYTHING if " " in EVERYTHING[name].shapes])
def test_vmap_over_one_operand(device, name):
    call, g = EVERYTHING[name], graph(device)
    batches = call.operands(g, batch=[6])
    for i in each(batches):
        dims = tuple(0 if j == i else None for j in each(batches))
        operands = [x if j == i else x[0] for j, x in enumerate(batches)]
        check(partial(mapped, in_dims=dims), call, g, operands)


@pytest.mark.parametrize("name", EVERYTHING)
def test_nested_vmap_and_its_gradient(device, name):
    call, g = EVERYTHING[name], graph(device)

    def nested(f, xs):
        twice = func.vmap(func.vmap(f), 1)
        return gradient(twice)(*xs), step(lambda _, *xs: twice(*xs), g, xs)

    check(nested, call, g, call.operands(g, batch=[2, 3]))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_makes_as_many_calls_for_any_batch(device, name):
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.calls += 1
            return op(*args, **(kwargs or {}))

    call, g, counts = FUNCTIONS[name], graph(device), []
    for size in (2, 9):
        operands = call.operands(g, batch=[size])
        function = partial(call.ours, g)
        if name.startswith("linear_"):  # members with heads of their own take a call each
            shared = [x[0] for x in operands[1:]]
            function, operands = lambda x, shared=shared: call.ours(g, x, *shared), operands[:1]
        with Count() as count:
            mapped(function, operands)
        counts.append(count.calls)
    assert counts[0] == counts[1] > 0


GROUPINGS = {
    "ptr": lambda x, ptr: tg.segment_softmax(x, ptr=ptr),
    "index": lambda x, index: tg.segment_softmax(x, index),
    "num_nodes": lambda x, index: tg.segment_softmax(x, index, num_nodes=5),
    "last_dim": lambda x, index: tg.segment_softmax(x.T, index, num_nodes=5, dim=1).T,
    # What `num_nodes` leads to on CUDA, where many entries are summed in a table, not sorted.
    "table": lambda x, index: ops._grouped_softmax(x, index, [5], None, 0, False, False),
}


@pytest.mark.parametrize("in_dims", [(0, 0), (None, 1), (2, None)], ids=str)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_vmap_over_groups(device, grouping, in_dims):
    graphs = [graph(device) for _ in range(6)]
    groups = torch.stack([g.ptr if grouping == "ptr" else g.row for g in graphs])
    x = torch.randn(6, len(graphs[0].row), 2, device=device)

    def stock(x, groups):
        return group_softmax(x, index_of(groups, x) if grouping == "ptr" else groups)

    def results(f, x):
        first = func.grad(lambda x, groups: loss(f(x, groups)))
        second = func.grad(lambda x, groups: loss(first(x, groups)))
        pair = [
            t[0] if d is None else t.movedim(0, d)
            for t, d in zip((x, groups), in_dims, strict=True)
        ]
        nested = x.unflatten(0, (2, 3)), groups.unflatten(0, (2, 3))
        return [func.vmap(h, in_dims)(*pair) for h in (f, first, second)] + [
            func.vmap(func.vmap(first))(*nested),
            func.vmap(func.vmap(first, (0, None)))(nested[0], groups[:2]),
            func.vmap(func.vmap(first), (0, None))(nested[0], groups[:3]),
        ]

    actual, expected = results(GROUPINGS[grouping], x), results(stock, x.double())
    assert_matches(actual, expected, 1e-5, check_dtype=False)


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (tg.softmax, torch.softmax),
        (tg.log_softmax, torch.log_softmax),
        (tg.normalize, F.normalize),
        (partial(tg.l2_normalize, eps=0.1), partial(l2_normalize, eps=0.1)),
    ],
    ids=["softmax", "log_softmax", "normalize", "l2_normalize"],
)
def test_vmap_over_scalars(device, ours, stock, dim):
    x = torch.randn(4, dtype=torch.float64, device=device)
    expected = mapped(lambda x: stock(x[None], dim=0)[0], [x])
    assert_matches(mapped(partial(ours, dim=dim), [x]), expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_over_an_empty_batch(device, name):
    call, g = FUNCTIONS[name], graph(device)
    out = func.vmap(partial(call.ours, g))(*call.operands(g, batch=[0]))
    assert out.shape == (0, *call.stock(g, *call.operands(g)).shape)


def test_vmap_of_complex_mv(device):
    call, g = FUNCTIONS["mv"], graph(device)
    operands = call.operands(g, torch.complex128, [4])
    check(lambda f, xs: mapped(lambda *xs: f(*xs).abs(), xs), call, g, operands)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("layout", SPARSE_LAYOUTS, ids=str)
def test_vmap_over_vectors_of_a_sparse_matrix(device, layout, dtype):
    mask = torch.rand(5, 7) < 0.5
    mat = torch.randn(5, 7, dtype=dtype, device=device) * mask.to(device)
    sparse = to_sparse(mat, mask, layout)
    vectors = torch.randn(2, 7, 3, dtype=dtype, device=device)

    def nested(f):
        return step(lambda _, x: func.vmap(func.vmap(f, 1))(x).abs(), None, [vectors])

    assert_matches(nested(partial(tg.mv, sparse)), nested(mat.mv))
    grads, vec = torch.randn(3, 5, dtype=dtype, device=device), vectors[0, :, 0]
    adjoint = func.vmap(lambda grad: ops.mv_grad(grad, sparse, vec, [False, True])[1])
    assert_matches(adjoint(grads), grads @ mat.conj())
    with pytest.raises(RuntimeError, match="mv: a batch of vec has shape"):
        func.vmap(partial(tg.mv, sparse))(grads)


wraps_sparse = since_torch("2.10", "takes a sparse tensor for a strided one under torch.func")


@wraps_sparse
@pytest.mark.parametrize("transform", [*REVERSE, *FORWARD])
def test_a_constant_coo_matrix(device, transform):
    mat = torch.randn(5, 7, dtype=torch.float64, device=device).relu()
    run, vec = (REVERSE | FORWARD)[transform], torch.randn_like(mat[0])
    assert_matches(run(partial(tg.mv, mat.to_sparse()), (vec,)), run(lambda x: mat @ x, (vec,)))


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("name", DROPOUT)
def test_vmap_with_dropout(device, name, randomness):
    g = graph(device)
    operands = FUNCTIONS[name].operands(g)
    copies = [x.expand(4, *x.shape) for x in operands]

    def both_ways(*xs):
        out, grads = vjp(partial(DROPOUT[name], g), xs)
        return out, *grads

    torch.manual_seed(1)
    actual = func.vmap(both_ways, randomness=randomness)(*copies)
    # A batched call draws a seed for each member, in the same way.
    torch.manual_seed(1)
    expected = both_ways(*(operands if randomness == "same" else copies))
    assert_matches(actual, [e.expand_as(a) for a, e in zip(actual, expected, strict=True)])
    assert torch.equal(actual[0][0], actual[0][1]) == (randomness == "same")
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(both_ways)(*copies)


@pytest.mark.parametrize("name", DROPOUT)
def test_both_modes_drop_the_same_entries(device, name):
    g = graph(device)
    operands = FUNCTIONS[name].operands(g)
    jacobians = []
    for transform in (func.jacrev, partial(func.jacfwd, randomness="same")):
        torch.manual_seed(1)
        jacobians.append(transform(partial(DROPOUT[name], g), each(operands))(*operands))
    assert_matches(*jacobians)


def test_vmap_names_the_members_dims(device):
    with pytest.raises(IndexError, match=r"dim is 1, but must be in \[-1, 0\]"):
        func.vmap(lambda x: tg.softmax(x, 1))(torch.randn(3, 4, device=device))


def test_vmap_refuses_a_batch_of_patterns(device):
    g = graph(device)
    a, b = FUNCTIONS["sddmm"].operands(g)
    stacked = [t.expand(2, -1) for t in g.pattern.tensors]
    with pytest.raises(NotImplementedError, match="share one Pattern"):
        func.vmap(lambda pattern: ops._sddmm(a, b, pattern))(stacked)


@pytest.mark.parametrize("transform", ["jvp", "hessian", "dual_numbers"])
@pytest.mark.parametrize("name", CLASSES)
def test_function_classes_refuse_forward_mode(name, transform):
    call, g = CLASSES[name], graph("cpu")
    with pytest.raises(NotImplementedError, match="jvp"):
        FORWARD[transform](partial(call.ours, g), call.operands(g))


def through_sparse(layout, values, dim=1):
    index = partial(torch.tensor, device=values.device)
    if layout is torch.sparse_csr:
        x = tg.sparse_csr_tensor(index([0, 2, 3]), index([0, 1, 1]), values, (2, 2))
    else:
        x = tg.sparse_coo_tensor(index([[0, 0, 1], [0, 1, 1]]), values, (2, 2))
    return tg.values(tg.softmax(x, dim))


ON_COO = {name: REVERSE[name] for name in ("grad", "vjp")}
ON_COO["grad_of_grad"] = lambda f, xs: gradient(lambda x: gradient(f)(x)[0])(*xs)
TRANSFORMS = REVERSE | FORWARD | {"vmap": lambda f, xs: func.vmap(f)(xs[0][None])}


@wraps_sparse
@pytest.mark.parametrize("transform", ON_COO)
def test_reverse_mode_along_coo_rows(device, transform):
    values, row = torch.randn(3, dtype=torch.float64, device=device), torch.tensor([0, 0, 1])
    actual = ON_COO[transform](partial(through_sparse, torch.sparse_coo), (values,))
    assert_matches(actual, ON_COO[transform](lambda x: group_softmax(x, row.to(device)), (values,)))


@wraps_sparse
def test_a_pullback_along_coo_columns(device):
    values, col = torch.randn(3, dtype=torch.float64, device=device), torch.tensor([0, 1, 1])
    actual = REVERSE["vjp"](partial(through_sparse, torch.sparse_coo, dim=0), (values,))
    assert_matches(actual, REVERSE["vjp"](lambda x: group_softmax(x, col.to(device)), (values,)))


@pytest.mark.parametrize(
    ("layout", "dim", "transform"),
    [
        *((torch.sparse_csr, 1, name) for name in TRANSFORMS),
        *((torch.sparse_coo, 0, name) for name in TRANSFORMS if name != "vjp"),
        *((torch.sparse_coo, 1, name) for name in TRANSFORMS if name not in ON_COO),
    ],
    ids=str,
)
@wraps_sparse
def test_sparse_softmax_refuses_other_transforms(layout, dim, transform):
    with pytest.raises(NotImplementedError, match="segment.* on strided values"):
        TRANSFORMS[transform](partial(through_sparse, layout, dim=dim), (torch.randn(3),))


@pytest.mark.parametrize(
    "function",
    [lambda x, v: tg.mv(x, v), lambda x, v: tg.log_softmax(x, 1), lambda x, v: tg.values(x)],
    ids=["mv", "log_softmax", "values"],
)
def test_func_grad_refuses_a_constant_csr_matrix(function):
    x = torch.eye(3).to_sparse_csr()
    with pytest.raises(NotImplementedError, match="can't differentiate with torch.sparse_csr"):
        func.grad(lambda v: function(x, v).sum())(torch.randn(3))
