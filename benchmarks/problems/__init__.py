"""Builders of problems: inputs, our call, the peers' calls and the float64 check."""
