"""The namesakes of `paddle.nn.quant`'s weight-only functions, on the same tensors."""

import numpy as np

from qlayers._api.functional.codes import Functions, check_matrix, result_dtype
from qlayers._config.config import get_config
from qlayers._engines.native.paddle_layout import from_paddle_layout
from qlayers._engines.selection import device_target
from qlayers._framework.arrays import workspace
from qlayers._framework.host import to_array, to_tensor
from qlayers._framework.protocol import Device, DTypeT, Framework, Tensor, TensorT, check_shape, check_tensor
from qlayers._packing.paddle_layouts import check_arch, check_sides, pack_weight_only
from qlayers._weight.spec import WeightSpec
from qlayers._weight.weight import QuantizedWeight, build_weight
from shared_kernels.formats import FLOAT_DTYPES, WHOLE, ceil_div

_USUAL_ARCH = 80


class WeightOnlyFunctions(Functions[TensorT, DTypeT]):
    def weight_quantize(
        self, x: TensorT, algo: str = "weight_only_int8", arch: int | None = None, group_size: int = -1
    ) -> tuple[TensorT, TensorT]:
        """As `paddle.nn.quant.weight_quantize`: int8 `[N * bits / 8, K]` in its layout, and scales.

        Scales have x's dtype, and shape `[N]` or `[ceil(K / group_size), N]`.

        Args:
            x: Floats, `[K, N]` in both frameworks.
            algo: "weight_only_int8", the default, or "weight_only_int4".
            arch: Whose layout to write, such as 70 or 80. Default: the NVIDIA GPU's, or 80 on a CPU.
            group_size: Inputs that share a scale: 64, 128, or -1, the default, for all.

        Example:
            >>> codes, scales = ql.functional.weight_quantize(randn(256, 64), "weight_only_int4")
            >>> list(codes.shape), list(scales.shape)
            ([32, 256], [64])
        """
        return weight_quantize(self._framework, x, algo, arch, group_size)

    def weight_dequantize(
        self,
        x: TensorT,
        scale: TensorT,
        algo: str = "weight_only_int8",
        out_dtype: DTypeT | str | None = None,
        group_size: int = -1,
        *,
        arch: int | None = None,
    ) -> TensorT:
        """As `paddle.nn.quant.weight_dequantize`: the inverse of `weight_quantize`, as floats `[K, N]`.

        Args:
            x: The codes from `weight_quantize`.
            scale: Its scales.
            algo: As it was given. Default: "weight_only_int8".
            out_dtype: Of the result. Default: that of the scales.
            group_size: As it was given. Default: -1.
            arch: As it was given. Default: the NVIDIA GPU's, or 80 on a CPU.

        Example:
            >>> codes, scales = ql.functional.weight_quantize(randn(256, 64))
            >>> list(ql.functional.weight_dequantize(codes, scales).shape)
            [256, 64]
        """
        return weight_dequantize(self._framework, x, scale, algo, out_dtype, group_size, arch)

    def weight_only_linear(
        self,
        x: TensorT,
        weight: TensorT,
        bias: TensorT | None = None,
        weight_scale: TensorT | None = None,
        weight_dtype: DTypeT | str = "int8",
        arch: int | None = None,
        group_size: int = -1,
    ) -> TensorT:
        """As `paddle.nn.quant.weight_only_linear`: `x @ W + bias`, `[..., N]`, in x's dtype.

        It unpacks the weight on every call. `import_weight` does that once, for `linear` or a `Linear`.

        Args:
            x: Floats, `[..., K]`. Gradients reach it and the bias.
            weight: The codes from `weight_quantize`.
            bias: `[N]`, in x's dtype. Default: none.
            weight_scale: Its scales, which must be given.
            weight_dtype: "int8", the default, or "int4".
            arch: As `weight_quantize` was given. Default: the NVIDIA GPU's, or 80 on a CPU.
            group_size: As `weight_quantize` was given. Default: -1.

        Example:
            >>> codes, scales = ql.functional.weight_quantize(randn(256, 64))
            >>> list(ql.functional.weight_only_linear(randn(4, 256), codes, weight_scale=scales).shape)
            [4, 64]
        """
        operands = x, weight, bias, weight_scale, weight_dtype
        return weight_only_linear(self._framework, *operands, arch, group_size)


def weight_quantize(
    framework: Framework, x: Tensor, algo: str, arch: int | None, group_size: int
) -> tuple[Tensor, Tensor]:
    """Paddle's rule differs from that of our schemes: it leaves out the lowest code, and rounds ties away."""
    bits = _bits("algo", algo, "weight_only_", group_size)
    check_tensor(framework, x, "x", FLOAT_DTYPES)
    _check_filled(x, "x")
    (k, n), device, top = x.shape, framework.device(x), np.float32(2 ** (bits - 1) - 1)
    check_sides(n, k, bits, arch := _settled(arch, device))
    values, group = to_array(framework, x).astype(np.float32), k if group_size == WHOLE else group_size
    if not np.isfinite(values).all():
        raise ValueError("x holds NaN or inf, so it cannot be quantized")
    scales = (np.maximum.reduceat(abs(values), np.arange(0, k, group)) / top).astype(framework.dtype(x))
    steps = scales.astype(np.float32)[np.arange(k) // group]
    ratios = np.divide(values, steps, out=np.zeros_like(values), where=steps > 0).astype(np.float64)
    codes = np.trunc(ratios + np.copysign(0.5, ratios)).clip(-top, top).astype(np.int8)
    stored = (
        pack_weight_only(np.ascontiguousarray(codes.T), bits, arch),
        scales[0] if group_size < 0 else scales,
    )
    return to_tensor(framework, stored[0], device), to_tensor(framework, stored[1], device)


def weight_dequantize(
    framework: Framework,
    x: Tensor,
    scale: Tensor,
    algo: str,
    out_dtype: object,
    group_size: int,
    arch: int | None,
) -> Tensor:
    bits = _bits("algo", algo, "weight_only_", group_size)
    weight = _unpacked(framework, {"x": x, "scale": scale}, bits, arch, group_size)
    values = weight._dequantize(result_dtype(framework, out_dtype, framework.dtype(scale)))
    return values if framework.transposed else framework.copy(values.T)


def weight_only_linear(
    framework: Framework,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    weight_dtype: object,
    arch: int | None,
    group_size: int,
) -> Tensor:
    bits = _bits("weight_dtype", framework.dtype_name(weight_dtype), "", group_size)
    tensors = {"weight": weight, "weight_scale": weight_scale}
    return _unpacked(framework, tensors, bits, arch, group_size)._linear(x, bias)


def _unpacked(
    framework: Framework, tensors: dict[str, Tensor], bits: int, arch: int | None, group_size: int
) -> QuantizedWeight:
    """On the device, without waiting for it. Nothing is kept, as Paddle can change a tensor unnoticed."""
    (name, stored), (scale_name, scales) = tensors.items()
    check_tensor(framework, stored, name, ["int8"])
    _check_filled(stored, name)
    n, k, device = stored.shape[0] * 8 // bits, stored.shape[1], framework.device(stored)
    check_tensor(framework, scales, scale_name, FLOAT_DTYPES, device)
    check_shape(scales, scale_name, [n] if group_size == WHOLE else [ceil_div(k, group_size), n])
    check_sides(n, k, bits, arch := _settled(arch, device))
    with workspace(framework, stored) as space:
        fields = space.array(stored).view("uint8" if bits == 4 else "int8").reshape(n, k * bits // 8)
        plain = from_paddle_layout(fields, bits, arch)
        by_row = space.array(scales).reshape(len(scales) if scales.ndim > 1 else 1, n).T
        dtype = framework.dtype(scales)
        state = {"weight": plain.tensor, "weight_scale": by_row.to(dtype).tensor}
    return build_weight(
        WeightSpec(framework, get_config(f"wint{bits}", group_size=group_size), n, k, dtype), state
    )


def _bits(keyword: str, given: str, prefix: str, group_size: int) -> int:
    if given not in (choices := (f"{prefix}int8", f"{prefix}int4")):
        raise ValueError(f"{keyword} must be {' or '.join(map(repr, choices))}, got {given!r}")
    if group_size not in (WHOLE, 64, 128):
        raise ValueError(f"group_size must be -1, 64 or 128, got {group_size!r}")
    return int(given[-1])


def _settled(arch: int | None, device: Device) -> int:
    """Only Volta's layout differs from the rest. Other makers' kernels have layouts of their own."""
    if arch is None and device.platform == "cpu":
        return _USUAL_ARCH
    if arch is None and device.platform == "gpu" and (target := device_target(device)).architecture:
        return min(target.capability, _USUAL_ARCH)
    return check_arch(arch)


def _check_filled(matrix: Tensor, name: str) -> None:
    check_matrix(matrix, name)
    if 0 in matrix.shape:
        raise ValueError(f"{name} must have no empty side, got shape {list(matrix.shape)}")
