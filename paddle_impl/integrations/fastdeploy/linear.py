"""The method for FastDeploy's linear layers."""

from contextlib import nullcontext
from functools import partial
from math import nan
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_impl.graphs.ops import token_op
from paddle_impl.integrations.fastdeploy.method import (
    FRAMEWORK,
    LAZY,
    QuantMethod,
    SharesMemory,
    as_tensor,
    look_up,
)
from paddle_impl.parallel import _Parallel
from qlayers._fastdeploy import layers
from qlayers._sharding.shard import Shard, ShardId


class QuantizedShard(SharesMemory, _Parallel):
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
        super().create_weights(layer, **attrs)
        self._op = token_op(partial(self._product, layer), lambda x: [(layer.weight_shape[1], x.dtype)])

    def prepare(self, layer: Any) -> None:
        if self.takes_codes and self._shard(layer) != layer.quantized._shard:
            self._build(layer)
        super().prepare(layer)

    def finish_if_whole(self, layer: Any) -> None:
        if not self._has_floats(layer):
            super().finish_if_whole(layer)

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
        if self._has_floats(layer):
            if not FRAMEWORK.all_finite(layer.weight):
                name = layer.quantized.prefix or type(layer).__name__
                raise ValueError(f"{name}.weight was not loaded in full, or holds NaN or inf")
            self._quantize(layer, layer.weight, self.model_format)
        else:
            self._finish(layer)

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        return self._op(x)

    def _product(self, layer: Any, x: Tensor) -> Tensor:
        self._check_usable(layer)
        if self._inlets or layer.quantized._pending:
            self.process_weights_after_loading(layer)
        adds_bias = layer.add_bias if "add_bias" in vars(layer) else layer.with_bias
        return layer.quantized._product(x, layer.bias if adds_bias else None, None)

    def _shard(self, layer: Any) -> Shard:
        if self.takes_codes:
            return layers.checkpoint_shard(layer, self._attrs.get("output_dim"))
        return layers.local_shard(layer)

    def _build(self, layer: Any) -> None:
        shard = self._shard(layer)
        options = {"params_dtype": layer.weight_dtype, "prefix": getattr(layer, "prefix", "")}
        options |= {"disable_tp": True, "device": self._device}
        self._adopt(layer, QuantizedShard(lambda *_: shard, False, self.scheme, **options))

    def _add_inlets(self, layer: Any) -> None:
        if not self.takes_codes:
            self._stage_floats(layer, dict(self._attrs))
            return
        for key, name in self._stored().names.items():
            self._add_inlet(layer, key, partial(self._load_plane, layer, name))

    def _load_zeros(self, layer: Any) -> None:
        shard = layer.quantized._shard
        layer.quantized._load("weight", paddle.zeros([shard.k, shard.locate(None)[0]], layer.weight_dtype))

    def _has_floats(self, layer: Any) -> bool:
        return self._stages_floats and layer.weight._is_initialized()

    def _stage_floats(self, layer: Any, attrs: dict[str, Any]) -> None:
        """FastDeploy's own loaders fill this parameter, and MLA models read it before it is quantized."""
        flipped = self.model_format == "torch"
        with nullcontext() if LAZY.holds_back() else paddle.LazyGuard():  # which cannot be nested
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
        self.prepare(layer)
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
        self, layer: Any, name: str, param: Tensor, value: Any, loaded_shard_id: ShardId = None
    ) -> None:
        self.prepare(layer)
        quantized = layer.quantized
        tensor = self._stored(self.model_format).tensor(name, as_tensor(value), f"{quantized.prefix}.{name}")
        quantized._load(name, tensor, layers.LINEAR_PARTS.get(str(loaded_shard_id), loaded_shard_id))


def _refuse_reload(*arguments: Any, **options: Any) -> None:
    raise RuntimeError("this weight is already quantized; reload it with the model's load_weights")
