"""What `convert`, `revert` and `report` need to know about one kind of module."""

from typing import Literal, NamedTuple, Protocol

from torch.nn import Module

Status = Literal["fused", "partly fused", "stock"]


class Outcome(NamedTuple):
    status: Status
    reason: str = ""


FUSED = Outcome("fused")
UNREACHED = Outcome("fused", "but no eager call has reached it yet")


class Adapter(Protocol):
    def recognises(self, module: Module) -> bool: ...

    def put_in(self, module: Module) -> str | None:
        """Converts `module`, or returns the reason why not. A second call changes nothing."""

    def take_out(self, module: Module) -> None:
        """Leaves nothing of this package on the module, whether or not it was converted."""

    def outcome(self, module: Module) -> Outcome:
        """What the module's last call ran or, before any call, what it is expected to run."""
