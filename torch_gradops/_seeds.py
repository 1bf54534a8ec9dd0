"""Dropout's seeds, and keeping a compiled or checkpointed backward pass from drawing them again."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_slot
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import CheckpointPolicy

from torch_gradops._library import ops

aten = torch.ops.aten
# Wherever a backward pass is traced, the public attention operators have become `_attention`.
_ATTENTION = ops._attention.default
_SEED = [argument.name for argument in _ATTENTION._schema.arguments].index("seed")
# Inductor replaces the plain overloads by kernels whose own seeds it may draw twice.
_WITH_GENERATOR = {
    aten.randint.default: aten.randint.generator,
    aten.randint.low: aten.randint.low_generator,
}


def draw_seeds(v: Tensor, dropout_p: float) -> Tensor | None:
    """A seed for each batch. They stay on the device, so a CUDA graph draws anew at each replay."""
    if not dropout_p > 0:
        return None
    seeds = torch.randint(1 << 62, v.shape[:-3], device=v.device)
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() == 0:
        return seeds
    return _as_in_the_forward_pass(seeds)


def _as_in_the_forward_pass(seeds: Tensor) -> Tensor:
    """Makes selective checkpointing save the seeds, and hand them back when it recomputes.

    The recomputation skips the draws whose results were saved, which shifts every later draw.
    """
    modes = [mode for mode in _get_current_dispatch_mode_stack() if hasattr(mode, "policy_fn")]
    policies = [vars(mode)["policy_fn"] for mode in modes]
    try:
        for mode in modes:
            vars(mode)["policy_fn"] = lambda *_, **__: CheckpointPolicy.MUST_SAVE
        return seeds.clone()
    finally:
        for mode, policy in zip(modes, policies, strict=True):
            vars(mode)["policy_fn"] = policy


def _draws_behind(seed: Node) -> Iterator[Node]:
    found = [seed]
    for node in found:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            yield node
            continue
        for source in node.all_input_nodes:
            is_integer = getattr(source.meta.get("val"), "dtype", None) is torch.int64
            if is_integer and source not in found:
                found.append(source)


def _pin(node: Node) -> None:
    """The partitioner would take an unmarked draw for a pure function, and repeat it."""
    if config.activation_memory_budget > 0:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    else:
        # Nothing is saved at a budget of 0, except the generator's state for a checkpointed draw.
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        # A node of an earlier checkpoint than its users' would be saved after all.
        node.meta["ac_graph_id"] = sys.maxsize
        if node.target in _WITH_GENERATOR:
            node.target = _WITH_GENERATOR[node.target]
            node.update_kwarg("generator", None)


def _trace(mode: Any, op: Any, types: Any, arguments: Any, options: Any) -> Any:
    seed = arguments[_SEED] if len(arguments) > _SEED else options.get("seed")
    if seed is not None and (slot := get_proxy_slot(seed, mode.tracer, None)) is not None:
        for node in _draws_behind(slot.proxy.node):
            _pin(node)
    return mode.__torch_dispatch__(op, types, arguments, options)


torch.library.register_torch_dispatch(_ATTENTION, ProxyTorchDispatchMode, _trace)
