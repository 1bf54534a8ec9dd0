"""The arguments and formulas of the losses, for the table of the interface."""

from functools import partial

import torch
from entry import Entry, sliced
from head_oracles import scaled_cross_entropy
from loss_oracles import cross_entropy as exact_cross_entropy

CROSS_ENTROPY_OPTIONS = {"ignore_index": -100, "reduction": "none", "label_smoothing": 0.2}


def logits_and_targets(d):
    rows, cols = d.shape
    return {"input": d("rc"), "target": (torch.arange(rows, device=d.device) * 3 + 1) % cols}


def cross_entropy_arguments(d):
    return logits_and_targets(d) | {"weight": None} | CROSS_ENTROPY_OPTIONS


def cross_entropy(d, x, target, *options):
    return exact_cross_entropy(x, target, *options[:4])


def capped_cross_entropy(d, x, target, *options):
    return scaled_cross_entropy(x, target, *options[:4], *options[-3:])


def logsumexp(d, x, dim, keepdim):
    return x.exp().sum(dim, keepdim).log()


def full_groups(d):
    """Two groups, because an empty one gives `-inf`."""
    entries = d.extents["e"]
    return torch.tensor([0, entries // 3, entries], device=d.device)


def segment_arguments(d, by_index):
    ptr = full_groups(d)
    index = torch.repeat_interleave(ptr.diff()).flip(0)
    groups = (
        dict(index=index, ptr=None, num_nodes=2)
        if by_index
        else dict(index=None, ptr=ptr, num_nodes=None)
    )
    return {"src": d("eh"), **groups, "dim": 0}


def segment_logsumexp(d, src, index, ptr, *_):
    index = torch.repeat_interleave(ptr.diff()) if index is None else index
    return src.new_zeros(2, *src.shape[1:]).index_add(0, index, src.exp()).log()


def gradient_of(formula):
    """The formula of a backward operator, which takes the upstream gradient and then the same."""
    return lambda d, grad, x, *rest: torch.func.vjp(lambda t: formula(d, t, *rest), x)[1](grad)[0]


def loss_calls():
    entropy, gradient = cross_entropy_arguments, gradient_of
    along, groups = sliced("input", keepdim=False), segment_arguments
    own = {"dtype": None, "inplace_backward": False}
    plain = {"logit_scale": 1.0, "softcap": None, "z_loss": 0.0}
    capped = {"logit_scale": 0.5, "softcap": 4.0, "z_loss": 0.1}
    return [
        Entry("cross_entropy", lambda d: entropy(d) | own | plain, cross_entropy),
        Entry(
            "cross_entropy",
            lambda d: entropy(d) | own | capped,
            capped_cross_entropy,
            variant="capped",
        ),
        Entry("functions.CrossEntropy", logits_and_targets, cross_entropy),
        Entry("torch.nn.functional.cross_entropy", entropy, cross_entropy),
        Entry(
            "ops.cross_entropy_grad",
            lambda d: {"grad": d("r"), **entropy(d), **plain},
            gradient(cross_entropy),
        ),
        Entry(
            "ops.cross_entropy_grad",
            lambda d: {"grad": d("r"), **entropy(d), **capped},
            gradient(capped_cross_entropy),
            variant="capped",
        ),
        *[Entry(name, along, logsumexp) for name in ("logsumexp", "torch.logsumexp")],
        Entry(
            "ops.logsumexp_grad",
            lambda d: {"grad": d("r"), **along(d), "dim": [1]},
            gradient(logsumexp),
        ),
        *[
            Entry(
                "segment_logsumexp",
                partial(groups, by_index=by == "index"),
                segment_logsumexp,
                variant=by,
            )
            for by in ("index", "ptr")
        ],
        Entry(
            "ops.segment_logsumexp_grad",
            lambda d: dict(grad=d("eh")[:2], src=d("eh"), ptr=full_groups(d)),
            gradient(lambda d, src, ptr: segment_logsumexp(d, src, None, ptr)),
        ),
    ]
