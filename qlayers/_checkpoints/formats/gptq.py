"""GPTQ, as AutoGPTQ and GPTQModel write it: codes packed along K, zero points along N."""

import numpy as np

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.stored import PlainWeight, StoredLinear, integer_weight
from qlayers._packing.fields import packed_to_plain, signed, unpack

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class GptqReader:
    def __init__(self, settings: Settings) -> None:
        settings.forbid("dynamic", "is_marlin_format", "adapter", "rotation")
        self.bits = settings.choice("bits", "w_bit", "wbits", among=(4, 8))
        self.group_size = settings.size("group_size", "q_group_size", "groupsize")
        self.symmetric, self.act_order = settings.flag("sym", True), settings.flag("desc_act", False)
        self.version = settings.choice(
            "checkpoint_format", "format", among=("gptq", "gptq_v2"), default="gptq"
        )

    def read(self, layer: StoredLinear) -> PlainWeight:
        layer.widen(block := (1, self.group_size))
        bits, rows = self.bits, layer.rows
        words = layer.take("qweight", (layer.columns.per(32 // bits), rows), "int32")
        if "g_idx" in layer or (self.act_order and layer.grid(block)[1].size > 1):
            layer.read_group_order("g_idx", self.group_size)
        groups = layer.grid(block)[1]
        zero_words = layer.take("qzeros", (groups, rows.per(32 // bits)), "int32").view(np.uint32)
        if self.version == "gptq":
            # It stores zero - 1, which borrows from the next field where a zero point is 0.
            zero_words = zero_words + np.uint32(_ONE_IN_EACH_FIELD[bits])
        codes = packed_to_plain(words.T, bits, layer.k)
        zeros = signed(unpack(zero_words, bits)[:, : layer.n], bits).T
        scales = layer.scales("scales", (groups, rows)).T
        symmetric = self.symmetric and not zeros.any()
        return integer_weight(layer, bits, block, codes, scales, None if symmetric else zeros)
