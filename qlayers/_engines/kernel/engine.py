"""Runs a back end's kernels on a framework's tensors: it allocates, and they compute."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from math import prod
from typing import NamedTuple

from qlayers._engines.engine import Dispatcher, Engine, ExpertMatmul, ExpertRequest, Method, Norm
from qlayers._engines.fallback.dispatcher import FrameworkDispatcher
from qlayers._engines.floor import decoded_linear
from qlayers._engines.kernel.dispatcher import KernelDispatcher
from qlayers._engines.kernel.experts import Bindings, KernelExpertMatmul
from qlayers._engines.kernel.operands import Operands, bind_or_decode, static_scale
from qlayers._engines.kernel.shortcut import Shortcut, scratch_of, shortcut_for
from qlayers._framework.protocol import Device, Framework, Tensor
from shared_kernels.backend import (
    Floor,
    FusedGemm,
    FusedTokens,
    Fuses,
    Given,
    ManyKernels,
    MappingBackend,
    Matrix,
    NeedsScratch,
    Values,
)
from shared_kernels.dlpack import View, pointer
from shared_kernels.epilogue import Gate
from shared_kernels.formats import Format, QuantTensors, TensorSpec

_MOST_SHORTCUTS = 128  # for one layer, each for a shape of x


class _Bound(NamedTuple):
    gemm: Callable[..., None]  # a Gemm or a QuantizedGemm
    decoded: str | Format | None  # what x is decoded to, if no kernel takes its codes
    floor: Floor | None


class KernelEngine(Engine):
    """A tensor whose view is in use stays in a local variable or in Operands until its kernel is launched."""

    def __init__(
        self, framework: Framework, device: Device, matrix: Matrix, method: Method, backend: MappingBackend
    ) -> None:
        super().__init__(framework, device, matrix, method)
        self._backend, self._prepack = backend, backend.prepack
        self._stage = partial(Operands, framework, device, backend)
        self._bound: dict[object, _Bound] = {}
        self._shortcuts: dict[object, Shortcut | None] = {}
        self._fused: dict[object, FusedGemm | None] = {}
        self._addresses: list[int] = []
        self._mapped = Bindings(backend)
        self._gating: dict[Gate, KernelEngine] = {}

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
            matrix, scratch = (
                stage.as_matrix(view.T if transposed else view),
                stage.scratch_for(format, given),
            )
            self._backend.quantize(format, matrix, self._views(plain), stage.stream, given, eps, scratch)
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
        fused: FusedGemm | None = None,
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
            return shortcut(
                x_address, bias_address, 0 if input_scale is None else address(input_scale), fused
            )
        return self._first_linear(key, resident, x, bias, input_scale, fused)

    def _first_linear(
        self,
        key: object,
        resident: QuantTensors[Tensor],
        x: Tensor,
        bias: Tensor | None,
        input_scale: Tensor | None,
        fused: FusedGemm | None,
    ) -> Tensor:
        framework, n = self.framework, self.matrix.outputs
        self._check_operands(x, bias)
        view, stage = framework.view(x), self._stage()
        shape, tokens = view.shape[:-1], prod(view.shape[:-1])
        activations = self._quantized_apart(max(tokens, 1), view.dtype)
        bound = self._bind(resident, activations, view.dtype)
        if 0 in view.shape:
            return framework.empty((*shape, n), view.dtype, self.device)
        used = bound._replace(gemm=fused) if fused else bound
        if activations:
            y = self._multiply_quantized(
                stage,
                used,
                partial(stage.quantize_input, activations, view, input_scale),
                bias,
                shape,
                view.dtype,
            )
        elif bound.floor and tokens >= bound.floor.tokens:
            y = self._multiply_decoded(bound.floor, x, bias)
        else:
            scale = None if input_scale is None else static_scale(framework.view(input_scale))
            y = self._launch(stage, used, QuantTensors(view, scale), bias, shape, view.dtype)

        on_floor = bound.floor and tokens >= bound.floor.tokens
        if not on_floor and (bias is None or framework.view(bias).strides == (1,)):
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts = {}
            operands = bound.gemm, activations, bound.decoded, view, input_scale is not None
            self._shortcuts[key] = shortcut_for(framework, self.device, self._backend, self.matrix, *operands)
        return y

    @cached_property
    def _quantizing_tokens(self) -> Callable[[str], int]:
        """By dtype. Every call on the floor asks, as it has no shortcut."""
        return cache(partial(self._backend.quantizing_tokens, self.matrix))

    def _quantized_apart(self, tokens: int, dtype: str) -> Format | None:
        """The format of x, unless it has none or the GEMM quantizes it."""
        return self.matrix.activations if tokens > self._quantizing_tokens(dtype) else None

    def quantized_linear(
        self,
        resident: QuantTensors[Tensor],
        x_format: Format,
        x: QuantTensors[Tensor],
        bias: Tensor | None,
        dtype: str,
    ) -> Tensor:
        bound, tokens = self._bind(resident, x_format, dtype), x.codes.shape[0]
        if not tokens:
            return self.framework.empty((0, self.matrix.n), dtype, self.device)
        stage = self._stage()
        return self._multiply_quantized(
            stage, bound, partial(stage.quantized_input, x_format, x), bias, (tokens,), dtype
        )

    def fp8_linear(
        self, plain: QuantTensors[Tensor], x: QuantTensors[Tensor], bias: Tensor | None, dtype: str
    ) -> Tensor:
        stage, x_format = self._stage(), self.matrix.activations
        assert x_format
        if gemm := self._backend.plain_gemm(self.matrix, partial(stage.plain_weight, plain), dtype):
            operand = stage.quantized_input(x_format, x, None)
            return self._launch(stage, _Bound(gemm, None, None), operand, bias, (x.codes.shape[0],), dtype)
        return super().fp8_linear(plain, x, bias, dtype)

    def gating(self, gate: Gate) -> Engine | None:
        if self.matrix.gated and gate not in self._gating:
            matrix = self.matrix._replace(gate=gate)
            self._gating[gate] = KernelEngine(self.framework, self.device, matrix, self.method, self._backend)
        return self._gating.get(gate)

    def fused(
        self, resident: QuantTensors[Tensor], x: Tensor, norm: Norm | None, residual: Tensor | None
    ) -> Callable[[Tensor, Tensor | None, Tensor | None], Tensor] | None:
        gain, eps = norm or (None, 0.0)
        signature, address = self.framework.signature, self.framework.address
        try:
            of_gain = None if gain is None else signature(gain, None)
            key = signature(x, residual), of_gain, *[address(p) for p in resident if p is not None]
        except Exception:  # The plain product says what is wrong.
            return None
        try:
            gemm = self._fused[key]
        except KeyError:
            gemm = self._first_fused(resident, x, gain, residual)
            self._fused = (self._fused if len(self._fused) < _MOST_SHORTCUTS else {}) | {key: gemm}
        if not gemm:
            return None
        residual_at, gain_at = [0 if tensor is None else address(tensor) for tensor in (residual, gain)]
        if (residual_at | gain_at) % self._backend.x_alignment:
            return None
        bound = partial(gemm, (residual_at, gain_at, eps))
        return lambda x, bias, input_scale: self.linear(resident, x, bias, input_scale, bound)

    def _first_fused(
        self, resident: QuantTensors[Tensor], x: Tensor, gain: Tensor | None, residual: Tensor | None
    ) -> FusedGemm | None:
        framework, matrix, leading = self.framework, self.matrix, tuple(x.shape[:-1])
        dtype, tokens = framework.dtype(x), prod(leading)
        if not tokens:
            return None
        activations = self._quantized_apart(tokens, dtype)
        gemm, _, floor = self._bind(resident, activations, dtype)
        if not isinstance(gemm, Fuses) or (floor and tokens >= floor.tokens):
            return None

        def fits(tensor: Tensor, shape: tuple[int, ...]) -> bool:
            if not framework.ops.is_dense(tensor) or framework.device(tensor) != self.device:
                return False
            view = framework.view(tensor)
            return (view.shape, view.dtype) == (shape, dtype)

        if gain is not None and (activations or not fits(gain, (matrix.k,))):
            return None
        if residual is not None and not fits(residual, (*leading, matrix.outputs)):
            return None
        return gemm.fused(tokens, gain is not None, residual is not None)

    def fused_tokens(self, dtype: str) -> FusedTokens:
        return self._backend.fused_tokens(self.matrix, dtype)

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
            self._bound, self._shortcuts, self._fused, self._addresses = {}, {}, {}, addresses
        if bound := self._bound.get((x_format, dtype)):
            return bound
        backend, weight = self._backend, self._checked_views(resident)

        def bind(x: str | Format) -> Callable[..., None] | None:
            if isinstance(x, str):
                return backend.gemm(self.matrix, weight, x, dtype)
            return backend.quantized_gemm(self.matrix, weight, x, dtype)

        gemm, decoded = bind_or_decode(bind, backend, self.matrix, x_format, dtype)
        if isinstance(gemm, NeedsScratch):
            gemm.borrow_from(scratch_of(self.framework, self.device))
        floor = None if self.matrix.invariant else backend.floor(self.matrix, weight, dtype)
        return self._bound.setdefault((x_format, dtype), _Bound(gemm, decoded, floor))

    def _multiply_quantized(
        self,
        stage: Operands,
        bound: _Bound,
        operand: Callable[[Values | None], QuantTensors[View]],
        bias: Tensor | None,
        leading: tuple[int, ...],
        dtype: str,
    ) -> Tensor:
        tokens, k = prod(leading), self.matrix.k
        if bound.floor and tokens >= bound.floor.tokens:
            x = self.framework.empty((*leading, k), dtype, self.device)
            operand(Values(stage.as_matrix(self.framework.view(x)), scaled=True))
            return self._multiply_decoded(bound.floor, x, bias)
        values = stage.values(tokens, k, bound.decoded) if bound.decoded else None
        return self._launch(stage, bound, operand(values), bias, leading, dtype)

    def _multiply_decoded(self, floor: Floor, x: Tensor, bias: Tensor | None) -> Tensor:
        framework, (_, n, k) = self.framework, self.matrix[:3]

        def decode(rows: slice) -> Tensor:
            weights = framework.empty((rows.stop - rows.start, k), framework.dtype(x), self.device)
            floor.decode(rows.start, framework.view(weights), framework.stream(self.device))
            return weights

        return decoded_linear(framework, x, n, decode, bias)

    def _launch(
        self,
        stage: Operands,
        bound: _Bound,
        x: QuantTensors[View],
        bias: Tensor | None,
        leading: tuple[int, ...],
        dtype: str,
    ) -> Tensor:
        """Float x is all in `codes`."""
        y = self.framework.empty((*leading, self.matrix.outputs), dtype, self.device)
        scales = (x.scales.pointer, x.scales.strides[1]) if x.scales else ()
        bias_address = 0 if bias is None else stage.dense_address(self.framework.view(bias))
        bound.gemm(*stage.aligned(x.codes), bias_address, pointer(y), stage.stream, *scales)
        return y

    def variants(self, most_tokens: int) -> list[Callable[[], object]]:
        bounds = (bound for engine in (self, *self._gating.values()) for bound in engine._bound.values())
        gemms: list[object] = [*(bound.gemm for bound in bounds), *self._mapped.gemms()]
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
