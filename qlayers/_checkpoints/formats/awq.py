"""AWQ's GEMM layout: codes and zero points packed along N, in an interleaved order."""

import numpy as np

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.files.tensors import Axis
from qlayers._checkpoints.formats.groups import GroupOptions
from qlayers._checkpoints.stored import PlainWeight, StoredLinear, integer_weight
from qlayers._packing.fields import pack, signed, unpack

_NIBBLE_OF_COLUMN = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])


class AwqReader:
    def __init__(self, settings: Settings) -> None:
        settings.choice("bits", "w_bit", among=(4,))
        settings.choice("version", "format", "checkpoint_format", among=("gemm",), default="gemm")
        if str(settings.get("backend", default="")).lower() in ("llm-awq", "llm_awq"):
            raise settings.unsupported("backend", advice="it has a layout of its own")
        self.groups, self.has_zeros = GroupOptions(settings), settings.flag("zero_point", True)

    def read(self, layer: StoredLinear) -> PlainWeight:
        return awq_weight(layer, self.groups, self.has_zeros)


def awq_weight(layer: StoredLinear, options: GroupOptions, has_zeros: bool) -> PlainWeight:
    layer.widen(block := (1, options.group_size(layer)))
    groups = layer.grid(block)[1]
    codes = pack(_fields(layer, "qweight", layer.columns), 4)
    # Most writers of symmetric weights say that there are no zero points, and store them anyway.
    zeros = signed(_fields(layer, "qzeros", groups), 4) if has_zeros or "qzeros" in layer else None
    if not has_zeros and zeros is not None and not zeros.any():
        zeros = None
    return integer_weight(layer, 4, block, codes, layer.scales("scales", (groups, layer.rows)).T, zeros)


def _fields(layer: StoredLinear, name: str, rows: Axis) -> np.ndarray:
    """As `[N, rows]`."""
    nibbles = unpack(layer.take(name, (rows, layer.rows.per(8)), "int32"), 4).reshape(rows.length, -1, 8)
    return nibbles.take(_NIBBLE_OF_COLUMN, -1).reshape(rows.length, -1)[:, : layer.n].T
