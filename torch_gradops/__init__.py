"""Right, deterministic and fast backward operators for PyTorch, and drop-in functions over them."""

from torch_gradops import _autocast, functions  # noqa: F401  (_autocast registers kernels)
from torch_gradops._dense import l2_normalize, mv, normalize, trunc
from torch_gradops._softmax import log_softmax, segment_log_softmax, segment_softmax, softmax
from torch_gradops._sparse import sparse_coo_tensor, sparse_csr_tensor, values

__all__ = [
    "functions",
    "l2_normalize",
    "log_softmax",
    "mv",
    "normalize",
    "segment_log_softmax",
    "segment_softmax",
    "softmax",
    "sparse_coo_tensor",
    "sparse_csr_tensor",
    "trunc",
    "values",
]
