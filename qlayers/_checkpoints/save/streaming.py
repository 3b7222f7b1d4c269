"""Quantizes a float checkpoint into another, holding one linear weight at a time."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from qlayers._checkpoints.files.tensors import _DTYPES, Entry, Tensors
from qlayers._checkpoints.formats.native import Layer
from qlayers._checkpoints.save.saving import choose_format
from qlayers._config.config import QuantConfig, weight_format
from qlayers._framework.protocol import Framework
from qlayers._packing.quantize import quantize_array
from qlayers._weight.spec import WeightSpec
from shared_kernels.formats import QuantTensors, TensorSpec

_CHUNK_BYTES = 2 << 20
_DTYPE_CODES = {name: code for code, name in _DTYPES.items()}


class Conversion:
    """A file's header comes first, so making one works out every tensor's shape, and reads none."""

    def __init__(self, source: Tensors, config: QuantConfig, paths: list[str], floats: list[str]) -> None:
        """`paths` are the linear layers to quantize, and `floats` those to leave."""
        self._source, self._config = source, config
        self._weights = {f"{path}.weight": path for path in paths}
        kinds = {path: _spec(source.entries[name]) for name, path in self._weights.items()}
        blank = cache(self._blank_layer)
        self.options, self._tensors_of = choose_format({p: blank(kinds[p]) for p in paths}, floats)
        stored = {
            kind: {name: _spec(array) for name, array in self._tensors_of(blank(kind)).items()}
            for kind in set(kinds.values())
        }
        specs = {name: _spec(entry) for name, entry in source.entries.items() if name not in self._weights}
        for name, spec in specs.items():
            if spec.dtype not in _DTYPE_CODES:
                raise source.error(name, f"has dtype {spec.dtype}, which cannot be copied")
        for path, kind in kinds.items():
            for part, spec in stored[kind].items():
                if specs.setdefault(f"{path}.{part}", spec) is not spec:
                    raise source.error(f"{path}.{part}", "has a name that the quantized layer needs")
        # Wider types first keeps every tensor aligned, though the format allows no gaps.
        self._specs = dict(
            sorted(specs.items(), key=lambda pair: (-np.dtype(pair[1].dtype).itemsize, pair[0]))
        )
        self.nbytes = sum(map(_nbytes, specs.values()))

    def write(self, file: Path, metadata: dict[str, str], advance: Callable[[int], Any]) -> None:
        """`advance` hears how many bytes of the source have been dealt with since its last call."""
        if (free := shutil.disk_usage(file.parent).free) < self.nbytes:
            raise OSError(f"the checkpoint needs {self.nbytes} bytes, and its disk has {free} free")
        with file.open("wb") as stream:
            starts = _write_header(stream, self._specs, metadata)
            for name, entry in sorted(
                self._source.entries.items(), key=lambda pair: (pair[1].file, pair[1].start)
            ):
                if name in self._weights:
                    self._write_layer(stream, starts, name)
                    advance(entry.end - entry.start)
                    continue
                stream.seek(starts[name])
                for chunk in self._chunks(name):
                    advance(stream.write(chunk))

    def _write_layer(self, stream: BinaryIO, starts: dict[str, int], name: str) -> None:
        weight = self._source.read(name)
        if not np.isfinite(weight).all():
            raise self._source.error(name, "holds NaN or inf, so it cannot be quantized")
        kind = _spec(weight)
        layer = self._layer(kind, quantize_array(weight_format(self._config, kind.dtype), weight))
        del weight  # Packing the codes needs room too.
        for part, array in self._tensors_of(layer).items():
            key = f"{self._weights[name]}.{part}"
            assert _spec(array) == self._specs[key]
            stream.seek(starts[key])
            stream.write(np.ascontiguousarray(array).view(np.uint8).data)

    def _chunks(self, name: str) -> Iterator[bytes]:
        file, _, _, start, end = self._source.entries[name]
        with file.open("rb") as stream:
            stream.seek(start)
            while (left := end - stream.tell()) > 0:
                if not (chunk := stream.read(min(left, _CHUNK_BYTES))):
                    raise self._source.error(name, "was cut short while it was read")
                yield chunk

    def _blank_layer(self, kind: TensorSpec) -> Layer:
        specs = weight_format(self._config, kind.dtype).tensor_specs(*kind.shape)
        return self._layer(kind, specs.map(lambda spec: np.zeros(*spec)))

    def _layer(self, kind: TensorSpec, tensors: QuantTensors[np.ndarray]) -> Layer:
        config, (n, k) = self._config, kind.shape
        state = WeightSpec(cast(Framework, None), config, n, k, kind.dtype).by_name(tensors)
        if config.input_scale is not None:
            state["input_scale"] = np.array([config.input_scale], np.float32)
        return Layer(config, n, k, state)


def _write_header(
    stream: BinaryIO, specs: Mapping[str, TensorSpec], metadata: dict[str, str]
) -> dict[str, int]:
    """Returns where in the file each tensor starts. The safetensors library can only write all at once."""
    entries: dict[str, Any] = {}
    end = 0
    for name, spec in specs.items():
        start, end = end, end + _nbytes(spec)
        entries[name] = {"dtype": _DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    base = stream.write(len(header).to_bytes(8, "little") + header)
    return {name: base + entry["data_offsets"][0] for name, entry in entries.items()}


def _spec(tensor: Entry | np.ndarray) -> TensorSpec:
    return TensorSpec(tensor.shape, str(tensor.dtype))


def _nbytes(spec: TensorSpec) -> int:
    return prod(spec.shape) * np.dtype(spec.dtype).itemsize
