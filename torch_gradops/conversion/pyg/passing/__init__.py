"""The adapter for any `MessagePassing` layer, which goes by what the layer's `message` computes."""

from torch.nn import Module
from torch_geometric.nn import MessagePassing

from torch_gradops.conversion.adapter import Outcome
from torch_gradops.conversion.pyg.passing.driver import expected_outcome
from torch_gradops.conversion.pyg.passing.wrappers import MARK, Passing, adopt
from torch_gradops.conversion.pyg.versions import TOO_OLD

__all__ = ["MARK", "Passing", "PassingLayers"]


class PassingLayers:
    def recognises(self, module: Module) -> bool:
        return isinstance(module, MessagePassing)

    def put_in(self, module: Module) -> str | None:
        if TOO_OLD is None and MARK not in vars(module):
            vars(module)[MARK] = Passing()
            adopt(module)
        return TOO_OLD

    def take_out(self, module: Module) -> None:
        vars(module).pop(MARK, None)

    def outcome(self, module: Module) -> Outcome:
        mark: Passing | None = vars(module).get(MARK)
        if mark is None:
            return Outcome("stock", TOO_OLD or "it is not converted")
        return mark.outcome or expected_outcome(module)
