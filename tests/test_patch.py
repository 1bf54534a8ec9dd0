"""`patch()`: what it routes, what it leaves to the stock code, and that it can be undone."""

import contextlib
import inspect
import itertools
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import oracles
import pytest
import torch
import torch.nn.functional as F
from helpers import KINDS, forward_backward, randn, run_python, transposed, upstream
from oracles import Along, Groups, assert_close
from patterns import COO, CSR, SPARSE_LAYOUTS, random_mask, rebuild, segments, stored, with_values
from sparse_checks import Problem
from torch.autograd import gradcheck, gradgradcheck

import torch_gradops as tg

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
kinds = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
layouts = pytest.mark.parametrize("layout", SPARSE_LAYOUTS.values(), ids=list(SPARSE_LAYOUTS))
ATEN_OPS = (
    "_sparse_softmax.int",
    "_sparse_log_softmax.int",
    "_softmax_backward_data",
    "_log_softmax_backward_data",
)


@pytest.fixture
def patched():
    with tg.patch():
        yield


def needs_jit(name):
    if name in ("script", "trace") and not hasattr(torch.jit, name):
        pytest.skip("this PyTorch has no TorchScript")


def watch(function, *arguments):
    """The result, and which of our operators ran. A dispatch mode would miss those in a kernel."""
    with torch.autograd.profiler.profile() as profile:
        result = function(*arguments)
    names = (event.name.partition("::") for event in profile.function_events)
    return result, {name for space, _, name in names if space == "gradops"}


def routed(op, function, *arguments):
    result, ran = watch(function, *arguments)
    assert op in ran
    return result


def is_patched():
    x = torch.ones(2, 2)
    _, ran = watch(
        lambda: (
            F.normalize(x),
            torch.sparse.softmax(x.to_sparse(), 1),
            forward_backward(lambda t: t.softmax(1) + t.log_softmax(1), x, x),
        )
    )
    routes = {"_normalize", "_sparse_softmax", "softmax_grad", "log_softmax_grad"}
    assert not ran or routes <= ran
    return bool(ran)


def outcome(call):
    try:
        return call()
    except Exception as error:
        # The dispatcher goes on to list every kernel and where it was registered.
        return type(error), str(error).partition("\n")[0]


def assert_as_stock(call, *, raises=False):
    """The same bits or the same error, and none of our operators."""
    expected = outcome(call)
    with tg.patch():
        actual, ran = watch(outcome, call)
    assert not ran
    assert type(actual) is type(expected)
    assert raises == (isinstance(expected, tuple) and isinstance(expected[0], type)), expected
    if raises:
        assert actual == expected
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@kinds
@layouts
@pytest.mark.parametrize("dim", [-1, 0])
def test_sparse_softmax(device, patched, kind, layout, dim):
    problem = Problem(random_mask((6, 7)), (), layout, device)
    grad = upstream(problem.dense)
    function = partial(getattr(torch.sparse, kind.name), dim=dim)
    sparse_grad = with_values(problem.x, problem.gather(grad))
    out, result = routed(
        "_grouped_softmax_grad", forward_backward, function, problem.x, sparse_grad
    )
    assert out.layout == result.layout == layout
    problem.check_forward(kind, out, dim)
    problem.check_backward(kind, result, grad, out, dim)


@kinds
@layouts
def test_sparse_softmax_with_a_dtype(device, patched, kind, layout):
    problem = Problem(random_mask((6, 7)), (), layout, device, torch.float64)
    narrow = with_values(problem.x, stored(problem.x).half())
    problem.x = with_values(narrow, stored(narrow).double())
    function = partial(getattr(torch.sparse, kind.name), dim=-1, dtype=torch.float64)
    out, result = routed("_sparse_softmax", forward_backward, function, narrow, problem.x)
    problem.check_forward(kind, out, -1)
    _, exact = forward_backward(lambda t: kind.function(t, -1), problem.x, problem.x)
    torch.testing.assert_close(stored(result), stored(exact).half())


@kinds
@pytest.mark.parametrize("dim", [0, -1])
def test_dense_backward(device, dtype, patched, kind, dim):
    x = randn((5, 3, 40), device, dtype)
    grad = transposed(upstream(x))
    function = partial(getattr(torch, kind.name), dim=dim)
    out, result = routed(f"{kind.name}_grad", forward_backward, function, x, grad)
    assert result.dtype == dtype and result.is_contiguous()
    assert_close(result, kind.grad_oracle(grad, out, Along(dim)))


@kinds
@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_dense_backward_from_float_to_half(device, patched, kind, narrow):
    """For float16 on CUDA, ATen leaves the conversion to the backward kernel."""
    x, grad = randn((5, 40), device, narrow), randn((5, 40), device, mean=1.0)
    function = partial(getattr(torch, kind.name), dim=-1, dtype=torch.float32)
    out, result = routed(f"{kind.name}_grad", forward_backward, function, x, grad)
    assert (out.dtype, result.dtype) == (torch.float32, narrow)
    assert_close(result, kind.grad_oracle(grad, out, Along(-1)))


def test_cross_entropy(device, patched):
    x, labels = randn((9, 5), device), torch.arange(9, device=device) % 5
    loss = partial(F.cross_entropy, target=labels, reduction="sum")
    _, result = routed("log_softmax_grad", forward_backward, loss, x, None)
    torch.testing.assert_close(result, (x.double().softmax(1) - F.one_hot(labels)).float())


@pytest.mark.parametrize("options", [{}, {"p": 2, "dim": -1}, {"dim": 0, "eps": 1e-6}], ids=str)
def test_normalize(device, dtype, patched, options):
    x, rows = randn((5, 3, 40), device, dtype), Along(options.get("dim", 1))
    grad = upstream(x)
    out, result = routed("norm_grad", forward_backward, partial(F.normalize, **options), x, grad)
    assert_close(out, oracles.normalize(x, rows))
    assert_close(result, oracles.norm_grad(grad, x, oracles.norm(x, rows), rows))


def test_normalize_under_a_default_device(device, patched):
    with device:
        out = routed("_normalize", F.normalize, torch.tensor([[3.0, 4.0]]))
    torch.testing.assert_close(out, out.new_tensor([[0.6, 0.8]]))


@pytest.mark.parametrize("grouping", ["index", "num_nodes", "ptr", "Index"])
@pytest.mark.parametrize("dim", [0, -1])
def test_pyg_softmax(device, dtype, pyg, patched, grouping, dim):
    ptr, index = segments([3, 0, 40, 1, 7], device)
    if grouping != "ptr":
        index = index[torch.randperm(len(index))]
    arguments = {
        "index": (index,),
        "num_nodes": (index, None, 9),
        "ptr": (index, ptr),
        "Index": (pyg.Index(index, dim_size=5),),
    }[grouping]
    src = randn((len(index), 4), device, dtype)
    grad = upstream(src)

    def function(t):
        return pyg.utils.softmax(t.movedim(0, dim), *arguments, dim=dim).movedim(dim, 0)

    out, result = routed("_grouped_softmax_grad", forward_backward, function, src, grad)
    assert_close(out, oracles.softmax(src, Groups(index)))
    assert_close(result, oracles.softmax_grad(grad, out, Groups(index)))


@layouts
def test_inference_mode(device, patched, layout):
    with torch.inference_mode():
        problem = Problem(random_mask((6, 7)), (), layout, device)
        for kind in KINDS:
            out = routed("_sparse_softmax", getattr(torch.sparse, kind.name), problem.x, -1)
            problem.check_forward(kind, out, -1)
        out = routed("_normalize", F.normalize, problem.dense)
    assert_close(out, oracles.normalize(problem.dense, Along(1)))


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_gives_the_stock_dtypes(device, pyg, narrow):
    x, index = randn((6, 4), device, narrow), torch.arange(6, device=device) % 2

    def results():
        with torch.autocast(device.type, narrow):
            return F.normalize(x), pyg.utils.softmax(x, index)

    expected = results()
    with tg.patch():
        actual = routed("_normalize", results)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2 * torch.finfo(narrow).eps)


def test_second_derivatives_of_dense_routes(device, patched):
    x = randn((3, 4), device, torch.float64).requires_grad_()
    for function in (partial(torch.softmax, dim=1), partial(torch.log_softmax, dim=0), F.normalize):
        assert gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(function, x, check_fwd_over_rev=True)


@kinds
@pytest.mark.parametrize("layout", [COO, CSR], ids=["coo", "csr"])
def test_second_derivatives_of_sparse_softmax(device, patched, kind, layout):
    x = Problem(random_mask((4, 5)), (), layout, device, torch.float64).x

    def function(values):
        return tg.values(getattr(torch.sparse, kind.name)(rebuild(x, values), -1))

    assert gradgradcheck(function, stored(x).clone().requires_grad_())


def test_second_derivatives_of_pyg_softmax(device, pyg, patched):
    function = partial(pyg.utils.softmax, index=torch.tensor([2, 0, 2, 2, 0], device=device))
    src = randn((5, 2), device, torch.float64).requires_grad_()
    assert gradcheck(function, src, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, src)


@kinds
@layouts
def test_backward_after_undo(device, kind, layout):
    problem = Problem(random_mask((6, 7)), (), layout, device)
    x, dense = problem.x.detach().requires_grad_(), problem.dense.detach().requires_grad_()
    with tg.patch():
        out = getattr(torch.sparse, kind.name)(x, -1)
        unit, weights = F.normalize(dense), getattr(torch, kind.name)(dense, 1)
    grad, rows = upstream(dense), Along(1)
    (result,) = torch.autograd.grad(out, x, with_values(out, problem.gather(grad)))
    problem.check_backward(kind, result, grad, out, -1)
    (result,) = routed("norm_grad", torch.autograd.grad, unit, dense, grad)
    assert_close(result, oracles.norm_grad(grad, dense, oracles.norm(dense, rows), rows))
    (result,), ran = watch(torch.autograd.grad, weights, dense, grad)
    assert not ran
    assert_close(result, kind.grad_oracle(grad, weights, rows))


def test_other_threads_are_routed(patched):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(is_patched).result()


def state():
    functions = [F.normalize]
    if "torch_geometric" in sys.modules:
        functions.append(sys.modules["torch_geometric"].utils.softmax)
    kernels = [torch._C._dispatch_dump(f"aten::{op}") for op in ATEN_OPS]
    return kernels, [(f, f.__code__, set(f.__globals__), dict(vars(f))) for f in functions]


def test_undo_restores_everything():
    # The first patch imports PyG.
    tg.patch().undo()
    before, signature = state(), inspect.signature(F.normalize)
    with tg.patch():
        assert is_patched()
        assert inspect.signature(F.normalize) == signature
    assert not is_patched()
    assert state() == before
    with pytest.raises(NotImplementedError):
        torch.sparse.softmax(torch.eye(2).to_sparse_csr(), 1)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_nested_patches_are_undone_in_any_order_and_twice(order):
    with tg.patch() as a, tg.patch() as b, tg.patch() as c:
        for which in order:
            assert is_patched()
            (a, b, c)[which].undo()
            (a, b, c)[which].undo()
        assert not is_patched()


def test_a_spent_handle_leaves_a_later_patch_alone():
    spent = tg.patch()
    spent.undo()
    with tg.patch():
        spent.undo()
        assert is_patched()


def test_an_exception_undoes_the_patch():
    with pytest.raises(KeyError), tg.patch():
        raise KeyError
    assert not is_patched()


def test_a_patch_that_fails_leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr(tg._patch, "_import_pyg", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tg.patch()
    assert not is_patched()


def test_a_pyg_that_does_not_import_is_skipped(monkeypatch, tmp_path):
    (tmp_path / "torch_geometric.py").write_text("raise AttributeError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_geometric", raising=False)
    monkeypatch.setattr(tg._patch, "_import_pyg", tg._patch._import_pyg.__wrapped__)
    with tg.patch():
        assert is_patched()


def test_a_function_that_someone_else_replaced_is_left_alone(monkeypatch):
    monkeypatch.setattr(F, "normalize", partial(F.normalize, dim=0))
    with pytest.warns(UserWarning, match="skips torch.nn.functional.normalize"), tg.patch():
        out, ran = watch(F.normalize, torch.ones(1, 4))
    assert out.tolist() == [[1] * 4] and not ran


@pytest.mark.parametrize(
    "statement",
    [
        "from torch.nn.functional import normalize as f",
        "from torch.sparse import softmax; f = lambda x: softmax(x.to_sparse(), 1)",
        "from torch_geometric.utils import softmax as s; f = lambda x: s(x, i)",
    ],
    ids=["normalize", "sparse", "pyg"],
)
def test_names_imported_before_and_during_the_patch(request, statement):
    if "torch_geometric" in statement:
        request.getfixturevalue("pyg")

    def imported():
        module = types.ModuleType("model")
        module.i = torch.tensor([0, 0])
        exec(statement, vars(module))
        return module

    def are_routed():
        return [bool(watch(module.f, torch.ones(2, 2))[1]) for module in (before, during)]

    before = imported()
    with tg.patch():
        during = imported()
        assert are_routed() == [True, True]
    assert are_routed() == [False, False]


FRESH_PROCESS = """
import sys, warnings, torch, torch.nn.functional as F
def state():
    kernels = [torch._C._dispatch_dump("aten::" + op) for op in sys.argv[1:]]
    return kernels, F.normalize, F.normalize.__code__
before = state()
import torch_gradops
assert state() == before and "torch_geometric" not in sys.modules
warnings.simplefilter("error")
torch_gradops.patch().undo()
torch_gradops.patch()
x = torch.ones(2, 2, requires_grad=True)
out = F.normalize(x.softmax(1))
out.sum().backward()
print(out.grad_fn.name())
"""


def test_import_patches_nothing_and_a_patch_is_silent_up_to_the_exit():
    result = run_python("-c", FRESH_PROCESS, *ATEN_OPS)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == "GradopsNormalizeBackward\n"


class Tagged(torch.Tensor):
    pass


def softmax_backward(grad, out, dim=1, dtype=None):
    return torch._softmax_backward_data(grad, out, dim, dtype or out.dtype)


def nested_backward(x):
    nested = torch.nested.nested_tensor([x, x[:2]], requires_grad=True)
    out = nested.softmax(-1)
    return torch.autograd.grad(out, nested, out.detach())[0].unbind()


UNCOVERED = {
    "normalize out": lambda x: F.normalize(x, out=torch.empty_like(x)),
    "normalize complex": lambda x: F.normalize(torch.complex(x, x)),
    "normalize p=1": lambda x: forward_backward(partial(F.normalize, p=1), x, x),
    "normalize p=inf": lambda x: F.normalize(x, torch.inf),
    "normalize two dims": lambda x: F.normalize(x, dim=(0, 1)),
    "normalize all dims": lambda x: F.normalize(x, dim=None),
    "normalize tensor eps": lambda x: F.normalize(x, eps=x.new_tensor(2.0)),
    "normalize scalar": lambda x: F.normalize(x[0, 0], dim=0),
    "normalize meta": lambda x: F.normalize(x.to("meta")),
    "normalize subclass": lambda x: F.normalize(x.as_subclass(Tagged)),
    "normalize vmap": lambda x: torch.vmap(partial(F.normalize, dim=0))(x),
    "normalize hessian": lambda x: torch.func.hessian(lambda t: F.normalize(t)[0, 0])(x),
    "backward out": lambda x: torch._softmax_backward_data(x, x, 1, x.dtype, grad_input=x.clone()),
    "backward meta": lambda x: softmax_backward(x.to("meta"), x.to("meta")),
    "backward scalar": lambda x: forward_backward(lambda t: t.softmax(0), x[0, 0], x[0, 1]),
    "sparse integers": lambda x: torch.sparse.softmax(x.long().to_sparse(), 1, dtype=x.dtype),
    "sparse grad": lambda x: torch.func.grad(
        lambda t: torch.sparse.softmax(t.to_sparse(), 1).to_dense()[0, 0]
    )(x),
}
REFUSED = {
    "normalize integers": lambda x: F.normalize(x.long()),
    "normalize dim": lambda x: F.normalize(x, dim=2),
    "normalize list": lambda x: F.normalize([1.0]),
    "normalize out with grad": lambda x: F.normalize(x.detach().requires_grad_(), out=x.clone()),
    "backward dim": lambda x: softmax_backward(x, x, 2),
    "backward dtypes": lambda x: softmax_backward(x, x.double()),
    "backward complex": lambda x: softmax_backward(x.cfloat(), x.cfloat()),
    "sparse strided": lambda x: torch.sparse.softmax(x, 1),
    "sparse blocks": lambda x: torch.sparse.softmax(x.to_sparse_bsr((1, 2)), 1),
    "sparse complex": lambda x: torch.sparse.log_softmax(x.cfloat().to_sparse(), 1),
    "sparse integers": lambda x: torch.sparse.softmax(x.long().to_sparse(), 1),
    "sparse dim": lambda x: torch.sparse.softmax(x.to_sparse(), 2),
    "sparse meta": lambda x: torch.sparse.softmax(x.to_sparse().to("meta"), 1),
}


@pytest.mark.parametrize("name", UNCOVERED)
def test_uncovered_calls_run_the_stock_code(device, name):
    assert_as_stock(partial(UNCOVERED[name], randn((3, 4), device)))


@pytest.mark.parametrize("name", REFUSED)
def test_refused_calls_raise_the_stock_error(device, name):
    assert_as_stock(partial(REFUSED[name], randn((3, 4), device)), raises=True)


def test_the_cpu_backward_does_not_convert():
    x = torch.ones(2, 2)
    assert_as_stock(lambda: softmax_backward(x, x, 1, torch.float16), raises=True)


def test_uncovered_pyg_calls(device, pyg):
    # Pairs, so that the order of CUDA's atomic additions can't matter.
    x, index = randn((4, 3), device), torch.tensor([1, 0, 0, 1], device=device)
    softmax = pyg.utils.softmax
    assert_as_stock(lambda: softmax(x.as_subclass(Tagged), index))
    assert_as_stock(lambda: softmax(x.to("meta"), index.to("meta"), num_nodes=2))
    assert_as_stock(lambda: softmax(x, index, num_nodes=torch.tensor(2)))
    assert_as_stock(lambda: softmax(x[:0], index[:0]))
    assert_as_stock(lambda: torch.func.jacrev(softmax)(x, index)[0, 0])
    assert_as_stock(lambda: softmax(x), raises=True)
    assert_as_stock(lambda: softmax(x, index[:3]), raises=True)
    assert_as_stock(lambda: softmax(x, index.float(), num_nodes=2), raises=True)
    assert_as_stock(lambda: softmax(x, index, dim=2), raises=True)


def test_torch_function_sees_the_function_that_it_registered(device):
    handled = {F.normalize: "handled"}

    class Handler(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return handled[func]

    with tg.patch():
        assert F.normalize(randn((3, 4), device).as_subclass(Handler)) == "handled"


def model(x):
    return F.normalize(x).softmax(1) * x.log_softmax(0)


SAME_RESULTS = {
    "no rows": lambda x: forward_backward(model, x[:0], x[:0]),
    "no columns": lambda x: forward_backward(model, x[:, :0], x[:, :0]),
    "no entries": lambda x: torch.sparse.softmax((x * 0).to_sparse(), 1).to_dense(),
    "zeros": lambda x: forward_backward(F.normalize, x * 0, x),
    "subclass": lambda x: forward_backward(model, x.as_subclass(Tagged), x),
    "nested": nested_backward,
    "hessian": lambda x: torch.func.hessian(lambda t: model(t).sum())(x),
    "per-sample grad": lambda x: torch.vmap(torch.func.grad(lambda t: t.softmax(0)[0]))(x),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("name", SAME_RESULTS)
def test_same_results_as_stock(device, name):
    x = randn((3, 4), device, torch.float64)
    expected = SAME_RESULTS[name](x)
    with tg.patch():
        torch.testing.assert_close(SAME_RESULTS[name](x), expected)


class Model(torch.nn.Module):
    def forward(self, x):
        return model(x)


CAPTURES = {
    "script": lambda x: torch.jit.script(Model()),
    "trace": lambda x: torch.jit.trace(Model(), x),
    "fx": lambda x: torch.fx.symbolic_trace(Model()),
    "export": lambda x: torch.export.export(Model(), (x,)).module(),
    "compile": lambda x: torch.compile(Model(), backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_a_graph_captured_under_the_patch_is_stock(device, name):
    needs_jit(name)
    x = randn((3, 4), device, torch.float64)
    expected = forward_backward(model, x, x)
    torch.compiler.reset()
    with tg.patch():
        captured = CAPTURES[name](x)
        torch.testing.assert_close(forward_backward(captured, x, x), expected)
    actual, ran = watch(forward_backward, captured, x, x)
    torch.testing.assert_close(actual, expected)
    assert not ran


def test_torchscript_compiles_the_functions_themselves(device, pyg, patched):
    needs_jit("script")
    x, index = randn((4, 3), device), torch.tensor([1, 0, 0, 1], device=device)
    out, ran = watch(torch.jit.script(F.normalize), x)
    assert_close(out, oracles.normalize(x, Along(1)))
    out, also_ran = watch(torch.jit.script(pyg.utils.softmax), x, index)
    assert_close(out, oracles.softmax(x, Groups(index)))
    assert not ran and not also_ran


def test_graph_breaks_reach_the_kernels_uncompiled(device, patched, recwarn):
    graphs = []

    def step(x, sparse):
        (result,) = torch.autograd.grad(x.softmax(1), x, x.detach())
        return result, torch.sparse.softmax(sparse, -1)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    problem = Problem(random_mask((6, 7)), (), CSR, device)
    x = problem.dense.detach().requires_grad_()
    torch.compiler.reset()
    result, out = routed("softmax_grad", torch.compile(step, backend=backend), x, problem.x)
    assert_close(result, oracles.softmax_grad(x, x.softmax(1), Along(1)))
    problem.check_forward(KINDS[0], out, -1)
    assert graphs and not any("gradops" in code for code in graphs)
    assert not [warning for warning in recwarn if "Dynamo" in str(warning.message)]


def layer_results(layer, x, graph):
    x = x.detach().requires_grad_()
    out = layer(x, graph)
    return out, torch.autograd.grad(out, [x, *layer.parameters()], out.detach().cos())


def layer_and_inputs(pyg, name, device, edges=300):
    layer = getattr(pyg.nn, name)(6, 4, heads=8).to(device, torch.float64)
    x = randn((40, 6), device, torch.float64)
    # The last nodes have no edges.
    return layer, x, torch.randint(37, (2, edges), device=device)


layers = pytest.mark.parametrize("name", ["GATConv", "TransformerConv"])


@layers
@pytest.mark.parametrize("form", ["unsorted", "EdgeIndex", "sorted EdgeIndex", "csr", "no edges"])
def test_unmodified_pyg_layer(device, pyg, name, form):
    layer, x, graph = layer_and_inputs(pyg, name, device, 0 if form == "no edges" else 300)
    if "EdgeIndex" in form:
        graph = pyg.EdgeIndex(graph, sparse_size=(40, 40))
    if form == "sorted EdgeIndex":
        graph = graph.sort_by("col")[0].fill_cache_()
    if form == "csr":
        graph = pyg.utils.to_torch_csr_tensor(graph, size=(40, 40))
    expected = layer_results(layer, x, graph)
    with tg.patch():
        actual, ran = watch(layer_results, layer, x, graph)
    assert form == "no edges" or {"_grouped_softmax", "_grouped_softmax_grad"} <= ran
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)


class Holder(torch.nn.Module):
    """TorchScript resolves a PyG layer's overloads only in a caller."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, graph):
        return self.layer(x, graph)


@pytest.mark.parametrize("capture", ["script", "compile"])
@pytest.mark.parametrize("patches", [(True, False), (False, True)], ids=["during", "before"])
def test_captured_pyg_layer_is_stock(device, pyg, capture, patches):
    needs_jit(capture)
    layer, x, graph = layer_and_inputs(pyg, "TransformerConv", device)
    expected = layer_results(layer, x, graph)
    torch.compiler.reset()
    compiler = partial(torch.compile, backend="eager", fullgraph=True)
    captured = None
    for under_patch in patches:
        with tg.patch() if under_patch else contextlib.nullcontext():
            if captured is None:
                captured = (torch.jit.script if capture == "script" else compiler)(Holder(layer))
            actual, ran = watch(layer_results, captured, x, graph)
        assert not ran
        torch.testing.assert_close(actual, expected)


def test_compiling_the_functions_themselves(device, pyg):
    x, index = randn((4, 3), device), torch.tensor([1, 0, 0, 1], device=device)
    torch.compiler.reset()
    normalize, softmax = (
        torch.compile(function, backend="aot_eager", fullgraph=True)
        for function in (F.normalize, pyg.utils.softmax)
    )
    for context in (tg.patch, contextlib.nullcontext, tg.patch):
        with context():
            assert_close(normalize(x), oracles.normalize(x, Along(1)))
            assert_close(softmax(x, index), oracles.softmax(x, Groups(index)))


def test_pyg_softmax_of_a_masked_group_by_ptr(device, pyg, patched):
    src = torch.tensor([-torch.inf, -torch.inf, 1, 1], device=device)
    out = pyg.utils.softmax(src, ptr=torch.tensor([0, 2, 4], device=device))
    assert out.tolist() == [0, 0, 0.5, 0.5]
