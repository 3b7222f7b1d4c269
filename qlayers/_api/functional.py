"""`ql.functional`: quantizers, their inverses and FP8 products, on bare tensors."""

from dataclasses import replace
from numbers import Real
from typing import Generic, Literal, get_args

from qlayers._api import functional_paddle
from qlayers._api.functional_codes import dequantize, quantize_rows, quantize_to_columns, quantize_weight
from qlayers._api.functional_gemm import gemm, weight_only_gemm
from qlayers._config.schemes import ACTIVATIONS, ELEMENTS, SCHEMES
from qlayers._framework.protocol import DTypeT, Framework, TensorT
from shared_kernels.formats import E4M3, Format, ScaleRounding

_FP8_TENSOR, _FP8_ROW = ACTIVATIONS["fp8_per_tensor"], ACTIVATIONS["fp8_per_token"]
_FP8_BLOCK = Format(E4M3, (128, 128), "float32")
_INT8_ROW = ACTIVATIONS["int8_per_token"]


class Functional(Generic[TensorT, DTypeT]):
    """Quantizers return `(codes, scales)`, and each `*_dequant` takes them back, by default to float32.

    `x` is `[..., K]`. A float `weight` is `[N, K]` in torch and `[K, N]` in Paddle; its codes are
    `[N, K]` in both. Any input may be empty or strided, and none is changed.
    """

    def __init__(self, framework: Framework) -> None:
        self._framework = framework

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

    def fp8_gemm(
        self,
        a: TensorT,
        a_scale: TensorT,
        b: TensorT,
        b_scale: TensorT,
        bias: TensorT | None = None,
        out_dtype: DTypeT | str | None = None,
    ) -> TensorT:
        """Computes `a @ b.T + bias`, `[..., N]`, from FP8 codes. The scales' shapes say what they cover.

        Args:
            a: E4M3, `[..., K]`.
            a_scale: float32: one element, `[..., 1]` or `[..., ceil(K / 128)]`.
            b: E4M3, `[N, K]`.
            b_scale: float32: one element, `[N, 1]`, `[N, ceil(K / 128)]`, or one for each 128x128 block.
            bias: `[N]`, in the result's dtype. Default: none.
            out_dtype: Of the result. Default: the bias's dtype, or else bfloat16.

        Example:
            >>> a, a_scale = ql.functional.fp8_per_token_quant(randn(4, 256))
            >>> b, b_scale = ql.functional.fp8_per_channel_quant(nn.Linear(256, 64).weight)
            >>> list(ql.functional.fp8_gemm(a, a_scale, b, b_scale).shape)
            [4, 64]
        """
        return gemm(self._framework, a, a_scale, b, b_scale, bias, out_dtype)

    def fp8_weight_only_gemm(
        self, x: TensorT, b: TensorT, b_scale: TensorT, bias: TensorT | None = None
    ) -> TensorT:
        """Computes `x @ b.T + bias`, `[..., N]`, in x's dtype. Gradients reach x and the bias.

        Args:
            x: Floats, `[..., K]`.
            b: E4M3, `[N, K]`.
            b_scale: float32: one element, `[N, 1]`, `[N, ceil(K / 128)]`, or one for each 128x128 block.
            bias: `[N]`, in x's dtype. Default: none.

        Example:
            >>> b, b_scale = ql.functional.fp8_per_channel_quant(nn.Linear(256, 64).weight)
            >>> list(ql.functional.fp8_weight_only_gemm(randn(4, 256), b, b_scale).shape)
            [4, 64]
        """
        return weight_only_gemm(self._framework, x, b, b_scale, bias)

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
        return functional_paddle.weight_quantize(self._framework, x, algo, arch, group_size)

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
        return functional_paddle.weight_dequantize(
            self._framework, x, scale, algo, out_dtype, group_size, arch
        )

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
        return functional_paddle.weight_only_linear(self._framework, *operands, arch, group_size)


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
