"""A mapped product as one launch of a back end's kernel."""

from math import prod
from typing import NamedTuple

from qlayers._engines.engine import Engine, ExpertMatmul, ExpertRequest, QuantizedRows, RowMap, dense
from qlayers._engines.kernel.dispatcher import tiles_of
from qlayers._engines.kernel.operands import Operands, bind_or_decode
from qlayers._framework.protocol import Tensor
from shared_kernels.backend import MappingBackend, Values
from shared_kernels.dlpack import ITEM_BYTES, View, dense_strides, pointer
from shared_kernels.formats import Format, QuantTensors
from shared_kernels.mapping import ExpertLoad, MappedGemm


class Binding(NamedTuple):
    gemm: MappedGemm
    decoded: str | Format | None  # what x is decoded to, if no kernel takes its codes


class Bindings:
    """An engine's bound kernels, for as long as the experts stay where they are."""

    def __init__(self, backend: MappingBackend) -> None:
        self.backend = backend
        self._addresses: list[int] = []
        self._bound: dict[object, Binding] = {}

    def gemms(self) -> list[MappedGemm]:
        return [binding.gemm for binding in self._bound.values()]

    def of(self, request: ExpertRequest) -> dict[object, Binding]:
        addresses = [pointer(tensor) for expert in request.experts for tensor in expert.resident.present()]
        if addresses != self._addresses:
            self._bound, self._addresses = {}, addresses
        return self._bound


class KernelExpertMatmul(ExpertMatmul):
    def __init__(self, engine: Engine, request: ExpertRequest, bindings: Bindings) -> None:
        super().__init__(engine, request)
        self._backend, bound = bindings.backend, bindings.of(request)
        key = self._x_format, request.dtype, request.gate, self.count
        self._binding = bound.get(key) or bound.setdefault(key, self._bind())
        self._operand = self._binding.decoded or self._x_format or request.dtype
        self.kind = engine.matrix.format, self._operand

    def tile_width(self, load: ExpertLoad) -> int:
        return self._backend.tile_width(self._engine.matrix, self._operand, self._request.dtype, load)

    def __call__(
        self,
        x: Tensor | QuantizedRows,
        rows: RowMap,
        y: Tensor,
        fanout: int = 1,
        factors: Tensor | None = None,
    ) -> None:
        framework, format = self._engine.framework, self._x_format
        stage = Operands(framework, self._engine.device, self._backend)

        def values(tokens: int) -> Values | None:
            decoded = self._binding.decoded
            return stage.values(tokens, self._engine.matrix.k, decoded) if decoded else None

        fill = rows.fill
        if fill and (isinstance(x, QuantizedRows) or not format or self._scales_differ):
            fill(None)  # There is nothing to quantize, or its scales go by the map.
            fill = None
        if isinstance(x, QuantizedRows):
            tensors = stage.quantized_input(x.format, x.tensors, values(x.tensors.codes.shape[0]))
        elif format:
            source, scale = framework.view(x), self._static_scale(rows)
            if self._scales_differ and fanout > 1:  # Each of a token's experts quantizes it anew.
                source, fanout = _repeated(source, fanout), 1
            tensors = stage.quantize_input(format, source, scale, values(prod(source.shape[:-1])), fill)
        else:
            tensors = QuantTensors(stage.aligned_matrix(framework.view(x)))

        biases = [None if e.bias is None else dense(framework, e.bias) for e in self._request.experts]
        first, second = (0 if bias is None else pointer(bias) for bias in (biases[0], biases[-1]))
        if first and self._leading:
            second += self._engine.matrix.n * ITEM_BYTES[self._request.dtype]
        factors_at = 0 if factors is None else pointer(factors)
        self._binding.gemm(
            tensors,
            tiles_of(rows),
            fanout,
            factors_at,
            (first, second),
            pointer(y),
            stage.stream,
            rows.reused,
        )

    def _bind(self) -> Binding:
        (_, dtype, _, gate), format, experts = self._request, self._x_format, self._first_two()

        def bind(x: str | Format) -> MappedGemm | None:
            return self._backend.mapped_gemm(self._engine.matrix, experts, x, dtype, gate)

        return Binding(*bind_or_decode(bind, self._backend, self._engine.matrix, format, dtype))

    def _first_two(self) -> tuple[QuantTensors[View], QuantTensors[View]]:
        views = []
        for expert in self._request.experts:
            self._engine.check_resident(expert.resident, self._leading)
            views.append(expert.resident.map(self._engine.framework.view))
            if not all(view.is_dense for view in views[-1].present()):
                raise ValueError("the resident tensors of experts must be contiguous")
        if not self._leading:
            return views[0], views[1]
        return views[0].map(lambda stack: _item(stack, 0)), views[0].map(lambda stack: _item(stack, 1))


def _item(stack: View, index: int) -> View:
    distance, *strides = dense_strides(stack.shape)
    address = stack.pointer + index * distance * ITEM_BYTES[stack.dtype]
    return stack._replace(pointer=address, shape=stack.shape[1:], strides=tuple(strides))


def _repeated(x: View, times: int) -> View:
    return x._replace(shape=(*x.shape[:-1], times, x.shape[-1]), strides=(*x.strides[:-1], 0, x.strides[-1]))
