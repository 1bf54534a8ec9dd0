"""Shapes, memory layouts, sparse tensors and graphs that Hypothesis chooses."""

import math
import os

import torch
from attention_oracles import Graph
from helpers import offset, padded, permuted, randn, stepped
from hypothesis import note
from hypothesis import strategies as st
from patterns import COO, segments, stored, to_sparse, with_values

import torch_gradops as tg

SCALE = float(os.environ.get("GRADOPS_PROPERTY_SCALE", 1))
MOST_ELEMENTS = int(48_000 * SCALE)
INTEGERS = (torch.int64, torch.int32)


class Draw:
    """The choices of one example. Values and patterns come from torch's seeded generator."""

    def __init__(self, data, device):
        self.data, self.device = data, device
        torch.manual_seed(self.integer("seed", 0, 2**31))

    def integer(self, label, least, most):
        return self.data.draw(st.integers(least, most), label)

    def one_of(self, label, *choices):
        return self.data.draw(st.sampled_from(choices), label)

    def flag(self, label):
        return self.one_of(label, False, True)

    def dim(self, rank):
        return self.integer("dim", -max(rank, 1), max(rank, 1) - 1)

    def budget(self):
        return MOST_ELEMENTS // self.one_of("smaller by", 1, 2, 8, 64, 512)

    def extent(self, most):
        """Powers of two and their neighbours are where strategies change."""
        most = max(most, 1)
        power = 2 ** self.integer("power", 0, most.bit_length() - 1)
        beyond = self.one_of("beyond", 0, 1, -1, 8, None)
        beyond = int(torch.randint(power, ())) if beyond is None else beyond
        return max(1, min(most, power + beyond))

    def shape(self, rank, budget=None):
        """One extent takes much of what the others leave, so that large problems are common."""
        left, shape = budget or self.budget(), []
        for later in reversed(range(rank)):
            if later:
                shape.append(self.extent(self.one_of("at most", min(left, 9), left)))
            else:
                shape.append(max(1, left + 1 - self.extent(left // 2)))
            left = max(1, left // shape[-1])
        if shape and self.one_of("empty", *[False] * 15, True):
            shape[0] = 0
        return tuple(self.data.draw(st.permutations(shape), "shape"))

    def arrange(self, t, broadcast=True):
        """`t` with other strides and storage offset. Broadcasting also changes its values."""
        how = self.one_of("memory", "plain", "offset", "permuted", "padded", "stepped", "broadcast")
        if how == "offset":
            return offset(t, self.integer("offset", 1, 9))
        if how == "permuted":
            return permuted(t, self.data.draw(st.permutations(range(t.dim())), "order"))
        # Padding many small dims would take many times the memory.
        if how == "padded" and math.prod(n + 3 for n in t.shape) <= 16 * MOST_ELEMENTS:
            return padded(t)
        if how == "broadcast" and broadcast and t.numel():
            kept = [slice(1 if self.flag("stride 0") else None) for _ in t.shape]
            return t[tuple(kept)].expand(t.shape)
        return stepped(t) if how == "stepped" else t

    def tensor(self, shape, dtype, mean=0.0):
        return self.arrange(randn(shape, self.device, dtype, mean))

    def grad(self, like):
        return self.tensor(like.shape, like.dtype, mean=1.0)

    def indices(self, t):
        return self.arrange(t.to(self.device, self.one_of("indices", *INTEGERS)), broadcast=False)

    def index(self, entries, lines):
        """The line of each entry, sorted."""
        form = self.one_of("lengths", "uniform", "equal", "powerlaw", "star", "gaps")
        at = torch.rand(entries, dtype=torch.float64, device=self.device)
        if form == "equal":
            at = torch.arange(entries, dtype=torch.float64, device=self.device) / max(entries, 1)
        elif form == "powerlaw":
            at = at**6
        elif form == "star":
            at[::2] = self.one_of("hub", 0.0, 0.4, 1.0)
        elif form == "gaps":
            at = ((at * 5).floor() + 1) / 7
        return (at * lines).long().clamp_max(lines - 1).sort().values

    def mask(self, shape, layout):
        """Compressed batches must have equal counts, so each is the first one, shifted."""
        plane = shape if layout == COO else shape[-2:]
        mask = torch.rand(plane) < self.one_of("density", 0.5, 0.9, 0.05, 1.0, 0.3, 0.0)
        if mask.numel() and self.flag("a full line"):
            along = self.integer("along", 0, len(plane) - 1)
            mask[tuple(slice(None) if d == along else n // 2 for d, n in enumerate(plane))] = True
        if plane == shape:
            return mask
        shifts = torch.arange(math.prod(shape[:-2]))[:, None] + torch.arange(mask.numel())
        return mask.flatten()[shifts % max(mask.numel(), 1)].view(shape)

    def sparse(self, mask, shape, layout, dtype, mean=0.0):
        """A tensor, and where each of its stored values lies in the flattened dense one."""
        index_dtype = self.one_of("indices", *INTEGERS)
        places = torch.arange(math.prod(shape), device=self.device).view(shape)
        places = to_sparse(places, mask, layout, index_dtype)
        values = self.tensor(stored(places).shape, dtype, mean)
        return with_values(places, values), stored(places).flatten()

    def graph(self, per_entry):
        entries = self.shape(1, max(1, self.budget() // max(per_entry, 1)))[0]
        shape = self.extent(entries), self.extent(entries)
        row, col = (self.index(entries, n) for n in shape)
        col = col[torch.randperm(entries, device=self.device)]
        source = self.one_of("source", "coo", "csr", "edge_index", "tensor")
        if source != "csr" and self.flag("shuffled"):
            row = row[torch.randperm(entries, device=self.device)]
        graph = Graph(row, col, shape, self.device)
        if source == "csr":
            crow, _ = segments(row.bincount(minlength=shape[0]), self.device)
            graph.pattern = tg.Pattern.from_csr(self.indices(crow), self.indices(col), shape)
        elif source == "edge_index":
            edges = self.indices(torch.stack([col, row]))
            graph.pattern = tg.Pattern.from_edge_index(edges, shape[::-1])
        elif source == "tensor":
            coo = torch.sparse_coo_tensor(torch.stack([row, col]), torch.ones_like(row), shape)
            coo = coo.coalesce()
            graph = Graph(*coo.indices(), shape, self.device)
            graph.pattern = tg.Pattern.from_tensor(coo)
        note(f"{entries} entries in {shape}")
        return graph

    def batch(self):
        return self.one_of("batch", (), (), (1,), (3,), (2, 2))
