"""Kernels whose threads work in groups. Vulkan, OpenCL and CUDA share them."""
