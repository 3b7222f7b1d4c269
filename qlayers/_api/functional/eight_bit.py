"""FP8 and INT8 quantizers with float32 scales, and their inverses."""

from numbers import Real

from qlayers._api.functional.codes import (
    Functions,
    dequantize,
    quantize_rows,
    quantize_to_columns,
    quantize_weight,
)
from qlayers._config.schemes import ACTIVATIONS
from qlayers._framework.protocol import DTypeT, TensorT
from shared_kernels.formats import E4M3, Format

_FP8_TENSOR, _FP8_ROW = ACTIVATIONS["fp8_per_tensor"], ACTIVATIONS["fp8_per_token"]
_FP8_BLOCK = Format(E4M3, (128, 128), "float32")
_INT8_ROW = ACTIVATIONS["int8_per_token"]


class EightBitQuantizers(Functions[TensorT, DTypeT]):
    def fp8_per_tensor_quant(
        self, x: TensorT, scale: TensorT | float | None = None
    ) -> tuple[TensorT, TensorT]:
        """Quantizes x to E4M3 codes `[..., K]` with one float32 scale, of shape `[1]`.

        Args:
            x: Floats, `[..., K]`.
            scale: A static scale, as a number or a float32 tensor of one element. Values beyond its
                range saturate. Default: `max(abs(x)) / 448`.

        Example:
            >>> codes, scales = ql.functional.fp8_per_tensor_quant(randn(4, 256))
            >>> list(codes.shape), list(scales.shape)
            ([4, 256], [1])
        """
        return quantize_rows(self._framework, x, _FP8_TENSOR, scale=scale)

    def fp8_per_tensor_dequant(
        self, codes: TensorT, scales: TensorT, *, out_dtype: DTypeT | str | None = None
    ) -> TensorT:
        """The inverse of `fp8_per_tensor_quant`: `codes * scales`, as floats `[..., K]`.

        Args:
            codes: E4M3, `[..., K]`.
            scales: float32, of one element.
            out_dtype: Of the result. Default: float32.

        Example:
            >>> codes, scales = ql.functional.fp8_per_tensor_quant(randn(4, 256))
            >>> list(ql.functional.fp8_per_tensor_dequant(codes, scales).shape)
            [4, 256]
        """
        return dequantize(self._framework, _FP8_TENSOR, (codes, scales), out_dtype)

    def fp8_per_token_quant(self, x: TensorT) -> tuple[TensorT, TensorT]:
        """Quantizes x to E4M3 codes `[..., K]` with float32 scales `[..., 1]`, each `max(abs(row)) / 448`.

        Args:
            x: Floats, `[..., K]`.

        Example:
            >>> codes, scales = ql.functional.fp8_per_token_quant(randn(4, 256))
            >>> list(codes.shape), list(scales.shape)
            ([4, 256], [4, 1])
        """
        return quantize_rows(self._framework, x, _FP8_ROW)

    def fp8_per_token_dequant(
        self, codes: TensorT, scales: TensorT, *, out_dtype: DTypeT | str | None = None
    ) -> TensorT:
        """The inverse of `fp8_per_token_quant`: `codes * scales`, as floats `[..., K]`.

        Args:
            codes: E4M3, `[..., K]`.
            scales: float32, `[..., 1]` or `[...]`.
            out_dtype: Of the result. Default: float32.

        Example:
            >>> codes, scales = ql.functional.fp8_per_token_quant(randn(4, 256))
            >>> list(ql.functional.fp8_per_token_dequant(codes, scales).shape)
            [4, 256]
        """
        return dequantize(self._framework, _FP8_ROW, (codes, scales), out_dtype)

    def fp8_per_token_group_quant(
        self,
        x: TensorT,
        group_size: int = 128,
        eps: float = 1e-10,
        column_major_scales: bool = False,
        scale_tma_aligned: bool = False,
    ) -> tuple[TensorT, TensorT]:
        """Quantizes x to E4M3 codes `[..., K]` with float32 scales `[..., ceil(K / group_size)]`.

        Each scale is `max(largest magnitude in its group, eps) / 448`.

        Args:
            x: Floats, `[..., K]`.
            group_size: A positive multiple of 16. Default: 128, which layers and `fp8_gemm` expect.
            eps: A floor on a group's largest magnitude. Default: 1e-10.
            column_major_scales: Gives the scales stride 1 from token to token. Default: False.
            scale_tma_aligned: Pads each column of such scales to 16 bytes. Default: False.

        Example:
            >>> codes, scales = ql.functional.fp8_per_token_group_quant(randn(4, 256))
            >>> list(codes.shape), list(scales.shape)
            ([4, 256], [4, 2])
        """
        format = _fp8_groups(group_size)
        if not isinstance(eps, Real) or not 0 <= float(eps) < 2.0**127:
            raise ValueError(f"eps must be a finite number that is not negative, got {eps!r}")
        if column_major_scales:
            return quantize_to_columns(self._framework, x, format, float(eps), scale_tma_aligned)
        return quantize_rows(self._framework, x, format, eps=float(eps))

    def fp8_per_token_group_dequant(
        self, codes: TensorT, scales: TensorT, group_size: int = 128, *, out_dtype: DTypeT | str | None = None
    ) -> TensorT:
        """The inverse of `fp8_per_token_group_quant`: `codes * scales`, as floats `[..., K]`.

        Args:
            codes: E4M3, `[..., K]`.
            scales: float32, `[..., ceil(K / group_size)]`.
            group_size: As it was given to the quantizer. Default: 128.
            out_dtype: Of the result. Default: float32.

        Example:
            >>> codes, scales = ql.functional.fp8_per_token_group_quant(randn(4, 256))
            >>> list(ql.functional.fp8_per_token_group_dequant(codes, scales).shape)
            [4, 256]
        """
        return dequantize(self._framework, _fp8_groups(group_size), (codes, scales), out_dtype)

    def fp8_per_channel_quant(self, weight: TensorT) -> tuple[TensorT, TensorT]:
        """Quantizes a weight to E4M3 codes `[N, K]` with float32 scales `[N, 1]`.

        Args:
            weight: Floats, `[N, K]` in torch and `[K, N]` in Paddle.

        Example:
            >>> codes, scales = ql.functional.fp8_per_channel_quant(nn.Linear(256, 64).weight)
            >>> list(codes.shape), list(scales.shape)
            ([64, 256], [64, 1])
        """
        return quantize_weight(self._framework, weight, _FP8_ROW)

    def fp8_per_channel_dequant(
        self, codes: TensorT, scales: TensorT, *, out_dtype: DTypeT | str | None = None
    ) -> TensorT:
        """The inverse of `fp8_per_channel_quant`: `codes * scales`, a weight in the framework's orientation.

        Args:
            codes: E4M3, `[N, K]`.
            scales: float32, `[N, 1]` or `[N]`.
            out_dtype: Of the result. Default: float32.

        Example:
            >>> codes, scales = ql.functional.fp8_per_channel_quant(nn.Linear(256, 256).weight)
            >>> list(ql.functional.fp8_per_channel_dequant(codes, scales).shape)
            [256, 256]
        """
        return dequantize(self._framework, _FP8_ROW, (codes, scales), out_dtype, is_weight=True)

    def fp8_per_block_quant(self, weight: TensorT) -> tuple[TensorT, TensorT]:
        """Quantizes a weight to E4M3 codes `[N, K]` with float32 scales `[ceil(N / 128), ceil(K / 128)]`.

        Args:
            weight: Floats, `[N, K]` in torch and `[K, N]` in Paddle.

        Example:
            >>> codes, scales = ql.functional.fp8_per_block_quant(nn.Linear(256, 64).weight)
            >>> list(codes.shape), list(scales.shape)
            ([64, 256], [1, 2])
        """
        return quantize_weight(self._framework, weight, _FP8_BLOCK)

    def fp8_per_block_dequant(
        self, codes: TensorT, scales: TensorT, *, out_dtype: DTypeT | str | None = None
    ) -> TensorT:
        """The inverse of `fp8_per_block_quant`: `codes * scales`, a weight in the framework's orientation.

        Args:
            codes: E4M3, `[N, K]`.
            scales: float32, `[ceil(N / 128), ceil(K / 128)]`.
            out_dtype: Of the result. Default: float32.

        Example:
            >>> codes, scales = ql.functional.fp8_per_block_quant(nn.Linear(256, 256).weight)
            >>> list(ql.functional.fp8_per_block_dequant(codes, scales).shape)
            [256, 256]
        """
        return dequantize(self._framework, _FP8_BLOCK, (codes, scales), out_dtype, is_weight=True)

    def int8_per_channel_quant(self, weight: TensorT) -> tuple[TensorT, TensorT]:
        """Quantizes a weight to symmetric int8 codes `[N, K]` with float32 scales `[N, 1]`.

        Args:
            weight: Floats, `[N, K]` in torch and `[K, N]` in Paddle.

        Example:
            >>> codes, scales = ql.functional.int8_per_channel_quant(nn.Linear(256, 64).weight)
            >>> list(codes.shape), list(scales.shape)
            ([64, 256], [64, 1])
        """
        return quantize_weight(self._framework, weight, _INT8_ROW)

    def int8_per_channel_dequant(
        self, codes: TensorT, scales: TensorT, *, out_dtype: DTypeT | str | None = None
    ) -> TensorT:
        """The inverse of `int8_per_channel_quant`: `codes * scales`, a weight in the framework's orientation.

        Args:
            codes: int8, `[N, K]`.
            scales: float32, `[N, 1]` or `[N]`.
            out_dtype: Of the result. Default: float32.

        Example:
            >>> codes, scales = ql.functional.int8_per_channel_quant(nn.Linear(256, 256).weight)
            >>> list(ql.functional.int8_per_channel_dequant(codes, scales).shape)
            [256, 256]
        """
        return dequantize(self._framework, _INT8_ROW, (codes, scales), out_dtype, is_weight=True)


def _fp8_groups(group_size: int) -> Format:
    if type(group_size) is not int or group_size <= 0 or group_size % 16:
        raise ValueError(f"group_size must be a positive multiple of 16, got {group_size!r}")
    return Format(E4M3, (1, group_size), "float32")
