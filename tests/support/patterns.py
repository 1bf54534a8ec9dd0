"""Row lengths for the segment engine, and sparse tensors built and read by hand.

Nothing here calls torch's layout conversions: they refuse some batched and hybrid tensors.
"""

import pytest
import torch

import torch_gradops as tg

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
SPARSE_LAYOUTS = {"coo": COO, "csr": CSR, "csc": CSC}
layouts = pytest.mark.parametrize("layout", SPARSE_LAYOUTS.values(), ids=list(SPARSE_LAYOUTS))
index_dtypes = pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)


def segments(lengths, device, index_dtype=torch.int64):
    """`(ptr, index)` for rows of the given lengths."""
    lengths = torch.as_tensor(lengths, dtype=torch.int64)
    ptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return ptr.to(device, index_dtype), torch.repeat_interleave(lengths).to(device, index_dtype)


def uniform_lengths(rows, mean):
    return torch.randint(2 * mean + 1, (rows,))


def powerlaw_lengths(rows, cap):
    return (4 * torch.rand(rows, dtype=torch.float64) ** (-1 / 1.2)).clamp_max(cap).long()


def star_lengths(rows):
    """Rows of 4, and one row with half of all entries."""
    lengths = torch.full((rows,), 4)
    lengths[rows // 3] = 4 * rows
    return lengths


# From about how many entries to row lengths.
DISTRIBUTIONS = {
    "deg4": lambda entries: uniform_lengths(entries // 4, 4),
    "deg32": lambda entries: uniform_lengths(entries // 32, 32),
    "deg512": lambda entries: uniform_lengths(entries // 512, 512),
    "powerlaw": lambda entries: powerlaw_lengths(entries // 16, entries // 2),
    "star": lambda entries: star_lengths(entries // 8),
}


def random_mask(shape):
    """About half full, with an empty row and column, and the same count in every matrix."""
    if len(shape) == 1:
        return torch.arange(shape[0]) % 3 != 1
    scores = torch.rand(shape, dtype=torch.float64)
    scores[..., 1, :] = scores[..., 0] = -1
    scores = scores.flatten(-2)
    count = (shape[-2] - 1) * (shape[-1] - 1) * 2 // 3
    mask = torch.zeros_like(scores, dtype=torch.bool)
    return mask.scatter(-1, scores.topk(count).indices, True).view(shape)


def to_sparse(dense, mask, layout, index_dtype=torch.int64):
    """The entries of `dense` under a CPU `mask` over its leading dims; the rest are dense dims."""
    device, shape, dense = dense.device, dense.shape, dense.detach().cpu()
    if layout == COO:
        indices = mask.nonzero().T.contiguous().to(device)
        return torch.sparse_coo_tensor(indices, dense[mask].to(device), shape, is_coalesced=True)
    if layout == CSC:
        dense, mask = dense.transpose(mask.dim() - 2, mask.dim() - 1), mask.mT
    batch = mask.shape[:-2]
    nnz = int(mask.sum()) // batch.numel()
    compressed = torch.nn.functional.pad(mask.sum(-1).cumsum(-1), (1, 0))
    plain = mask.nonzero()[:, -1].reshape(*batch, nnz).clone(memory_format=torch.contiguous_format)
    values = dense[mask].reshape(*batch, nnz, *shape[mask.dim() :])
    indices = (t.to(device, index_dtype) for t in (compressed, plain))
    return torch.sparse_compressed_tensor(*indices, values.to(device), shape, layout=layout)


def index_tensors(sparse):
    if sparse.layout == COO:
        return (sparse._indices(),)
    if sparse.layout == CSR:
        return sparse.crow_indices(), sparse.col_indices()
    return sparse.ccol_indices(), sparse.row_indices()


def stored(sparse):
    return sparse.detach()._values() if sparse.layout == COO else sparse.detach().values()


def with_values(sparse, values, *, share=True):
    """Other values on the same pattern, over the same index tensors or copies of them."""
    indices = [t if share else t.clone() for t in index_tensors(sparse)]
    if sparse.layout == COO:
        coalesced = sparse.is_coalesced()
        return torch.sparse_coo_tensor(*indices, values, sparse.shape, is_coalesced=coalesced)
    return torch.sparse_compressed_tensor(*indices, values, sparse.shape, layout=sparse.layout)


def rebuild(like, values):
    """As `with_values`, but differentiable, through this package's COO or CSR constructor."""
    constructor = tg.sparse_coo_tensor if like.layout == COO else tg.sparse_csr_tensor
    return constructor(*index_tensors(like), values, like.shape)


def uncoalesced(coo):
    """The same matrix, with every entry stored as two halves, in random order."""
    order = torch.randperm(2 * coo._nnz(), device=coo.device) % coo._nnz()
    return torch.sparse_coo_tensor(coo._indices()[:, order], stored(coo)[order] / 2, coo.shape)


def assert_same_pattern(result, like):
    assert (result.layout, result.shape, result.device) == (like.layout, like.shape, like.device)
    assert stored(result).shape == stored(like).shape
    assert result.layout != COO or result.is_coalesced()
    for ours, theirs in zip(index_tensors(result), index_tensors(like), strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


def assert_owns_equal_indices(result, like):
    assert_same_pattern(result, like)
    for ours, theirs in zip(index_tensors(result), index_tensors(like), strict=True):
        # `data_ptr()` counts as a write, which would end the sharing.
        assert ours.numel() == 0 or ours.data_ptr() != theirs.data_ptr()
        assert torch.equal(ours, theirs)
