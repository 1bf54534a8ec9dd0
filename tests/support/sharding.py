"""For tests on `DTensor`s. Import it only where PyTorch has its distributed package."""

from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode


def spread(mesh, x, placement):
    return distribute_tensor(x.detach(), mesh, [placement], src_data_rank=None)


class Messages(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        if op.namespace == "_c10d_functional":
            self.largest = max(self.largest, arguments[0].numel())
        return op(*arguments, **(options or {}))
