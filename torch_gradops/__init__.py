"""Right, deterministic and fast backward operators for PyTorch, and drop-in functions over them."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from torch_gradops import _rules, _shared_patterns, functions  # noqa: F401  (two register rules)
from torch_gradops._attention import (
    edge_softmax,
    gat_attention,
    gatv2_attention,
    sddmm,
    sparse_attention,
    spmm,
)
from torch_gradops._blocks import gated_activation, layer_norm, rms_norm, rotary_embedding
from torch_gradops._dense import l2_normalize, mm, mv, normalize, trunc
from torch_gradops._head import (
    linear_cross_entropy,
    linear_token_log_probs,
    softmax_divergence,
    token_log_probs,
)
from torch_gradops._losses import causal_lm_loss, cross_entropy, logsumexp, segment_logsumexp
from torch_gradops._messages import aggregate, gather, segment_reduce
from torch_gradops._patch import patch
from torch_gradops._pattern import Pattern
from torch_gradops._softmax import log_softmax, segment_log_softmax, segment_softmax, softmax
from torch_gradops._sparse import sparse_coo_tensor, sparse_csr_tensor, values
from torch_gradops._version import __version__
from torch_gradops.conversion import convert, report, revert

__all__ = [
    "Pattern",
    "__version__",
    "aggregate",
    "causal_lm_loss",
    "convert",
    "cross_entropy",
    "edge_softmax",
    "functions",
    "gat_attention",
    "gated_activation",
    "gather",
    "gatv2_attention",
    "l2_normalize",
    "layer_norm",
    "linear_cross_entropy",
    "linear_token_log_probs",
    "log_softmax",
    "logsumexp",
    "mm",
    "mv",
    "normalize",
    "patch",
    "report",
    "revert",
    "rms_norm",
    "rotary_embedding",
    "sddmm",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_reduce",
    "segment_softmax",
    "softmax",
    "softmax_divergence",
    "sparse_attention",
    "sparse_coo_tensor",
    "sparse_csr_tensor",
    "spmm",
    "token_log_probs",
    "trunc",
    "values",
]

if _TYPE_CHECKING:
    from torch_gradops import nn as nn
else:

    def __getattr__(name: str) -> object:
        """`nn` needs PyG, so it is imported on first use."""
        if name == "nn":
            return _importlib.import_module("torch_gradops.nn")
        raise AttributeError(f"module 'torch_gradops' has no attribute {name!r}")
