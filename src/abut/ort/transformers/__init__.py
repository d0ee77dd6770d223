"""The one part of ONNX Runtime's tools that clients need in order to run a model."""
