"""NumPy, PyTorch, DLPack and device arrays as views, and the memory of results."""
