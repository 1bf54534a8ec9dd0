"""One call of an entry of the table, beside its formula in float64."""

import torch
from interface import ATTENTION_RESULTS
from operands import Draw, strided


class Case:
    """An entry with its arguments, and an upstream gradient for each result."""

    def __init__(self, entry, device, dtype=torch.float64, draw=None):
        self.entry, self.draw = entry, draw or Draw(entry.form, device, dtype)
        self.arguments = entry.arguments(self.draw)
        derived = ATTENTION_RESULTS if "stats" in self.arguments else entry.inert
        self.operands = [
            name
            for name, value in self.arguments.items()
            if torch.is_tensor(value) and value.is_floating_point() and name not in derived
        ]
        self.weights = {}

    def leaves(self, names=None):
        return {n: self.arguments[n].detach().requires_grad_() for n in names or self.operands}

    def run(self, operands):
        return self.entry(self.arguments | operands)

    def loss(self, results, use=0):
        """Each `use` has upstream gradients of its own, which the draw's dtype holds exactly."""
        total, d = 0, self.draw
        for at, result in enumerate(results):
            if (use, at) not in self.weights:
                self.weights[use, at] = d.upstream(result.shape).to(d.device, d.dtype).double()
            total = total + (strided(result) * self.weights[use, at]).sum()
        return total

    def gradients(self, loss, leaves):
        return torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)

    def step(self, run=None, names=None):
        """The results, and then the gradients."""
        leaves = self.leaves(names)
        results = (run or self.run)(leaves)
        return [*results, *self.gradients(self.loss(results), leaves)]

    def formula(self, operands):
        """A sparse operand has a gradient only at its stored entries."""
        inert = [n for n in self.entry.inert if torch.is_tensor(self.arguments[n])]
        given = {n: strided(self.arguments[n].detach()) for n in self.operands + inert} | operands
        for name in self.operands:
            if self.arguments[name].layout != torch.strided:
                given[name] = given[name] * self.draw.stored
        results = self.entry.formula(self.draw, *(self.arguments | given).values())
        return list(results) if isinstance(results, tuple) else [results]

    def expected(self, names=None, uses=(0,)):
        """What `step` must give."""
        leaves = {n: strided(x.detach()).requires_grad_() for n, x in self.leaves(names).items()}
        results = self.formula(leaves)
        return [*results, *self.gradients(sum(self.loss(results, use) for use in uses), leaves)]
