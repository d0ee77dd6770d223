"""Attention with an online softmax, whose scores are never held whole."""
