"""`ql.functional`: quantizers, their inverses and FP8 products, on bare tensors."""

from dataclasses import replace
from numbers import Real
from typing import Any, Literal, get_args

from qlayers._api.functional_codes import (
    dequantize_rows,
    dequantize_weight,
    quantize_rows,
    quantize_to_columns,
    quantize_weight,
)
from qlayers._api.functional_gemm import gemm, weight_only_gemm
from qlayers._config.schemes import ACTIVATIONS, ELEMENTS, SCHEMES
from qlayers._framework.protocol import Framework, Tensor
from shared_kernels.formats import E4M3, Format, QuantTensors, ScaleRounding

_FP8_TENSOR, _FP8_ROW = ACTIVATIONS["fp8_per_tensor"], ACTIVATIONS["fp8_per_token"]
_FP8_BLOCK = Format(E4M3, (128, 128), "float32")
_INT8_ROW = ACTIVATIONS["int8_per_token"]


class Functional:
    """Quantizers return `(codes, scales)`, and each `*_dequant` takes them back, by default to float32.

    `x` is `[..., K]`. A float `weight` is `[N, K]` in torch and `[K, N]` in Paddle; its codes are
    `[N, K]` in both. Any input may be empty or strided, and none is changed.
    """

    def __init__(self, framework: Framework) -> None:
        self._framework = framework

    def fp8_per_tensor_quant(self, x: Tensor, scale: Tensor | float | None = None) -> tuple[Tensor, ...]:
        """E4M3 with one scale, of shape `[1]`. Values beyond the range of a given `scale` saturate."""
        return quantize_rows(self._framework, x, _FP8_TENSOR, scale=scale)

    def fp8_per_tensor_dequant(self, codes: Tensor, scales: Tensor, *, out_dtype: Any = None) -> Tensor:
        return dequantize_rows(self._framework, _FP8_TENSOR, QuantTensors(codes, scales), out_dtype)

    def fp8_per_token_quant(self, x: Tensor) -> tuple[Tensor, ...]:
        """E4M3 with scales `[..., 1]`."""
        return quantize_rows(self._framework, x, _FP8_ROW)

    def fp8_per_token_dequant(self, codes: Tensor, scales: Tensor, *, out_dtype: Any = None) -> Tensor:
        return dequantize_rows(self._framework, _FP8_ROW, QuantTensors(codes, scales), out_dtype)

    def fp8_per_token_group_quant(
        self,
        x: Tensor,
        group_size: int = 128,
        eps: float = 1e-10,
        column_major_scales: bool = False,
        scale_tma_aligned: bool = False,
    ) -> tuple[Tensor, ...]:
        """E4M3 with scales `[..., ceil(K / group_size)]`, each `max(largest magnitude, eps) / 448`.

        Column-major scales have stride 1 from token to token. `scale_tma_aligned` then pads each
        of their columns to 16 bytes.
        """
        format = _fp8_groups(group_size)
        if not isinstance(eps, Real) or not 0 <= float(eps) < 2.0**127:
            raise ValueError(f"eps must be a finite number that is not negative, got {eps!r}")
        if column_major_scales:
            return quantize_to_columns(self._framework, x, format, float(eps), scale_tma_aligned)
        return quantize_rows(self._framework, x, format, eps=float(eps))

    def fp8_per_token_group_dequant(
        self, codes: Tensor, scales: Tensor, group_size: int = 128, *, out_dtype: Any = None
    ) -> Tensor:
        return dequantize_rows(
            self._framework, _fp8_groups(group_size), QuantTensors(codes, scales), out_dtype
        )

    def fp8_per_channel_quant(self, weight: Tensor) -> tuple[Tensor, ...]:
        """E4M3 with scales `[N, 1]`."""
        return quantize_weight(self._framework, weight, _FP8_ROW)

    def fp8_per_channel_dequant(self, codes: Tensor, scales: Tensor, *, out_dtype: Any = None) -> Tensor:
        return dequantize_weight(self._framework, _FP8_ROW, QuantTensors(codes, scales), out_dtype)

    def fp8_per_block_quant(self, weight: Tensor) -> tuple[Tensor, ...]:
        """E4M3 with scales `[ceil(N / 128), ceil(K / 128)]`."""
        return quantize_weight(self._framework, weight, _FP8_BLOCK)

    def fp8_per_block_dequant(self, codes: Tensor, scales: Tensor, *, out_dtype: Any = None) -> Tensor:
        return dequantize_weight(self._framework, _FP8_BLOCK, QuantTensors(codes, scales), out_dtype)

    def int8_per_channel_quant(self, weight: Tensor) -> tuple[Tensor, ...]:
        """Symmetric INT8 with scales `[N, 1]`."""
        return quantize_weight(self._framework, weight, _INT8_ROW)

    def int8_per_channel_dequant(self, codes: Tensor, scales: Tensor, *, out_dtype: Any = None) -> Tensor:
        return dequantize_weight(self._framework, _INT8_ROW, QuantTensors(codes, scales), out_dtype)

    def mxfp8_quant(self, x: Tensor, *, scale_rounding: ScaleRounding = "up") -> tuple[Tensor, ...]:
        """E4M3 with E8M0 scales, as uint8 `[..., ceil(K / 32)]`."""
        return quantize_rows(self._framework, x, _rounded(ACTIVATIONS["mxfp8"], scale_rounding))

    def mxfp8_dequant(self, codes: Tensor, scales: Tensor, *, out_dtype: Any = None) -> Tensor:
        return dequantize_rows(self._framework, ACTIVATIONS["mxfp8"], QuantTensors(codes, scales), out_dtype)

    def mxfp6_quant(
        self, x: Tensor, *, element: str = "e3m2", scale_rounding: ScaleRounding = "even"
    ) -> tuple[Tensor, ...]:
        """Four "e3m2" or "e2m3" codes to three bytes, with scales as in MXFP8."""
        return quantize_rows(self._framework, x, _rounded(_mxfp6(element), scale_rounding))

    def mxfp6_dequant(
        self,
        codes: Tensor,
        scales: Tensor,
        *,
        element: str = "e3m2",
        k: int | None = None,
        out_dtype: Any = None,
    ) -> Tensor:
        """`k` defaults to as many codes as the bytes can hold."""
        return dequantize_rows(self._framework, _mxfp6(element), QuantTensors(codes, scales), out_dtype, k)

    def mxfp4_quant(self, x: Tensor, *, scale_rounding: ScaleRounding = "even") -> tuple[Tensor, ...]:
        """Two E2M1 codes to a byte, with scales as in MXFP8."""
        return quantize_rows(self._framework, x, _rounded(ACTIVATIONS["mxfp4"], scale_rounding))

    def mxfp4_dequant(
        self, codes: Tensor, scales: Tensor, *, k: int | None = None, out_dtype: Any = None
    ) -> Tensor:
        """`k` is needed only when it is odd."""
        return dequantize_rows(
            self._framework, ACTIVATIONS["mxfp4"], QuantTensors(codes, scales), out_dtype, k
        )

    def nvfp4_quant(
        self, x: Tensor, outer_scale: Tensor | float | Literal["dynamic"] | None = None
    ) -> tuple[Tensor, ...]:
        """Two E2M1 codes to a byte, with E4M3 scales `[..., ceil(K / 16)]`.

        An outer scale multiplies those, and is returned third. "dynamic" finds it from x.
        """
        format = _nvfp4(outer_scale)
        if isinstance(outer_scale, str):
            if outer_scale != "dynamic":
                raise ValueError(f"outer_scale must be a number, a tensor or 'dynamic', got {outer_scale!r}")
            return quantize_rows(self._framework, x, format)
        return quantize_rows(self._framework, x, format, outer=outer_scale)

    def nvfp4_dequant(
        self,
        codes: Tensor,
        scales: Tensor,
        outer_scale: Tensor | float | None = None,
        *,
        k: int | None = None,
        out_dtype: Any = None,
    ) -> Tensor:
        """`k` is needed only when it is odd."""
        tensors = QuantTensors(codes, scales, outer=outer_scale)
        return dequantize_rows(self._framework, _nvfp4(outer_scale), tensors, out_dtype, k)

    def fp8_gemm(
        self,
        a: Tensor,
        a_scale: Tensor,
        b: Tensor,
        b_scale: Tensor,
        bias: Tensor | None = None,
        out_dtype: Any = None,
    ) -> Tensor:
        """a @ b^T + bias for E4M3 codes `[..., K]` and `[N, K]`, by default in bias's dtype or bfloat16.

        a's scales are per tensor, per token or per 128 inputs. b's are per tensor, per channel,
        per 128x128 block or per 128 inputs. Their shapes say which.
        """
        return gemm(self._framework, a, a_scale, b, b_scale, bias, out_dtype)

    def fp8_weight_only_gemm(
        self, x: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """x @ b^T + bias in x's dtype, for a float x and a b as in `fp8_gemm`."""
        return weight_only_gemm(self._framework, x, b, b_scale, bias)


def _fp8_groups(group_size: int) -> Format:
    if type(group_size) is not int or group_size <= 0 or group_size % 16:
        raise ValueError(f"group_size must be a positive multiple of 16, got {group_size!r}")
    return Format(E4M3, (1, group_size), "float32")


def _mxfp6(element: str) -> Format:
    if element not in (choices := SCHEMES["mxfp6"].elements):
        raise ValueError(f"element must be {' or '.join(map(repr, choices))}, got {element!r}")
    return replace(ACTIVATIONS["mxfp6"], element=ELEMENTS[element])


def _nvfp4(outer_scale: object) -> Format:
    return replace(ACTIVATIONS["nvfp4"], outer_scale=outer_scale is not None)


def _rounded(format: Format, rounding: ScaleRounding) -> Format:
    if rounding not in (choices := get_args(ScaleRounding)):
        raise ValueError(f"scale_rounding must be {' or '.join(map(repr, choices))}, got {rounding!r}")
    return replace(format, scale_rounding=rounding)
