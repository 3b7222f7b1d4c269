"""GPTQ, as AutoGPTQ and GPTQModel write it: codes packed along K, zero points along N."""

import numpy as np

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.formats.awq import awq_weight
from qlayers._checkpoints.formats.groups import GroupOptions
from qlayers._checkpoints.stored import PlainWeight, StoredLinear, integer_weight
from qlayers._packing.fields import packed_to_plain, signed, unpack
from shared_kernels.formats import ceil_div

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class GptqReader:
    def __init__(self, settings: Settings, version: str | None = None) -> None:
        self.groups = GroupOptions(settings)
        self.bits = settings.choice("bits", "w_bit", "wbits", among=(4, 8))
        self.symmetric, self.act_order = settings.flag("sym", True), settings.flag("desc_act", False)
        self.says_symmetric = settings.has("sym")
        versions = "gptq", "gptq_v2"
        self.version = version or settings.choice(
            "checkpoint_format", "format", among=versions, default="gptq"
        )

    def read(self, layer: StoredLinear) -> PlainWeight:
        n, k = layer.rows.size, layer.columns.size
        if layer.shape("qweight") == (k, ceil_div(n, 8)) and k > 1:  # auto-round mixes the two layouts.
            return awq_weight(layer, self.groups, has_zeros=not self.symmetric)
        layer.widen(block := (1, self.groups.group_size(layer)))
        bits, rows = self._bits(layer), layer.rows
        words = layer.take("qweight", (layer.columns.per(32 // bits), rows), "int32")
        if "g_idx" in layer or (self.act_order and layer.grid(block)[1].size > 1):
            layer.read_group_order("g_idx", block[1])
        groups = layer.grid(block)[1]
        zeros = self._zeros(layer.take("qzeros", (groups, rows.per(32 // bits)), "int32"), bits, layer.n)
        codes, scales = packed_to_plain(words.T, bits, layer.k), layer.scales("scales", (groups, rows)).T
        return integer_weight(
            layer, bits, block, codes, scales, None if self.symmetric and not zeros.any() else zeros
        )

    def _bits(self, layer: StoredLinear) -> int:
        """Those that its zero points are packed in, as layers can differ."""
        words = (layer.shape("qzeros") or ())[1:]
        fitting = [
            bits for bits in (self.bits, 4, 8, 2, 3) if words == (ceil_div(layer.rows.size * bits, 32),)
        ]
        if fitting and fitting[0] < 4:
            raise layer.refusal(f"has {fitting[0]} bits; only 4 and 8 are supported")
        return fitting[0] if fitting else self.bits

    def _zeros(self, words: np.ndarray, bits: int, n: int) -> np.ndarray:
        """Signed, as `[N, groups]`."""
        words = words.view(np.uint32)
        as_v2 = signed(unpack(words, bits)[:, :n], bits).T
        # v1 stores zero - 1, which borrows from the next field where a zero point is 0.
        as_v1 = signed(unpack(words + np.uint32(_ONE_IN_EACH_FIELD[bits]), bits)[:, :n], bits).T
        if self.says_symmetric and not (as_v1.any() and as_v2.any()):
            return np.zeros_like(as_v1)  # The tensors show their version, which some writers misstate.
        return as_v1 if self.version == "gptq" else as_v2
