"""The stable sort that brings an index's equal keys together, and indices that need none."""

import pytest
import torch
from helpers import check_segments, kernels_of, ops, randn, with_every_segment_kernel
from patterns import index_dtypes, segments, uniform_lengths
from torch.fx.experimental.proxy_tensor import make_fx

import torch_gradops as tg

BLOCK = 8192  # keys, in the sort of one launch


def check_sort(index, bound=None):
    keys, order = ops._sort_index(index, bound)
    expected = index.long().sort(stable=True)
    assert torch.equal(keys[0].long(), expected.values)
    assert torch.equal(order.long(), expected.indices)


@with_every_segment_kernel
@index_dtypes
@pytest.mark.parametrize("bound", [1, 2, 256, 257, 70_000, 2**24 + 1, 2**31])
def test_any_number_of_digits(device, index_dtype, bound):
    for count in (1, 2, 1000, BLOCK - 1, BLOCK, BLOCK + 1, 5 * BLOCK + 77):
        index = torch.randint(bound, (count,), device=device).to(index_dtype)
        index[count // 2] = bound - 1
        check_sort(index, bound)
        check_sort(index)
        check_sort(index.sort().values)


@pytest.mark.parametrize("place", [1, 32, 1024, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK])
def test_one_key_out_of_order(device, place):
    index = torch.arange(3 * BLOCK + 1, device=device) + 2
    index[place] -= 2
    check_sort(index)


def test_both_sides_of_the_largest_sort_in_one_launch(cuda):
    most = torch.cuda.get_device_properties(cuda).multi_processor_count * BLOCK
    for count in (most, most + 1):
        index = torch.randint(50_000, (count,), device=cuda)
        check_sort(index)
        kernels = kernels_of(lambda i=index: ops._sort_index(i, None))
        assert ("grid_sort" in kernels) == (count == most)


@with_every_segment_kernel
@pytest.mark.parametrize("heads", [1, 3, 8])
def test_an_order_that_moves_only_a_few_entries(device, dtype, heads):
    index = segments(uniform_lengths(3000, 4), device)[1]
    src = randn((len(index), heads), device, dtype)
    check_segments(src, index)
    for place in (0, 479, 2049, len(index) - 13):
        index[[place, place + 12]] = index[[place + 12, place]]
    check_segments(src, index)


BY_INDEX = pytest.mark.parametrize("function", [tg.segment_softmax, tg.segment_logsumexp])


@BY_INDEX
@index_dtypes
@pytest.mark.parametrize("mean", [1, 4, 16, 700])
def test_on_the_cpu_a_sorted_index_becomes_a_ptr(function, index_dtype, mean):
    lengths = [0, 0, *uniform_lengths(60_000 // mean, mean), 0]
    ptr, index = segments(lengths, "cpu", index_dtype)
    src = randn((len(index), 2), "cpu").requires_grad_()
    with torch.profiler.profile() as profile:
        out = function(src, index, num_nodes=len(lengths))
    assert not {event.name for event in profile.events()} & {"gradops::_sort_index", "aten::clone"}
    index.zero_()
    expected, grad = function(src, ptr=ptr), torch.randn_like(out)
    assert torch.equal(out, expected)
    assert torch.equal(*(torch.autograd.grad(y, src, grad)[0] for y in (out, expected)))


@BY_INDEX
@pytest.mark.parametrize("place", [1, 500, 998])
def test_a_fall_between_the_samples_is_noticed(function, place):
    index, src = torch.arange(1000) // 7 + 3, randn((1000,), "cpu")
    index[place] = 0
    order = index.argsort(stable=True)
    expected = function(src[order], index[order])
    out = function(src, index)
    torch.testing.assert_close(out[order] if len(out) == len(src) else out, expected)


@BY_INDEX
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda f, inputs: make_fx(f)(*inputs)])
def test_a_trace_does_not_keep_the_groups_of_a_sorted_index(function, trace):
    src, index = randn((40,), "cpu"), torch.randint(6, (40,))
    graph = trace(lambda x, i: function(x, i, num_nodes=6), (src, torch.arange(40) // 7))
    torch.testing.assert_close(graph(src, index), function(src, index, num_nodes=6))


@BY_INDEX
@pytest.mark.parametrize("outer", ["grad", "jvp", "functionalize"])
def test_a_sorted_index_inside_nested_transforms(function, outer):
    index, src = torch.arange(12) // 3, randn((2, 12), "cpu")
    transform = {
        "grad": lambda f: torch.func.grad(f)(src),
        "jvp": lambda f: torch.func.jvp(f, (src,), (src,)),
        "functionalize": lambda f: torch.func.functionalize(f)(src),
    }[outer]

    def result(**grouping):
        each = torch.vmap(lambda x: function(x, **grouping).square())
        return transform(lambda x: each(x).sum())

    torch.testing.assert_close(result(index=index, num_nodes=4), result(ptr=torch.arange(5) * 3))


@BY_INDEX
@pytest.mark.parametrize("size", ["uncounted", "counted_from_data", "masked"])
def test_compiling_with_sizes_that_depend_on_data(device, function, size):
    call = {
        "uncounted": lambda x, i: function(x, i),
        "counted_from_data": lambda x, i: function(x, i, num_nodes=i.max().item() + 1),
        "masked": lambda x, i: function(x[i > 0], i[i > 0], num_nodes=9),
    }[size]
    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        for groups in (4, 9):
            src = randn((90, 2), device).requires_grad_()
            index = torch.randperm(90, device=device) % groups
            outs = [f(src, index) for f in (compiled, call)]
            grad = torch.randn_like(outs[0])
            torch.testing.assert_close(*outs)
            torch.testing.assert_close(*(torch.autograd.grad(y, src, grad)[0] for y in outs))


@pytest.mark.parametrize("heads", [1, 8])
def test_an_exported_range_spans_the_sort_and_the_table(device, heads):
    class Model(torch.nn.Module):
        def forward(self, src, index):
            return tg.segment_softmax(src, index, num_nodes=50)

    def inputs(entries):
        return randn((entries, heads), device), torch.randint(50, (entries,), device=device)

    shape = {0: torch.export.Dim("entries", max=10**7)}
    module = torch.export.export(Model(), inputs(100), dynamic_shapes=(shape, shape)).module()
    for example in map(inputs, (70, 2**20 + 5)):
        torch.testing.assert_close(module(*example), Model()(*example))
