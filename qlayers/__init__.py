"""Quantized linear layers for PaddlePaddle and PyTorch.

The layers are in `qlayers.torch` and `qlayers.paddle`. This module needs neither framework.
"""

from qlayers import _moved, _shadowing

_shadowing.check("shared_kernels")

from qlayers._api.parity import assert_parity
from qlayers._config.config import QuantConfig, get_config, register_scheme
from qlayers._config.platforms import register_method
from qlayers._engines.engine import Method
from qlayers._engines.selection import select_method

__all__ = [
    "Method",
    "QuantConfig",
    "assert_parity",
    "get_config",
    "register_method",
    "register_scheme",
    "select_method",
]
__version__ = "0.2.0"

_moved.install()
