"""Bad arguments raise errors that name the op, the argument, what came and what was expected."""

import pytest
import torch
from errors import BAD_ARGUMENT, DOUBLE, FLOAT, LONG, raises
from helpers import ops, randn, run_python
from patterns import COO, CSR, index_dtypes, random_mask, to_sparse

import torch_gradops as tg

# The operators that take (grad, out, dim), with a layout that each accepts.
GRAD_OUT_OPS = [
    ("softmax_grad", torch.strided),
    ("log_softmax_grad", torch.strided),
    ("log_softmax_grad", CSR),
    ("log_softmax_grad", COO),
    ("softmax_csr_grad", CSR),
    ("softmax_coo_grad", COO),
]
grad_out_ops = pytest.mark.parametrize(("name", "layout"), GRAD_OUT_OPS, ids=str)


def make(layout, device, shape=(4, 5), dtype=torch.float32):
    dense = randn(shape, device).to(dtype)
    return dense if layout == torch.strided else to_sparse(dense, random_mask(shape), layout)


@grad_out_ops
def test_grad_must_match_out(device, name, layout):
    op, out = getattr(ops, name), make(layout, device)
    for grad_layout in {layout, torch.strided}:
        with raises(name, "grad", r"2\D+3", r"4\D+5"):
            op(make(grad_layout, device, (2, 3)), out)
        with raises(name, "grad", DOUBLE, FLOAT):
            op(make(grad_layout, device, dtype=torch.float64), out)
    with raises(name, "grad"):
        op(randn((1, 5), device), out)  # no broadcasting


@grad_out_ops
@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64], ids=str)
def test_unsupported_dtype(device, name, layout, dtype):
    t = make(layout, device, dtype=dtype)
    with raises(name, "grad|out", LONG if dtype == torch.int64 else "(?i:complex)"):
        getattr(ops, name)(t, t)


@grad_out_ops
def test_dim_out_of_range(device, name, layout):
    t = make(layout, device)
    for dim in (2, -3):
        with raises(name, "dim", str(dim), error=IndexError):
            getattr(ops, name)(t, t, dim)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("softmax_grad", COO),
        ("softmax_grad", CSR),
        ("softmax_csr_grad", torch.strided),
        ("softmax_csr_grad", COO),
        ("softmax_coo_grad", torch.strided),
        ("softmax_coo_grad", CSR),
    ],
    ids=str,
)
def test_out_in_the_wrong_layout(device, name, layout):
    with raises(name, "out", "(?i:strided|sparse)"):
        getattr(ops, name)(randn((4, 5), device), make(layout, device))


def test_block_layouts_say_how_to_convert(device):
    dense = torch.rand(4, 4)
    for blocks in (dense.to_sparse_bsr((2, 2)), dense.to_sparse_bsc((2, 2))):
        t = blocks.to(device)
        for function in (tg.softmax, tg.log_softmax):
            with pytest.raises(BAD_ARGUMENT, match="to_sparse"):
                function(t, 1)
        for op in (ops.softmax_csr_grad, ops.log_softmax_grad):
            with pytest.raises(BAD_ARGUMENT, match="to_sparse"):
                op(t, t, 1)


def test_norm_grad(device):
    x, norm = randn((4, 5), device), randn((4, 1), device)
    with raises("norm_grad", "grad", r"2\D+3", r"4\D+5"):
        ops.norm_grad(randn((2, 3), device), x, norm)
    with raises("norm_grad", "grad", DOUBLE):
        ops.norm_grad(x.double(), x, norm)
    for bad in (norm[:, 0], norm[:3], x, norm.double(), norm.half()):
        with raises("norm_grad", "norm"):
            ops.norm_grad(x, x, bad)
    with raises("norm_grad", "dim", error=IndexError):
        ops.norm_grad(x, x, norm, 2)
    with raises("norm_grad", "x"):
        ops.norm_grad(x, make(COO, device), norm)


def test_mv_grad(device):
    grad, mat, vec = randn((4,), device), randn((4, 5), device), randn((5,), device)
    for bad in (vec, grad[:, None], grad.double()):
        with raises("mv_grad", "grad"):
            ops.mv_grad(bad, mat, vec)
    for bad in (grad, vec[None], vec.double()):
        with raises("mv_grad", "vec"):
            ops.mv_grad(grad, mat, bad)
    with raises("mv_grad", "mat"):
        ops.mv_grad(grad, mat[None], vec)
    with raises("mv_grad", "grad|mat|vec", LONG):
        ops.mv_grad(grad.long(), mat.long(), vec.long())


def test_segment_softmax_grad(device):
    out, ptr = randn((4, 5), device), torch.tensor([0, 1, 4], device=device)
    for bad in (out[:3], out.double(), make(COO, device)):
        with raises("segment_softmax_grad", "grad"):
            ops.segment_softmax_grad(bad, out, ptr)
    for bad in (ptr.float(), ptr.short(), ptr[None], ptr[:0]):
        with raises("segment_softmax_grad", "ptr"):
            ops.segment_softmax_grad(out, out, bad)
    with raises("segment_softmax_grad", "grad|out", error=(*BAD_ARGUMENT, IndexError)):
        ops.segment_softmax_grad(out[0, 0], out[0, 0], ptr)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "normalize", "l2_normalize"])
def test_drop_ins(device, name):
    function = getattr(tg, name)
    for layout in (torch.strided, COO, CSR) if "softmax" in name else (torch.strided,):
        with raises(name, "dim", error=IndexError):
            function(make(layout, device), dim=2)
    with pytest.raises(BAD_ARGUMENT, match=LONG):
        function(make(torch.strided, device, dtype=torch.int64), dim=1)


def test_segment_softmax(device):
    src, index = randn((4, 5), device), torch.tensor([0, 2, 1, 1], device=device)
    with raises("segment_softmax", "index", r"\bptr\b"):
        tg.segment_softmax(src)
    for bad in (index[:3], index.float(), index.view(2, 2)):
        with raises("segment_softmax", "index"):
            tg.segment_softmax(src, bad)
    with raises("segment_softmax", "dim", error=IndexError):
        tg.segment_softmax(src, index, dim=2)


def test_operands_on_both_cpu_and_cuda(cuda):
    both = ("cpu", "cuda")
    for here, there in ((cuda, "cpu"), ("cpu", cuda)):
        for name, layout in GRAD_OUT_OPS:
            with raises(name, "grad", *both):
                getattr(ops, name)(make(layout, there), make(layout, here))
        x = randn((4, 5), here)
        with raises("norm_grad", "norm", *both):
            ops.norm_grad(x, x, randn((4, 1), there))
        with raises("mv_grad", "vec", *both):
            ops.mv_grad(x[:, 0], x, randn((5,), there))
        with raises("segment_softmax_grad", "ptr", *both):
            ops.segment_softmax_grad(x, x, torch.tensor([0, 4], device=there))


MALFORMED_PTRS = [[1, 3, 6], [-1, 3, 6], [0, 3, 5], [0, 3, 7], [0, 4, 2, 6], [0, 2**30, 6], [0]]


@pytest.mark.parametrize("offsets", MALFORMED_PTRS, ids=str)
@index_dtypes
def test_malformed_ptr_on_cpu(offsets, index_dtype):
    src, ptr = torch.rand(6, 2), torch.tensor(offsets, dtype=index_dtype)
    with raises("segment_softmax_grad", "ptr"):
        ops.segment_softmax_grad(src, src, ptr)
    for function in (tg.segment_softmax, tg.segment_log_softmax):
        with pytest.raises(BAD_ARGUMENT, match="ptr"):
            function(src, ptr=ptr)
    col = torch.arange(6, dtype=index_dtype)
    x = torch.sparse_csr_tensor(ptr, col, src[:, 0], (len(ptr) - 1, 6), check_invariants=False)
    for dim in (0, 1):
        with pytest.raises(BAD_ARGUMENT, match="indices of input must rise|is malformed"):
            tg.softmax(x, dim)


def test_one_bad_offset_among_many_on_cpu():
    ptr, src = torch.arange(0, 200_001, 2), torch.rand(200_000)
    ptr[77_777] -= 3
    with raises("segment_softmax_grad", "ptr"):
        ops.segment_softmax_grad(src, src, ptr)


@pytest.mark.parametrize(
    ("index", "num_nodes"), [([0, 1, 3], 3), ([3, 0, 1], 3), ([-1, 0, 1], 3), ([1, -1, 0], None)]
)
def test_index_out_of_range_on_cpu(index, num_nodes):
    with pytest.raises((*BAD_ARGUMENT, IndexError), match="index"):
        tg.segment_softmax(torch.rand(3), torch.tensor(index), num_nodes=num_nodes)


@pytest.mark.parametrize("column", [-1, 3, 2**40])
def test_column_out_of_range_on_cpu(column):
    crow, col = torch.tensor([0, 1, 2]), torch.tensor([column, 0])
    out = torch.sparse_csr_tensor(crow, col, torch.rand(2), (2, 3), check_invariants=False)
    # A strided gradient is where a column index turns into an address.
    with raises("softmax_csr_grad", "out", "indices", str(column)):
        ops.softmax_csr_grad(torch.rand(2, 3), out, 1)


@pytest.mark.parametrize(
    "call",
    [
        "torch.ops.gradops.segment_softmax_grad(src, src, ints(0, 4, 2, 6))",
        "torch_gradops.segment_softmax(src, ptr=ints(0, 3, 2**30))",
        "torch_gradops.segment_softmax(src, ptr=ints(1, 3, 6))",
        "torch_gradops.segment_softmax(src, ptr=ints(0, 2**32 + 3, 6))",
        "torch_gradops.segment_softmax(src, ptr=ints(*[0] * 999, 2, *[0] * 999, 6))",
        "torch_gradops.segment_softmax(src, ints(0, 1, 9, 1, 0, 2), num_nodes=3)",
        "torch_gradops.segment_reduce(src, ptr=ints(0, 4, 2, 6))",
        "set_to('table_least_entries', 0); "
        "torch_gradops.segment_softmax(src, ints(0, 1, 9, 1, 0, 2), num_nodes=3)",
    ],
    ids=[
        "decreasing_ptr",
        "ptr_past_the_end",
        "ptr_not_from_zero",
        "ptr_beyond_32_bits",
        "ptr_that_a_search_passes_by",
        "index_past_the_sort",
        "decreasing_ptr_of_a_reduction",
        "index_past_the_table",
    ],
)
def test_cuda_asserts_on_malformed_input(cuda, call):
    # The assertion leaves the CUDA context unusable, so it needs a process of its own.
    script = f"""
import torch, torch_gradops
ints = lambda *values: torch.tensor(values).cuda()
src, set_to = torch.rand(6).cuda(), torch.ops.gradops._exchange_threshold
{call}
torch.cuda.synchronize()
"""
    result = run_python("-c", script)
    assert result.returncode != 0
    assert "device-side assert" in result.stderr, result.stderr
