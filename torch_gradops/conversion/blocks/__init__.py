"""Adapters for the norms, gated MLPs and rotary embeddings of any transformer."""
