"""The portable GPU back end. Only `kernels` imports Triton, and only to be compiled."""
