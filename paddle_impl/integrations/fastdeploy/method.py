"""What the linear and the MoE method share. Each keeps its weights in `layer.quantized`, a layer of ours."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_impl.layers import Linear
from paddle_impl.lazy import PaddleLazy
from qlayers._checkpoints.load.guard import check_not_half_loaded
from qlayers._config.config import QuantConfig
from qlayers._engines.selection import device_target, select_method
from qlayers._fastdeploy import layers
from qlayers._fastdeploy.settings import FastDeployConfig
from qlayers._fastdeploy.stored import Stored
from qlayers._framework.host import to_tensor
from qlayers._framework.protocol import Device
from qlayers._models.warmup import engines_of, warmup
from shared_kernels.dlpack import ITEM_BYTES

FRAMEWORK, LAZY = Linear._framework, PaddleLazy()


class SharesMemory(nn.Layer):
    """Under `dynamic_load_weight` the state dict has the very tensors that the kernels read.

    FastDeploy frees those, and gives them the memory of the trainer's, which a copy would never notice.
    """

    _load_config: Any = None

    def _resident(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._parameters.items() if p is not None and 0 not in p.shape}

    def _state_dict_impl(
        self,
        destination: Any = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *others: Any,
        **options: Any,
    ) -> Any:
        prefix = structured_name_prefix
        if not layers.shares_memory(self._load_config):
            return super()._state_dict_impl(destination, include_sublayers, prefix, *others, **options)
        destination = OrderedDict() if destination is None else destination
        destination.update({prefix + name: tensor for name, tensor in self._resident().items()})
        return destination


class QuantMethod:
    """`scheme` is our config for the layer, and `method` says how the platform computes it, and why.

    With a `stored_path`, qlayers' own loader fills the layer from there, and the files settle the scheme.
    """

    _kind: ClassVar[str]
    is_mixed = False  # whether the model's last `load_weights` broke off

    def __init__(
        self, quant_config: FastDeployConfig, scheme: QuantConfig | None, stored_path: str | None = None
    ) -> None:
        self.quant_config, self.scheme, self.stored_path = quant_config, scheme, stored_path
        self._device = FRAMEWORK.default_device()
        platform, architecture = device_target(self._device)[:2]
        self.method = select_method(scheme, platform, architecture=architecture, layer=self._kind)
        self._inlets: list[str] = []  # parameters of FastDeploy's layer that are there only for loading

    def create_weights(self, layer: Any, **attrs: Any) -> None:
        self._attrs, self.model_format = attrs, attrs.get("model_format")
        self._shares_memory = layers.shares_memory(layer.fd_config.load_config)
        is_float = self.quant_config.is_checkpoint_bf16 or self._shares_memory
        self.takes_codes = bool(self.stored_path) or (layers.uses_loaders(layer) and not is_float)
        layers.check_loading(layer, self.takes_codes)
        layer.fd_config.has_qlayers = True
        self._build(layer)
        if not self._shares_memory and not layers.is_dummy(layer):
            self.open(layer)
            return
        self._load_zeros(layer)
        self._finish(layer)
        for tensor in layer.quantized._resident().values() if self._shares_memory else ():
            # With no memory to begin with, any that the trainer does not send is reported by FastDeploy.
            LAZY.materialize(tensor, FRAMEWORK.copy(tensor, Device("meta")))

    def open(self, layer: Any) -> None:
        """Gives the layer the parameters by which FastDeploy's `load_weights` finds a loader."""
        if layers.uses_loaders(layer) and not self.stored_path and not self._inlets:
            self._add_inlets(layer)

    def prepare(self, layer: Any) -> None:
        """Called before a tensor is loaded."""
        for tensor in layer.quantized._resident().values() if self._shares_memory else ():
            give_memory(tensor)

    def finish_if_whole(self, layer: Any) -> None:
        """A later `load_weights` may bring the rest. If none does, the next call of the layer raises."""
        try:
            layer.quantized.process_weights_after_loading()
        except RuntimeError:
            return
        self._finish(layer)

    def _build(self, layer: Any) -> None:
        raise NotImplementedError

    def _add_inlets(self, layer: Any) -> None:
        raise NotImplementedError

    def _load_zeros(self, layer: Any) -> None:
        raise NotImplementedError

    def _adopt(self, layer: Any, quantized: Any) -> None:
        layer.quantized, self.method = quantized, quantized.method
        quantized._load_config = layer.fd_config.load_config

    def _stored(self, model_format: str | None = None) -> Stored:
        assert self.scheme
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
        quantized = layer.quantized
        quantized.process_weights_after_loading()
        self.scheme, self.method = quantized.quant_config, quantized.method
        while self._inlets:
            delattr(layer, self._inlets.pop())
        # Layers of one shape and scheme launch the same kernels.
        compiled = vars(layer.fd_config).setdefault("qlayers_compiled", set())
        kernels = self._kind, layer.weight_dtype, *(engine.matrix for engine in engines_of(quantized))
        if kernels not in compiled:
            self._compile(layer)
            compiled.add(kernels)

    def _compile(self, layer: Any) -> None:
        """Now, and not in the first requests or while a graph is captured."""
        warmup(Linear, layer.quantized, layers.most_tokens(layer), False)

    def _check_usable(self, layer: Any) -> None:
        if self.is_mixed:
            raise RuntimeError("the model's last load_weights broke off; load all of its weights again")
        if layer.quantized._forward_pre_hooks:  # Our loader's guard is one, and a product passes them by.
            check_not_half_loaded(Linear._models, layer.quantized)
        if self._shares_memory and any(map(LAZY.lacks_memory, layer.quantized._resident().values())):
            raise RuntimeError(f"{layer.quantized.prefix} has no weights: they were cleared, or never sent")


def give_memory(parameter: Tensor) -> None:
    """If it has none. All bits are set, so that whatever is not then loaded gives NaN."""
    if LAZY.lacks_memory(parameter):
        memory = FRAMEWORK.empty(
            tuple(parameter.shape), FRAMEWORK.dtype(parameter), FRAMEWORK.default_device()
        )
        FRAMEWORK.reinterpret(memory, "uint8").fill_(255)
        LAZY.materialize(parameter, memory)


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
