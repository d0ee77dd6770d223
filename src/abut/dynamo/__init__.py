"""`torch.compile(module, backend="abut")`, for inference. PyTorch finds it by an entry point."""
