"""The `fp8` method: blocks as DeepSeek and Qwen3 have them, or one scale for a tensor."""

import numpy as np

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.stored import PlainWeight, StoredLinear, fp8_weight
from qlayers._config.config import get_config
from shared_kernels.formats import E8M0, FLOAT_DTYPES, WHOLE


class Fp8Reader:
    def __init__(self, settings: Settings) -> None:
        settings.choice("fmt", among=("e4m3",), default="e4m3")
        settings.forbid("kv_cache_scheme")
        blocked = settings.has("weight_block_size")
        self.block = settings.block("weight_block_size") if blocked else None
        schemes = ("dynamic",) if blocked else ("dynamic", "static")
        self.static = settings.choice("activation_scheme", among=schemes, default="dynamic") == "static"
        scale_formats = ("float", "ue8m0") if blocked else ("float",)
        self.powers_of_two = settings.choice("scale_fmt", among=scale_formats, default="float") == "ue8m0"

    def read(self, layer: StoredLinear) -> PlainWeight:
        layer.widen(self.block or (1, 1))
        if self.block is None:
            plain = fp8_weight(layer, (WHOLE, WHOLE), "fp8_per_tensor")
            return plain.with_input_scale(layer.scalar("input_scale")) if self.static else plain
        # These multiply, despite their name.
        scales = layer.scales("weight_scale_inv", layer.grid(self.block), (*FLOAT_DTYPES, E8M0))
        plain = fp8_weight(layer, self.block, "fp8_per_group", scales)
        return _with_e8m0_scales(layer, plain) if self.powers_of_two else plain


def _with_e8m0_scales(layer: StoredLinear, plain: PlainWeight) -> PlainWeight:
    """Activations then get powers of two for scales as well, as the model expects."""
    scales = plain.tensors.scales
    assert scales is not None
    if (scales.astype(E8M0).astype(np.float32) != scales).any():
        raise layer.error("weight_scale_inv", 'must hold powers of two, as scale_fmt is "ue8m0"')
    tensors = plain.tensors._replace(scales=scales.astype(E8M0).view(np.uint8))
    return PlainWeight(get_config(plain.config, scale_rounding="up"), tensors)
