"""Ascend's MXFP8, whose description file gives each tensor's type."""

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.stored import PlainWeight, StoredLinear, mx_weight


class AscendReader:
    def __init__(self, settings: Settings) -> None:
        settings.forbid("fa_quant_type")
        self.settings = settings

    def read(self, layer: StoredLinear) -> PlainWeight:
        self.settings.choice(f"{layer.names()[0]}.weight", among=("w8a8_mxfp8",))
        layer.widen()
        return mx_weight(layer, "mxfp8", layer.fp8_codes())
