"""The `fp8` method of DeepSeek, Qwen3, Mistral and GPTQModel: a scale for a block, a row or a tensor."""

from math import prod

import numpy as np

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.stored import Block, PlainWeight, StoredLinear, fp8_weight, mx_weight
from qlayers._config.config import get_config
from shared_kernels.formats import E8M0, FLOAT_DTYPES, WHOLE

_E4M3 = "e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"
_SCALES = "weight_scale_inv", "weight_scale", "scale", "qscale_weight"
_INPUT_SCALES = "input_scale", "activation_scale", "qscale_act"
_MX = 1, 32
_INPUTS = {(WHOLE, WHOLE): "fp8_per_tensor", (1, WHOLE): "fp8_per_token"}  # by the weight's block


class Fp8Reader:
    def __init__(self, settings: Settings) -> None:
        overrides = list(settings.sections("dynamic").values())
        for section in (settings, *overrides):
            section.forbid("adapter", "rotation")
            for key in ("fmt", "format", "checkpoint_format"):
                section.choice(key, among=(*_E4M3, "fp8"), default="e4m3")
        for section in overrides:
            section.choice("weight_scale_semantics", among=("inverse",), default="inverse")
        self.blocks = [
            s.block("weight_block_size") for s in (settings, *overrides) if s.has("weight_block_size")
        ]
        settings.choice("expert_dtype", among=("fp8", "fp4"), default="fp8")  # Their tensors show which.
        self.inputs = settings.choice("activation_scheme", among=("dynamic", "static", None), default=None)
        self.powers_of_two = (
            settings.choice("scale_fmt", among=("float", "ue8m0"), default="float") == "ue8m0"
        )
        # GPTQModel's scales divide. Everyone else's multiply, even under the name `weight_scale_inv`.
        semantics = settings.choice("weight_scale_semantics", among=("inverse", None), default=None)
        self.divides = bool(semantics) or settings.has("weight_scale_method")

    def read(self, layer: StoredLinear) -> PlainWeight:
        name = layer.first_of(*_SCALES)
        if "weight" in layer and layer.dtype("weight") in ("int8", "uint8"):  # DeepSeek-V4's FP4 experts
            layer.widen()
            return self._microscaled(layer, "mxfp4", layer.fp4_codes(), name)
        layer.widen(block := self._block(layer, name))
        if block == _MX:
            return self._microscaled(layer, "mxfp8", layer.fp8_codes(), name)
        scales = layer.scales(name, layer.grid(block), (*FLOAT_DTYPES, E8M0))
        if self.divides:
            scales = _reciprocal(layer, name, scales)
        input_scale = layer.first_of(*_INPUT_SCALES)
        # Dynamic scales have no use for one that calibration left behind.
        scale = layer.scalar(input_scale) if self.inputs == "static" or input_scale in layer else None
        if scale is not None and self.inputs != "dynamic":
            return fp8_weight(layer, block, "fp8_per_tensor", scales).with_input_scale(scale)
        plain = fp8_weight(layer, block, _INPUTS.get(block, "fp8_per_group"), scales)
        if self.powers_of_two and block in _INPUTS:
            raise layer.error(name, 'has no blocks, which a scale_fmt of "ue8m0" needs')
        return _with_e8m0_scales(layer, name, plain) if self.powers_of_two else plain

    def _microscaled(self, layer: StoredLinear, scheme: str, codes: np.ndarray, name: str) -> PlainWeight:
        if self.divides or self.inputs == "static":
            raise layer.error(name, "is for blocks of 32, whose scales can neither divide nor be static")
        return mx_weight(layer, scheme, codes, name, activations="mxfp8")

    def _block(self, layer: StoredLinear, name: str) -> Block:
        """The first that fits the scales' shape: of those that the config names, and then the usual ones."""
        blocks, shape = [*self.blocks, *_INPUTS, (128, 128), _MX], list(layer.shape(name) or ())
        for block in blocks:
            sides = [side.size for side in layer.grid(block)]
            if shape == sides or (len(shape) < 2 and prod(shape) == prod(sides) == max(sides)):
                return block
        return blocks[0]


def _reciprocal(layer: StoredLinear, name: str, scales: np.ndarray) -> np.ndarray:
    """Of scales that divide, as ours multiply."""
    scales = scales.astype(np.float32)
    if not ((scales >= 2.0**-126) & (scales <= 2.0**126)).all():
        raise layer.error(name, "divides, so it must hold positive, normal numbers")
    return 1 / scales


def _with_e8m0_scales(layer: StoredLinear, name: str, plain: PlainWeight) -> PlainWeight:
    """Activations then get powers of two for scales as well, as the model expects."""
    scales = plain.tensors.scales
    assert scales is not None
    if (scales.astype(E8M0).astype(np.float32) != scales).any():
        raise layer.error(name, 'must hold powers of two, as scale_fmt is "ue8m0"')
    tensors = plain.tensors._replace(scales=scales.astype(E8M0).view(np.uint8))
    return PlainWeight(get_config(plain.config, scale_rounding="up"), tensors)
