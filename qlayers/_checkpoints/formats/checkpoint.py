"""A checkpoint: its tensors, and the reader for its format."""

import os
from collections.abc import Callable
from typing import Protocol

from qlayers._checkpoints.files.folder import find_folder
from qlayers._checkpoints.files.record import settings_for
from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.files.tensors import Tensors
from qlayers._checkpoints.formats.ascend import AscendReader
from qlayers._checkpoints.formats.awq import AwqReader
from qlayers._checkpoints.formats.compressed_tensors import CompressedTensorsReader
from qlayers._checkpoints.formats.fp8 import Fp8Reader
from qlayers._checkpoints.formats.gptq import GptqReader
from qlayers._checkpoints.formats.modelopt import ModelOptReader
from qlayers._checkpoints.formats.native import NativeReader
from qlayers._checkpoints.formats.paddle_weight_only import PaddleReader, describes_paddle
from qlayers._checkpoints.formats.plain import Plain
from qlayers._checkpoints.formats.stored import StoredLinear


class Reader(Protocol):
    """Making one refuses the options that it cannot honour."""

    def read(self, layer: StoredLinear) -> Plain: ...


class GptOssReader:
    """Only experts are quantized, and `expert_origins` reads those."""

    def __init__(self, settings: Settings) -> None:
        pass

    def read(self, layer: StoredLinear) -> Plain:
        raise layer.error(str(layer.mark()), 'is quantized, but the method "mxfp4" is only for fused experts')


_READERS: dict[str, Callable[[Settings], Reader]] = {
    "ascend": AscendReader,
    "awq": AwqReader,
    "compressed-tensors": CompressedTensorsReader,
    "compressed_tensors": CompressedTensorsReader,
    "fp8": Fp8Reader,
    "gptq": GptqReader,
    "modelopt": ModelOptReader,
    "modelopt_fp4": ModelOptReader,
    "mxfp4": GptOssReader,
    "qlayers": NativeReader,
}


class Checkpoint:
    def __init__(
        self, source: str | os.PathLike[str], paddle_arch: int | None = None, revision: str | None = None
    ) -> None:
        folder = find_folder(source, revision=revision)
        self.tensors = Tensors(folder)
        self._reader: Reader | None = None
        self.transposed = False  # whether float linears are stored [K, N]
        if found := settings_for(folder, self.tensors):
            settings, implied = found
            if describes_paddle(settings):
                self._reader, self.transposed = PaddleReader(settings, paddle_arch), True
            else:
                method = settings.choice("quant_method", among=_READERS, default=implied)
                self._reader = _READERS[method](settings)

    def read(self, layer: StoredLinear) -> Plain:
        if self._reader is None:
            raise layer.error(str(layer.mark()), "is quantized, but no quantization_config says how")
        return self._reader.read(layer)
