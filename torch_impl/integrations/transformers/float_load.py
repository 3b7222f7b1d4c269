"""Quantizes a float checkpoint's weights one at a time, as transformers reads them."""

import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps

from qlayers._checkpoints.folder import read_config
from qlayers._config import QuantConfig, get_config
from qlayers._model import count_users, plan, quantize_model, replace_linears
from qlayers._weight import QuantizedWeight, quantize
from torch_impl.integrations.transformers.placement import stand_in
from torch_impl.layers import Linear


class FloatLoad(ConversionOps):
    def __init__(self, model: Any, files: list[Path], request: Any) -> None:
        if not hasattr(request, "config"):
            raise ValueError("this quantization_config describes a saved checkpoint; make a QLayersConfig")
        if files and read_config(files[0].parent).get("quantization_config"):
            raise ValueError(f"{files[0].parent} is already quantized; read it with ql.load_checkpoint")
        skips = [(pattern, None) for pattern in request.skip]
        heads = [(_exactly(path), None) for path in _heads(model)]
        rules = [*skips, *request.overrides, *heads]
        self._work = plan(Linear._models, model, Counter(), get_config(request.config), rules)
        self._method = request.method
        self._shapes = {name: tensor.shape for name, tensor in model.named_parameters()}
        self._weights: dict[str, QuantizedWeight] = {}
        self._error: Exception | None = None

        # Only the files can show whether a tie holds, so these wait in float for the end.
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self.configs: dict[str, QuantConfig] = {
            name: config
            for (first, *others), config in self._work
            if not others and (name := f"{first.path}.weight") not in tied
        }
        if experts := [name for name, shape in self._shapes.items() if len(shape) == 3 and "experts" in name]:
            warnings.warn(f"fused experts stay float, such as {experts[0]}", stacklevel=2)

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """There are several tensors where the files fuse what the model keeps apart."""
        tensors = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        return {name: self._take(name, t) if name in self.configs else t for name, t in tensors.items()}

    def finish(self, model: nn.Module) -> None:
        if self._error:
            raise self._error
        # Some versions of transformers check no shapes once there is a quantizer.
        for name, tensor in model.named_parameters():
            if tensor.shape != (shape := self._shapes.get(name, tensor.shape)):
                raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")

        users, waiting = count_users(Linear._models, model), {}
        for places, config in self._work:
            linear = places[0].module(Linear._models)
            if weight := self._weights.pop(f"{places[0].path}.weight", None):
                replace_linears(Linear, [(places[0], linear)], weight, users)
            elif getattr(linear.weight, "_is_hf_initialized", False):  # or else it is new, and to be trained
                waiting |= {_exactly(place.path): config for place in places}
        quantize_model(Linear, model, None, (), waiting, False, self._method)

    def _take(self, name: str, tensor: Tensor) -> Tensor:
        if hasattr(tensor, "device_mesh"):
            return tensor  # a shard, which is refused at the end
        if not self._error:
            try:
                self._weights[name] = quantize(
                    Linear._framework, tensor, self.configs[name], name, self._method
                )
            except Exception as error:
                self._error = error  # transformers would log it, and raise one that names no cause
        return stand_in(tensor, tensor.device)


def _heads(model: Any) -> list[str]:
    """The output embedding, and linears right under the model, as a classifier's."""
    heads = [model.get_output_embeddings(), *model.children()]
    return [
        path for path, module in model.named_modules() if isinstance(module, nn.Linear) and module in heads
    ]


def _exactly(path: str) -> str:
    return f"re:{re.escape(path)}"
