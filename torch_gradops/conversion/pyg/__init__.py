"""The adapters for PyTorch Geometric. Importing any of its modules imports PyG."""
