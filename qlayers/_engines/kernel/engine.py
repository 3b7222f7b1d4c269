"""Runs a back end's kernels on a framework's tensors: it allocates, and they compute."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from qlayers._engines.engine import Dispatcher, Engine, ExpertMatmul, ExpertRequest, Method
from qlayers._engines.fallback.dispatcher import FrameworkDispatcher
from qlayers._engines.kernel.dispatcher import KernelDispatcher
from qlayers._engines.kernel.experts import Bindings, KernelExpertMatmul
from qlayers._engines.kernel.operands import Operands
from qlayers._engines.kernel.shortcut import Shortcut, shortcut_for
from qlayers._framework.protocol import Device, Framework, Tensor
from shared_kernels.backend import Given, ManyKernels, MappingBackend, Matrix
from shared_kernels.dlpack import View, pointer
from shared_kernels.formats import Format, QuantTensors, TensorSpec, exact_dtype

_MOST_SHORTCUTS = 128  # for one layer, each for a shape of x


class _Bound(NamedTuple):
    gemm: Callable[..., None]  # a Gemm or a QuantizedGemm
    decoded: Format | None = None  # that of x, if no kernel takes its codes


class KernelEngine(Engine):
    """A tensor whose view is in use stays in a local variable or a Staging until its kernel is launched."""

    def __init__(
        self, framework: Framework, device: Device, matrix: Matrix, method: Method, backend: MappingBackend
    ) -> None:
        super().__init__(framework, device, matrix, method)
        self._backend, self._prepack = backend, backend.prepack
        self._stage = partial(Operands, framework, device, backend)
        self._bound: dict[object, _Bound] = {}
        self._shortcuts: dict[object, Shortcut | None] = {}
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
    ) -> QuantTensors[Tensor]:
        format, n, k = self.matrix[:3]
        given: Given = "scales" if scales is not None else "outer" if outer is not None else "nothing"
        provided = {"scales": into if scales is None else scales, "outer": outer}
        plain = self._allocate(format.tensor_specs(n, k))._replace(
            **{a: b for a, b in provided.items() if b is not None}
        )
        if n and k:
            stage, view = self._stage(), self.framework.view(source)
            stage.quantize(
                format, stage.as_matrix(view.T if transposed else view), self._views(plain), given, eps
            )
        else:
            for tensor in plain.present():
                if tensor is not scales and tensor is not outer:
                    self.framework.clear(tensor)
        return plain

    def _dequantize(self, plain: QuantTensors[Tensor], dtype: str, transposed: bool) -> Tensor:
        format, n, k = self.matrix[:3]
        out = self.framework.empty((k, n) if transposed else (n, k), dtype, self.device)
        if n and k:
            stage, view = self._stage(), self.framework.view(out)
            self._backend.dequantize(
                format, stage.readable(plain), view.T if transposed else view, stage.stream
            )
        return out

    def resident(self, plain: QuantTensors[Tensor]) -> QuantTensors[Tensor]:
        if not self._prepack and all(view.is_dense for view in self._views(plain).present()):
            return plain
        resident = self._allocate(self.resident_specs())
        self.overwrite(resident, plain)
        return resident

    def overwrite(self, resident: QuantTensors[Tensor], plain: QuantTensors[Tensor]) -> None:
        stage, targets = self._stage(), self._checked_views(resident)
        sources = stage.readable(plain)
        if self._prepack:
            self._prepack.pack(self.matrix, sources, targets.codes, stage.stream)
        else:
            for source, target in zip(sources.present(), targets.present(), strict=True):
                self._backend.copy(source, stage.as_matrix(target), stage.stream)

    def plain(self, resident: QuantTensors[Tensor]) -> QuantTensors[Tensor]:
        packed = self._checked_views(resident).codes
        if not self._prepack:
            return resident
        format, n, k = self.matrix[:3]
        plain = self._allocate(format.tensor_specs(n, k))
        self._prepack.unpack(self.matrix, packed, self._views(plain), self._stage().stream)
        return plain

    def linear(
        self,
        resident: QuantTensors[Tensor],
        x: Tensor,
        bias: Tensor | None,
        input_scale: Tensor | None = None,
    ) -> Tensor:
        framework = self.framework
        try:
            address = framework.address
            key = framework.signature(x, bias), *[address(p) for p in resident if p is not None]
            shortcut, x_address = self._shortcuts.get(key), address(x)
        except Exception:
            self._check_operands(x, bias)
            raise
        if shortcut and x_address and not x_address % self._backend.x_alignment:
            bias_address = 0 if bias is None else address(bias)
            return shortcut(x_address, bias_address, 0 if input_scale is None else address(input_scale))
        return self._first_linear(key, resident, x, bias, input_scale)

    def _first_linear(
        self,
        key: object,
        resident: QuantTensors[Tensor],
        x: Tensor,
        bias: Tensor | None,
        input_scale: Tensor | None,
    ) -> Tensor:
        framework, (_, n, _, activations, _) = self.framework, self.matrix
        self._check_operands(x, bias)
        view, bias_view = framework.view(x), None if bias is None else framework.view(bias)
        bound = self._bind(resident, activations, view.dtype)
        y = framework.empty((*view.shape[:-1], n), view.dtype, self.device)
        if 0 in view.shape:
            return y
        stage = self._stage()
        tensors = stage.quantize_input(activations, view, input_scale) if activations else QuantTensors(view)
        self._multiply(stage, bound, tensors, bias_view, y)

        if not bound.decoded and (bias_view is None or bias_view.strides == (1,)):
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts = {}
            self._shortcuts[key] = shortcut_for(
                framework, self.device, self._backend, self.matrix, bound.gemm, view, input_scale is not None
            )
        return y

    def quantized_linear(
        self,
        resident: QuantTensors[Tensor],
        x_format: Format,
        x: QuantTensors[Tensor],
        bias: Tensor | None,
        dtype: str,
    ) -> Tensor:
        bound, tokens = self._bind(resident, x_format, dtype), x.codes.shape[0]
        y = self.framework.empty((tokens, self.matrix.n), dtype, self.device)
        if tokens:
            stage, bias_view = self._stage(), None if bias is None else self.framework.view(bias)
            self._multiply(stage, bound, stage.quantized_input(x), bias_view, y)
        return y

    def product(self, request: ExpertRequest) -> ExpertMatmul:
        return KernelExpertMatmul(self, request, self._mapped)

    @cached_property
    def dispatcher(self) -> Dispatcher:
        if kernels := self._backend.dispatch:
            return KernelDispatcher(self.framework, self.device, kernels)
        return FrameworkDispatcher(self.framework)

    def _bind(self, resident: QuantTensors[Tensor], x_format: Format | None, dtype: str) -> _Bound:
        # A framework may move a tensor's memory, as torch does to share it between processes.
        addresses = [pointer(tensor) for tensor in resident if tensor is not None]
        if addresses != self._addresses:
            self._bound, self._shortcuts, self._addresses = {}, {}, addresses
        if bound := self._bound.get((x_format, dtype)):
            return bound
        backend, weight = self._backend, self._checked_views(resident)
        if x_format and (direct := backend.quantized_gemm(self.matrix, weight, x_format, dtype)):
            bound = _Bound(direct)
        else:
            x_dtype = exact_dtype(x_format) if x_format else dtype
            bound = _Bound(backend.gemm(self.matrix, weight, x_dtype, dtype), x_format)
        return self._bound.setdefault((x_format, dtype), bound)

    def _multiply(
        self, stage: Operands, bound: _Bound, x: QuantTensors[View], bias: View | None, y: Tensor
    ) -> None:
        """Float x is all in `codes`."""
        if bound.decoded:
            x = QuantTensors(stage.decode(bound.decoded, x, self.matrix.k))
        scales = (x.scales.pointer, x.scales.strides[1]) if x.scales else ()
        bias_address = stage.dense_address(bias) if bias else 0
        bound.gemm(*stage.aligned(x.codes), bias_address, pointer(y), stage.stream, *scales)

    def variants(self, most_tokens: int) -> list[Callable[[], object]]:
        gemms: list[object] = [*(bound.gemm for bound in self._bound.values()), *self._mapped.gemms()]
        return [job for gemm in gemms if isinstance(gemm, ManyKernels) for job in gemm.variants(most_tokens)]

    def resident_specs(self) -> QuantTensors[TensorSpec]:
        if self._prepack:
            return QuantTensors(TensorSpec((self._prepack.size(self.matrix),), "uint8"))
        return super().resident_specs()

    def _checked_views(self, resident: QuantTensors[Tensor]) -> QuantTensors[View]:
        self.check_resident(resident)
        return self._views(resident)

    def _views(self, tensors: QuantTensors[Tensor]) -> QuantTensors[View]:
        return tensors.map(self.framework.view)
