"""Direct convolution and matrix products."""
