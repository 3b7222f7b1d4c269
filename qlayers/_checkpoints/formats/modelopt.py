"""NVIDIA ModelOpt, with one algorithm for the model or one for each layer."""

from collections.abc import Callable

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.stored import (
    PlainWeight,
    StoredLinear,
    fp8_weight,
    integer_weight,
    mx_weight,
    nvfp4_weight,
)
from qlayers._config.schemes import STATIC_ACTIVATIONS
from shared_kernels.formats import WHOLE

_PER_ROW, _BLOCK = (1, WHOLE), (128, 128)


def _nvfp4(layer: StoredLinear, activations: str | None) -> PlainWeight:
    return nvfp4_weight(layer, layer.fp4_codes(), layer.scalar("weight_scale_2"), activations)


def _mxfp4(layer: StoredLinear, activations: str | None) -> PlainWeight:
    return mx_weight(layer, "mxfp4", layer.fp4_codes(), scale_rounding="up", activations=activations)


def _mxfp8(layer: StoredLinear, activations: str | None) -> PlainWeight:
    return mx_weight(layer, "mxfp8", layer.fp8_codes(), activations=activations)


def _tensor_fp8(layer: StoredLinear, activations: str | None) -> PlainWeight:
    return fp8_weight(layer, (WHOLE, WHOLE), activations)


def _row_fp8(layer: StoredLinear, activations: str | None) -> PlainWeight:
    return fp8_weight(layer, _PER_ROW, activations)


def _block_fp8(layer: StoredLinear, activations: str | None) -> PlainWeight:
    if (shape := layer.shape("weight_scale")) and shape[1::2] == (1, 1):  # as they were reduced
        entries, name = layer.tensors.entries, f"{layer.path}.weight_scale"
        entries[name] = entries[name]._replace(shape=shape[::2])
    layer.widen(_BLOCK)
    return fp8_weight(layer, _BLOCK, activations)


def _int8(layer: StoredLinear, activations: str | None) -> PlainWeight:
    codes = layer.take("weight", (layer.rows, layer.columns), "int8")
    scales = layer.scales("weight_scale", layer.grid(_PER_ROW))
    return integer_weight(layer, 8, _PER_ROW, codes, scales, None, activations)


# By `quant_algo`: what reads the weight, the only `group_size` that it can have, and the activations.
_ALGORITHMS: dict[str, tuple[Callable[[StoredLinear, str | None], PlainWeight], int | None, str | None]] = {
    "nvfp4": (_nvfp4, 16, "nvfp4"),
    "w4a16_nvfp4": (_nvfp4, 16, None),
    "w4a8_nvfp4_fp8": (_nvfp4, 16, "fp8_per_tensor"),
    "mxfp4": (_mxfp4, 32, "mxfp4"),
    "w4a16_mxfp4": (_mxfp4, 32, None),
    "w4a8_mxfp4_fp8": (_mxfp4, 32, "fp8_per_tensor"),
    "mxfp8": (_mxfp8, 32, "mxfp8"),
    "fp8": (_tensor_fp8, None, "fp8_per_tensor"),
    "fp8_per_channel_per_token": (_row_fp8, None, "fp8_per_token"),
    "fp8_pb_wo": (_block_fp8, 128, None),
    "w8a16": (_int8, None, None),
}


class ModelOptReader:
    def __init__(self, settings: Settings) -> None:
        # There is no algorithm where only the KV cache is quantized.
        named = settings.choice("quant_algo", among=(*_ALGORITHMS, "mixed_precision", None), default=None)
        self.default = _algorithm(settings) if named in _ALGORITHMS else None
        self.layers = {path: _algorithm(own) for path, own in settings.sections("quantized_layers").items()}

    def read(self, layer: StoredLinear) -> PlainWeight:
        # All of a layer's experts may be listed under the module that holds them.
        paths = (name.rsplit(".", up)[0] for up in (0, 2) for name in layer.names())
        if not (algorithm := next((self.layers[p] for p in paths if p in self.layers), self.default)):
            raise layer.refusal("is quantized, but neither quant_algo nor quantized_layers says how")
        read, _, activations = _ALGORITHMS[algorithm]
        layer.widen()
        plain = read(layer, activations)
        # Some files keep a scale from calibration, for which their inputs have no use.
        if activations == "fp8_per_tensor" or "input_scale" in layer:
            scale = layer.scalar("input_scale")
            return plain.with_input_scale(scale) if activations in STATIC_ACTIVATIONS else plain
        return plain


def _algorithm(settings: Settings) -> str:
    settings.forbid("has_zero_point", "pre_quant_scale", "lora_rank")
    algorithm = settings.choice("quant_algo", among=_ALGORITHMS)
    if group := _ALGORITHMS[algorithm][1]:
        settings.choice("group_size", among=(group,), default=group)
    return algorithm
