"""Fast tensor joins, and ONNX vision networks whose joins copy nothing."""
