"""NVIDIA ModelOpt's NVFP4 and FP8."""

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.stored import PlainWeight, StoredLinear, fp8_weight, nvfp4_weight
from shared_kernels.formats import WHOLE

_ALGORITHMS = "nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token"


class ModelOptReader:
    def __init__(self, settings: Settings) -> None:
        settings.forbid("kv_cache_quant_algo", "kv_cache_scheme")
        self.algorithm = settings.choice("quant_algo", among=_ALGORITHMS)
        if "nvfp4" in self.algorithm:
            settings.choice("group_size", among=(16,), default=16)

    def read(self, layer: StoredLinear) -> PlainWeight:
        layer.widen()
        if self.algorithm == "fp8":
            plain = fp8_weight(layer, (WHOLE, WHOLE), "fp8_per_tensor")
            return plain.with_input_scale(layer.scalar("input_scale"))
        if self.algorithm == "fp8_per_channel_per_token":
            return fp8_weight(layer, (1, WHOLE), "fp8_per_token")
        activations = "nvfp4" if self.algorithm == "nvfp4" else None
        codes = layer.take("weight", (layer.rows, layer.columns.per(2)), "uint8")
        plain = nvfp4_weight(layer, codes, layer.scalar("weight_scale_2"), activations)
        calibrated = activations and "input_scale" in layer
        return plain.with_input_scale(layer.scalar("input_scale")) if calibrated else plain
