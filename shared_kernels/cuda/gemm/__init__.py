"""The GEMM kernels of csrc/gemm, a class for each, and how one is chosen and launched."""
