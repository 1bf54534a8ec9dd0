"""The rows of the interface's table for message passing."""

import torch
from entry import Entry
from message_oracles import aggregated, reduced


def aggregate(d, _, x, weights, reduce, edge, activation, t):
    options = {"reduce": reduce, "edge": edge, "activation": activation, "t": t}
    return aggregated(d.row, d.col, d.extents["r"], x, weights, **options)


def aggregate_grad(d, grad, x, weights, edge, t, _, reduce, activation):
    def function(x, weights, edge, t):
        return aggregate(d, None, x, weights, reduce, edge, activation, t)

    return torch.func.vjp(function, x, weights, edge, t)[1](grad)


def segment_reduce(d, src, index, ptr, num_nodes, dim, reduce):
    index = torch.repeat_interleave(ptr.diff()) if index is None else index
    return reduced(src, index, d.extents["r"], reduce)


def segment_reduce_grad(d, grad, src, ptr, reduce):
    return torch.func.vjp(lambda t: segment_reduce(d, t, None, ptr, 0, 0, reduce), src)[1](grad)


def message_calls():
    def of_aggregate(reduce, weights, has_edge=False):
        return lambda d: {
            "pattern": d.pattern,
            "x": d("cd"),
            "weights": weights and d(weights),
            "reduce": reduce,
            "edge": d("ed") if has_edge else None,
            "activation": "relu" if has_edge else None,
            "t": d("d", lambda t: t / (4 * d.mean**3)) if reduce == "softmax" else 1.0,
        }

    def of_aggregate_grad(d):
        given = of_aggregate("softmax", "e", True)(d)
        operands = {name: given[name] for name in ("x", "weights", "edge", "t")}
        options = {"pattern": d.pattern.tensors, "reduce": "softmax", "activation": "relu"}
        return {"grad": d("rd"), **operands, **options}

    def of_segments(reduce, by_ptr):
        def arguments(d):
            groups = (None, d.ptr, None) if by_ptr else (d.row, None, d.extents["r"])
            named = dict(zip(("index", "ptr", "num_nodes"), groups, strict=True))
            return {"src": d("eh"), **named, "dim": 0, "reduce": reduce}

        return arguments

    return [
        *[
            Entry("aggregate", of_aggregate(*form), aggregate, variant=form[0], inert=("t",))
            for form in (("sum", "e"), ("mean", None, True), ("max", None))
        ],
        Entry("aggregate", of_aggregate("softmax", "ed", True), aggregate, variant="softmax"),
        Entry("ops.aggregate_grad", of_aggregate_grad, aggregate_grad),
        Entry(
            "gather",
            lambda d: {"pattern": d.pattern, "x": d("chd"), "side": "col"},
            lambda d, _, x, side: x[d.col],
        ),
        Entry(
            "ops.gather_grad",
            lambda d: {"grad": d("ed"), "pattern": d.pattern.tensors, "side": "row"},
            lambda d, grad, *_: reduced(grad, d.row, d.extents["r"], "sum"),
        ),
        Entry("segment_reduce", of_segments("mean", True), segment_reduce, variant="ptr"),
        Entry("segment_reduce", of_segments("max", False), segment_reduce, variant="index"),
        Entry(
            "ops.segment_reduce_grad",
            lambda d: {"grad": d("rh"), "src": d("eh"), "ptr": d.ptr, "reduce": "min"},
            segment_reduce_grad,
            inert=("src",),
        ),
    ]
