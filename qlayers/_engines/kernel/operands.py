"""Lays operands out as a back end's kernels want them."""

from functools import lru_cache
from math import prod

from qlayers._framework.protocol import Device, Framework, Tensor
from shared_kernels.backend import SCRATCH_FLOATS, Backend, Given
from shared_kernels.dlpack import ITEM_BYTES, View, merged_axes, pointer
from shared_kernels.formats import WHOLE, Format, QuantTensors, exact_dtype, round_up, spans_rows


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

    def gather(self, source: View) -> View:
        copy = self._padded(prod(source.shape[:-1]), source.shape[-1], source.dtype)
        self._backend.copy(source, copy, self.stream)
        return copy

    def quantize(
        self, format: Format, source: View, out: QuantTensors[View], given: Given, eps: float
    ) -> None:
        scratch = 0
        if given == "nothing" and spans_rows(format):
            scratch = pointer(self._new((SCRATCH_FLOATS,), "float32"))
        self._backend.quantize(format, source, out, self.stream, given, eps, scratch)

    def quantize_input(self, format: Format, x: View, scale: Tensor | None) -> QuantTensors[View]:
        """One allocation holds all tensors, laid out as a QuantizedGemm wants them.

        The static `scale` is a dense vector: of one item, or of one for each row if the format has that.
        """
        x = self.as_matrix(x)
        size, tensors = input_layout(format, *x.shape, x.device)
        base = pointer(self._new((size,), "uint8"))
        tensors = tensors.map(lambda view: View(base + view[0], *view[1:]))
        given: Given = "nothing" if scale is None else "outer" if format.outer_scale else "scales"
        if given == "outer":
            assert tensors.outer
            tensors = tensors._replace(outer=tensors.outer._replace(pointer=pointer(scale)))
        elif given == "scales" and format.block[0] == WHOLE:
            tensors = tensors._replace(scales=View(pointer(scale), x.device, "float32", (1, 1), (1, 16)))
        elif given == "scales":  # A kernel may read past the last row, so they move to where it can.
            assert tensors.scales
            self._backend.copy(self._framework.view(scale), tensors.scales.T, self.stream)
        self.quantize(format, x, tensors, given, 0.0)
        return tensors

    def quantized_input(self, x: QuantTensors[Tensor]) -> QuantTensors[View]:
        """Plain tensors as a QuantizedGemm wants them."""
        views = x.map(self._framework.view)
        assert views.scales
        return views._replace(codes=self.aligned_matrix(views.codes), scales=self.gather(views.scales.T).T)

    def decode(self, format: Format, x: QuantTensors[View], k: int) -> View:
        values = self._padded(x.codes.shape[0], k, exact_dtype(format))
        self._backend.dequantize(format, x, values, self.stream)
        return values

    def _padded(self, rows: int, columns: int, dtype: str) -> View:
        """A new matrix with dense, aligned rows."""
        stride = round_up(columns, 16)
        view = self._framework.view(self._new((rows, stride), dtype))
        return view._replace(shape=(rows, columns), strides=(stride, 1))

    def _new(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        self._held.append(self._framework.empty(shape, dtype, self._device))
        return self._held[-1]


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
