"""The table that the rules run over is complete, and its formulas are those of the functions."""

import inspect
from functools import reduce

import torch
from interface import CALLS, TABLE, over
from operands import assert_near
from patch_checks import watch
from table_case import Case

import torch_gradops as tg


def test_every_public_name_is_listed():
    public = {name for name in tg.__all__ if inspect.isfunction(getattr(tg, name))}
    public -= {"convert", "revert", "report", "patch"}  # these take no tensors
    public -= {"causal_lm_loss"}  # a model calls it, with arguments of its own
    public |= {f"functions.{name}" for name in tg.functions.__all__}
    methods = inspect.getmembers(tg.Pattern, inspect.isroutine)
    public |= {f"Pattern.{name}" for name, _ in methods if name[0] != "_"}
    operators = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    public |= {
        f"ops.{name}" for space, _, name in operators if space == "gradops" and name[0] != "_"
    }
    assert public == {entry.name for entry in TABLE if not entry.is_patched}


def test_every_argument_of_a_function_is_listed():
    listed = {}
    for entry in TABLE:
        if not (entry.is_patched or entry.is_operator):
            listed.setdefault(entry.name, set()).update(Case(entry, "cpu").arguments)
    for name, arguments in listed.items():
        found = reduce(getattr, name.split("."), tg)
        assert arguments == set(inspect.signature(getattr(found, "forward", found)).parameters), (
            name
        )


@over(CALLS)
def test_results_and_gradients_are_the_formulas(entry, device):
    case = Case(entry, device)
    assert_near(case.step(), case.expected(), 1e-11, floor=1e-13)


@over(CALLS, lambda entry: entry.is_patched)
def test_a_patched_call_reaches_our_operators(entry):
    case = Case(entry, "cpu")
    # Reading a sparse result back would use our operators too.
    _, used = watch(case.step if entry.form == "strided" else lambda: case.run(case.leaves(None)))
    assert used
