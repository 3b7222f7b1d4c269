"""Answers the calls that `from_pretrained` makes, for float checkpoints and for our own format."""

from math import prod
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.quantizers import HfQuantizer

from qlayers._config.config import QuantConfig
from qlayers._weight.spec import WeightSpec
from shared_kernels.dlpack import ITEM_BYTES
from torch_impl.integrations.transformers.float_load import FloatLoad
from torch_impl.integrations.transformers.placement import DeviceMap, check_device_map, hooks_lifted
from torch_impl.integrations.transformers.stored_load import StoredLoad
from torch_impl.layers import Linear


class Quantizer(HfQuantizer):
    """The float linears stay until transformers is done with the model, but their weights take no memory."""

    _load: Any = None  # a FloatLoad or a StoredLoad, while `from_pretrained` runs

    def validate_environment(self, *args: Any, device_map: DeviceMap = None, **kwargs: Any) -> None:
        """Called before the model is built, and again once a map like "auto" has been worked out."""
        check_device_map(device_map)
        if isinstance(self._load, StoredLoad):
            self._load.place(device_map)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = [Path(file) for file in kwargs.get("checkpoint_files") or ()]
        if self.pre_quantized:
            self._load = StoredLoad(model, files)
            self._load.place(kwargs.get("device_map"))
        else:
            self._load = FloatLoad(model, files, self.quantization_config)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._load is not None and param_name in self._load.configs

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """Device maps are worked out from this, and GPU memory is reserved by it."""
        if param_name.endswith("bias") or not self.param_needs_quantization(model, param_name):
            return param.element_size()
        return _bytes_per_element(param, self._load.configs[param_name])

    def get_quantize_ops(self) -> FloatLoad:
        return self._load

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> nn.Module:
        load, self._load = self._load, None
        if getattr(model, "_tp_size", None) or getattr(model.config, "distributed_config", None):
            raise ValueError("transformers cannot shard qlayers' layers; use ql's tensor-parallel layers")
        with hooks_lifted(model):
            load.finish(model)
        for module in model.modules():  # By this mark, models would take a path that avoids `weight`.
            getattr(getattr(module, "config", None), "__dict__", {}).pop("_is_quantized", None)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _bytes_per_element(weight: Tensor, config: QuantConfig) -> float:
    (n, k), dtype = weight.shape[-2:], Linear._framework.dtype(weight)
    specs = WeightSpec(Linear._framework, config, n, k, dtype).state_specs(dtype)
    return sum(prod(shape) * ITEM_BYTES[stored] for shape, stored in specs.values()) / (n * k)
