"""Which releases of PyG the fused layers compute the same as."""

from types import FunctionType

import torch_geometric

OLDEST = (2, 6)
VERSION = tuple(map(int, torch_geometric.__version__.split(".")[:2]))
TOO_OLD = (
    f"torch_gradops needs PyG 2.6 or later, but this is {torch_geometric.__version__}"
    if VERSION < OLDEST
    else None
)
# Before 2.8, the two GATs return their weights for `False` too, as `TransformerConv` still does.
FALSE_RETURNS_WEIGHTS = VERSION < (2, 8)

# Every argument, attribute and function that the three layers' code refers to, from 2.6 to 2.8.
_KNOWN_NAMES = frozenset(
    """
    self x edge_index edge_attr size return_attention_weights alpha alpha_i alpha_j dim_size index
    key_j ptr query_i size_i value_j x_i x_j
    _alpha add_self_loops att att_dst att_edge att_src bias concat dropout edge_dim edge_updater
    fill_value heads lin lin_beta lin_dst lin_edge lin_key lin_l lin_query lin_r lin_skip lin_src
    lin_value negative_slope out_channels propagate res root_weight share_weights training
    F NotImplementedError SparseTensor Tensor bool cat dim is_torch_sparse_tensor isinstance
    leaky_relu math mean min numel remove_self_loops set_diag set_sparse_value set_value sigmoid
    softmax sqrt sum torch torch_sparse unsqueeze view
    """.split()
)


def unknown_name(function: FunctionType) -> str | None:
    """A later PyG may give a layer a new option, which the fused form would silently lack."""
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return next((name for name in arguments + code.co_names if name not in _KNOWN_NAMES), None)
