"""The ways into the IR: ONNX files, and the builder."""
