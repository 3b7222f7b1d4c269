"""Runs a back end's kernels on a framework's tensors: it allocates, and they compute."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from qlayers._engine import Engine
from qlayers._framework import Device, Framework, Tensor
from qlayers._kernel_staging import Staging, exact_dtype
from qlayers._mapping.dispatcher import Dispatcher, KernelDispatcher
from qlayers._mapping.kernel_product import Bindings, KernelProduct
from qlayers._mapping.product import Product, Request
from shared_kernels.backend import Given, MappingBackend, Matrix
from shared_kernels.dlpack import View, pointer
from shared_kernels.formats import Format, Planes, TensorSpec

if TYPE_CHECKING:
    from qlayers._methods import Method

# x, and the addresses of bias and y
_QuantizedProduct = Callable[[Staging, Planes[View], int, int], None]


class KernelEngine(Engine):
    """A tensor whose view is in use stays in a local variable or a Staging until its kernel is launched."""

    def __init__(
        self, framework: Framework, device: Device, matrix: Matrix, method: "Method", backend: MappingBackend
    ) -> None:
        super().__init__(framework, device, matrix, method)
        self._backend, self._prepack = backend, backend.prepack
        self._stage = partial(Staging, framework, device, backend)
        self._bound: dict[object, Callable[..., None]] = {}
        self._addresses: list[int] = []
        self._mapped = Bindings(backend)

    def _quantize(
        self,
        source: Tensor,
        transposed: bool,
        scales: Tensor | None,
        outer: Tensor | None,
        eps: float,
        into: Tensor | None,
    ) -> Planes[Tensor]:
        format, n, k = self.matrix[:3]
        given: Given = "scales" if scales is not None else "outer" if outer is not None else "nothing"
        provided = {"scales": into if scales is None else scales, "outer": outer}
        plain = self._allocate(format.planes(n, k))._replace(
            **{a: b for a, b in provided.items() if b is not None}
        )
        if n and k:
            stage, view = self._stage(), self.framework.view(source)
            stage.quantize(
                format, stage.as_matrix(view.T if transposed else view), self._views(plain), given, eps
            )
        else:
            for plane in plain.present():
                if plane is not scales and plane is not outer:
                    self.framework.clear(plane)
        return plain

    def _dequantize(self, plain: Planes[Tensor], dtype: str, transposed: bool) -> Tensor:
        format, n, k = self.matrix[:3]
        out = self.framework.empty((k, n) if transposed else (n, k), dtype, self.device)
        if n and k:
            stage, view = self._stage(), self.framework.view(out)
            self._backend.dequantize(
                format, stage.readable(plain), view.T if transposed else view, stage.stream
            )
        return out

    def resident(self, plain: Planes[Tensor]) -> Planes[Tensor]:
        if not self._prepack and all(view.is_dense for view in self._views(plain).present()):
            return plain
        resident = self._allocate(self.resident_specs())
        self.overwrite(resident, plain)
        return resident

    def overwrite(self, resident: Planes[Tensor], plain: Planes[Tensor]) -> None:
        stage, targets = self._stage(), self._checked_views(resident)
        sources = stage.readable(plain)
        if self._prepack:
            self._prepack.pack(self.matrix, sources, targets.codes, stage.stream)
        else:
            for source, target in zip(sources.present(), targets.present(), strict=True):
                self._backend.copy(source, stage.as_matrix(target), stage.stream)

    def plain(self, resident: Planes[Tensor]) -> Planes[Tensor]:
        packed = self._checked_views(resident).codes
        if not self._prepack:
            return resident
        format, n, k = self.matrix[:3]
        plain = self._allocate(format.planes(n, k))
        self._prepack.unpack(self.matrix, packed, self._views(plain), self._stage().stream)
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
        stage = self._stage()
        bias_address = stage.dense_address(bias_view) if bias_view else 0
        if activations:
            run(stage, stage.quantize_input(activations, view, input_scale), bias_address, pointer(y))
        else:
            run(*stage.aligned(view), bias_address, pointer(y), stage.stream)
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
        stage = self._stage()
        bias_address = 0 if bias is None else stage.dense_address(self.framework.view(bias))
        run(stage, stage.quantized_input(x), bias_address, pointer(y))
        return y

    def product(self, request: Request) -> Product:
        return KernelProduct(self, request, self._mapped)

    @cached_property
    def dispatcher(self) -> Dispatcher:
        if kernels := self._backend.dispatch:
            return KernelDispatcher(self.framework, self.device, kernels)
        return super().dispatcher

    def _bindings(self, resident: Planes[Tensor]) -> dict[object, Callable[..., None]]:
        # A framework may move a tensor's memory, as torch does to share it between processes.
        addresses = [pointer(plane) for plane in resident if plane is not None]
        if addresses != self._addresses:
            self._bound, self._addresses = {}, addresses
        return self._bound

    def _bind_product(self, weight: Planes[View], x_format: Format, dtype: str) -> _QuantizedProduct:
        """The product with quantized activations: by a kernel made for them, or after decoding them."""
        backend, k = self._backend, self.matrix.k
        if direct := backend.quantized_gemm(self.matrix, weight, x_format, dtype):

            def multiply(stage: Staging, x: Planes[View], bias: int, y: int) -> None:
                codes, scales = x.codes, x.scales
                assert scales
                direct(
                    codes.pointer,
                    codes.shape[0],
                    codes.strides[0],
                    bias,
                    y,
                    stage.stream,
                    scales.pointer,
                    scales.strides[1],
                )

            return multiply

        gemm = backend.gemm(self.matrix, weight, exact_dtype(x_format), dtype)

        def decode_and_multiply(stage: Staging, x: Planes[View], bias: int, y: int) -> None:
            values = stage.decode(x_format, x, k)
            gemm(values.pointer, values.shape[0], values.strides[0], bias, y, stage.stream)

        return decode_and_multiply

    def resident_specs(self) -> Planes[TensorSpec]:
        if self._prepack:
            return Planes(TensorSpec((self._prepack.size(self.matrix),), "uint8"))
        return super().resident_specs()

    def _checked_views(self, resident: Planes[Tensor]) -> Planes[View]:
        self.check_resident(resident)
        return self._views(resident)

    def _views(self, planes: Planes[Tensor]) -> Planes[View]:
        return planes.map(self.framework.view)
