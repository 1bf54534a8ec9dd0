"""The cases: names, shapes and targets."""
