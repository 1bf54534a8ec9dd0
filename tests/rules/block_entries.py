"""The rows of the interface's table for a transformer's blocks."""

import block_oracles as exact
from entry import Entry


def of(formula):
    return lambda d, *arguments: formula(*arguments)


def normalised(d, **rest):
    return {"input": d("rc"), "normalized_shape": (d.extents["c"],), "weight": d("c"), **rest}


def turned(d):
    angles = {name: d("r1d", lambda t: t[..., :2].contiguous()) for name in ("cos", "sin")}
    return {"x": d("rhd"), **angles, "interleaved": False}


def block_calls():
    return [
        Entry("rms_norm", lambda d: normalised(d, eps=0.5, weight_offset=1.0), of(exact.rms_norm)),
        Entry("layer_norm", lambda d: normalised(d, bias=d("c"), eps=0.5), of(exact.layer_norm)),
        Entry(
            "gated_activation",
            lambda d: {"gate": d("rd"), "up": d("rd"), "activation": "silu"},
            of(exact.gated_activation),
        ),
        Entry("rotary_embedding", turned, of(exact.rotary_embedding)),
    ]
