"""Finds out what a piece of Python computes, by running it on a twin of its module.

Code that calls only smooth operators, and agrees with a formula and its gradients at random points,
is that formula. That holds for as long as the code and the module's plain attributes stay the same.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from torch_gradops.conversion.blocks.reading import Unrecognised, is_plain, reading_of
from torch_gradops.conversion.blocks.steps import MARK, memory_order

Found = TypeVar("Found")

MOST_FINDINGS = 4096
_OF_EVERY_MODULE = frozenset(vars(Module())) - {"training"}
_SMOOTH = frozenset(
    """
    _fused_rms_norm _to_copy _unsafe_view add alias cat clone detach div erf expand gelu mean mul
    native_layer_norm neg pow reciprocal rsqrt rsub select sigmoid silu slice split
    split_with_sizes sqrt squeeze stack sub sum tanh unbind unsqueeze var view
    """.split()
)


@functools.lru_cache(MOST_FINDINGS)
def _added(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple([name for name in names if name not in _OF_EVERY_MODULE and name != MARK])


def attributes_of(module: Module) -> tuple[object, ...]:
    """The module's attributes, as a key. One that is not plain contributes only its name."""
    own = module.__dict__
    return tuple([(name, is_plain(own[name]) and (own[name],)) for name in _added(tuple(own))])


def key_of(module: Module, forward: FunctionType) -> tuple[object, ...]:
    """Everything that the result of `forward` may depend on, besides tensors and child modules."""
    key = [reading_of(forward, type(module)), attributes_of(module)]
    for table in (module._parameters, module._buffers):
        for name in table:
            if table[name] is None:
                key.append(name)
    return tuple(key)


class Unread:
    """Stands for an attribute that could change unnoticed."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Unrecognised("its forward reads more than its own numbers and parameters")

    __getattr__ = __setattr__ = __call__ = __bool__ = __eq__ = __getitem__ = _refuse


@contextlib.contextmanager
def twin_of(
    module: Module, parameters: Mapping[str, object], children: Mapping[str, object]
) -> Iterator[Module]:
    twin = object.__new__(type(module))
    own = vars(twin)
    for name, value in vars(module).items():
        if name in _OF_EVERY_MODULE:
            own[name] = copy.copy(value)
        elif name != MARK:
            own[name] = value if is_plain(value) else Unread()
    for table in ("_parameters", "_buffers"):
        own[table] = {name: t if t is None else Unread() for name, t in own[table].items()}
    own["_parameters"].update(parameters)
    own["_modules"] = dict(children)
    before = dict(own)
    yield twin
    if own.keys() != before.keys() or any(own[name] is not before[name] for name in own):
        raise Unrecognised("its forward changes the module")


class _SmoothOnly(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.numbers: list[float] = []

    def __torch_dispatch__(
        self,
        op: torch._ops.OpOverload,
        types: Sequence[type],
        arguments: tuple[object, ...] = (),
        options: dict[str, object] | None = None,
    ) -> object:
        name = op.overloadpacket.__name__
        if name.removesuffix("_") not in _SMOOTH:
            raise Unrecognised(f"it calls {name}")
        self.numbers += [each for each in arguments if type(each) is float]
        return op(*arguments, **(options or {}))


def run_smooth(function: Callable[..., Found], *inputs: Tensor) -> tuple[Found, list[float]]:
    """The result, and the numbers that the operators were given."""
    versions = [each._version for each in inputs]
    with _SmoothOnly() as mode:
        result = function(*inputs)
    if versions != [each._version for each in inputs]:
        raise Unrecognised("it changes its input")
    return result, mode.numbers


def random(shape: Sequence[int], seed: int) -> Tensor:
    """Random float64 on the CPU, drawn with no effect on the program's own random numbers."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, dtype=torch.float64, device="cpu") + 0.5


def _sampled(function: Callable[..., object], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The function's results, and then its gradients, which code can alter separately."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    # Hooks of our own keep a checkpoint's from counting what is saved here.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.enable_grad(), torch.autocast("cpu", enabled=False), own_hooks:
        found = function(*[each.clone() for each in leaves])
        results = cast(list[Tensor], list(found) if type(found) is tuple else [found])
        grads = [random(each.shape, 10 + i).to(each.dtype) for i, each in enumerate(results)]
        return [*results, *torch.autograd.grad(results, leaves, grads, materialize_grads=True)]


def behaves_as(
    function: Callable[..., object], formula: Callable[..., object], *inputs: Tensor
) -> bool:
    """Whether `function` has the results and gradients of `formula`, to float32's precision."""
    found = _sampled(lambda *given: run_smooth(function, *given)[0], inputs)
    exact = _sampled(formula, inputs)
    return [each.shape for each in found] == [each.shape for each in exact] and all(
        (a - b).abs().max() <= 4e-6 * b.abs().max() for a, b in zip(found, exact, strict=True)
    )


def small_like(x: Tensor, kept_dims: int, seed: int, size: float = 1) -> Tensor:
    """A random tensor like `x`, of size at most 2 in each dim before the last `kept_dims`."""
    shape = [min(n, 2) for n in x.shape[:-kept_dims]] + list(x.shape[-kept_dims:])
    small = torch.empty_permuted(shape, memory_order(x), dtype=x.dtype, device=x.device)
    return small.copy_(random(shape, seed) * size).requires_grad_(x.requires_grad)


def is_near(found: Tensor, exact: Tensor, *inputs: Tensor) -> bool:
    """Whether `found` equals `exact`, to the precision of the coarsest dtype involved."""
    eps = max(1e-6, *[torch.finfo(each.dtype).eps for each in (found, *inputs)])
    return bool((found - exact).abs().max() <= 4 * eps * exact.abs().max())


def unsaved_by(function: Callable[..., object], *inputs: Tensor) -> tuple[bool, ...]:
    """For each input, whether a program may change it before the function's backward pass."""
    storages = []

    def pack(saved: Tensor) -> None:
        storages.append(saved.untyped_storage()._cdata)

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        function(*inputs)
    return tuple([each.untyped_storage()._cdata not in storages for each in inputs])


_findings: dict[object, object] = {}
_plans: dict[object, object] = {}


def found_once(key: object, find: Callable[[], Found]) -> Found | str:
    """`find()`, or why the code that it probes is not recognised."""
    found = _findings.get(key)
    if found is None:
        try:
            with torch.inference_mode(False), torch.no_grad():
                found = find()
        except Unrecognised as reason:
            found = str(reason)
        except Exception as error:
            found = f"it fails on a small input, with a {type(error).__name__}"
        _keep(_findings, key, found)
    return found  # type: ignore[return-value]


def planned(key: object, plan: Callable[..., Found], *arguments: object) -> Found:
    """`plan(*arguments)`, which must depend on nothing that `key` leaves out.

    A repeated call then skips its checks. Such keys hold sizes, so that there can be many, and they
    are kept apart from the findings, which cost far more to make again.
    """
    found = _plans.get(key)
    if found is None:
        found = plan(*arguments)
        _keep(_plans, key, found)
    return found  # type: ignore[return-value]


def _keep(table: dict[object, object], key: object, value: object) -> None:
    if len(table) >= MOST_FINDINGS:
        table.clear()
    table[key] = value
