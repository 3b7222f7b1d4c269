"""Quantized linear layers for PaddlePaddle and PyTorch."""

__version__ = "0.1.0"
