"""Elementwise work and reductions."""
