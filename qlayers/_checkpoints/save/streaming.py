"""Quantizes a float checkpoint into another, holding one linear weight at a time."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from qlayers._checkpoints.files.tensors import Tensors, spec_of
from qlayers._checkpoints.formats.native import Layer
from qlayers._checkpoints.save.model import choose_format
from qlayers._checkpoints.stored import PlainWeight
from qlayers._config.config import QuantConfig, weight_format
from qlayers._packing.quantize import quantize_array
from shared_kernels.formats import QuantTensors, TensorSpec


class Conversion:
    """A file's header comes first, so making one works out every tensor's shape, and reads none."""

    def __init__(self, source: Tensors, config: QuantConfig, paths: list[str], floats: list[str]) -> None:
        """`paths` are the linear layers to quantize, and `floats` those to leave."""
        self._source, self._config = source, config
        self._weights = {f"{path}.weight": path for path in paths}
        self.specs = {name: spec_of(name, entry) for name, entry in source.entries.items()}
        kinds = {path: self.specs.pop(name) for name, path in self._weights.items()}
        blank = cache(self._blank_layer)
        self.options, self._tensors_of = choose_format({p: blank(kinds[p]) for p in paths}, floats)
        stored = {
            kind: {name: spec_of(name, array) for name, array in self._tensors_of(blank(kind)).items()}
            for kind in set(kinds.values())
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
        weight = self._source.read(name)
        if not np.isfinite(weight).all():
            raise self._source.error(name, "holds NaN or inf, so it cannot be quantized")
        layer = self._layer(
            weight.shape, quantize_array(weight_format(self._config, weight.dtype.name), weight)
        )
        del weight  # Packing the codes needs room too.
        yield from (
            (f"{self._weights[name]}.{part}", array) for part, array in self._tensors_of(layer).items()
        )

    def _blank_layer(self, kind: TensorSpec) -> Layer:
        specs = weight_format(self._config, kind.dtype).tensor_specs(*kind.shape)
        return self._layer(kind.shape, specs.map(lambda spec: np.zeros(*spec)))

    def _layer(self, shape: tuple[int, ...], tensors: QuantTensors[np.ndarray]) -> Layer:
        config, (n, k) = self._config, shape
        scale = None if config.input_scale is None else np.array([config.input_scale], np.float32)
        return Layer(config, n, k, PlainWeight(config, tensors, scale).by_name())
