"""Every operator, once. The rules for `vmap`, `DTensor` and autocast are registered from here."""

from enum import Enum, auto
from typing import Any, NamedTuple

from torch_gradops._library import ops


class Batching(Enum):
    """A rule of `vmap.py`, `vmap_losses.py` or `vmap_blocks.py`."""

    ELEMENTWISE = auto()
    SLICES = auto()
    SEGMENTS = auto()
    GROUPS = auto()
    CROSS_ENTROPY = auto()
    CROSS_ENTROPY_GRAD = auto()
    ROWS = auto()
    PATTERN = auto()
    SHARED_PATTERN = auto()
    MV = auto()
    MV_GRAD = auto()
    SORT = auto()
    NORM = auto()
    ROTARY = auto()
    UNTRANSFORMED = auto()
    REFUSED = auto()


class Sharding(Enum):
    """A rule of `dtensor.py`, `dtensor_losses.py` or `dtensor_head.py`."""

    ELEMENTWISE = auto()
    SOFTMAX = auto()
    SOFTMAX_GRAD = auto()
    NORMALIZE = auto()
    NORM_GRAD = auto()
    LOGSUMEXP = auto()
    LOGSUMEXP_GRAD = auto()
    CROSS_ENTROPY = auto()
    CROSS_ENTROPY_GRAD = auto()
    SCORES = auto()
    SCORES_GRAD = auto()
    LINEAR_SCORES = auto()
    LINEAR_SCORES_GRAD = auto()
    DIVERGENCE = auto()
    DIVERGENCE_GRAD = auto()
    MV = auto()
    MV_GRAD = auto()
    REFUSED = auto()


class Cast(Enum):
    """A rule of `autocast.py`."""

    LOW = auto()
    LOW_ON_CUDA = auto()
    FLOAT32_ON_CUDA = auto()
    FLOAT32_ON_CUDA_IF_CENTRED = auto()
    FLOAT32_RESULT_ON_CUDA = auto()
    PROMOTES = auto()
    WIDENS = auto()
    WIDENS_ON_CUDA = auto()


class Reduction:
    """The `reduction` of `_cross_entropy`."""

    NONE, MEAN, SUM = range(3)


class Operator(NamedTuple):
    name: str
    # None if the operator only calls other operators, or if no batch can reach it.
    batching: Batching | None = None
    sharding: Sharding = Sharding.REFUSED
    cast: Cast | None = None
    # Arguments that a cast to low precision leaves alone if they are float32.
    keeps_float32: tuple[str, ...] = ()
    # False if the operator needs a sparse tensor, which PyTorch can't trace, takes no tensor, or
    # serves only eager calls.
    traceable: bool = True

    @property
    def op(self) -> Any:
        return getattr(ops, self.name).default


OPERATORS = (
    # Dense
    Operator("_trunc", Batching.ELEMENTWISE, Sharding.ELEMENTWISE),
    Operator("trunc_grad", Batching.ELEMENTWISE, Sharding.ELEMENTWISE),
    Operator("_softmax", Batching.SLICES, Sharding.SOFTMAX, Cast.FLOAT32_RESULT_ON_CUDA),
    Operator("softmax_grad", Batching.SLICES, Sharding.SOFTMAX_GRAD),
    Operator("log_softmax_grad", Batching.SLICES, Sharding.SOFTMAX_GRAD),
    Operator("_normalize", Batching.SLICES, Sharding.NORMALIZE, Cast.FLOAT32_ON_CUDA),
    Operator("norm_grad", Batching.SLICES, Sharding.NORM_GRAD),
    Operator("_mv", Batching.MV, Sharding.MV, Cast.LOW_ON_CUDA),
    Operator("mv_grad", Batching.MV_GRAD, Sharding.MV_GRAD),
    # Segments
    Operator("_segment_softmax"),
    Operator("segment_softmax_grad"),
    Operator("_sort_index", Batching.SORT),
    Operator("_grouped_softmax", Batching.SEGMENTS, cast=Cast.FLOAT32_ON_CUDA),
    Operator("_grouped_softmax_grad", Batching.SEGMENTS),
    Operator("_grouped_sum", Batching.SEGMENTS),
    # Losses
    Operator("_cross_entropy", Batching.CROSS_ENTROPY, Sharding.CROSS_ENTROPY, Cast.WIDENS),
    Operator("_overwriting_cross_entropy", cast=Cast.WIDENS, traceable=False),
    Operator("_cross_entropy_grad", Batching.CROSS_ENTROPY_GRAD, Sharding.CROSS_ENTROPY_GRAD),
    Operator("cross_entropy_grad"),
    Operator("_logsumexp", Batching.SLICES, Sharding.LOGSUMEXP, Cast.WIDENS_ON_CUDA),
    Operator("_logsumexp_grad", Batching.SLICES, Sharding.LOGSUMEXP_GRAD),
    Operator("_logsumexp_over"),
    Operator("logsumexp_grad"),
    Operator("_grouped_logsumexp", Batching.GROUPS, cast=Cast.FLOAT32_ON_CUDA),
    Operator("_grouped_logsumexp_grad", Batching.GROUPS),
    Operator("_segment_logsumexp"),
    Operator("segment_logsumexp_grad"),
    # A language model's head
    Operator("_token_scores", Batching.ROWS, Sharding.SCORES),
    Operator("_token_scores_grad", Batching.UNTRANSFORMED, Sharding.SCORES_GRAD),
    Operator("_token_log_probs"),
    Operator("token_log_probs_grad"),
    Operator("_scaled_cross_entropy"),
    Operator("_linear_scores", Batching.ROWS, Sharding.LINEAR_SCORES, Cast.LOW, ("weight",)),
    Operator("_linear_scores_grad", Batching.UNTRANSFORMED, Sharding.LINEAR_SCORES_GRAD),
    Operator("_linear_loss", Batching.UNTRANSFORMED),
    Operator("_linear_cross_entropy", cast=Cast.LOW, keeps_float32=("weight",)),
    Operator("_linear_token_log_probs", cast=Cast.LOW),
    Operator("_divergence", Batching.ROWS, Sharding.DIVERGENCE),
    Operator("_divergence_grad", Batching.UNTRANSFORMED, Sharding.DIVERGENCE_GRAD),
    Operator("softmax_divergence_grad"),
    # A transformer's blocks
    Operator("_norm", Batching.NORM, cast=Cast.FLOAT32_ON_CUDA_IF_CENTRED),
    Operator("_norm_grad", Batching.UNTRANSFORMED),
    Operator("_gate", Batching.PATTERN),
    Operator("_gate_grad", Batching.UNTRANSFORMED),
    Operator("_rotary", Batching.ROTARY),
    # Sparse tensors
    Operator("_cast_values", traceable=False),
    Operator("_coalesce", traceable=False),
    Operator("_construct", traceable=False),
    Operator("_for_engine", traceable=False),
    Operator("_pattern_of", traceable=False),
    Operator("_row_offsets", traceable=False),
    Operator("_with_own_pattern", traceable=False),
    Operator("_values", traceable=False),
    Operator("_values_at", Batching.REFUSED, traceable=False),
    Operator("_sparse_like", Batching.REFUSED, traceable=False),
    Operator("_values_over", Batching.REFUSED, traceable=False),
    Operator("_sparse_over", Batching.REFUSED, traceable=False),
    Operator("_entry_softmax", Batching.REFUSED, traceable=False),
    Operator("_sparse_mv", cast=Cast.LOW_ON_CUDA, traceable=False),
    Operator("_mm", cast=Cast.LOW, traceable=False),
    Operator("mm_grad", traceable=False),
    Operator("_sparse_softmax", traceable=False),
    Operator("softmax_coo_grad", traceable=False),
    Operator("softmax_csr_grad", traceable=False),
    # Patterns
    Operator("_build_pattern", Batching.SHARED_PATTERN),
    Operator("_prepare_plan", traceable=False),
    Operator("_seal", traceable=False),
    Operator("_unseal", traceable=False),
    Operator("_dropout_factors", Batching.PATTERN),
    Operator("_sddmm", Batching.PATTERN, cast=Cast.LOW),
    Operator("_edge_softmax"),
    Operator("_spmm", Batching.PATTERN, cast=Cast.LOW),
    Operator("_sloped_scores", Batching.PATTERN),
    Operator("_sloped_sums", Batching.PATTERN),
    Operator("_attention", Batching.PATTERN, cast=Cast.LOW, keeps_float32=("bias", "scale")),
    Operator("_attention_grad", Batching.PATTERN),
    Operator("sparse_attention", cast=Cast.LOW, keeps_float32=("bias",)),
    Operator("sparse_attention_grad"),
    Operator("gat_attention", cast=Cast.LOW, keeps_float32=("bias",)),
    Operator("gat_attention_grad"),
    Operator("gatv2_attention", cast=Cast.LOW),
    Operator("gatv2_attention_grad"),
    # Message passing
    Operator("_aggregate", Batching.PATTERN, cast=Cast.PROMOTES),
    Operator("_aggregate_grad", Batching.PATTERN),
    Operator("_spread", Batching.PATTERN),
    Operator("aggregate_grad"),
    Operator("_gather"),
    Operator("gather_grad"),
    Operator("_segment_reduce"),
    Operator("segment_reduce_grad"),
    # Layers
    Operator("_edge_dots", Batching.PATTERN, cast=Cast.LOW),
    Operator("_edge_sums", Batching.PATTERN, cast=Cast.LOW),
    Operator("_own_copy", Batching.ELEMENTWISE),
    Operator("_project", traceable=False),
    Operator("_packed_attention", traceable=False),
    Operator("_start_comparison", traceable=False),
    Operator("_are_equal", traceable=False),
    # What `patch()` runs in place of PyTorch's operators
    Operator("_cross_entropy_stand_in", traceable=False),
    Operator("_logsumexp_stand_in", traceable=False),
    Operator("_mm_stand_in", traceable=False),
    Operator("_mv_stand_in", traceable=False),
    Operator("_sparse_mm_stand_in", traceable=False),
    Operator("_sparse_softmax_stand_in", traceable=False),
    # The library itself
    Operator("_card", traceable=False),
    Operator("_cpu_isa", traceable=False),
    Operator("_has_cuda", traceable=False),
    Operator("_stands_in_on", traceable=False),
    Operator("_exchange_threshold", traceable=False),
    Operator("_exchange_least_rerouted", traceable=False),
    Operator("_force_cusparse", traceable=False),
    Operator("_route_stock", traceable=False),
    Operator("_trace_segments", traceable=False),
)
