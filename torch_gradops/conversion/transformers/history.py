"""What became of the logits of one call of a model."""

import weakref

from torch import Tensor

from torch_gradops.conversion.adapter import FUSED, Outcome


def is_from_fsdp(hook: object) -> bool:
    """FSDP2's hooks only mark moments at which to gather or free parameters."""
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp.")


class History:
    """A History outlives its call, and so must keep no tensor alive."""

    def __init__(self, obstacle: str) -> None:
        self.obstacle = obstacle  # empty once the logits are deferred
        self.is_loss_fused = False
        self.first_reader = ""
        self.is_gradient_watched = False
        self.tensors: list[weakref.ref[Tensor]] = []

    def needs_gradient_of_logits(self) -> bool:
        alive = (each() for each in self.tensors)
        return self.is_gradient_watched or any(t is not None and t.retains_grad for t in alive)

    def outcome(self) -> Outcome:
        read = self.first_reader and f"the logits were computed for {self.first_reader}"
        if self.is_loss_fused:
            return Outcome("partly fused", read) if read else FUSED
        return Outcome("stock", self.obstacle or read or "no cross-entropy of its logits was taken")
