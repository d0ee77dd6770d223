"""Convolutions and matrix products of 8-bit integers, and products with weights in blocks."""
