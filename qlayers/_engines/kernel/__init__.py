"""The engine of `cuda`, `triton` and `cpu`, which allocates for a back end's kernels."""
