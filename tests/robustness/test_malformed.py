"""Malformed offsets and indices raise, or do no harm.

Each damaged array is an allocation of its own, so that AddressSanitizer sees any access outside it.
"""

from functools import partial

import pytest
import torch
from attention_oracles import DOT, GAT, gradients, hubs, mixed
from helpers import KINDS, ops, run_python, upstream
from patterns import (
    COO,
    CSC,
    CSR,
    index_dtypes,
    index_tensors,
    random_mask,
    segments,
    stored,
    to_sparse,
)
from sparse_checks import grad_op

import torch_gradops as tg

REFUSALS = (RuntimeError, ValueError, IndexError)
# The layout, the batch and sparse dims, and the dense dims.
FORMS = {
    "csr": (CSR, (9, 30), ()),
    "csc": (CSC, (30, 9), ()),
    "batched_csr": (CSR, (3, 5, 7), ()),
    "batched_hybrid_csc": (CSC, (2, 5, 7), (3,)),
    "coo": (COO, (9, 30), ()),
    "hybrid_coo": (COO, (3, 5, 7), (2,)),
}


@pytest.fixture(autouse=True)
def nan_in_fresh_memory():
    """Makes `torch.empty` give NaN, which shows any part of a result that was left unwritten."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


def with_element(array, position, value):
    array = array.clone(memory_format=torch.contiguous_format)
    array.view(-1)[position] = value
    return array


def out_of_range(array, bound):
    """`(label, copy)` with one element outside `[0, bound)`."""
    info = torch.iinfo(array.dtype)
    values = [-1, bound, info.max, info.min]
    if array.dtype == torch.int64:
        values.append(2**32)  # in range once narrowed
    for position in (0, array.numel() // 2, -1):
        for value in values:
            yield f"[{position}] = {value}", with_element(array, position, value)


def wrong_length(array):
    yield "one short", array[..., :-1].clone()
    yield "one long", torch.cat([array, array[..., -1:]], -1)
    yield "one element", array[..., :1].clone()
    yield "empty", array[..., :0].clone()


def bad_offsets(offsets):
    entries = int(offsets.max())
    yield from out_of_range(offsets, entries + 1)
    yield "reversed", offsets.flip(-1)
    yield "falls once", with_element(offsets, 1, entries)
    yield "starts late", offsets.clamp_min(1)
    yield "ends early", offsets.clamp_max(entries - 1)
    yield "all zero", torch.zeros_like(offsets)


def bad_indices(indices, bound):
    yield from out_of_range(indices, bound)
    yield "decreasing", indices.flip(-1)
    yield "shuffled", indices[..., torch.randperm(indices.shape[-1])]
    yield from wrong_length(indices)


def outcome(call, *arguments):
    """The stored values of the results, or None if the call refused its arguments."""
    try:
        results = call(*arguments)
    except REFUSALS as error:
        assert "INTERNAL ASSERT" not in str(error)
        return None
    results = [results] if isinstance(results, torch.Tensor) else results
    return [t if t.layout == torch.strided else stored(t) for t in results if t is not None]


def check(call, good, damaged, must_raise=False):
    """`call` raises on each of `damaged` or gives finite results, and then works as before."""
    clean = outcome(call, good)
    assert clean is not None
    for label, bad in damaged:
        results = outcome(call, bad)
        if results is not None:
            assert not must_raise, f"{label} was accepted by {call}"
            assert all(t.isfinite().all() for t in results), f"{label} in {call}"
    torch.testing.assert_close(outcome(call, good), clean, rtol=0, atol=0)


def check_apart(call):
    """In a process of its own, where a stray write can't take the whole test run down."""
    result = run_python("-c", f"import test_malformed; test_malformed.{call}")
    assert result.returncode == 0, result.stderr


def assemble(like, arrays):
    if like.layout == COO:
        options = {"is_coalesced": True, "check_invariants": False}
        return torch.sparse_coo_tensor(*arrays, stored(like).clone(), like.shape, **options)
    options = {"layout": like.layout, "check_invariants": False}
    return torch.sparse_compressed_tensor(*arrays, stored(like).clone(), like.shape, **options)


def with_bad_offsets(x):
    offsets, indices = index_tensors(x)
    damaged = [*bad_offsets(offsets), *wrong_length(offsets)]
    return [(f"offsets {label}", assemble(x, [bad, indices])) for label, bad in damaged]


def damaged_tensors(x):
    *offsets, indices = index_tensors(x)
    bound = max(x.shape[: x.dim() - x.dense_dim()])
    damaged = [*bad_indices(indices, bound), ("all equal", torch.zeros_like(indices))]
    if x.layout != COO:
        return with_bad_offsets(x) + [(label, assemble(x, [*offsets, t])) for label, t in damaged]
    # torch itself refuses COO indices of the wrong length.
    return [(label, assemble(x, [t])) for label, t in damaged if t.shape == indices.shape]


def make(form, index_dtype=torch.int64, layout=None):
    own_layout, shape, dense = FORMS[form]
    values = torch.rand(*shape, *dense)
    return to_sparse(values, random_mask(shape), layout or own_layout, index_dtype)


def forward_and_backward(function, x):
    x = x.detach().requires_grad_()
    values = tg.values(function(x))
    grad = torch.arange(values.numel()).view(values.shape).cos()
    return values, *torch.autograd.grad(values, x, grad)


@index_dtypes
@pytest.mark.parametrize("form", FORMS)
def test_input_of_a_sparse_softmax(form, index_dtype):
    x = make(form, index_dtype)
    damaged = damaged_tensors(x)
    for kind in KINDS:
        for dim in range(x.dim()):
            check(partial(forward_and_backward, partial(kind.function, dim=dim)), x, damaged)


@index_dtypes
@pytest.mark.parametrize("form", FORMS)
def test_out_of_a_sparse_gradient(form, index_dtype):
    out = make(form, index_dtype)
    damaged = damaged_tensors(out)
    grads = [torch.rand(out.shape), *(make(form, index_dtype, layout) for layout in (COO, CSR))]
    for dim in range(out.dim()):
        op = partial(grad_op(KINDS[dim % 2], out.layout), dim=dim)
        for grad in (*grads, out):
            check(partial(op, grad), out, damaged)
        check(lambda t, op=op: op(t, t), out, damaged)


@index_dtypes
@pytest.mark.parametrize("form", FORMS)
def test_grad_of_a_sparse_gradient(form, index_dtype):
    grad = make(form, index_dtype)
    damaged = damaged_tensors(grad)
    # The gradient's own pattern takes a shortcut.
    for out in (grad, *(make(form, index_dtype, layout) for layout in (COO, CSR, CSC))):
        for kind in KINDS:
            check(partial(grad_op(kind, out.layout), out=out, dim=1), grad, damaged)


@index_dtypes
@pytest.mark.parametrize("form", [name for name in FORMS if "coo" not in name])
def test_offsets_that_define_the_groups_always_raise(form, index_dtype):
    x = make(form, index_dtype)
    dim = x.dim() - x.dense_dim() - (1 if x.layout == CSR else 2)
    for kind in KINDS:
        op = grad_op(kind, x.layout)
        for call in (partial(kind.function, dim=dim), lambda t, op=op: op(t, t, dim)):
            check(call, x, with_bad_offsets(x), must_raise=True)


@index_dtypes
@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_matrix_of_mv_and_of_a_pattern(form, index_dtype):
    mat = make(form, index_dtype)
    grad, vec = map(torch.rand, mat.shape)
    damaged = damaged_tensors(mat)
    for mask in ([True, False], [False, True]):
        check(partial(ops.mv_grad, grad, vec=vec, output_mask=mask), mat, damaged)
    if mat.layout != CSC:
        check(lambda t: gradients(tg.mv, [t, vec], grad), mat, damaged)

    def through_a_pattern(t):
        pattern = tg.Pattern.from_tensor(t)
        operands = [torch.ones(pattern.nnz, 1), vec.view(-1, 1, 1)]
        return gradients(partial(tg.spmm, pattern), operands, grad.view(-1, 1, 1))

    check(through_a_pattern, mat, damaged)


@pytest.mark.parametrize("form", ["csr", "batched_csr", "coo", "hybrid_coo"])
def test_constructors_under_a_strided_gradient(form):
    x = make(form)
    grad = torch.rand(x.shape)

    def construct(t):
        coo = partial(tg.sparse_coo_tensor, is_coalesced=True)
        build = partial(coo if t.layout == COO else tg.sparse_csr_tensor, *index_tensors(t))
        return gradients(lambda values: build(values, t.shape), [stored(t)], grad)

    check(construct, x, damaged_tensors(x))


def check_uncoalesced():
    x = make("coo")
    (indices,), (grad, vec) = index_tensors(x), map(torch.rand, x.shape)
    arrays = list(out_of_range(indices, max(x.shape)))
    # Its position in the flattened matrix is -1, which torch's coalesce takes for "no entry yet".
    arrays.append(("(0, -1)", torch.cat([indices[:, 1:], torch.tensor([[0], [-1]])], 1)))
    options = {"size": x.shape, "check_invariants": False}
    damaged = [(label, torch.sparse_coo_tensor(t, stored(x), **options)) for label, t in arrays]
    for call in (
        tg.values,
        partial(forward_and_backward, partial(tg.softmax, dim=0)),
        partial(ops.softmax_coo_grad, x),
        partial(ops.softmax_coo_grad, out=x),
        partial(ops.log_softmax_grad, out=make("csr")),
        partial(tg.mv, vec=vec),
        partial(ops.mv_grad, grad, vec=vec),
    ):
        check(call, x, damaged)


def test_uncoalesced_indices():
    check_apart("check_uncoalesced()")


@index_dtypes
@pytest.mark.parametrize("heads", [1, 3, 16])
def test_ptr_and_index(heads, index_dtype):
    ptr, index = segments([3, 0, 40, 1, 700, 0, 2, 9], "cpu", index_dtype)
    src, groups = torch.rand(len(index), heads), len(ptr) - 1
    bad_ptrs = [*bad_offsets(ptr), ("one short", ptr[:-1].clone())]
    bad_index = [*out_of_range(index, groups), *wrong_length(index)]
    check(partial(ops.segment_softmax_grad, src, src), ptr, bad_ptrs, must_raise=True)
    for kind in KINDS:
        for x, dim in ((src, 0), (src.T, 1)):
            function = partial(kind.segment, x, dim=dim)
            check(partial(function, None), ptr, bad_ptrs, must_raise=True)
            check(partial(function, num_nodes=groups), index, bad_index, must_raise=True)
            check(function, index, bad_index)


def pattern_calls(name, graph):
    """Functions of the six arrays: the forward, then backward passes."""
    good = graph.pattern.tensors
    if name in (DOT.name, GAT.name):
        kind = DOT if name == DOT.name else GAT
        operands = kind.operands(graph, 2, 4, 4)
        grad, saved = kind.upstream(graph, operands[2]), kind.op(*operands, good)

        def function(arrays, *tensors):
            return kind.op(*tensors, arrays)[0]

        yield lambda arrays: kind.grad_op(grad, *operands, *saved, arrays)
    else:
        a, b, _, w = DOT.operands(graph, 2, 4, 0)
        op, operands, grad = {
            "sddmm": (ops._sddmm, [a, b], w),
            "spmm": (ops._spmm, [w, b], a),
            "edge_softmax": (partial(ops._edge_softmax, safe=False), [w], upstream(w)),
        }[name]

        def function(arrays, *tensors):
            return op(*tensors, arrays)

    def damaged_after_the_forward(arrays):
        copies = [t.to(arrays[0].dtype, copy=True) for t in good]
        leaves = [t.detach().requires_grad_() for t in operands]
        out = function(copies, *leaves)
        for copy, array in zip(copies, arrays, strict=True):
            if copy.shape == array.shape:
                copy.data.copy_(array)  # unseen by autograd's version check
        return torch.autograd.grad(out, leaves, grad)

    yield lambda arrays: function(arrays, *operands)
    yield lambda arrays: gradients(partial(function, arrays), operands, grad)
    yield lambda arrays: gradients(partial(function, arrays), operands, grad, create_graph=True)
    yield damaged_after_the_forward


ARRAYS = [f"{side}_{name}" for side in ("row", "col") for name in ("offsets", "partners", "order")]


def check_pattern(name, array):
    at = ARRAYS.index(array)
    # Short lines, and lines that are cut into pieces.
    for graph, index_dtype in ((mixed("cpu"), torch.int64), (hubs("cpu"), torch.int32)):
        good = [t.to(index_dtype) for t in graph.pattern.tensors]
        if array.endswith("offsets"):
            damaged = [*bad_offsets(good[at]), *wrong_length(good[at])]
        else:
            bound = graph.nnz if array.endswith("order") else graph.shape[array == "row_partners"]
            damaged = bad_indices(good[at], bound)
        damaged = [(label, [*good[:at], bad, *good[at + 1 :]]) for label, bad in damaged]
        for call in pattern_calls(name, graph):
            check(call, good, damaged)


@pytest.mark.parametrize("array", ARRAYS)
@pytest.mark.parametrize("name", ["sddmm", "edge_softmax", "spmm", DOT.name, GAT.name])
def test_each_array_of_a_pattern(name, array):
    if (name, array) == ("edge_softmax", "row_order"):
        check_apart(f"check_pattern({name!r}, {array!r})")  # the segment engine writes through it
    else:
        check_pattern(name, array)


def test_a_pattern_with_arrays_missing_or_to_spare():
    graph = mixed("cpu")
    good = list(graph.pattern.tensors)
    damaged = [(f"{count} arrays", (good * 2)[:count]) for count in (0, 1, 2, 4, 5, 7, 9)]
    for kind in (DOT, GAT):
        call = partial(kind.op, *kind.operands(graph, 2, 4, 4))
        check(lambda arrays, call=call: call(arrays)[0], good, damaged, must_raise=True)


CUDA_PRELUDE = """
import torch, torch_gradops as tg
from attention_oracles import DOT, hubs
ops = torch.ops.gradops
ints = lambda *values: torch.tensor(values).cuda()
csr = lambda crow, col: torch.sparse_csr_tensor(crow, col, torch.rand(3).cuda(), (3, 4))
graph = hubs(torch.device("cuda"))
arrays = [t.clone() for t in graph.pattern.tensors]
q, k, v, bias = DOT.operands(graph, 2, 8, 8)
out, stats = ops.sparse_attention(q, k, v, bias, arrays)
torch.cuda.synchronize()
print("ready", flush=True)
"""
CUDA_CASES = {
    "column_under_a_strided_grad": (
        "ops.softmax_csr_grad(torch.rand(3, 4).cuda(), csr(ints(0, 1, 2, 3), ints(0, 2**30, 1)))"
    ),
    "offsets_of_grad": (
        "ops.softmax_csr_grad("
        "csr(ints(0, 2**30, 2, 3), ints(0, 1, 2)), csr(ints(0, 1, 2, 3), ints(1, 2, 3)))"
    ),
    "negative_column_in_mv": "tg.mv(csr(ints(0, 1, 2, 3), ints(0, -1, 1)), torch.rand(4).cuda())",
    "unchecked_index": "tg.Pattern.from_coo(ints(0, 3), ints(0, 1), (3, 3), check=False)",
    "unchecked_offsets": "tg.Pattern.from_csr(ints(0, 9, 2), ints(0, 1), (2, 2**20), check=False)",
    "pattern_offsets": "arrays[0][8] = 2**30; ops.sparse_attention(q, k, v, bias, arrays)",
    "pattern_order": "arrays[2][200] = 2**30; ops._edge_softmax(bias, arrays, False)",
    "pattern_partners_in_backward": (
        "arrays[4][200] = 2**30; ops.sparse_attention_grad(out, q, k, v, bias, out, stats, arrays)"
    ),
}


@pytest.mark.parametrize("name", CUDA_CASES)
def test_cuda_asserts(cuda, name):
    # The assertion leaves the CUDA context unusable, so it needs a process of its own.
    result = run_python("-c", f"{CUDA_PRELUDE}{CUDA_CASES[name]}\ntorch.cuda.synchronize()")
    assert "ready" in result.stdout and result.returncode != 0, result.stderr
    assert "device-side assert" in result.stderr, result.stderr


@pytest.mark.parametrize("which", ["crow_indices", "col_indices"])
def test_a_malformed_block_gradient_raises_on_the_cpu(which):
    out = tg.softmax(torch.rand(4, 6).to_sparse_csr(), 1)
    grad = torch.rand(4, 6).to_sparse_bsr((2, 3))
    getattr(grad, which)()[1] = 2**30
    with pytest.raises(RuntimeError, match="indices"):
        ops.softmax_csr_grad(grad, out)


def test_offsets_are_checked_where_there_are_no_entries():
    assert tg.segment_softmax(torch.empty(0), ptr=torch.tensor([0, 0])).shape == (0,)
    with pytest.raises(RuntimeError, match="offsets"):
        tg.segment_softmax(torch.empty(0), ptr=torch.tensor([0, 5]))
