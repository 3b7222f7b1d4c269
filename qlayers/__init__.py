"""Quantized linear layers for PaddlePaddle and PyTorch.

The layers are in `qlayers.torch` and `qlayers.paddle`. This module needs neither framework.
"""

from qlayers._config import QuantConfig, get_config, register_scheme
from qlayers._methods import Method, select_method
from qlayers._platforms import register_method

__all__ = ["Method", "QuantConfig", "get_config", "register_method", "register_scheme", "select_method"]
__version__ = "0.1.0"
