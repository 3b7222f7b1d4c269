"""Lays operands out as a back end's kernels want them."""

from collections.abc import Callable
from functools import lru_cache
from math import prod

from qlayers._framework.protocol import Device, Framework, Tensor
from shared_kernels.backend import SCRATCH_FLOATS, Backend, Given, Matrix, Values, decode
from shared_kernels.dlpack import ITEM_BYTES, View, merged_axes, pointer
from shared_kernels.formats import WHOLE, Format, QuantTensors, T, round_up, spans_rows
from shared_kernels.mapping import Quantizing


class Operands:
    """One call's stream and temporaries. Its views are good for as long as it lives."""

    __slots__ = "_backend", "_device", "_framework", "_held", "stream"

    def __init__(self, framework: Framework, device: Device, backend: Backend) -> None:
        self._framework, self._device, self._backend = framework, device, backend
        self.stream = 0 if device.platform == "cpu" else framework.stream(device)
        self._held: list[Tensor] = []

    def as_matrix(self, view: View) -> View:
        if len(view.shape) == 2:
            return view
        leading = merged_axes(view.shape[:-1], view.strides[:-1]) or [(1, view.shape[-1])]
        if len(leading) > 1:
            return self.gather(view)
        return view._replace(shape=(leading[0][0], view.shape[-1]), strides=(leading[0][1], view.strides[-1]))

    def aligned(self, x: View) -> tuple[int, int, int]:
        """The address, number and stride of x's rows, copied if a GEMM cannot read them as they lie."""
        alignment = self._backend.x_alignment
        tokens, stride = readable_rows(x.shape, x.strides, x.dtype, alignment)
        if stride and x.pointer % alignment == 0:
            return x.pointer, tokens, stride
        copy = self.gather(x)
        return copy.pointer, tokens, copy.strides[0]

    def aligned_matrix(self, x: View) -> View:
        address, tokens, stride = self.aligned(x)
        return View(address, x.device, x.dtype, (tokens, x.shape[-1]), (stride, 1))

    def dense_address(self, vector: View) -> int:
        return (vector if vector.strides == (1,) else self.gather(vector)).pointer

    def readable(self, plain: QuantTensors[Tensor]) -> QuantTensors[View]:
        views = plain.map(self._framework.view)
        return views if views.codes.strides[1] == 1 else views._replace(codes=self.gather(views.codes))

    def plain_weight(self, plain: QuantTensors[Tensor]) -> QuantTensors[View]:
        """As `Backend.plain_gemm` wants it."""
        codes, scales, *_ = plain.map(self._framework.view)
        assert scales
        if not scales.is_dense:
            source, scales = scales, self._framework.view(self._new(scales.shape, scales.dtype))
            self._backend.copy(source, scales, self.stream)
        return QuantTensors(self.aligned_matrix(codes), scales)

    def gather(self, source: View) -> View:
        copy = self._padded(prod(source.shape[:-1]), source.shape[-1], source.dtype)
        self._backend.copy(source, copy, self.stream)
        return copy

    def scratch_for(self, format: Format, given: Given) -> int:
        needed = given == "nothing" and spans_rows(format)
        return pointer(self._new((SCRATCH_FLOATS,), "float32")) if needed else 0

    def values(self, tokens: int, k: int, decoded: str | Format) -> Values:
        return Values(self._padded(tokens, k, dtype_of(decoded)), isinstance(decoded, str))

    def quantize_input(
        self,
        format: Format,
        x: View,
        scale: Tensor | None,
        values: Values | None = None,
        ahead: Callable[[Quantizing | None], bool] | None = None,
    ) -> QuantTensors[View]:
        """One allocation holds all tensors, laid out as a QuantizedGemm wants them. See `as_operand`.

        The static `scale` is a dense vector: of one item, or of one for each row if the format has that.
        `ahead` is a launch that must come first, and may do this work as well.
        """
        x = self.as_matrix(x)
        size, tensors = input_layout(format, *x.shape, x.device)
        base = pointer(self._new((size,), "uint8"))
        tensors = tensors.map(lambda view: View(base + view[0], *view[1:]))
        given = given_by(format, scale is not None)
        if ahead and ahead(Quantizing(format, x, tensors, values) if given == "nothing" else None):
            return as_operand(tensors, values)
        if given == "outer":
            assert tensors.outer
            tensors = tensors._replace(outer=tensors.outer._replace(pointer=pointer(scale)))
        elif given == "scales" and format.block[0] == WHOLE:
            tensors = tensors._replace(scales=static_scale(self._framework.view(scale)))
        elif given == "scales":  # A kernel may read past the last row, so they move to where it can.
            assert tensors.scales
            self._backend.copy(self._framework.view(scale), tensors.scales.T, self.stream)
        quantize = self._backend.quantizer(format, x, tensors, given, values)
        views = x, tensors.codes, tensors.scales, tensors.outer, values and values.view
        quantize(
            *(view.pointer if view else 0 for view in views), self.scratch_for(format, given), self.stream
        )  # type: ignore[call-arg]
        return as_operand(tensors, values)

    def quantized_input(
        self, format: Format, x: QuantTensors[Tensor], values: Values | None
    ) -> QuantTensors[View]:
        """The same for plain tensors."""
        views = x.map(self._framework.view)
        assert views.scales
        views = views._replace(codes=self.aligned_matrix(views.codes), scales=self.gather(views.scales.T).T)
        if values:
            decode(self._backend, format, views, values, self.stream)
        return as_operand(views, values)

    def _padded(self, rows: int, columns: int, dtype: str) -> View:
        """A new matrix with dense, aligned rows."""
        stride = round_up(columns, 16)
        view = self._framework.view(self._new((rows, stride), dtype))
        return view._replace(shape=(rows, columns), strides=(stride, 1))

    def _new(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        self._held.append(self._framework.empty(shape, dtype, self._device))
        return self._held[-1]


def bind_or_decode(
    bind: Callable[[str | Format], T | None],
    backend: Backend,
    matrix: Matrix,
    x_format: Format | None,
    dtype: str,
) -> tuple[T, str | Format | None]:
    """A kernel for x as it comes, or else for what it is then decoded to."""
    if gemm := bind(x_format or dtype):
        return gemm, None
    assert x_format
    gemm = bind(decoded := backend.x_values(matrix, x_format, dtype))
    assert gemm
    return gemm, decoded


def static_scale(scale: View) -> View:
    """As a QuantizedGemm takes a scale for the whole of x."""
    return scale._replace(shape=(1, 1), strides=(1, 16))


def given_by(format: Format, static: bool) -> Given:
    return "nothing" if not static else "outer" if format.outer_scale else "scales"


def dtype_of(x: str | Format) -> str:
    return x if isinstance(x, str) else x.element.name


def as_operand(x: QuantTensors[View], values: Values | None) -> QuantTensors[View]:
    """What a GEMM takes: the codes and scales, or their `values` as codes, with any scale that those lack."""
    if not values:
        return x
    outer = x.outer and x.outer._replace(shape=(*x.outer.shape, 1), strides=(1, 16))
    return QuantTensors(values.view, None if values.scaled else outer or x.scales)


@lru_cache(maxsize=4096)
def readable_rows(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, alignment: int
) -> tuple[int, int]:
    """How many tokens x has, and their stride; 0 where a kernel cannot read them as they lie."""
    leading = merged_axes(shape[:-1], strides[:-1])
    stride = leading[0][1] if leading else round_up(shape[-1], 16)
    readable = len(leading) <= 1 and strides[-1] == 1 and stride >= shape[-1]
    return prod(shape[:-1]), stride if readable and stride * ITEM_BYTES[dtype] % alignment == 0 else 0


@lru_cache(maxsize=4096)
def input_layout(
    format: Format, tokens: int, k: int, device: tuple[int, int]
) -> tuple[int, QuantTensors[View]]:
    """The bytes that quantized activations take, and their tensors as offsets into those."""
    codes, scales, _, outer = format.tensor_specs(tokens, k)
    assert scales
    row, column = round_up(codes.shape[1], 16), round_up(scales.shape[0], 16)
    outer_at = tokens * row + column * scales.shape[1] * ITEM_BYTES[scales.dtype]
    return outer_at + 4, QuantTensors(
        View(0, device, codes.dtype, codes.shape, (row, 1)),
        View(tokens * row, device, scales.dtype, scales.shape, (1, column)),
        outer=outer and View(outer_at, device, outer.dtype, outer.shape, (1,)),
    )
