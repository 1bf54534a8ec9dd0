"""A wrong kind of argument gets a `TypeError` that names it, and an unusual right kind works."""

import numpy as np
import pytest
import torch
from errors import raises
from interface import CALLS, PATTERN_BUILDERS, TABLE, over
from operands import assert_near, parts
from table_case import Case

import torch_gradops as tg

OPTIONAL = "index", "ptr", "bias", "linear_bias", "scale", "edge", "edge_key", "edge_value"


def one_form(entry):
    return entry.form in ("strided", "coo", "csr")


def wrong_kinds(entry, name, value):
    """Other kinds than that of `value`, less those that this argument takes as well."""
    takes_data = entry.name.endswith("_tensor") and name != "sparse"
    wrong = [object(), {}]
    if name not in ("device", "reduction", "reduce", "activation", "side"):
        wrong.append("1")
    if torch.is_tensor(value):
        if not takes_data:
            wrong += [[1, 2]] if name in ("scale", "t") else [[1, 2], 3, 0.5]
        if not takes_data and not entry.name.startswith("Pattern.from") or name == "sparse":
            wrong.append(np.ones(3))
        may_lack_weights = entry.name in ("aggregate", "rms_norm", "layer_norm")
        if name not in OPTIONAL and not (may_lack_weights and name.startswith("weight")):
            wrong.append(None)
    elif isinstance(value, tg.Pattern):
        wrong += [None, torch.ones(3), value.tensors]
    elif type(value) is int:
        wrong += [0.5, [0.5], torch.ones(3)]
    elif type(value) is float:
        wrong.append([0.5, 0.5])
        if name not in ("eps", "scale", "t"):
            wrong.append(torch.ones(3, 1, 1, 1, 1)[:, 0])
    elif type(value) is tuple:
        wrong += [None, (3, 0.5), (None, 3), 0.5]
    return wrong


@over(TABLE, lambda e: one_form(e) and not (e.is_patched or e.is_operator))
def test_a_function_names_the_argument(entry, device):
    case = Case(entry, device)
    for name, value in case.arguments.items():
        for wrong in wrong_kinds(entry, name, value) if name != "self" else []:
            op = entry.name.removeprefix("functions.")
            with raises(op, name, type(wrong).__name__, error=TypeError):
                case.run({name: wrong})
                pytest.fail(f"{name}={wrong!r} was accepted")


@over(CALLS, lambda entry: one_form(entry) and entry.is_operator)
def test_an_operator_names_the_argument(entry, device):
    """PyTorch's binding checks these, and raises a `RuntimeError`, as for its own operators."""
    case = Case(entry, device)
    for name in case.arguments:
        for wrong in (object(), "1", np.ones(3)):
            with raises(entry.name.removeprefix("ops."), name):
                case.run({name: wrong})


@over(CALLS, lambda entry: entry.is_patched and entry.form in ("strided", "coo"))
def test_a_patched_call_fails_as_the_stock_one_does(entry, device):
    case = Case(entry, device)

    def failures():
        for name, value in case.arguments.items():
            for wrong in wrong_kinds(entry, name, value):
                try:
                    case.run({name: wrong})
                except Exception as error:
                    yield name, repr(wrong)[:7], type(error)

    patched = list(failures())
    for handle in list(tg._patch._active):
        handle.undo()
    assert patched == list(failures())


@over(CALLS, one_form)
def test_numpy_scalars_stand_for_numbers(entry, device):
    case = Case(entry, device)
    kinds = {int: np.int64, float: np.float64, tuple: lambda size: [*map(np.int32, size)]}
    given = {n: kinds[type(v)](v) for n, v in case.arguments.items() if type(v) in kinds}
    assert_near(case.run(given), case.run({}), 1e-14)


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, torch.Tensor.numpy])
@over(CALLS, lambda entry: entry.name.endswith("_tensor"))
def test_the_sparse_constructors_take_lists_and_arrays(entry, convert):
    case = Case(entry, "cpu", torch.float32)
    given = {name: convert(x) for name, x in case.arguments.items() if torch.is_tensor(x)}
    assert_near(case.run(given), case.run({}), 0)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", ["array", "reversed_array", "subclass"])
@over(PATTERN_BUILDERS, lambda entry: entry.form == "strided")
def test_a_pattern_holds_plain_tensors_whatever_came(entry, kind):
    convert = {
        "array": torch.Tensor.numpy,
        "reversed_array": lambda t: t.flip(0).numpy()[::-1],
        "subclass": lambda t: t.as_subclass(Subclass),
    }[kind]
    case = Case(entry, "cpu")
    arrays = parts(
        case.run({n: convert(x) for n, x in case.arguments.items() if torch.is_tensor(x)})
    )
    assert {type(array) for array in arrays} == {torch.Tensor}
    assert all(map(torch.equal, arrays, parts(case.run({}))))


def test_another_fault_is_not_blamed_on_an_unusual_kind():
    x = torch.ones(2, 3)
    with pytest.raises(IndexError, match="dim"):
        tg.l2_normalize(x, np.int64(7), torch.tensor(0.1))
    with pytest.raises(ValueError, match="position 1"):
        tg.Pattern.from_edge_index(np.array([[0, 9], [0, 0]]), np.int32(3))


def test_each_function_has_a_code_object_of_its_own():
    """Or they would share Dynamo's cache, and its limit on recompiling."""
    functions = {entry.function for entry in CALLS if "." not in entry.name}
    assert len({id(function.__code__) for function in functions}) == len(functions)
