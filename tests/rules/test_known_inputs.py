"""Small inputs that break the rules unless care is taken, each with its literal right value."""

import contextlib
import copy
import math
import time
import warnings

import pytest
import torch
from errors import raises
from patterns import index_tensors

import torch_gradops as tg


def leaf(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def assert_is(actual, expected, rel=1e-5):
    assert actual.flatten().tolist() == pytest.approx(expected, rel=rel, abs=0)


def matrix_a():
    return torch.tensor([[1.0, 2, 0], [3, 0, 4]]).to_sparse_csr()


def one_row(entries):
    col = torch.arange(entries)
    return tg.Pattern.from_coo(torch.zeros_like(col), col, (1, entries))


@contextlib.contextmanager
def or_an_error_about_the_write():
    try:
        yield
    except RuntimeError as error:
        assert any(word in str(error) for word in ("inplace", "in-place", "in place", "changed"))


def test_multiplying_a_result_in_place_leaves_the_input():
    a = matrix_a()
    y = tg.softmax(a, 1)
    y *= torch.tensor([[0.0, 1, 1], [0, 1, 1]]).to_sparse_csr()
    assert [t.tolist() for t in index_tensors(a)] == [[0, 2, 4], [0, 1, 0, 2]]
    assert_is(y.to_dense(), [0, 0.731059, 0, 0, 0, 0.731059])


def test_values_scaled_in_place():
    v = leaf([8.0, 16, 24, 32])
    with or_an_error_about_the_write():
        x = tg.sparse_csr_tensor(*index_tensors(matrix_a()), v.clone(), (2, 3))
        tg.values(x).div_(8)
        tg.values(tg.softmax(x, 1))[0].backward()
        assert_is(v.grad, [0.196612 / 8, -0.196612 / 8, 0, 0])


def test_two_leaves_keep_their_own_gradients():
    a, b, w = leaf([1.0, 2, 3, 4]), leaf([5.0, 6, 7, 8]), torch.tensor([1.0, 2, 3, 4])
    for _ in range(3):
        sa, sb = (tg.sparse_csr_tensor(*index_tensors(matrix_a()), v, (2, 3)) for v in (a, b))
        ((tg.values(sa) + tg.values(sb)) * w).sum().backward()
    assert a.grad.tolist() == b.grad.tolist() == [3, 6, 9, 12]


def test_offsets_changed_before_the_backward_pass():
    crow, col, v = torch.tensor([0, 2, 4]), torch.tensor([0, 1, 0, 2]), leaf([1.0, 2, 3, 4])
    first = tg.values(tg.softmax(tg.sparse_csr_tensor(crow, col, v, (2, 3)), 1))[0]
    crow[1] = 1
    with or_an_error_about_the_write():
        first.backward()
        assert_is(v.grad, [0.196612, -0.196612, 0, 0])


def test_a_learned_scale_gets_its_gradient():
    x, scale = torch.tensor([0.0, 2.0]).view(2, 1, 1), leaf(0.0)
    tg.sparse_attention(x[1:], x, x, one_row(2), scale=scale).sum().backward()
    assert scale.grad.item() == 2  # q times the variance of x


def test_a_stored_pattern_of_an_uncoalesced_tensor_and_its_values():
    s = torch.sparse_coo_tensor([[1, 0], [0, 1]], [10.0, 1.0], (2, 2))
    x = torch.tensor([1.0, 2]).view(2, 1, 1)
    # As 0.3.0 stored the pattern of that tensor.
    pattern = tg.Pattern.from_coo(*s._indices(), s.shape)
    pattern.__setstate__({**pattern.__getstate__(), "uncoalesced": True})
    weights = tg.values(s)[:, None]
    for same in (pattern, pattern.to(pattern.device), copy.deepcopy(pattern)):
        with raises("spmm", "weights", "coalesce", error=ValueError):
            tg.spmm(same, weights, x)
    with raises("edge_softmax", "scores", "coalesce", error=ValueError):
        tg.edge_softmax(pattern, weights)
    with raises("sparse_attention", "bias", "coalesce", error=ValueError):
        tg.sparse_attention(x, x, x, pattern, bias=weights)
    with raises("gat_attention", "bias", "coalesce", error=ValueError):
        tg.gat_attention(x[..., 0], x[..., 0], x, pattern, bias=weights)
    for name in ("edge_key", "edge_value"):
        with raises("sparse_attention", name, "coalesce", error=ValueError):
            tg.sparse_attention(x, x, x, pattern, **{name: weights[..., None]})
    with raises("gatv2_attention", "edge", "coalesce", error=ValueError):
        tg.gatv2_attention(x, x, x[0], pattern, edge=weights[..., None])
    assert_is(tg.spmm(pattern, s._values()[:, None], x), [2, 10])
    assert_is(tg.spmm(tg.Pattern.from_tensor(s.coalesce()), weights, x), [2, 10])


def test_an_uncoalesced_tensor_that_is_in_order_is_taken():
    s = torch.sparse_coo_tensor([[0, 1], [1, 0]], [1.0, 10.0], (2, 2))
    pattern = tg.Pattern.from_tensor(s)
    assert_is(tg.spmm(pattern, tg.values(s)[:, None], torch.tensor([[[1.0]], [[2]]])), [2, 10])


@pytest.mark.parametrize("constructor", [tg.sparse_coo_tensor, torch.sparse_coo_tensor])
def test_second_derivative_through_a_constructor(constructor):
    v = leaf([0.0, 1.0], torch.float64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        e = tg.values(tg.softmax(constructor(torch.tensor([[0, 1]]), v, (2,)), 0))[0]
        (first,) = torch.autograd.grad(e, v, create_graph=True)
        (e + first.square().sum()).backward()
    warned = any("torch_gradops.sparse_coo_tensor" in str(w.message) for w in caught)
    if constructor is tg.sparse_coo_tensor or not warned:
        assert not warned
        assert_is(v.grad, [0.26807, -0.26807], rel=1e-4)


def test_bfloat16_gat_attention_of_large_values():
    a, b = leaf([[1.0]], torch.bfloat16), leaf([[0.0], [0.0]], torch.bfloat16)
    v = torch.tensor([[[128.0]], [[129.0]]], dtype=torch.bfloat16)
    tg.gat_attention(a, b, v, one_row(2)).sum().backward()
    assert (a.grad.item(), b.grad.flatten().tolist()) == (0, [-0.25, 0.25])


def test_bfloat16_attention_far_from_zero():
    pattern = tg.Pattern.from_coo(*torch.randint(64, (2, 1024)), (64, 64))
    q, k, v, upstream = ((torch.randn(64, 2, 32) + mean).bfloat16() for mean in (0, 5, 5, 0))

    def gradient(dtype):
        x = q.to(dtype).requires_grad_()
        out = tg.sparse_attention(x, k.to(dtype), v.to(dtype), pattern)
        return torch.autograd.grad(out, x, upstream.to(dtype))[0].double()

    right = gradient(torch.float64)
    assert (gradient(torch.bfloat16) - right).norm() < 0.01 * right.norm()


def test_a_large_negative_bias_under_autocast(device):
    zeros, v = torch.zeros(2, 1, 1), torch.tensor([[[2.0]], [[4.0]]])
    bias = torch.full((2, 1), -1e9)
    with torch.autocast(device.type, torch.float16):
        assert tg.sparse_attention(zeros[:1], zeros, v, one_row(2), bias=bias).item() == 3
        assert tg.gat_attention(zeros[0], zeros[..., 0], v, one_row(2), bias=bias).item() == 3


def test_normalize_where_the_norm_overflows():
    x = leaf([2.4e38, 3.2e38])
    tg.normalize(x, dim=0).backward(torch.tensor([1000.0, 0]))
    assert_is(x.grad, [1.6e-36, -1.2e-36])


def test_softmax_of_one_large_score_among_many():
    scores = torch.full((2**24,), -17.0)
    scores[0] = 0
    assert_is(tg.softmax(scores, 0)[:1], [1 / (1 + (2**24 - 1) * math.exp(-17))], rel=1e-4)


def test_backward_time_is_linear_in_the_number_of_softmaxes():
    indices = index_tensors(matrix_a())

    def seconds(count):
        v = torch.ones(4, 2, requires_grad=True)
        built = (tg.sparse_csr_tensor(*indices, v, (2, 3, 2)) for _ in range(count))
        total = sum(tg.values(tg.softmax(x, 1)).sum() for x in built)
        start = time.process_time()
        total.backward()
        return time.process_time() - start

    assert min(seconds(3000) for _ in range(2)) < 30 * min(seconds(300) for _ in range(2))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"], indirect=True)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_16_bit_sparse_tensor_used_twice(layout, dtype):
    a = matrix_a().to_dense().to(dtype).to_sparse(layout=layout).requires_grad_()
    (tg.values(a).sum() + tg.mv(a, torch.tensor([1, 2, 3], dtype=dtype)).sum()).backward()
    assert tg.values(a.grad).tolist() == [2, 3, 2, 4]


def test_vectorised_jacobian_of_spmm():
    pattern, x = one_row(2), torch.tensor([[[2.0]], [[4.0]]])
    jacobian = torch.autograd.functional.jacobian(
        lambda weights: tg.spmm(pattern, weights, x), torch.ones(2, 1), vectorize=True
    )
    assert_is(jacobian, [2, 4])


def test_relu_in_place_on_an_attention_result():
    scores, v = leaf([[0.0], [0.0]]), torch.tensor([[[2.0]], [[4.0]]])
    tg.sparse_attention(0 * v[:1], v, v, one_row(2), bias=scores).relu_().sum().backward()
    assert_is(scores.grad, [-0.5, 0.5])


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
def test_csr_mv_under_anomaly_detection():
    v = leaf([0.0, 0.0])
    with torch.autograd.detect_anomaly():
        a = tg.sparse_csr_tensor(torch.tensor([0, 2]), torch.tensor([0, 1]), v, (1, 2))
        tg.mv(a, torch.tensor([2.0, 4])).sum().backward()
    assert_is(v.grad, [2, 4])


def test_a_ptr_of_two_dims_gives_way_to_index():
    src, index, ptr = torch.zeros(3), torch.tensor([0, 0, 1]), torch.tensor([[0, 2, 3]])
    assert_is(tg.segment_softmax(src, index, ptr), [0.5, 0.5, 1])
    assert_is(tg.segment_log_softmax(src[None], index, ptr, dim=1).exp(), [0.5, 0.5, 1])
    with raises("segment_softmax", "ptr"):
        tg.segment_softmax(src, ptr=ptr)


def test_a_ptr_of_two_dims_under_the_patch(pyg):
    src, index, ptr = leaf([0.0, 0, 0]), torch.tensor([0, 0, 1]), torch.tensor([[0, 2, 3]])
    with tg.patch():
        out = pyg.utils.softmax(src, index, ptr)
    assert_is(out, [0.5, 0.5, 1])
    assert "Gradops" in out.grad_fn.next_functions[0][0].name()


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
def test_softmax_of_complex_input_as_real():
    x = leaf([1j, 1 + 2j], torch.complex128)
    tg.softmax(x, 0, dtype=torch.float64)[0].backward()
    assert_is(x.grad, [0.196612 + 0j, -0.196612 + 0j])


def test_spmm_with_its_arguments_in_the_wrong_order():
    with raises("spmm", "pattern", "Pattern", "Tensor", error=TypeError):
        tg.spmm(torch.ones(2, 1), one_row(2), torch.ones(3, 2, 1, 1))
