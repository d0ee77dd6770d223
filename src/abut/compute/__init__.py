"""A folder for each algorithm, with its kernels beside the lowering that picks and feeds them."""
