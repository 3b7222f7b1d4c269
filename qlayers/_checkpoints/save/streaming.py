"""Quantizes a float checkpoint into another, holding one linear weight at a time."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from qlayers._checkpoints.files.folder import model_types
from qlayers._checkpoints.files.tensors import Tensors, spec_of
from qlayers._checkpoints.formats.compressed_tensors import (
    expresses,
    loses_stacked_experts,
    misleads_transformers,
    under_any_wrapper,
)
from qlayers._checkpoints.formats.native import Layer, by_scheme
from qlayers._checkpoints.save.model import choose_format
from qlayers._checkpoints.stored import PlainWeight
from qlayers._config.config import QuantConfig, weight_format
from qlayers._packing.quantize import quantize_array
from shared_kernels.formats import QuantTensors, TensorSpec

# Models whose experts transformers also takes one by one, as `gate_proj`, `up_proj` and `down_proj`.
TAKES_ONE_BY_ONE = (
    *(f"{family}_moe" for family in ("qwen2", "qwen3", "qwen3_5", "glm4")),
    *("qwen3_5_moe_text", "qwen3_next", "deepseek_v2", "deepseek_v3", "olmoe"),
)
_EXPERT = re.compile(r"(.*\.experts\.\d+\.\w+)\.weight")


class Conversion:
    """A file's header comes first, so making one works out every tensor's shape, and reads none."""

    def __init__(
        self,
        source: Tensors,
        configs: dict[str, QuantConfig],
        ignored: list[str],
        format: str | None,
        made: dict[str, Layer],
    ) -> None:
        """`configs` has the linears to quantize, `made` those done already, and `ignored` those to leave."""
        configs = configs | {path: layer.config for path, layer in made.items()}  # with their static scales
        self._source, self._configs, self._made = source, configs, made
        self._weights = {f"{path}.weight": path for path in configs}
        self.specs = {name: spec_of(name, entry) for name, entry in source.entries.items()}
        kinds = {path: (configs[path], self.specs.pop(name)) for name, path in self._weights.items()}
        blanks = {kind: _blank_layer(*kind) for kind in set(kinds.values())}
        # transformers reads all experts by the first group of the config, so theirs must come first.
        ordered = sorted(configs, key=lambda path: not _EXPERT.fullmatch(f"{path}.weight"))
        layers = {path: blanks[kinds[path]] for path in ordered}
        own = format == "qlayers" if format else _transformers_misreads(source, layers)
        self.options, self._tensors_of = choose_format(layers, ignored, own)
        if format not in (None, self.options["quant_method"]):
            path = next(path for path, layer in layers.items() if not expresses(layer))
            raise ValueError(f"{format} cannot hold {path} as {configs[path]}; the manual says what it lacks")
        is_nested = "vision_config" in source.config or any(path.startswith("backbone.") for path in configs)
        if "ignore" in self.options and is_nested:
            under_any_wrapper(self.options)
        stored = {
            kind: {name: spec_of(name, array) for name, array in self._tensors_of(blanks[kind]).items()}
            for kind in blanks
        }
        for path, kind in kinds.items():
            for part, spec in stored[kind].items():
                if self.specs.setdefault(f"{path}.{part}", spec) is not spec:
                    raise source.error(f"{path}.{part}", "has a name that the quantized layer needs")

    def chunks(self, advance: Callable[[int], Any]) -> Iterator[tuple[str, np.ndarray]]:
        """`advance` hears how many bytes of the source have been dealt with since its last call."""
        for name, entry in sorted(
            self._source.entries.items(), key=lambda pair: (pair[1].file, pair[1].start)
        ):
            if name in self._weights:
                yield from self._quantized(name)
            else:
                yield from ((name, band) for _, band in self._source.whole(name).bands())
            advance(entry.nbytes)

    def _quantized(self, name: str) -> Iterator[tuple[str, np.ndarray]]:
        path = self._weights[name]
        layer = self._made.get(path) or self._rounded(name, self._configs[path])
        yield from ((f"{path}.{part}", array) for part, array in self._tensors_of(layer).items())

    def _rounded(self, name: str, config: QuantConfig) -> Layer:
        weight = np.ascontiguousarray(self._source.read(name))
        if not np.isfinite(weight).all():
            raise self._source.error(name, "holds NaN or inf, so it cannot be quantized")
        return _layer(config, weight.shape, quantize_array(weight_format(config, weight.dtype.name), weight))


def _transformers_misreads(source: Tensors, layers: dict[str, Layer]) -> bool:
    """In compressed-tensors' format. It initializes at random whatever it does not find."""
    entries = [source.entries[f"{path}.weight"] for path in layers]
    experts = {match[1] for match in map(_EXPERT.fullmatch, source.entries) if match}
    quantized = {path: layers[path] for path in experts & layers.keys()}
    kind = source.config.get("model_type")
    if len(by_scheme(quantized)) > 1 or loses_stacked_experts(source.config):
        return True
    is_nemotron = "nemotron_h" in model_types(source.config)
    if is_nemotron and any(p not in layers or layers[p].config.name == "w8a8" for p in experts):
        return True  # For other models it raises.
    fits = kind in TAKES_ONE_BY_ONE and not misleads_transformers(layer.config for layer in layers.values())
    return any(entry.transposed or (entry.stacked and not fits) for entry in entries)


def _blank_layer(config: QuantConfig, weight: TensorSpec) -> Layer:
    specs = weight_format(config, weight.dtype).tensor_specs(*weight.shape)
    return _layer(config, weight.shape, specs.map(lambda spec: np.zeros(*spec)))


def _layer(config: QuantConfig, shape: tuple[int, ...], tensors: QuantTensors[np.ndarray]) -> Layer:
    scale = None if config.input_scale is None else np.array([config.input_scale], np.float32)
    return Layer(config, shape[0], shape[1], PlainWeight(config, tensors, scale).by_name())
