"""Describes and saves what a release's users rely on."""

import inspect
import json

import torch

import torch_gradops as tg
from torch_gradops import functions


def schemas():
    found = torch._C._jit_get_all_schemas()
    return {f"{s.name}.{s.overload_name}": s for s in found if s.name.startswith("gradops::")}


def signatures():
    public = {name: getattr(tg, name) for name in tg.__all__}
    public |= {f"Pattern.{n}": getattr(tg.Pattern, n) for n in vars(tg.Pattern) if n[0] != "_"}
    public |= {f"functions.{n}": getattr(functions, n).forward for n in functions.__all__}
    return {
        name: [
            [p.name, p.kind.name, repr(p.default)] for p in inspect.signature(f).parameters.values()
        ]
        for name, f in public.items()
        if inspect.isroutine(f)
    }


def write_table(table, path):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def save_program(program, folder):
    for name, saved in {"exported": program, "decomposed": program.run_decompositions()}.items():
        for node in saved.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the paths of the machine
            node.meta.pop("from_node", None)
        torch.export.save(saved, folder / f"{name}.pt2")
