"""Programs that were exported with release 0.2.0 (commit 248a89b) give what they gave.

`python test_release_0_2.py FOLDER`, run with that release and with `tests/support` on the path,
wrote the files in `data/release_0_2`. Of the private operators, `schemas.json` keeps only those
that an exported program can name.
"""

import sys
from pathlib import Path

import pytest
import torch
from released import save_program, schemas, write_table

import torch_gradops as tg
from torch_gradops import functions

ops = torch.ops.gradops
DATA = Path(__file__).resolve().parent.parent / "data/release_0_2"
ROWS, COLS, ENTRIES, HEADS, WIDTH = 5, 7, 11, 2, 3


class EveryFunction(torch.nn.Module):
    """Takes one pattern as an argument, and holds another as constants."""

    def __init__(self, held):
        super().__init__()
        self.held = held

    def forward(self, x, vec, scores, q, k, v, index, ptr, seed, pattern):
        y, weights = tg.softmax(x, 0), tg.segment_softmax(scores, ptr=ptr)
        a, b = q[..., 0], k[..., 0]
        dot = (q, k, v, scores)
        gat = (a, b, v, None)
        dot_results = ops.sparse_attention(*dot, pattern.tensors, 0.7)
        gat_results = ops.gat_attention(*gat, pattern.tensors, 0.1)
        return (
            y,
            weights,
            tg.log_softmax(x, 1, safe=True),
            tg.mv(x, vec),
            tg.trunc(3 * x) * x,
            tg.normalize(x),
            tg.l2_normalize(x, 0, 0.1),
            tg.segment_softmax(scores, index, num_nodes=ROWS),
            tg.segment_log_softmax(scores, index),
            tg.sddmm(pattern, q, k),
            tg.edge_softmax(self.held, scores),
            tg.spmm(self.held, scores, v),
            tg.sparse_attention(q, k, v, pattern, bias=scores),
            tg.gat_attention(a, b, v, self.held, bias=scores),
            functions.Mv.apply(x, vec),
            functions.Trunc.apply(3 * x) * x,
            functions.Softmax.apply(x, 1),
            functions.LogSoftmax.apply(x, 0),
            functions.L2Normalize.apply(x, 1, 0.1),
            functions.SegmentSoftmax.apply(scores, ptr),
            *ops.mv_grad(x[:, 0], x, vec),
            ops.trunc_grad(x),
            ops.softmax_grad(x, y, 0),
            ops.log_softmax_grad(x, y.log(), 0),
            ops.norm_grad(y, x, x.norm(dim=1, keepdim=True)),
            ops.segment_softmax_grad(scores, weights, ptr),
            *ops.sparse_attention_grad(q, *dot, *dot_results, pattern.tensors, 0.7),
            *ops.gat_attention_grad(q, *gat, *gat_results, pattern.tensors, 0.1)[:3],
            ops.sparse_attention(*dot, pattern.tensors, None, 0.5, seed)[0],
            ops.gat_attention(*gat, pattern.tensors, 0.2, 0.5, seed)[0],
        )


def results_and_gradients(module, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs[:6]]
    results = module(*leaves, *inputs[6:])
    loss = sum((result + 1).sin().sum() for result in results)
    return [result.detach() for result in results] + list(torch.autograd.grad(loss, leaves))


@pytest.mark.parametrize("name", ["exported.pt2", "decomposed.pt2"])
def test_exported_program_gives_what_it_gave(name):
    program = torch.export.load(DATA / name)
    inputs, expected = torch.load(DATA / "values.pt")
    torch.testing.assert_close(results_and_gradients(program.module(), inputs), expected)


def write_files(folder):
    torch.manual_seed(0)
    row, col = torch.randint(ROWS - 1, (ENTRIES,)), torch.randint(COLS, (ENTRIES,))
    ptr = torch.nn.functional.pad(row.bincount(minlength=ROWS).cumsum(0), (1, 0))
    shapes = [(ROWS, COLS), (COLS,), (ENTRIES, HEADS), (ROWS, HEADS, WIDTH)]
    shapes += [(COLS, HEADS, WIDTH)] * 2
    inputs = tuple(torch.randn(shape, dtype=torch.float64) for shape in shapes)
    inputs += (row, ptr, torch.tensor(12345), tg.Pattern.from_coo(row, col, (ROWS, COLS)))
    module = EveryFunction(tg.Pattern.from_coo(row.sort().values, col, (ROWS, COLS)))
    save_program(torch.export.export(module, inputs), folder)
    torch.save((inputs, results_and_gradients(module, inputs)), folder / "values.pt")
    texts = {name: str(schema) for name, schema in sorted(schemas().items())}
    write_table(texts, folder / "schemas.json")


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
