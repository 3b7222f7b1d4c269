"""An open checkpoint: its tensors, and the reader for its format."""

import os
from collections.abc import Callable, Iterator
from copy import copy
from typing import NamedTuple

import numpy as np

from qlayers._checkpoints.files.folder import brief_errors, find_folder
from qlayers._checkpoints.files.settings import read_settings
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._checkpoints.formats import READERS, Reader
from qlayers._checkpoints.formats.gpt_oss import GptOssReader
from qlayers._checkpoints.formats.paddle_weight_only import PaddleReader, describes_paddle
from qlayers._checkpoints.stored import CODES, PlainWeight, StoredLinear, dequantize


class Checkpoint:
    def __init__(
        self, source: str | os.PathLike[str], paddle_arch: int | None = None, revision: str | None = None
    ) -> None:
        self.renamed = False  # whether its tensors have been given a model's names
        self.decoded: list[str] = []  # quantized layers that the model can hold only as floats
        self.views: dict[str, Callable[[], PlainWeight]] = {}  # by path, layers that are made from others
        self.parts: set[str] = set()  # the paths of those others
        with brief_errors():
            self.tensors = Tensors(find_folder(source, revision=revision))
            self._reader: Reader | None = None
            self.transposed = False  # whether float linears are stored [K, N]
            if found := read_settings(self.tensors):
                settings, implied = found
                if describes_paddle(settings):
                    self._reader, self.transposed = PaddleReader(settings, paddle_arch), True
                else:
                    key = (
                        "method"
                        if settings.has("method") and not settings.has("quant_method")
                        else "quant_method"
                    )
                    method = settings.choice(key, among=READERS, default=implied)
                    self._reader = READERS[method](settings)

    def read(self, layer: StoredLinear) -> PlainWeight:
        return self.views[layer.path]() if layer.path in self.views else self.read_stored(layer)

    def read_stored(self, layer: StoredLinear) -> PlainWeight:
        if "weight_blocks" in layer:  # These tensors explain themselves.
            return GptOssReader().read(layer)
        if self._reader is None:
            raise layer.refusal("is quantized, but no quantization_config says how")
        return self._reader.read(layer)


class Decoded(NamedTuple):
    """The values of a quantized matrix, for a module that is no linear layer, such as an embedding."""

    checkpoint: Checkpoint
    whole: StoredLinear

    def bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        for place, rows in self.whole.rows.bands(self.whole.k):
            layer = copy(self.whole)
            layer.rows = rows
            values = dequantize(layer, self.checkpoint.read(layer))  # The reader may widen the window.
            yield place, values[rows.start - layer.rows.start :][: rows.length]


def quantized_paths(tensors: Tensors) -> list[str]:
    owners = dict.fromkeys(name.rpartition(".")[0] for name in tensors.entries)
    return [path for path in owners if StoredLinear(tensors, path).marker()]


def read_layer(checkpoint: Checkpoint, path: str) -> tuple[StoredLinear, PlainWeight]:
    """Reads a layer with no model to give its shape. Its tensors are then the only `used` ones.

    Most formats do not store N and K. Readers check every shape, so they accept only the right ones.
    """
    failures = []
    for n, k in dict.fromkeys(_possible_sides(checkpoint.tensors, path)):
        layer = StoredLinear(checkpoint.tensors, path, n, k)
        checkpoint.tensors.used.clear()
        try:
            return layer, checkpoint.read(layer)
        except ValueError as error:
            failures.append((len(checkpoint.tensors.used), error))
    # The attempt that got furthest met the real fault.
    raise max(failures, key=lambda failure: failure[0])[1]


def _possible_sides(tensors: Tensors, path: str) -> Iterator[tuple[int, int]]:
    layer = StoredLinear(tensors, path)
    if "weight_shape" in layer:
        n, k = layer.stated_shape()
        if min(n, k) < 1:
            raise layer.error("weight_shape", f"must hold two positive sizes, got {[n, k]}")
        yield n, k
        return
    if (name := next((name for name in (*CODES, "weight") if name in layer), None)) is None:
        raise layer.refusal("has no codes beside it")
    if name == "weight_blocks":  # K is padded, but it is the N of the expert's other matrix.
        other = path.rpartition(".")[0] + (".up_proj" if path.endswith("down_proj") else ".down_proj")
        yield tensors.entries[f"{path}.{name}"].shape[0], (StoredLinear(tensors, other).shape(name) or [1])[0]
        return
    if len(shape := tensors.entries[f"{path}.{name}"].shape) != 2 or 0 in shape:
        raise layer.error(name, f"must be a matrix, got shape {list(shape)}")
    rows, columns = shape
    if name == "qweight":  # [K, N], packed along either side
        yield from ((columns, rows * 8), (columns, rows * 4), (columns * 8, rows))
        if (order := tensors.entries.get(f"{path}.g_idx")) and len(order.shape) == 1:
            yield columns, order.shape[0]  # The last word is not full.
    else:  # [N, K] in bytes or words, with fields of 8, 4 or 6 bits
        yield from ((rows, k) for k in (columns, columns * 2, columns * 4 // 3, columns * 4, columns * 8))
        yield rows * 2, columns
