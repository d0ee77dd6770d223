"""Each algorithm once, in the kernel language."""
