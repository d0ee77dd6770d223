"""The CPU back end: LLVM compiles the kernels and a pool of native threads runs them."""
