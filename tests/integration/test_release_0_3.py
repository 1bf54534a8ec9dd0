"""Files that were stored with release 0.3.0 (commit 438af1a) open, and give what they gave.

`python test_release_0_3.py FOLDER`, run with that release and with `tests/support` on the path,
wrote the files in `data/release_0_3`.
"""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from patch_checks import watch
from released import save_program, signatures, write_table

import torch_gradops as tg

DATA = Path(__file__).resolve().parent.parent / "data/release_0_3"


def results_and_gradients(module, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs[:2]]
    results = module(*leaves, *inputs[2:])
    before = [result.detach().clone() for result in results]
    loss = sum((result + 1).sin().sum() for result in results)
    parameters = [parameter for _, parameter in sorted(module.named_parameters())]
    return results, before + list(torch.autograd.grad(loss, leaves + parameters))


def assert_gives_what_it_gave(module, device):
    inputs, expected = torch.load(DATA / "values.pt", map_location=device)
    results, actual = results_and_gradients(module, inputs)
    torch.testing.assert_close(actual, expected)
    # The backward pass of that release used the logits up.
    torch.testing.assert_close(results[0], expected[0])


@pytest.mark.parametrize("name", ["exported.pt2", "decomposed.pt2"])
def test_exported_program(name):
    assert_gives_what_it_gave(torch.export.load(DATA / name).module(), "cpu")


def test_pickled_model(device, pyg):
    model = torch.load(DATA / "model.pt", map_location=device, weights_only=False)
    _, ran = watch(assert_gives_what_it_gave, model, device)
    assert "_packed_attention" in ran


def test_pickled_model_can_be_reverted(pyg):
    model = tg.revert(torch.load(DATA / "model.pt", weights_only=False))
    assert_gives_what_it_gave(model, "cpu")
    assert b"torch_gradops" not in pickle.dumps(model.layers)


def test_pickled_model_holds_the_layers_of_that_release(pyg):
    model = torch.load(DATA / "model.pt", weights_only=False)
    kinds = [tg.nn.GATConv, tg.nn.GATv2Conv, tg.nn.TransformerConv]
    assert [type(layer) for layer in model.layers] == kinds * 2


def write_files(folder):
    from stored_model import LayersAndLosses, draw_inputs

    torch.manual_seed(0)
    model, inputs = tg.convert(LayersAndLosses().double()), draw_inputs()
    save_program(torch.export.export(model, inputs), folder)
    torch.save((inputs, results_and_gradients(model, inputs)[1]), folder / "values.pt")
    for layer in model.layers:
        layer.inspector._source_dict.clear()  # a cache of PyG's own source code
    torch.save(model, folder / "model.pt")
    from torch_gradops._rules.operators import OPERATORS

    exportable = {f"gradops::{row.name}." for row in OPERATORS if row.traceable}
    found = {f"{s.name}.{s.overload_name}": str(s) for s in torch._C._jit_get_all_schemas()}
    write_table({name: found[name] for name in sorted(exportable)}, folder / "schemas.json")
    write_table(signatures(), folder / "signatures.json")


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
