"""GPTQ, as AutoGPTQ and GPTQModel write it: codes packed along K, zero points along N."""

import numpy as np

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.files.tensors import Axis
from qlayers._checkpoints.stored import PlainWeight, StoredLinear, integer_weight
from qlayers._packing.fields import packed_to_plain, signed, unpack
from shared_kernels.formats import WHOLE, ceil_div

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class GroupOptions:
    """What GPTQ, AWQ and auto-round say of their groups, for the whole model and for single layers.

    Each writer has its own way to match patterns to layers. None is followed, as a layer's shapes tell its
    bits and its groups. Single layers' options are only checked for what shapes would not show.
    """

    def __init__(self, settings: Settings) -> None:
        sizes = "group_size", "q_group_size", "groupsize"
        self._size = settings.size(*sizes)
        overrides = [*settings.sections("dynamic").values(), *settings.sections("extra_config").values()]
        self._sizes = {self._size, *(section.size(*sizes) for section in overrides if section.has(*sizes))}
        for section in (settings, *overrides):
            section.forbid("is_marlin_format", "adapter", "rotation", "rotation_config", "spinquant_config")
            section.choice("act_bits", among=(16, 32), default=16)
            if section.get("bits", default=None) not in (16, 32):
                section.choice("data_type", among=("int", "int_sym", "int_asym"), default="int")
        for section in overrides:
            section.forbid("format", "checkpoint_format", "version", "packing_format")

    def group_size(self, layer: StoredLinear) -> int:
        """A size that the config names, if it gives the layer's number of groups, or else an exact one."""
        k, shape = layer.columns.size, layer.shape("scales")
        if not shape or len(shape) != 2 or shape[1] != layer.rows.size or not shape[0]:
            return self._size  # Reading the scales will say what is wrong.
        fitting = [size for size in self._sizes if Axis.whole(k).per(size).size == shape[0]]
        if shape[0] == 1:
            return self._size if self._size in fitting else WHOLE
        if fitting[1:]:
            raise layer.error("scales", f"fits groups of {' and of '.join(map(str, sorted(fitting)))} alike")
        exact = k % shape[0] == 0 and (k // shape[0]).bit_count() == 1
        return fitting[0] if fitting else k // shape[0] if exact else self._size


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
