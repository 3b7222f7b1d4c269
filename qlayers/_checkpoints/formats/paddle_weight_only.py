"""The output of Paddle's `weight_quantize`, as PaddleFormers and FastDeploy describe it."""

from qlayers._checkpoints.files.settings import Settings
from qlayers._checkpoints.stored import PlainWeight, StoredLinear, integer_weight
from qlayers._packing.fields import to_plain
from qlayers._packing.paddle_layouts import (
    LINE_BYTES,
    LINE_COLUMNS,
    check_arch,
    check_sides,
    unpack_weight_only,
)
from shared_kernels.formats import WHOLE

# These have no `quant_method`. The first is PaddleFormers' key, and the second FastDeploy's.
_KEYS = "weight_quantize_algo", "quantization"
_BITS = {"weight_only_int8": 8, "weight_only_int4": 4, "wint8": 8, "wint4": 4}


def describes_paddle(settings: Settings) -> bool:
    return not settings.has("quant_method") and any(map(settings.has, _KEYS))


class PaddleReader:
    def __init__(self, settings: Settings, arch: int | None) -> None:
        settings.forbid("weight_double_quant", "apply_hadamard", "shift", "smooth", "modules_to_quant")
        settings.choice("quant_type", among=(None, *_BITS), default=None)
        self.bits = {_BITS[algorithm] for algorithm in _algorithms(settings)}
        self.block = 1, settings.choice("group_size", among=(WHOLE, 64, 128), default=WHOLE)
        self.arch = arch

    def read(self, layer: StoredLinear) -> PlainWeight:
        layer.widen(self.block)
        n, k = layer.rows.size, layer.columns.size
        # Where the options have both widths, the shape tells which a layer has.
        bits = min(self.bits) if layer.shape("quant_weight") == (n // 2, k) else max(self.bits)
        try:
            check_sides(n, k, bits, arch := check_arch(self.arch, "paddle_arch"))
        except ValueError as error:
            raise layer.error("quant_weight", f"cannot be read: {error}") from None
        key = layer.check("quant_weight", (n * bits // 8, k), "int8")
        # Its shape does not follow its order. Seen with these sides, a window is a smaller such weight.
        if arch == 70:
            sides = layer.columns, layer.rows.per(8 // bits)
        else:
            sides = layer.rows.per(16 // bits), layer.columns.per(LINE_COLUMNS, LINE_BYTES)
        codes = unpack_weight_only(layer.tensors.read_part(key, *sides).reshape(-1, layer.k), bits, arch)
        name = layer.first_of("weight_scale", "quant_scale")  # The second is PaddleNLP's.
        scales = layer.scales(name, layer.grid(self.block)[::-1]).T
        return integer_weight(layer, bits, self.block, to_plain(codes, bits), scales, None)


def _algorithms(settings: Settings) -> list[str]:
    by_pattern = settings.get("weight_quantize_algo", default=None)
    if isinstance(by_pattern, dict):
        sections = (Settings((settings.origin, {"weight_quantize_algo": name})) for name in by_pattern)
        return [section.choice("weight_quantize_algo", among=_BITS) for section in sections]
    name = settings.choice(*_KEYS, among=(*_BITS, "weight_only", "mix_quant"))
    if key := {"weight_only": "algo", "mix_quant": "dense_quant_type"}.get(name):
        experts = settings.choice("moe_quant_type", among=(None, *_BITS), default=None)
        dense = settings.choice(key, among=(None, *_BITS) if experts else _BITS, default=None)
        return [name for name in (dense, experts) if name]
    return [name]
