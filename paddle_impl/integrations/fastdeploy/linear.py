"""The method for FastDeploy's linear layers."""

from functools import partial
from math import nan
from typing import Any

from paddle import Tensor, nn

from paddle_impl.integrations.fastdeploy.method import FRAMEWORK, QuantMethod, as_tensor, look_up
from paddle_impl.parallel import _Parallel
from qlayers._fastdeploy import layers
from qlayers._sharding.shard import ShardId


class QuantizedShard(_Parallel):
    """A rank's matrix. FastDeploy's layer keeps the bias, and does the collectives."""


class Tracker:
    """A `tensor_track`: FastDeploy's fused layers mark on it which outputs they have loaded."""

    def __init__(self, outputs: int) -> None:
        self._outputs, self._absent = outputs, set(range(outputs))

    def mark(self, start: int = 0, end: int | None = None, batch_id: int | None = None) -> None:
        self._absent.difference_update(range(start, self._outputs if end is None else end))

    def is_fully_copied(self) -> bool:
        return not self._absent


class LinearMethod(QuantMethod):
    _kind = "linear"
    _stages_floats = False

    def create_weights(self, layer: Any, **attrs: Any) -> None:
        layers.check_loading(layer)
        self.model_format = attrs.get("model_format")
        takes_codes = layers.uses_loaders(layer) and not self.quant_config.is_checkpoint_bf16
        output_dim = attrs.get("output_dim")
        shard = layers.checkpoint_shard(layer, output_dim) if takes_codes else layers.local_shard(layer)
        options = {"params_dtype": layer.weight_dtype, "prefix": getattr(layer, "prefix", "")}
        options |= {"disable_tp": True, "device": self._device}
        self._adopt(layer, QuantizedShard(lambda *_: shard, False, self.scheme, **options))
        if takes_codes:
            for key, name in self._stored().names.items():
                self._add_inlet(layer, key, partial(self._load_plane, layer.quantized, name))
        elif layers.uses_loaders(layer):
            self._stage_floats(layer, attrs)

    def process_loaded_weights(self, layer: Any, weight: Any) -> None:
        """Quantizes the rank's float `[K, N]`."""
        self._quantize(layer, as_tensor(weight), None)

    def process_prequanted_weights(
        self, layer: Any, state_dict: dict[str, Any], is_rearrange: bool = False
    ) -> None:
        """Takes the rank's codes and scales out of `state_dict`, once they have been accepted."""
        scheme = self.quant_config._scheme(layer, prequantized=True)
        stored, keys = self._stored()._replace(config=scheme), (layer.weight_key, layer.weight_scale_key)
        names = "weight", stored.scale_name
        tensors = [
            stored.tensor(name, look_up(state_dict, k), k) for name, k in zip(names, keys, strict=True)
        ]
        layer.quantized._adopt(scheme)
        self.scheme = scheme
        for name, tensor in zip(names, tensors, strict=True):
            layer.quantized._load(name, tensor)
        self._finish(layer)
        for key in keys:
            del state_dict[key]

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._stages_floats and layer.weight._is_initialized():
            if not FRAMEWORK.all_finite(layer.weight):
                name = layer.quantized.prefix or type(layer).__name__
                raise ValueError(f"{name}.weight was not loaded in full, or holds NaN or inf")
            self._quantize(layer, layer.weight, self.model_format)
        else:
            self._finish(layer)

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        quantized = layer.quantized
        if quantized._pending:
            self.process_weights_after_loading(layer)
        adds_bias = layer.add_bias if "add_bias" in vars(layer) else layer.with_bias
        return quantized._product(x, layer.bias if adds_bias else None, None)

    def _stage_floats(self, layer: Any, attrs: dict[str, Any]) -> None:
        """FastDeploy's own loaders fill this parameter, and MLA models read it before it is quantized."""
        flipped = self.model_format == "torch"
        layer.weight = layer.create_parameter(
            layer.weight_shape[::-1] if flipped else list(layer.weight_shape),
            dtype=layer.weight_dtype,
            default_initializer=nn.initializer.Constant(nan),  # so that a part which never comes shows
        )
        if flipped and attrs.get("output_dim") is not None:
            attrs["output_dim"] = not attrs["output_dim"]
        if hasattr(layer, "weight_loader"):  # only the fused layers have one, and only they mark
            attrs["tensor_track"] = Tracker(layer.weight_shape[1])
        for name, value in attrs.items():
            setattr(layer.weight, name, value)
        self._inlets.append("weight")
        self._stages_floats = True

    def _quantize(self, layer: Any, floats: Tensor, model_format: str | None) -> None:
        label = f"{layer.quantized.prefix or type(layer).__name__}.weight"
        layer.quantized._load("weight", self._stored(model_format).floats(floats, label))
        self._finish(layer)

    def _finish(self, layer: Any) -> None:
        staged = layer.weight if self._stages_floats else None
        super()._finish(layer)
        if staged is not None:
            # FastDeploy holds on to the parameter until the whole model is loaded.
            staged._clear_data()
            staged.weight_loader, staged.tensor_track, self._stages_floats = _refuse_reload, None, False

    def _load_plane(
        self, quantized: QuantizedShard, name: str, param: Tensor, value: Any, loaded_shard_id: ShardId = None
    ) -> None:
        tensor = self._stored(self.model_format).tensor(name, as_tensor(value), f"{quantized.prefix}.{name}")
        quantized._load(name, tensor, layers.LINEAR_PARTS.get(str(loaded_shard_id), loaded_shard_id))


def _refuse_reload(*arguments: Any, **options: Any) -> None:
    raise RuntimeError("this weight is already quantized; reload it with process_loaded_weights")
