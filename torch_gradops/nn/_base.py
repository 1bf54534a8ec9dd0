"""What it takes for a class to live beside the PyG layer that it derives from."""

from typing import ClassVar

from torch_geometric.nn import MessagePassing

from torch_gradops.conversion.pyg.state import Converted

# PyG's generated code imports every name of the modules that a layer's classes are in.
__all__ = ["ConvertedLayer"]


class ConvertedLayer:
    """Comes before `_stock`, PyG's layer, among the bases."""

    _stock: ClassVar[type[MessagePassing]]

    def _set_jittable_templates(self: MessagePassing, raise_on_error: bool = False) -> None:
        """PyG calls this when a layer is constructed or unpickled, so the layer is converted here.

        PyG's generated methods stay on PyG's class, from which ours inherits them. On a subclass,
        PyG would take its parent's generated `propagate` for the general one, and an explainer's
        mask would have no effect.
        """
        vars(self).setdefault("_gradops", Converted())
        kind = type(self)
        if ConvertedLayer in kind.__bases__:
            self.__class__ = self.inspector._cls = self._stock
        try:
            # PyG's inspector files sources by class name, so our class would hide PyG's.
            self.inspector.get_source(kind._stock)
            kind._stock._set_jittable_templates(self, raise_on_error)
        finally:
            self.__class__ = kind

    def __prepare_scriptable__(self: MessagePassing) -> MessagePassing:
        """TorchScript compiles PyG's layer, over the same state."""
        if ConvertedLayer not in type(self).__bases__:
            return self
        twin = object.__new__(self._stock)
        object.__setattr__(twin, "__dict__", self.__dict__)
        return twin
