"""The adapter for a module that multiplies an activation by another tensor, as a gated MLP does.

Its `forward` is recorded as a graph, whose other steps then run as they are and in their order.
"""

import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn import Module

from torch_gradops._blocks import ACTIVATIONS
from torch_gradops._library import ops
from torch_gradops._ordinary import suits_kernels
from torch_gradops.conversion.adapter import FUSED, Outcome
from torch_gradops.conversion.blocks import probing
from torch_gradops.conversion.blocks.reading import Unrecognised, is_pytorchs, reading_of
from torch_gradops.conversion.blocks.steps import (
    MARK,
    NOT_ONE_INPUT,
    Step,
    StepAdapter,
    form_of,
    memory_order,
    stock_forward,
)
from torch_gradops.conversion.interference import global_hook, has_hooks
from torch_gradops.conversion.marks import recalled

_gate = ops._gate.default
# The activations in these modules compute their result and do nothing else.
_LIBRARIES = ("torch.nn.modules.activation", "transformers.activations")
_FUNCTIONS = (F.silu, F.gelu)

Activation = Callable[[Tensor], Tensor]
# A rewritten `forward` takes the module twice, as fx's `self` and as a value, and then the input.
Rewritten = Callable[..., object]


def _is_library(child: Module | None) -> bool:
    return type(child).__module__ in _LIBRARIES


def _activated(number: int, up: Tensor, gate: Tensor) -> object:
    return _gate(gate, up, number)


def _number_of(activation: Activation) -> int:
    x = probing.random([64], 0) * 2
    for number in ACTIVATIONS.values():
        if probing.behaves_as(activation, partial(_activated, number, torch.ones_like(x)), x):
            return number
    raise Unrecognised("its activation is neither SiLU nor GELU")


def _recognised(activation: Activation) -> int | str:
    """The kernel's number for `activation`, or the reason why the activation itself must run."""
    if not (is_pytorchs(F.silu) and is_pytorchs(F.gelu)):
        return "F.silu or F.gelu has been replaced"
    if not isinstance(activation, Module):
        return probing.found_once(activation, partial(_number_of, activation))
    forward = type(activation).forward
    if getattr(forward, "__globals__", {}).get("__name__") not in _LIBRARIES:
        return "its activation has a forward of its own"
    if has_hooks(activation) or global_hook():
        return "there is a hook on its activation"
    if "forward" in activation.__dict__ or activation._parameters:
        return "its activation has been changed"
    key = forward, probing.attributes_of(activation), *filter(callable, vars(activation).values())
    return probing.found_once(key, lambda: _number_of(partial(forward, activation)))


def _obstacle_in(gate: object, up: object) -> str:
    if not (suits_kernels(gate) and suits_kernels(up)):
        return "its gate is not an ordinary floating-point tensor"
    if (gate.shape, gate.dtype, gate.device) != (up.shape, up.dtype, up.device):
        return "its two factors differ in shape or dtype"
    if not memory_order(gate) == memory_order(up) == tuple(range(gate.dim())):
        return "its factors are transposed"
    return ""


def _gated(module: Module, name: str, is_child: bool, gate: Tensor, up: Tensor) -> Tensor:
    step: Step = module.__dict__[MARK]
    activation: Activation = getattr(module if is_child else F, name)
    number = recalled(step, _recognised, activation)
    number = probing.planned((form_of(gate), form_of(up)), _obstacle_in, gate, up) or number
    if isinstance(number, str):
        step.outcome = Outcome("stock", number)
        return activation(gate) * up
    step.outcome = FUSED
    # For the gradient of `up` alone, stock saves the activation and not the gate.
    if up.requires_grad and not gate.requires_grad and torch.is_grad_enabled():
        gate = gate.clone()
    result: Tensor = _gate(gate, up, number)
    return result


def _recorder(tracer: fx.proxy.GraphAppendingTracer, name: str) -> object:
    class Child(probing.Unread):
        def __call__(self, *arguments: object, **options: object) -> fx.Proxy:  # type: ignore[override]
            result: fx.Proxy = tracer.create_proxy("call_module", name, arguments, options)
            return result

    return Child()


def _is_activation(module: Module, node: object) -> TypeGuard[fx.Node]:
    if not isinstance(node, fx.Node) or len(node.users) != 1 or len(node.args) != 1:
        return False
    if node.op == "call_module":
        return _is_library(module._modules[str(node.target)]) and not node.kwargs
    return node.target in _FUNCTIONS and node.kwargs in ({}, {"inplace": False})


def _can_wait(activation: fx.Node, product: fx.Node) -> bool:
    """Whether no step between the two nodes can change the gate, which the kernel reads later."""
    node = activation.next
    while node is not product:
        if node.op != "call_module" or any(
            each.op != "placeholder" for each in node.all_input_nodes
        ):
            return False
        node = node.next
    gate = activation.args[0]
    return isinstance(gate, fx.Node) and gate.op != "placeholder"


def _recorded(module: Module, stock: FunctionType) -> fx.Graph:
    """`stock` as an fx graph that takes the module and the input."""
    reading_of(stock, type(module)).require_a_recording()
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    graph.placeholder("module")
    x = fx.Proxy(graph.placeholder("x"), tracer)
    children = {
        name: None if child is None else _recorder(tracer, name)
        for name, child in module._modules.items()
    }
    with probing.twin_of(module, {}, children) as twin:
        graph.output(tracer.create_arg(stock(twin, x)))
    return graph


def _fuse(module: Module, graph: fx.Graph) -> None:
    for product in graph.find_nodes(op="call_function", target=operator.mul):
        for activation, up in (product.args, product.args[::-1]):
            if activation is up or not _is_activation(module, activation):
                continue
            if not _can_wait(activation, product):
                continue
            is_child = activation.op == "call_module"
            name = activation.target if is_child else activation.target.__name__
            product.target = _gated
            product.args = next(iter(graph.nodes)), name, is_child, activation.args[0], up
            graph.erase_node(activation)
            return
    raise Unrecognised("it multiplies no activation by another tensor")


def _rewritten(module: Module, stock: FunctionType) -> Rewritten:
    graph = _recorded(module, stock)
    _fuse(module, graph)
    code = graph.python_code("self")
    exec(code.src, code.globals)
    forward: Rewritten = code.globals["forward"]
    return forward


def _forward_of(module: Module, stock: FunctionType) -> Rewritten | str:
    children = [
        (name, type(child) if _is_library(child) else child is None)
        for name, child in module._modules.items()
    ]
    key = probing.key_of(module, stock), *children
    return probing.found_once(key, partial(_rewritten, module, stock))


class GateStep(Step):
    def run(
        self,
        module: Module,
        stock: FunctionType,
        arguments: tuple[object, ...],
        options: dict[str, object],
    ) -> object:
        is_usual = len(arguments) == 1 and not options and isinstance(arguments[0], Tensor)
        forward = _forward_of(module, stock) if is_usual else NOT_ONE_INPUT
        if not isinstance(forward, str):
            return forward(module, module, *arguments)
        self.outcome = Outcome("stock", forward)
        return stock(module, *arguments, **options)


class GatedMlps(StepAdapter):
    step = GateStep

    def recognises(self, module: Module) -> bool:
        if self.is_marked(module):
            return True
        stock = stock_forward(type(module))
        if stock is None or len(module._modules) < 2:
            return False
        has_activation = any(map(_is_library, module._modules.values()))
        if not has_activation and {"silu", "gelu"}.isdisjoint(stock.__code__.co_names):
            return False
        return not isinstance(_forward_of(module, stock), str)
