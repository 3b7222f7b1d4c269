"""gpt-oss's `mxfp4`: codes in blocks of 32, of which the last is padded."""

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.stored import PlainWeight, StoredLinear, mx_weight
from shared_kernels.formats import ceil_div


class GptOssReader:
    def __init__(self, settings: Settings | None = None) -> None:
        """The format has no options."""

    def read(self, layer: StoredLinear) -> PlainWeight:
        if "weight_blocks" not in layer:
            raise layer.refusal('is quantized, but the method "mxfp4" is only for fused experts')
        layer.widen(block := (1, 32))
        rows, blocks = layer.grid(block)
        key = layer.check("weight_blocks", (rows.size, blocks.size, 16), "uint8")
        codes = layer.tensors.read_part(key, rows, blocks.per(2, 32))
        return mx_weight(layer, "mxfp4", codes[:, : ceil_div(layer.k, 2)])
