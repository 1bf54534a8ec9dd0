"""Whether a layer's `message` can run on a `LazyMessage`, and nothing could tell.

A `LazyMessage` is no tensor, so it must never reach code that we have not seen, be stored, or have
an operand changed in place. This reads the function's bytecode, and allows only what can't do so.
"""

import builtins
import dis
import functools
import re
from types import CodeType, FunctionType

import torch
import torch.nn.functional as F
from torch_geometric.nn import MessagePassing

from torch_gradops.conversion.pyg.linear import ORDINARY

# A global name or "self", and an attribute of it or "".
Path = tuple[str, str]

_PURE_ATTRIBUTES = frozenset(
    "add device dim dtype mul relu reshape shape sigmoid size to unsqueeze view".split()
)
_PURE_FUNCTIONS = (F.relu, torch.relu, torch.add, torch.mul, torch.sigmoid)
_UNSEEN_OPCODES = ("RESUME", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "EXTENDED_ARG")
_HARMLESS_OPCODES = re.compile(
    "BINARY_|BUILD_(SLICE|STRING|TUPLE)|COMPARE_OP|CONVERT_VALUE|COPY$|DUP_TOP|FORMAT_|JUMP_|"
    "KW_NAMES|LOAD_(ASSERTION_ERROR|COMMON_CONSTANT|SMALL_INT)|POP_JUMP_|POP_TOP|RAISE_VARARGS|"
    "RETURN_(CONST|VALUE)|ROT_|SWAP|TO_BOOL|UNARY_"
)
_CALL_OPCODES = re.compile("CALL(_METHOD|_FUNCTION)?(_KW)?$")
# `v = self.name(v)`, or that call alone.
_OWN_CALL = re.compile(r"<self \.\w+ <(\w+) call1(?: >\1(?!\S))?")


def _words_of(instruction: dis.Instruction, code: CodeType) -> list[str]:
    """`<v` loads a variable, `>v` stores one, `@g` loads a global, and `!` is not allowed."""
    opcode, value = instruction.opname, instruction.argval
    if "FAST" in opcode and opcode.startswith(("LOAD", "STORE")):
        # One instruction may stand for two.
        signs = ["<" if part == "LOAD" else ">" for part in re.findall("LOAD|STORE", opcode)]
        names = value if isinstance(value, tuple) else (value,)
        own = ["self" if name == code.co_varnames[0] else name for name in names]
        return [sign + name for sign, name in zip(signs, own, strict=True)]
    if opcode in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
        return [("@" if opcode == "LOAD_GLOBAL" else ".") + value]
    if opcode == "LOAD_CONST":
        return ["None" if value is None else "constant"]
    if opcode == "IS_OP" or (opcode.startswith("POP_JUMP_") and opcode.endswith("NONE")):
        return ["is"] if opcode == "IS_OP" else ["None", "is"]
    if _CALL_OPCODES.match(opcode):
        return [f"call{value}"]
    is_in_place = opcode == "BINARY_OP" and instruction.argrepr.endswith("=")
    return ["other" if _HARMLESS_OPCODES.match(opcode) and not is_in_place else "!"]


def _text_of(code: CodeType) -> str:
    words = []
    for instruction in dis.get_instructions(code):
        # A jump can land here, so the words on either side of "|" need not run in turn.
        words += ["|"] * instruction.is_jump_target
        if instruction.opname not in _UNSEEN_OPCODES:
            words += _words_of(instruction, code)
    return " ".join(words)


def _without_own_calls(text: str, code: CodeType) -> str:
    """Leaves out calls like `self.lin(edge_attr)`, whose argument is never a `LazyMessage`."""
    rest = _OWN_CALL.sub("other", text).split()
    for found in _OWN_CALL.finditer(text):
        name = found[1]
        is_given = name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
        # The call might change its argument in place, so nothing may refer to the argument yet.
        is_held = re.search(rf"<{name} (?!None is|\.(size|dim|shape) )", text[: found.start()])
        if not is_given or name.endswith(("_i", "_j")) or f">{name}" in rest or is_held:
            return "!"
    return " ".join(rest)


@functools.cache
def _paths_in(code: CodeType) -> tuple[Path, ...] | None:
    names = [name for each in code.co_consts if isinstance(each, tuple) for name in each]
    if any(each is True for each in code.co_consts) or "inplace" in names or "out" in names:
        return None
    if code.co_argcount == 0 or getattr(code, "co_exceptiontable", None):
        return None
    text = _without_own_calls(_text_of(code), code)
    text = re.sub(r"<self \.\w+ None is|@hasattr <self constant call2", "other", text)
    starts = r"(?:<(?=self(?!\S))|@)(\w+)(?: \.(\w+))?"
    paths = tuple(dict.fromkeys(re.findall(starts, text)))
    for word in re.sub(starts, "other", text).split():
        if word in ("!", ">self") or (word[0] == "." and word[1:] not in _PURE_ATTRIBUTES):
            return None
    return None if ("self", "") in paths else paths


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _own_attributes_read_by(function: object) -> tuple[bool, tuple[str, ...]]:
    """Whether the function is harmless, and which attributes of its layer must be harmless too."""
    paths = _paths_in(function.__code__) if type(function) is FunctionType else None
    if paths is None:
        return False, ()
    own = []
    for name, attribute in paths:
        if name == "self":
            own.append(attribute)
            continue
        value = function.__globals__.get(name, vars(builtins).get(name))  # type: ignore[attr-defined]
        if attribute:
            value = vars(value).get(attribute, ...) if value is torch or value is F else ...
        is_error = isinstance(value, type) and issubclass(value, Exception)
        if not (is_inert(value) or is_error or any(value is each for each in _PURE_FUNCTIONS)):
            return False, ()
    return True, tuple(own)


def is_inert(value: object) -> bool:
    """Whether it runs no code of its own."""
    return value is None or type(value) in ORDINARY or type(value) in (int, float, bool, str)


def takes_lazy_messages(layer: MessagePassing) -> bool:
    is_harmless, names = _own_attributes_read_by(type(layer).message)
    for name in names:
        # Not by `getattr`, which would run a property once more.
        for held in (layer._parameters, layer._buffers, layer.__dict__):
            if name in held:
                is_harmless = is_harmless and is_inert(held[name])
                break
        else:
            # Harmless only if the layer lacks the name, which then serves a branch that is not run.
            is_harmless = is_harmless and not (name in layer._modules or hasattr(type(layer), name))
    return bool(is_harmless)
