"""The products that leave the pattern engine: for cuSPARSE, or for the CPU's loop over rows."""

import pytest
import torch
from helpers import kernels_of, ops, randn, run_python

import torch_gradops as tg

widths = pytest.mark.parametrize("width", [1, 2, 7, 16, 32])
LENGTHS = [0, 1, 2, 3, 4, 5, 255, 256, 257, 0, 0, 5000, *range(70), 0]


@pytest.fixture(autouse=True)
def even_small_products_go_to_cusparse():
    ops._force_cusparse(True)
    yield
    ops._force_cusparse(False)


class Product:
    """Each row's columns are unsorted, and some repeat."""

    def __init__(self, device, width, lengths=LENGTHS, cols=300, dtype=None, index=torch.int32):
        lengths = torch.as_tensor(lengths, device=device)
        self.shape = len(lengths), cols
        self.row = torch.repeat_interleave(lengths)
        self.ptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(index)
        self.col = torch.randint(cols, self.row.shape, device=device, dtype=index)
        self.weights = randn(self.row.shape, device, dtype or torch.float32) + 1
        self.x = randn((cols, width), device, self.weights.dtype) + 1

    def pattern(self):
        return tg.Pattern.from_csr(self.ptr, self.col, self.shape)

    def __call__(self):
        return tg.mm(torch.sparse_csr_tensor(self.ptr, self.col, self.weights, self.shape), self.x)

    def check(self, actual, roundings=64):
        terms = self.weights.double()[:, None] * self.x.double()[self.col]
        zeros = terms.new_zeros(self.shape[0], self.x.shape[1])
        expected, size = (zeros.index_add(0, self.row, t) for t in (terms, terms.abs()))
        finite = expected.isfinite()
        torch.testing.assert_close(actual.double()[~finite], expected[~finite], equal_nan=True)
        # In float64 the reference's own sum is the less exact.
        allowed = max(roundings * torch.finfo(actual.dtype).eps, 1e-13) * size
        assert ((actual - expected).abs() <= allowed)[finite].all()


@widths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_results(device, width, dtype, index):
    for lengths, cols in [(LENGTHS, 300), ([3], 5), ([0, 1, 1], 1), ([9, 9], 2), ([0, 0], 3)]:
        product = Product(device, width, lengths, cols, dtype, index)
        product.check(product())
        product.check(tg.spmm(product.pattern(), product.weights, product.x))


@widths
def test_the_result_starts_as_nan(device, width):
    product, was = Product(device, width), torch.are_deterministic_algorithms_enabled()
    # This makes `empty` fill its memory with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        actual = product()
    finally:
        torch.use_deterministic_algorithms(was)
    product.check(actual)


@widths
def test_a_non_finite_number_stays_in_its_rows(device, width):
    product = Product(device, width, cols=30_000)
    product.x[0] = product.x[-1] = torch.nan
    product.col.clamp_(1, 29_998)
    product.weights[[0, 20, -1]] = torch.tensor([torch.nan, torch.inf, -torch.inf], device=device)
    product.check(product())


@widths
@pytest.mark.parametrize("name", ["ptr", "col", "weights", "x"])
def test_offsets_and_strides(device, width, name):
    product = Product(device, width)
    tensor = getattr(product, name)
    shifted = torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)
    for arranged in (shifted, torch.stack([tensor, tensor], 1)[:, 1]):
        setattr(product, name, arranged)
        product.check(product())


@widths
def test_weights_in_the_callers_order(device, width):
    product = Product(device, width)
    order = torch.randperm(len(product.row), device=device)
    pattern = tg.Pattern.from_coo(product.row[order], product.col[order].long(), product.shape)
    product.check(tg.spmm(pattern, product.weights[order], product.x))


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("length", [2**17, 2**21])
def test_a_long_row_keeps_its_small_terms(device, width, length):
    product = Product(device, width, [length, 2], length)
    product.weights = (torch.rand_like(product.weights) < 0.1) + 0.1
    product.x.fill_(1)
    product.check(product(), roundings=400)


@pytest.mark.parametrize("width", [1, 8])
def test_the_same_bits_on_every_run(device, width):
    product = Product(device, width, [*LENGTHS * 20, 100_000], 100_000)
    threads = torch.get_num_threads()
    first = product()
    try:
        for count in (1, 2, 3, 7):
            torch.set_num_threads(count)
            assert torch.equal(product(), first)
    finally:
        torch.set_num_threads(threads)


def test_cusparse_takes_only_large_products_with_a_vector(cuda):
    def is_taken(width, rows, length):
        return "check_lines_kernel" in kernels_of(Product(cuda, width, [length] * rows))

    ops._force_cusparse(False)
    assert is_taken(1, 2**14, 16)
    assert not (is_taken(2, 2**14, 16) or is_taken(1, 2**10, 16) or is_taken(1, 2**16, 4))


def test_a_pattern_is_checked_once_until_its_arrays_are_handed_out(cuda):
    product = Product(cuda, 1)
    pattern = product.pattern()

    def is_checked():
        kernels = kernels_of(lambda: tg.spmm(pattern, product.weights, product.x))
        return "check_lines_kernel" in kernels

    assert [is_checked(), is_checked()] == [True, False]
    assert len(pattern.tensors) == 6
    assert [is_checked(), is_checked()] == [True, True]


@widths
def test_graph_capture(cuda, width):
    product = Product(cuda, width)
    pattern, graph = product.pattern(), torch.cuda.CUDAGraph()

    def both():
        return product(), tg.spmm(pattern, product.weights, product.x)

    both()
    with torch.cuda.graph(graph):
        results = both()
    for _ in range(2):
        product.weights.add_(1)
        graph.replay()
        for result in results:
            product.check(result)


MALFORMED = """
import torch, torch_gradops as tg
torch.ops.gradops._force_cusparse(True)
ptr, col = (torch.arange(n, dtype=torch.{index}).cuda() for n in (1002, 1001))
weights, x = torch.ones(1001).cuda(), torch.ones(1001, 1).cuda()
pattern = tg.Pattern.from_csr(ptr, col, (1001, 1001))
mm = lambda: tg.mm(torch.sparse_csr_tensor(ptr, col, weights, (1001, 1001)), x)
spmm = lambda: tg.spmm(pattern, weights, x)
print("ready", (mm() + spmm()).sum().item(), flush=True)
{damage}
torch.cuda.synchronize()
"""


@pytest.mark.parametrize(
    ("index", "damage"),
    [
        ("int32", "col[1000] = 1001; mm()"),
        ("int64", "col[501] = -1; mm()"),
        ("int32", "ptr[7] = 2**30; mm()"),
        ("int32", "pattern.tensors[1].data[3] = 2**30; spmm()"),
    ],
)
def test_cuda_asserts_before_malformed_indices_reach_cusparse(cuda, index, damage):
    # The assertion leaves the CUDA context unusable, so it needs a process of its own.
    result = run_python("-c", MALFORMED.format(index=index, damage=damage))
    assert "ready 2002" in result.stdout and result.returncode != 0, result.stderr
    assert "check_lines_kernel" in result.stderr, result.stderr


def test_a_checked_pattern_still_frees_its_plans(cuda):
    def use_a_pattern():
        product = Product(cuda, 1, [64] * 1024)
        pattern = product.pattern()
        tg.spmm(pattern, product.weights, product.x)
        q, k = (randn((n, 2, 32), cuda, torch.bfloat16) for n in product.shape)
        tg.sparse_attention(q, k, k, pattern)

    use_a_pattern()
    before = torch.cuda.memory_allocated()
    use_a_pattern()
    assert torch.cuda.memory_allocated() == before
