"""Moves and operations become steps: kernels are picked and weights packed for a target."""
