"""NVIDIA ModelOpt's NVFP4, FP8 and MXFP8, with one algorithm for the model or one for each layer."""

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.stored import PlainWeight, StoredLinear, fp8_weight, mx_weight, nvfp4_weight
from shared_kernels.formats import WHOLE

_ALGORITHMS = "nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "mxfp8"


class ModelOptReader:
    def __init__(self, settings: Settings) -> None:
        # There is no algorithm where only the KV cache is quantized.
        named = settings.choice("quant_algo", among=(*_ALGORITHMS, "mixed_precision", None), default=None)
        self.default = _algorithm(settings) if named in _ALGORITHMS else None
        self.layers = {path: _algorithm(own) for path, own in settings.sections("quantized_layers").items()}

    def read(self, layer: StoredLinear) -> PlainWeight:
        layer.widen()
        # All of a layer's experts may be listed under the module that holds them.
        paths = (name.rsplit(".", up)[0] for up in (0, 2) for name in layer.names())
        match next((self.layers[path] for path in paths if path in self.layers), self.default):
            case None:
                raise layer.refusal("is quantized, but neither quant_algo nor quantized_layers says how")
            case "fp8":
                plain = fp8_weight(layer, (WHOLE, WHOLE), "fp8_per_tensor")
                return plain.with_input_scale(layer.scalar("input_scale"))
            case "fp8_per_channel_per_token":
                return fp8_weight(layer, (1, WHOLE), "fp8_per_token")
            case "mxfp8":
                return mx_weight(layer, "mxfp8", layer.fp8_codes())
            case algorithm:
                activations = "nvfp4" if algorithm == "nvfp4" else None
        codes = layer.take("weight", (layer.rows, layer.columns.per(2)), "uint8")
        plain = nvfp4_weight(layer, codes, layer.scalar("weight_scale_2"), activations)
        # Some weight-only files keep the scale from calibration, for which float inputs have no use.
        scale = layer.scalar("input_scale") if "input_scale" in layer else None
        return plain.with_input_scale(scale) if activations and scale is not None else plain


def _algorithm(settings: Settings) -> str:
    settings.forbid("has_zero_point", "pre_quant_scale", "lora_rank")
    if (algorithm := settings.choice("quant_algo", among=_ALGORITHMS)).endswith("nvfp4"):
        settings.choice("group_size", among=(16,), default=16)
    return algorithm
