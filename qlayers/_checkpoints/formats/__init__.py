"""The checkpoint formats, one to a file.

To add one, write a `Reader` in a new file and give it a row in `READERS`. `awq.py` is a short example.
"""

from collections.abc import Callable
from typing import Protocol

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.formats.ascend import AscendReader
from qlayers._checkpoints.formats.auto_round import auto_round_reader
from qlayers._checkpoints.formats.awq import AwqReader
from qlayers._checkpoints.formats.compressed_tensors import CompressedTensorsReader
from qlayers._checkpoints.formats.fp8 import Fp8Reader
from qlayers._checkpoints.formats.gpt_oss import GptOssReader
from qlayers._checkpoints.formats.gptq import GptqReader
from qlayers._checkpoints.formats.modelopt import ModelOptReader
from qlayers._checkpoints.formats.native import NativeReader
from qlayers._checkpoints.stored import PlainWeight, StoredLinear


class Reader(Protocol):
    """Making one refuses the options that it cannot honour."""

    def read(self, layer: StoredLinear) -> PlainWeight: ...


# By the config's `quant_method`. Paddle's configs have none, and `describes_paddle` knows them.
READERS: dict[str, Callable[[Settings], Reader]] = {
    "ascend": AscendReader,
    "auto-round": auto_round_reader,
    "auto_round": auto_round_reader,
    "intel/auto-round": auto_round_reader,
    "awq": AwqReader,
    "awq_marlin": AwqReader,  # An engine's name for its kernel. The files are the usual ones.
    "compressed-tensors": CompressedTensorsReader,
    "compressed_tensors": CompressedTensorsReader,
    "fp8": Fp8Reader,
    "gptq": GptqReader,
    "gptq_marlin": GptqReader,
    "modelopt": ModelOptReader,
    "modelopt_fp4": ModelOptReader,
    "modelopt_mixed": ModelOptReader,
    "modelopt_mxfp8": ModelOptReader,
    "mxfp4": GptOssReader,
    "mxfp8": Fp8Reader,
    "qlayers": NativeReader,
    "sparseml": CompressedTensorsReader,
}
