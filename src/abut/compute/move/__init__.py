"""The kernels that carry out moves on a CPU."""
