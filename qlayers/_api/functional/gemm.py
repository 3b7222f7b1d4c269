"""Products with an FP8 matrix that belongs to no layer."""

from functools import partial

from qlayers._api.functional.codes import (
    Functions,
    check_beside,
    check_codes,
    check_matrix,
    match_scales,
    result_dtype,
)
from qlayers._engines.engine import check_operands
from qlayers._engines.selection import make_engine
from qlayers._framework.protocol import Device, DTypeT, Framework, Tensor, TensorT, check_shape, check_tensor
from shared_kernels.backend import Matrix
from shared_kernels.formats import E4M3, FLOAT_DTYPES, WHOLE, Format, QuantTensors

# Where a shape of scales fits two of these, they mean the same, and the first has the faster kernel.
_A_FORMATS = [Format(E4M3, block, "float32") for block in ((WHOLE, WHOLE), (1, WHOLE), (1, 128))]
_B_FORMATS = [Format(E4M3, block, "float32") for block in ((WHOLE, WHOLE), (1, WHOLE), (128, 128), (1, 128))]


class Fp8Products(Functions[TensorT, DTypeT]):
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


def gemm(
    framework: Framework,
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_dtype: object,
) -> Tensor:
    b_format, weight = _weight(framework, b, b_scale)
    (n, k), device = b.shape, framework.device(b)
    check_beside(framework, a, "a", E4M3.storage, device)
    if list(a.shape[-1:]) != [k]:
        raise ValueError(f"a must have shape [..., {k}] to match b {[n, k]}, got {list(a.shape)}")
    a_format, x = match_scales(framework, _A_FORMATS, QuantTensors(a, a_scale), k, "a_scale")
    if bias is not None:
        check_tensor(framework, bias, "bias", FLOAT_DTYPES)
    dtype = result_dtype(framework, out_dtype, "bfloat16" if bias is None else framework.dtype(bias))
    if bias is not None:
        check_beside(framework, bias, "bias", dtype, device)
        check_shape(bias, "bias", [n])

    shape = (*a.shape[:-1], n)
    if 0 in (*shape, k):
        return _empty_sum(framework, shape, dtype, device, bias)
    engine = make_engine(framework, device, Matrix(b_format, n, k, a_format), None)
    return framework.reshape(engine.fp8_linear(weight, x, bias, dtype), shape)


def weight_only_gemm(
    framework: Framework, x: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None
) -> Tensor:
    format, weight = _weight(framework, b, b_scale)
    (n, k), device = b.shape, framework.device(b)
    check_operands(framework, device, n, k, x, bias)
    if 0 in (n, k):
        return _empty_sum(framework, (*x.shape[:-1], n), framework.dtype(x), device, bias)
    engine = make_engine(framework, device, Matrix(format, n, k), None)
    multiply = partial(engine.linear, engine.resident(weight))
    if framework.needs_gradient(x, bias):
        dequantize = partial(engine.dequantize, weight, transposed=framework.transposed)
        return framework.with_gradient(multiply, dequantize, x, bias)
    return multiply(x, bias)


def _weight(framework: Framework, b: Tensor, b_scale: Tensor) -> tuple[Format, QuantTensors[Tensor]]:
    check_codes(framework, b, "b", _B_FORMATS[0])
    check_matrix(b, "b")
    return match_scales(framework, _B_FORMATS, QuantTensors(b, b_scale), b.shape[1], "b_scale")


def _empty_sum(
    framework: Framework, shape: tuple[int, ...], dtype: str, device: Device, bias: Tensor | None
) -> Tensor:
    """What is left of a product with an empty side: the bias."""
    if bias is not None and 0 not in shape:
        return framework.copy(bias.expand(list(shape)))
    y = framework.empty(shape, dtype, device)
    framework.clear(y)
    return y
