"""MX and NVFP4 quantizers, whose small blocks have scales of one byte, and their inverses."""

from dataclasses import replace
from typing import Literal, get_args

from qlayers._api.functional.codes import (
    Functions,
    dequantize,
    quantize_rows,
)
from qlayers._config.schemes import ACTIVATIONS, ELEMENTS, SCHEMES
from qlayers._framework.protocol import DTypeT, TensorT
from shared_kernels.formats import Format, ScaleRounding


class MicroscalingQuantizers(Functions[TensorT, DTypeT]):
    def mxfp8_quant(self, x: TensorT, *, scale_rounding: ScaleRounding = "up") -> tuple[TensorT, TensorT]:
        """Quantizes x to E4M3 codes `[..., K]` with E8M0 scales, as uint8 `[..., ceil(K / 32)]`.

        Args:
            x: Floats, `[..., K]`.
            scale_rounding: "floor" as in the OCP spec, "up" so that nothing clips, or "even".
                Default: "up".

        Example:
            >>> codes, scales = ql.functional.mxfp8_quant(randn(4, 256))
            >>> list(codes.shape), list(scales.shape)
            ([4, 256], [4, 8])
        """
        return quantize_rows(self._framework, x, _rounded(ACTIVATIONS["mxfp8"], scale_rounding))

    def mxfp8_dequant(
        self, codes: TensorT, scales: TensorT, *, out_dtype: DTypeT | str | None = None
    ) -> TensorT:
        """The inverse of `mxfp8_quant`: `codes * scales`, as floats `[..., K]`.

        Args:
            codes: E4M3, `[..., K]`.
            scales: E8M0 as uint8, `[..., ceil(K / 32)]`.
            out_dtype: Of the result. Default: float32.

        Example:
            >>> codes, scales = ql.functional.mxfp8_quant(randn(4, 256))
            >>> list(ql.functional.mxfp8_dequant(codes, scales).shape)
            [4, 256]
        """
        return dequantize(self._framework, ACTIVATIONS["mxfp8"], (codes, scales), out_dtype)

    def mxfp6_quant(
        self, x: TensorT, *, element: str = "e3m2", scale_rounding: ScaleRounding = "even"
    ) -> tuple[TensorT, TensorT]:
        """Quantizes x to 6-bit codes, as uint8 `[..., ceil(3K / 4)]`, with scales as in `mxfp8_quant`.

        Args:
            x: Floats, `[..., K]`.
            element: "e3m2" or "e2m3". Default: "e3m2".
            scale_rounding: "floor" as in the OCP spec, "up" so that nothing clips, or "even".
                Default: "even".

        Example:
            >>> codes, scales = ql.functional.mxfp6_quant(randn(4, 256))
            >>> list(codes.shape), list(scales.shape)
            ([4, 192], [4, 8])
        """
        return quantize_rows(self._framework, x, _rounded(_mxfp6(element), scale_rounding))

    def mxfp6_dequant(
        self,
        codes: TensorT,
        scales: TensorT,
        *,
        element: str = "e3m2",
        k: int | None = None,
        out_dtype: DTypeT | str | None = None,
    ) -> TensorT:
        """The inverse of `mxfp6_quant`: `codes * scales`, as floats `[..., K]`.

        Args:
            codes: uint8, `[..., ceil(3K / 4)]`.
            scales: E8M0 as uint8, `[..., ceil(K / 32)]`.
            element: As it was given to the quantizer, since the bytes do not tell. Default: "e3m2".
            k: K. Default: as many codes as the bytes can hold.
            out_dtype: Of the result. Default: float32.

        Example:
            >>> codes, scales = ql.functional.mxfp6_quant(randn(4, 256))
            >>> list(ql.functional.mxfp6_dequant(codes, scales).shape)
            [4, 256]
        """
        return dequantize(self._framework, _mxfp6(element), (codes, scales), out_dtype, k)

    def mxfp4_quant(self, x: TensorT, *, scale_rounding: ScaleRounding = "even") -> tuple[TensorT, TensorT]:
        """Quantizes x to E2M1 codes, as uint8 `[..., ceil(K / 2)]`, with scales as in `mxfp8_quant`.

        Args:
            x: Floats, `[..., K]`.
            scale_rounding: "floor" as in the OCP spec, "up" so that nothing clips, or "even".
                Default: "even".

        Example:
            >>> codes, scales = ql.functional.mxfp4_quant(randn(4, 256))
            >>> list(codes.shape), list(scales.shape)
            ([4, 128], [4, 8])
        """
        return quantize_rows(self._framework, x, _rounded(ACTIVATIONS["mxfp4"], scale_rounding))

    def mxfp4_dequant(
        self, codes: TensorT, scales: TensorT, *, k: int | None = None, out_dtype: DTypeT | str | None = None
    ) -> TensorT:
        """The inverse of `mxfp4_quant`: `codes * scales`, as floats `[..., K]`.

        Args:
            codes: uint8, `[..., ceil(K / 2)]`.
            scales: E8M0 as uint8, `[..., ceil(K / 32)]`.
            k: K, if it is odd. Default: two codes for each byte.
            out_dtype: Of the result. Default: float32.

        Example:
            >>> codes, scales = ql.functional.mxfp4_quant(randn(4, 256))
            >>> list(ql.functional.mxfp4_dequant(codes, scales).shape)
            [4, 256]
        """
        return dequantize(self._framework, ACTIVATIONS["mxfp4"], (codes, scales), out_dtype, k)

    def nvfp4_quant(
        self, x: TensorT, outer_scale: TensorT | float | Literal["dynamic"] | None = None
    ) -> tuple[TensorT, ...]:
        """Quantizes x to E2M1 codes, as uint8 `[..., ceil(K / 2)]`, with E4M3 scales `[..., ceil(K / 16)]`.

        Args:
            x: Floats, `[..., K]`.
            outer_scale: A number, a float32 tensor of one element, or "dynamic" for `max(abs(x)) / 2688`.
                It multiplies the scales, and is returned third, with shape `[1]`. Default: none.

        Example:
            >>> codes, scales = ql.functional.nvfp4_quant(randn(4, 256))
            >>> list(codes.shape), list(scales.shape)
            ([4, 128], [4, 16])
        """
        format = _nvfp4(outer_scale)
        if isinstance(outer_scale, str):
            if outer_scale != "dynamic":
                raise ValueError(f"outer_scale must be a number, a tensor or 'dynamic', got {outer_scale!r}")
            return quantize_rows(self._framework, x, format)
        return quantize_rows(self._framework, x, format, outer=outer_scale)

    def nvfp4_dequant(
        self,
        codes: TensorT,
        scales: TensorT,
        outer_scale: TensorT | float | None = None,
        *,
        k: int | None = None,
        out_dtype: DTypeT | str | None = None,
    ) -> TensorT:
        """The inverse of `nvfp4_quant`: `codes * scales`, as floats `[..., K]`.

        Args:
            codes: uint8, `[..., ceil(K / 2)]`.
            scales: E4M3, `[..., ceil(K / 16)]`.
            outer_scale: The quantizer's third result, which multiplies the scales. Default: none.
            k: K, if it is odd. Default: two codes for each byte.
            out_dtype: Of the result. Default: float32.

        Example:
            >>> codes, scales = ql.functional.nvfp4_quant(randn(4, 256))
            >>> list(ql.functional.nvfp4_dequant(codes, scales).shape)
            [4, 256]
        """
        return dequantize(self._framework, _nvfp4(outer_scale), (codes, scales, outer_scale), out_dtype, k)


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
