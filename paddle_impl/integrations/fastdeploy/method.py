"""What the linear and the MoE method share. Each keeps its weights in `layer.quantized`, a layer of ours."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_impl.layers import Linear
from qlayers._config.config import QuantConfig
from qlayers._engines.selection import device_target, select_method
from qlayers._fastdeploy.settings import FastDeployConfig
from qlayers._fastdeploy.stored import Stored
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device
from shared_kernels.dlpack import ITEM_BYTES

FRAMEWORK = Linear._framework


class QuantMethod:
    """`scheme` is our config for the layer, and `method` says how the platform computes it, and why."""

    _kind: ClassVar[str]

    def __init__(self, quant_config: FastDeployConfig, scheme: QuantConfig) -> None:
        self.quant_config, self.scheme, self._device = quant_config, scheme, FRAMEWORK.default_device()
        platform, architecture = device_target(self._device)[:2]
        self.method = select_method(scheme, platform, architecture=architecture, layer=self._kind)
        self._inlets: list[str] = []  # parameters of FastDeploy's layer that are there only for loading

    def _adopt(self, layer: Any, quantized: Any) -> None:
        layer.quantized, self.method = quantized, quantized.method

    def _stored(self, model_format: str | None = None) -> Stored:
        arch = self.quant_config.weight_only_linear_arch
        return Stored(FRAMEWORK, self.scheme, model_format == "torch", arch, self._device)

    def _add_inlet(self, layer: nn.Layer, name: str, loader: Callable[..., None]) -> None:
        """An empty parameter, under the name by which FastDeploy finds a loader."""
        inlet = FRAMEWORK.parameter(FRAMEWORK.empty((0,), "float32", self._device))
        # With no tracker, FastDeploy would call process_weights_after_loading after each tensor.
        inlet.weight_loader, inlet.tensor_track = loader, None
        setattr(layer, name, inlet)
        self._inlets.append(name)

    def _finish(self, layer: Any) -> None:
        layer.quantized.process_weights_after_loading()
        while self._inlets:
            delattr(layer, self._inlets.pop())


def as_tensor(value: Any) -> Tensor:
    """FastDeploy hands over tensors, arrays, and safetensors' slices that are not yet read."""
    if hasattr(value, "get_shape"):
        value = value[:]
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.name == "uint16" or value.dtype.name not in ITEM_BYTES:  # to Paddle, uint16 is bfloat16
        return paddle.to_tensor(value, place=paddle.CPUPlace())
    return to_tensor(FRAMEWORK, value, Device("cpu"))


def look_up(state_dict: dict[str, Any], key: str) -> Tensor:
    if key not in state_dict:
        raise KeyError(f"the checkpoint has no {key}")
    return as_tensor(state_dict[key])
