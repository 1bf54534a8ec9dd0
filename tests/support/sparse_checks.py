"""Sparse results against the dense float64 formulas, with unstored entries masked out."""

import math

import torch
from helpers import KINDS, LOG_SOFTMAX, ops, randn, upstream
from oracles import Along, Expected, assert_close
from patterns import COO, assert_owns_equal_indices, stored, to_sparse, with_values


def grad_op(kind, layout):
    if kind is LOG_SOFTMAX:
        return ops.log_softmax_grad
    return ops.softmax_coo_grad if layout == COO else ops.softmax_csr_grad


class Problem:
    """A random sparse input `x` with the pattern `mask`, and its dense twin."""

    def __init__(self, mask, dense_shape, layout, device, dtype=torch.float32, index=torch.int64):
        self.mask, self.layout = mask, layout
        self.dense = randn((*mask.shape, *dense_shape), device, dtype)
        self.x = to_sparse(self.dense, mask, layout, index)
        # Where each stored value sits in the flattened dense twin.
        places = torch.arange(self.dense.numel()).view(self.dense.shape)
        self.places = stored(to_sparse(places, mask, layout))

    def scatter(self, values, fill):
        dense = torch.full((self.dense.numel(),), fill, dtype=torch.float64)
        dense[self.places] = values.detach().cpu().double()
        return dense.view(self.dense.shape)

    def gather(self, dense):
        return dense.flatten()[self.places.to(dense.device)]

    def _assert_close(self, result, expected, label):
        assert result.dtype == self.dense.dtype, label
        fields = (expected.value, expected.size, expected.terms)
        expected = Expected(*(self.gather(t.expand(self.dense.shape)) for t in fields))
        assert_close(stored(result), expected, f"{label} {self.layout} {tuple(self.x.shape)}")

    def check_forward(self, kind, out, dim):
        expected = kind.oracle(self.scatter(stored(self.x), -math.inf), Along(dim))
        self._assert_close(out, expected, f"{kind.name} dim={dim}")

    def check_backward(self, kind, result, dense_grad, out, dim, label=""):
        grad = self.scatter(self.gather(dense_grad), 0)
        out = self.scatter(stored(out), -math.inf if kind is LOG_SOFTMAX else 0)
        expected = kind.grad_oracle(grad, out, Along(dim))
        self._assert_close(result, expected, f"{kind.name} backward dim={dim} {label}")

    def check(self, dim):
        """Both kinds, forward and backward, with a gradient on the output's own pattern."""
        dense_grad = upstream(self.dense)
        for kind in KINDS:
            x = self.x.detach().requires_grad_()
            out = kind.function(x, dim)
            assert_owns_equal_indices(out, self.x)
            self.check_forward(kind, out, dim)
            grad = with_values(out, self.gather(dense_grad))
            direct = grad_op(kind, self.layout)(grad, out.detach(), dim)
            assert_owns_equal_indices(direct, out)
            self.check_backward(kind, direct, dense_grad, out, dim, "operator")
            (result,) = torch.autograd.grad(out, x, grad)
            assert_owns_equal_indices(result, out)
            self.check_backward(kind, result, dense_grad, out, dim, "autograd")
