"""Stands in for `propagate` and `edge_updater`, and decides which code passes the messages."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from torch_gradops._pattern import Pattern
from torch_gradops.conversion.adapter import FUSED, Outcome
from torch_gradops.conversion.marks import note, recalled
from torch_gradops.conversion.pyg.graph import Graph, is_adjacency
from torch_gradops.conversion.pyg.inputs import refusal_of_edges
from torch_gradops.conversion.pyg.obstacles import has_passing_hooks, reason_for_stock
from torch_gradops.conversion.pyg.passing import reducing
from torch_gradops.conversion.pyg.passing.calls import Call, current_call, run_as_call
from torch_gradops.conversion.pyg.passing.hetero import attention_of
from torch_gradops.conversion.pyg.passing.nodes import nodes_of
from torch_gradops.conversion.pyg.passing.screening import takes_lazy_messages
from torch_gradops.conversion.pyg.passing.selecting import selecting_in_order
from torch_gradops.conversion.pyg.passing.signatures import Signature, are_pygs
from torch_gradops.conversion.pyg.passing.steps import (
    OWN_AGGREGATION,
    OWN_MESSAGE,
    Steps,
    takes_ptr,
)

# The methods that PyG's drivers call, and that our driver skips or looks up only on the class.
_METHODS = frozenset(
    """
    _check_input _collect _index_select _index_select_safe _lift _set_size aggregate collect
    edge_collect edge_update message
    """.split()
)
# The values of a sparse adjacency stand in for these arguments of `message`.
_EDGE_VALUES = ("edge_weight", "edge_attr", "edge_type")
_OWN_PRODUCT = "its message_and_aggregate is no sum or mean that the kernels take"


class Driver(NamedTuple):
    stock: Callable[..., object]
    updates_edges: bool
    # What a generated driver collects. The general one goes by the layer's signature.
    collected: tuple[str, ...] | None


class _Inspection(NamedTuple):
    obstacle: str | None
    has_pygs_aggregate: bool
    has_fusable_aggregation: bool


def _has_own_method(layer: MessagePassing) -> bool:
    if torch.compiler.is_compiling():
        return any([name in layer.__dict__ for name in _METHODS])
    return not layer.__dict__.keys().isdisjoint(_METHODS)


def _obstacle(layer: MessagePassing) -> str | None:
    if layer._explain:
        return "it has an explainer's mask"
    if layer._decomposed_layers != 1:
        return "it has decomposed_layers"
    if has_passing_hooks(layer):
        return "it has a hook on message passing"
    kind = type(layer)
    helpers = kind._check_input, kind._collect, kind._lift, kind._set_size, kind._index_select
    if _has_own_method(layer) or not are_pygs(*helpers):
        return "a step of its message passing has been replaced"
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_general_aggregate(function: object) -> bool:
    return bool(are_pygs(function)) and function.__qualname__ == "MessagePassing.aggregate"  # type: ignore[attr-defined]


def _inspect(layer: MessagePassing) -> _Inspection:
    is_general = _is_general_aggregate(type(layer).aggregate)
    is_fusable = is_general and reducing.is_fusable(layer._modules.get("aggr_module"))
    return _Inspection(_obstacle(layer), is_general, is_fusable)


def expected_outcome(layer: MessagePassing) -> Outcome:
    """The outcome that `report` gives before the layer's first call."""
    found = _inspect(layer)
    if reason := reason_for_stock() or found.obstacle:
        return Outcome("stock", reason)
    if not found.has_fusable_aggregation:
        return OWN_AGGREGATION
    lifted = layer._gradops_signatures[0].lifted
    has_one_source = sum(name.endswith("_j") for name in lifted) == 1
    is_fused = attention_of(layer) or (has_one_source and takes_lazy_messages(layer))
    return FUSED if is_fused else OWN_MESSAGE


def _multiplies_by_adjacency(layer: MessagePassing, edges: Tensor) -> bool:
    """Whether PyG would call `message_and_aggregate` in place of `message`."""
    if not layer.fuse or not isinstance(edges, EdgeIndex):
        return bool(layer.fuse and is_adjacency(edges))
    if not (layer.SUPPORTS_FUSED_EDGE_INDEX and edges.is_sorted_by_col):
        return False
    # Where both methods are PyG's own, they compute the same sums.
    are_twins = are_pygs(type(layer).message, type(layer).message_and_aggregate)
    is_forwards = layer.flow == "source_to_target"
    return not (are_twins and is_forwards and layer.aggr in ("add", "sum", "mean"))


def _passed(
    signature: Signature, driver: Driver, edges: Tensor, given: dict[str, object]
) -> dict[str, object] | str:
    passed = {}
    for name in signature.passed:
        # Only a generated driver fills in a default.
        if name not in given and (driver.collected is None or name not in signature.defaults):
            return f"{name} is not given"
        passed[name] = given[name] if name in given else signature.defaults[name]
    if "adj_t" in signature.names:
        return "it takes adj_t"
    if is_adjacency(edges):
        names = [name for name in _EDGE_VALUES if name in passed]
        if len(names) > 1 or "edge_index" in signature.names or not set(names) <= set(given):
            return "it reads the adjacency in a way of its own"
        if names and passed[names[0]] is None and (names[0] != "edge_attr" or edges.dense_dim()):
            passed[names[0]] = edges.values()
    return passed


def _steps(
    layer: MessagePassing,
    driver: Driver,
    edges: object,
    given: dict[str, object],
    found: _Inspection,
    call: Call | None,
) -> Steps | str:
    """The steps of this call, or the reason why PyG's driver must run."""
    signature: Signature = layer._gradops_signatures[int(driver.updates_edges)]
    if driver.collected is not None and driver.collected != signature.names:
        return "PyG generated its driver for other arguments"
    if not isinstance(edges, Tensor):
        return "edge_index is not a tensor"
    if not driver.updates_edges and _multiplies_by_adjacency(layer, edges):
        return _OWN_PRODUCT
    flip = layer.flow != "source_to_target"
    if refusal := refusal_of_edges(edges, flip):
        return refusal
    uses_pygs_aggregate = found.has_pygs_aggregate and not driver.updates_edges
    own_steps = signature.steps[::2] if uses_pygs_aggregate else signature.steps
    if takes_ptr(edges) and any(["ptr" in names for names in own_steps]):
        if attention_of(layer) is None:
            return "it takes the offsets of sorted edges"
    is_generated = driver.collected is not None
    size = given.get("size") if is_generated or not driver.updates_edges else None
    nodes = nodes_of(layer, signature.lifted, edges, size, given, is_generated)
    if isinstance(nodes, str):
        return nodes
    # A step that is not told the number of targets may well produce more of them.
    if not (nodes.are_targets_counted or "dim_size" in signature.names):
        return "nothing says how many targets there are"
    passed = _passed(signature, driver, edges, given)
    if isinstance(passed, str):
        return passed
    pattern = _pattern(edges, nodes.sources, nodes.targets, flip, call)
    if pattern is None:
        return "an index is out of range"
    return Steps(layer, signature, edges, nodes, pattern, passed, call)


def _pattern(
    edges: Tensor, sources: int, targets: int, flip: bool, call: Call | None
) -> Pattern | None:
    if call is None:
        return Graph(edges, sources, targets, flip, False).pattern
    try:
        return call.pattern_of(edges, sources, targets, flip)
    except IndexError:
        return None


def drive(
    layer: MessagePassing, driver: Driver, arguments: tuple[object, ...], given: dict[str, object]
) -> object:
    call, mark = current_call(), layer._gradops_passing
    if not torch.compiler.is_compiling() and (call is None or call.layer is not layer):
        again = functools.partial(_drive_again, driver)
        return run_as_call(layer, again, arguments, given, False)

    found = recalled(mark, _inspect, layer)
    doubt = reason_for_stock() if call is None else call.reason_for_stock
    steps: Steps | str | None = doubt or found.obstacle
    edges = arguments[0] if arguments else given.get("edge_index")
    # In the general driver, `size` is second.
    is_sized = len(arguments) == 2 and driver.collected is None and "size" not in given
    if steps is None and len(arguments) > 1 + is_sized:
        steps = "its arguments are not given by name"
    if steps is None:
        named = {**given, "size": arguments[1]} if is_sized else given
        steps = _steps(layer, driver, edges, named, found, call)

    if isinstance(steps, str):
        before = (0, 0) if call is None else (call.reductions, call.products)
        with selecting_in_order(None, None if doubt else edges):
            result = driver.stock(layer, *arguments, **given)
        outcome = Outcome("stock", steps)
        if call is not None:
            call.forget_patterns()
            if call.reductions > before[0]:
                outcome = Outcome("partly fused", steps)
            elif call.products > before[1]:
                outcome = FUSED if steps == _OWN_PRODUCT else Outcome("partly fused", steps)
    else:
        outer = None if call is None else call.targets
        if driver.updates_edges:
            result = steps.update_edges()
        else:
            result = steps.propagate(found.has_fusable_aggregation)
        outcome = steps.outcome
        if call is not None:
            call.targets = outer
    if call is None:
        note(mark, outcome.status, outcome.reason)
    else:
        call.outcomes.append(outcome)
    return result


def _drive_again(
    driver: Driver, layer: MessagePassing, /, *arguments: object, **given: object
) -> object:
    return drive(layer, driver, arguments, given)
