"""`quantize --calibrate`: runs the model, and gives its calibrated layers under the names in its files."""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

from qlayers import QuantConfig
from qlayers._calibration.text import SELF, read_text
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._checkpoints.formats.native import Layer
from qlayers._checkpoints.save.model import Rows, band_of, split_experts
from qlayers._checkpoints.walk import walk
from qlayers._framework.protocol import Module
from qlayers._layers.foreign import float_matrix, is_float_linear
from qlayers._layers.moe.layer import MoEMixin
from qlayers._models.experts import holds_fused_experts
from qlayers._models.quantize import exactly
from qlayers.cli import options
from qlayers.cli.models import ModelRuntime


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("calibration", "It runs the model, which takes a framework.")
    help = f"a text file, or {SELF} for text that the model writes; default: round to nearest"
    group.add_argument("--calibrate", metavar="TEXT_FILE", help=help)
    help = "the most to calibrate on; default: 12288, and more for wide models"
    group.add_argument("--calibration-tokens", type=options.positive, metavar="N", help=help)
    group.add_argument("--device", metavar="D", help="cpu, gpu or gpu:N; default: a GPU if there is one")


def calibrated_layers(
    folder: Path, tensors: Tensors, configs: dict[str, QuantConfig], arguments: Namespace
) -> dict[str, Layer]:
    """Of those in `configs`. The rest are named in a warning."""
    if arguments.calibrate is None:
        if arguments.calibration_tokens or arguments.device:
            raise ValueError("--calibration-tokens and --device need --calibrate")
        return {}
    text = None if arguments.calibrate == SELF else read_text(arguments.calibrate)
    if arguments.dry_run:
        return {}
    runtime = ModelRuntime(arguments.device)
    model = runtime.load(folder)
    batches = runtime.batches(model, folder, text, arguments.calibration_tokens)
    matching = _Matching(runtime, model, tensors, configs)
    runtime.ql.quantize_model(model, None, overrides=dict(matching.overrides()), calibration=batches)
    layers = {
        path: _narrowed(layer, tensors.entries[f"{path}.weight"].dtype) for path, layer in matching.layers()
    }
    if others := ", ".join(path for path in configs if path not in layers):
        message = f"the model has no layer with these weights, which are rounded to nearest: {others}"
        warnings.warn(message, stacklevel=1)
    return layers


class _Matching:
    """Pairs a model's layers with the tensors in its files."""

    def __init__(
        self, runtime: ModelRuntime, model: Module, tensors: Tensors, configs: dict[str, QuantConfig]
    ) -> None:
        self._runtime, self._model, self._tensors, self._configs = runtime, model, tensors, configs
        self._models = runtime.ql.Linear._models
        self._names = self._models.file_names(model)

    def overrides(self) -> Iterator[tuple[str, QuantConfig]]:
        """What makes `quantize_model` choose as the command did."""
        for place, module in walk(self._models, self._model):
            if holds_fused_experts(self._models, module):
                matrices = (self._stored(f"{place.path}.0.{name}") for name in ("down_proj", "w2"))
                if path := next(filter(None, matrices), None):
                    yield exactly(place.path), self._configs[path]
            elif is_float_linear(self._models, module) and (parts := self._parts(place.path)):
                # A library may reorder a weight's rows as it loads, and keep the name.
                own = self._runtime.weight_array(float_matrix(self._models, module))
                if all(
                    np.array_equal(own[rows], self._tensors.read(f"{path}.weight").astype(own.dtype))
                    for path, rows in parts.items()
                ):
                    yield exactly(place.path), self._configs[next(iter(parts))]

    def layers(self) -> Iterator[tuple[str, Layer]]:
        """Once the model is quantized."""
        for place, module in walk(self._models, self._model):
            if isinstance(module, MoEMixin):
                names = self._names and self._names.expert_names(place.path)
                found = list(split_experts(place.path, module, names))
            elif isinstance(module, self._runtime.ql.Linear):
                state = {name: self._runtime.array(t) for name, t in module._weight.state_dict().items()}
                spec, parts = module._weight._spec, self._parts(place.path)
                found = [(path, spec, band_of(spec, state, rows)) for path, rows in parts.items()]
            else:
                continue
            for own_path, spec, arrays in found:
                arrays.pop("bias", None)
                if (path := self._stored(own_path)) and spec.config and arrays:
                    yield path, Layer(spec.config, len(arrays["weight"]), spec.k, arrays)

    def _parts(self, path: str) -> dict[str, Rows]:
        """A linear's rows by their paths in the files, where it may be several. They need one config."""
        joined = self._names and self._names.joined.get(path)
        for way in joined.ways(path) if joined else [{path: slice(None)}]:
            parts = {stored: rows for part, rows in way.items() if (stored := self._stored(part))}
            if len(parts) == len(way) and len({self._configs[part] for part in parts}) == 1:
                return parts
        return {}

    def _stored(self, path: str) -> str | None:
        """A layer's path in the files, which may be those of the model without its head."""
        name = f"{path}.weight"
        names = [name, self._names.published(name) if self._names else name]
        names += [name.removeprefix(f"{self._model.base_model_prefix}.") for name in names]
        paths = (name.removesuffix(".weight") for name in names)
        return next((path for path in paths if path in self._configs), None)


def _narrowed(layer: Layer, dtype: str) -> Layer:
    """Integer schemes' scales have the dtype that the weight was stored in, not the one that it ran in."""
    if layer.config._scheme.is_affine:
        scales = np.maximum(layer.state["weight_scale"], float(ml_dtypes.finfo(dtype).smallest_subnormal))
        layer.state["weight_scale"] = scales.astype(dtype)
    return layer
