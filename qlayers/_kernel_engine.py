"""Runs a back end's kernels on a framework's tensors: it allocates, and they compute."""

from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import TYPE_CHECKING

from qlayers._engine import Engine
from qlayers._framework import Device, Framework, Tensor
from shared_kernels.backend import SCRATCH_FLOATS, Backend, Given, Matrix
from shared_kernels.dlpack import ITEM_BYTES, View, merged_axes, pointer
from shared_kernels.formats import FLOAT_DTYPES, WHOLE, Format, Planes, TensorSpec, round_up

if TYPE_CHECKING:
    from qlayers._methods import Method

# x, the addresses of bias and y, and the stream
_Product = Callable[[Planes[View], int, int, int], None]


class KernelEngine(Engine):
    """A tensor whose view is in use stays in a local variable, or in `held`, until its kernel is launched."""

    def __init__(
        self, framework: Framework, device: Device, matrix: Matrix, method: "Method", backend: Backend
    ) -> None:
        super().__init__(framework, device, matrix, method)
        self._backend, self._prepack = backend, backend.prepack
        self._stream: Callable[[], int] = (
            int if device.platform == "cpu" else partial(framework.stream, device)
        )
        self._bound: dict[object, Callable[..., None]] = {}
        self._addresses: list[int] = []

    def quantize(
        self,
        source: Tensor,
        *,
        transposed: bool = False,
        scales: Tensor | None = None,
        outer: Tensor | None = None,
        eps: float = 0.0,
        into: Tensor | None = None,
    ) -> Planes[Tensor]:
        format, n, k = self.matrix[:3]
        given: Given = "scales" if scales is not None else "outer" if outer is not None else "nothing"
        provided = {"scales": into if scales is None else scales, "outer": outer}
        plain = self._allocate(format.planes(n, k))._replace(
            **{a: b for a, b in provided.items() if b is not None}
        )
        held: list[Tensor] = []
        if n and k:
            view = self.framework.view(source)
            view = self._as_matrix(view.T if transposed else view, held)
            self._quantize(format, view, self._views(plain), given, eps, held)
        else:
            for plane in plain.present():
                if plane is not scales and plane is not outer:
                    self.framework.clear(plane)
        return plain

    def dequantize(self, plain: Planes[Tensor], dtype: str, *, transposed: bool = False) -> Tensor:
        format, n, k = self.matrix[:3]
        out = self.framework.empty((k, n) if transposed else (n, k), dtype, self.device)
        held: list[Tensor] = []
        if n and k:
            view = self.framework.view(out)
            self._backend.dequantize(
                format, self._readable(plain, held), view.T if transposed else view, self._stream()
            )
        return out

    def resident(self, plain: Planes[Tensor]) -> Planes[Tensor]:
        if not self._prepack and all(view.is_dense for view in self._views(plain).present()):
            return plain
        resident = self._allocate(self._resident_specs())
        self.overwrite(resident, plain)
        return resident

    def overwrite(self, resident: Planes[Tensor], plain: Planes[Tensor]) -> None:
        held: list[Tensor] = []
        sources, targets = self._readable(plain, held), self._checked_views(resident)
        if self._prepack:
            self._prepack.pack(self.matrix, sources, targets.codes, self._stream())
        else:
            for source, target in zip(sources.present(), targets.present(), strict=True):
                self._backend.copy(source, self._as_matrix(target, held), self._stream())

    def plain(self, resident: Planes[Tensor]) -> Planes[Tensor]:
        packed = self._checked_views(resident).codes
        if not self._prepack:
            return resident
        format, n, k = self.matrix[:3]
        plain = self._allocate(format.planes(n, k))
        self._prepack.unpack(self.matrix, packed, self._views(plain), self._stream())
        return plain

    def linear(
        self, resident: Planes[Tensor], x: Tensor, bias: Tensor | None, input_scale: Tensor | None = None
    ) -> Tensor:
        framework, (_, n, _, activations, _) = self.framework, self.matrix
        try:
            view, bias_view = framework.view(x), None if bias is None else framework.view(bias)
        except Exception:
            self._check_operands(x, bias)
            raise
        # Operands are checked in full once for each kind that comes.
        kind = view.device, view.dtype, view.shape[-1:], bias_view and bias_view[1:]
        run = self._bindings(resident).get(kind)
        if run is None:
            self._check_operands(x, bias)
            weight = self._checked_views(resident)
            self._bound[kind] = (
                self._bind_product(weight, activations, view.dtype)
                if activations
                else self._backend.gemm(self.matrix, weight, view.dtype, view.dtype)
            )
            run = self._bound[kind]

        y = framework.empty((*view.shape[:-1], n), view.dtype, self.device)
        if 0 in view.shape:
            return y
        held: list[Tensor] = []
        bias_address = self._dense_address(bias_view, held) if bias_view else 0
        if activations:
            run(
                self._quantize_input(activations, view, input_scale, held),
                bias_address,
                pointer(y),
                self._stream(),
            )
        else:
            run(*self._aligned(view, held), bias_address, pointer(y), self._stream())
        return y

    def quantized_linear(
        self, resident: Planes[Tensor], x_format: Format, x: Planes[Tensor], bias: Tensor | None, dtype: str
    ) -> Tensor:
        run = self._bindings(resident).get((x_format, dtype))
        if run is None:
            run = self._bound[x_format, dtype] = self._bind_product(
                self._checked_views(resident), x_format, dtype
            )
        tokens = x.codes.shape[0]
        y = self.framework.empty((tokens, self.matrix.n), dtype, self.device)
        if not tokens:
            return y
        held: list[Tensor] = []
        views = self._views(x)
        assert views.scales
        address, _, stride = self._aligned(views.codes, held)
        views = views._replace(
            codes=views.codes._replace(pointer=address, strides=(stride, 1)),
            scales=self._gather(views.scales.T, held).T,
        )
        bias_address = 0 if bias is None else self._dense_address(self.framework.view(bias), held)
        run(views, bias_address, pointer(y), self._stream())
        return y

    def _bindings(self, resident: Planes[Tensor]) -> dict[object, Callable[..., None]]:
        # A framework may move a tensor's memory, as torch does to share it between processes.
        addresses = [pointer(plane) for plane in resident if plane is not None]
        if addresses != self._addresses:
            self._bound, self._addresses = {}, addresses
        return self._bound

    def _bind_product(self, weight: Planes[View], x_format: Format, dtype: str) -> _Product:
        """The product with quantized activations: by a kernel made for them, or after decoding them."""
        backend, k = self._backend, self.matrix.k
        if direct := backend.quantized_gemm(self.matrix, weight, x_format, dtype):

            def multiply(x: Planes[View], bias: int, y: int, stream: int) -> None:
                codes, scales = x.codes, x.scales
                assert scales
                direct(
                    codes.pointer,
                    codes.shape[0],
                    codes.strides[0],
                    bias,
                    y,
                    stream,
                    scales.pointer,
                    scales.strides[1],
                )

            return multiply

        # A small float times a small scale is exact in bf16, and anything else needs float32.
        exact = "float32" if x_format.outer_scale or x_format.scale_dtype in FLOAT_DTYPES else "bfloat16"
        gemm = backend.gemm(self.matrix, weight, exact, dtype)
        allocate = partial(_padded, self.framework, self.device)

        def decode_and_multiply(x: Planes[View], bias: int, y: int, stream: int) -> None:
            held: list[Tensor] = []
            values = allocate(x.codes.shape[0], k, exact, held)
            backend.dequantize(x_format, x, values, stream)
            gemm(values.pointer, values.shape[0], values.strides[0], bias, y, stream)

        return decode_and_multiply

    def _quantize_input(
        self, format: Format, x: View, scale: Tensor | None, held: list[Tensor]
    ) -> Planes[View]:
        """One allocation holds all planes, laid out as a QuantizedGemm wants them."""
        x = self._as_matrix(x, held)
        size, planes = _input_layout(format, *x.shape, x.device)
        held.append(self.framework.empty((size,), "uint8", self.device))
        base = pointer(held[-1])
        planes = planes.map(lambda view: View(base + view[0], *view[1:]))
        given: Given = "nothing" if scale is None else "outer" if format.outer_scale else "scales"
        if given == "outer":
            planes = planes._replace(outer=View(pointer(scale), x.device, "float32", (1,), (1,)))
        elif given == "scales":
            planes = planes._replace(scales=View(pointer(scale), x.device, "float32", (1, 1), (1, 16)))
        self._quantize(format, x, planes, given, 0.0, held)
        return planes

    def _quantize(
        self, format: Format, source: View, out: Planes[View], given: Given, eps: float, held: list[Tensor]
    ) -> None:
        scratch = 0
        if given == "nothing" and (format.outer_scale or format.block == (WHOLE, WHOLE)):
            held.append(self.framework.empty((SCRATCH_FLOATS,), "float32", self.device))
            scratch = pointer(held[-1])
        self._backend.quantize(format, source, out, self._stream(), given, eps, scratch)

    def _as_matrix(self, view: View, held: list[Tensor]) -> View:
        if len(view.shape) == 2:
            return view
        leading = merged_axes(view.shape[:-1], view.strides[:-1]) or [(1, view.shape[-1])]
        if len(leading) > 1:
            return self._gather(view, held)
        return view._replace(shape=(leading[0][0], view.shape[-1]), strides=(leading[0][1], view.strides[-1]))

    def _aligned(self, x: View, held: list[Tensor]) -> tuple[int, int, int]:
        """The address, number and stride of x's rows, copied if a GEMM cannot read them as they lie."""
        alignment = self._backend.x_alignment
        tokens, stride = _rows(x.shape, x.strides, x.dtype, alignment)
        if stride and x.pointer % alignment == 0:
            return x.pointer, tokens, stride
        copy = self._gather(x, held)
        return copy.pointer, tokens, copy.strides[0]

    def _dense_address(self, vector: View, held: list[Tensor]) -> int:
        return (vector if vector.strides == (1,) else self._gather(vector, held)).pointer

    def _readable(self, plain: Planes[Tensor], held: list[Tensor]) -> Planes[View]:
        views = self._views(plain)
        return views if views.codes.strides[1] == 1 else views._replace(codes=self._gather(views.codes, held))

    def _gather(self, source: View, held: list[Tensor]) -> View:
        copy = _padded(
            self.framework, self.device, prod(source.shape[:-1]), source.shape[-1], source.dtype, held
        )
        self._backend.copy(source, copy, self._stream())
        return copy

    def _resident_specs(self) -> Planes[TensorSpec]:
        format, n, k = self.matrix[:3]
        if self._prepack:
            return Planes(TensorSpec((self._prepack.size(self.matrix),), "uint8"))
        return format.planes(n, k)

    def _checked_views(self, resident: Planes[Tensor]) -> Planes[View]:
        self._check_resident(resident, self._resident_specs())
        return self._views(resident)

    def _views(self, planes: Planes[Tensor]) -> Planes[View]:
        return planes.map(self.framework.view)


def _padded(
    framework: Framework, device: Device, rows: int, columns: int, dtype: str, held: list[Tensor]
) -> View:
    """A new matrix with dense, aligned rows."""
    stride = round_up(columns, 16)
    held.append(framework.empty((rows, stride), dtype, device))
    return framework.view(held[-1])._replace(shape=(rows, columns), strides=(stride, 1))


@lru_cache(maxsize=4096)
def _rows(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, alignment: int) -> tuple[int, int]:
    """How many tokens x has, and their stride; 0 where a kernel cannot read them as they lie."""
    leading = merged_axes(shape[:-1], strides[:-1])
    stride = leading[0][1] if leading else round_up(shape[-1], 16)
    readable = len(leading) <= 1 and strides[-1] == 1 and stride >= shape[-1]
    return prod(shape[:-1]), stride if readable and stride * ITEM_BYTES[dtype] % alignment == 0 else 0


@lru_cache(maxsize=4096)
def _input_layout(format: Format, tokens: int, k: int, device: tuple[int, int]) -> tuple[int, Planes[View]]:
    """The bytes that quantized activations take, and their planes as offsets into those."""
    codes, scales, _, outer = format.planes(tokens, k)
    assert scales
    row, column = round_up(codes.shape[1], 16), round_up(scales.shape[0], 16)
    outer_at = tokens * row + column * scales.shape[1] * ITEM_BYTES[scales.dtype]
    return outer_at + 4, Planes(
        View(0, device, codes.dtype, codes.shape, (row, 1)),
        View(tokens * row, device, scales.dtype, scales.shape, (1, column)),
        outer=outer and View(outer_at, device, outer.dtype, outer.shape, (1,)),
    )
