"""The adapters for Hugging Face models."""
