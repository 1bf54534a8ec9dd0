"""Stored programs still find their operators, and the last release's calls still bind."""

import inspect
import json
from pathlib import Path

import pytest
import torch
from released import schemas, signatures

DATA = Path(__file__).resolve().parent.parent / "data"


def released(release, name):
    return json.loads((DATA / release / name).read_text())


@pytest.mark.parametrize("release", ["release_0_2", "release_0_3"])
def test_schemas_are_backward_compatible(release):
    """Of the private operators, only those that an exported program can name."""
    now = schemas()
    for name, old in released(release, "schemas.json").items():
        assert now[name].is_backward_compatible_with(torch._C.parse_schema(old)), name


def test_functions_only_gain_optional_arguments():
    now = signatures()
    for name, old in released("release_0_3", "signatures.json").items():
        if name == "causal_lm_loss":
            # It keeps the logits unless it is asked not to.
            old = [[*p[:2], "False"] if p[0] == "inplace_backward" else p for p in old]
        # A required argument may become optional.
        required = {tuple(p[:2]): p for p in old if p[2] == repr(inspect.Parameter.empty)}
        now[name] = [required.get(tuple(parameter[:2]), parameter) for parameter in now[name]]
        kept = [parameter for parameter in now[name] if parameter in old]
        added = [parameter for parameter in now[name] if parameter not in old]
        assert kept == old, name
        positional = [parameter for parameter in old if "POSITIONAL" in parameter[1]]
        assert now[name][: len(positional)] == positional, name
        assert all(default != repr(inspect.Parameter.empty) for *_, default in added), name
