"""Reads ONNX, and settles its opsets, functions and domains."""
