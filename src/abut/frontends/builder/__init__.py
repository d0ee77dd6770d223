"""`abut.Graph`, which writes ONNX."""
