"""The lowering of convolutions and moves for GPUs, whose loops differ from a CPU's."""
