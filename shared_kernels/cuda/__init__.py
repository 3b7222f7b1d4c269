"""The `cuda` back end: CUDA C++ in csrc/, compiled by NVRTC on first use."""
