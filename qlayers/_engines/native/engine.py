"""Holds a matrix in the layout of a framework's fused op. What the op does not take is decoded as usual."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

from qlayers._engines.engine import Method, dense
from qlayers._engines.fallback.codecs import tables
from qlayers._engines.fallback.decoder import Decoder, row_slices
from qlayers._engines.fallback.engine import FrameworkEngine
from qlayers._framework.arrays import Array, Workspace, workspace
from qlayers._framework.fused import BAND, FusedKernel, FusedOp
from qlayers._framework.protocol import Device, Framework, Tensor
from shared_kernels.backend import Matrix
from shared_kernels.formats import QuantTensors, TensorSpec


class NativeEngine(FrameworkEngine):
    def __init__(
        self, framework: Framework, device: Device, matrix: Matrix, method: Method, op: FusedOp
    ) -> None:
        super().__init__(framework, device, matrix, method)
        self._op, self._kernel = op, framework.fused_kernel(matrix, device)

    def resident_specs(self) -> QuantTensors[TensorSpec]:
        return super().resident_specs()._replace(scales=TensorSpec(*self._kernel.scale_spec))

    def resident(self, plain: QuantTensors[Tensor]) -> QuantTensors[Tensor]:
        tables(self.framework, self.device)
        resident = self._allocate(self.resident_specs())
        self.overwrite(resident, plain)
        return resident

    def overwrite(self, resident: QuantTensors[Tensor], plain: QuantTensors[Tensor]) -> None:
        self.check_resident(resident)
        ops = self.framework.ops
        with ops.scope(resident.codes):
            self._convert(self._kernel.pack_codes, dense(self.framework, plain.codes), resident.codes)
            ops.write(resident.scales, self._kernel.pack_scales(dense(self.framework, plain.scales)))

    def plain(self, resident: QuantTensors[Tensor]) -> QuantTensors[Tensor]:
        self.check_resident(resident)
        codes = self.framework.empty(*self.resident_specs().codes, self.device)
        with self.framework.ops.scope(codes):
            self._convert(self._kernel.unpack_codes, resident.codes, codes)
            return QuantTensors(codes, self._kernel.unpack_scales(resident.scales))

    def linear(
        self,
        resident: QuantTensors[Tensor],
        x: Tensor,
        bias: Tensor | None,
        input_scale: Tensor | None = None,
    ) -> Tensor:
        self._check_operands(x, bias)
        framework, (format, n, k), tokens = self.framework, self.matrix[:3], prod(x.shape[:-1])
        if framework.dtype(x) != format.scale_dtype or not 0 < tokens <= self._op.most_tokens:
            return super().linear(resident, x, bias)
        self.check_resident(resident)
        with workspace(framework, x) as space:
            rows = dense(framework, framework.reshape(x, (tokens, k)))
            y = space.array(self._kernel(rows, resident.codes, resident.scales))
            if bias is not None:
                y += space.array(dense(framework, bias))
            return y.reshape(*x.shape[:-1], n).tensor

    def _multiply(self, resident: QuantTensors[Tensor], x: Array, bias: Tensor | None, dtype: str) -> Tensor:
        if (columns := self._kernel.columns) is not None:
            x = x.space.array(self.framework.take(x.tensor, columns, 1))
        return super()._multiply(resident, x, bias, dtype)

    def _decoder(self, space: Workspace, resident: QuantTensors[Tensor]) -> Decoder:
        tensors = QuantTensors(resident.codes, self._kernel.unpack_scales(resident.scales))
        return _UnpackingDecoder(self.matrix, tensors.map(space.array), self._kernel)

    def _convert(self, convert: Callable[[Tensor], Tensor], source: Tensor, target: Tensor) -> None:
        """In slices, as the temporaries are several times as large as the codes."""
        ops, (format, n, k) = self.framework.ops, self.matrix[:3]
        for rows in row_slices(replace(format, block=(BAND, k)), n, k):
            ops.write(target, convert(ops.rows(source, rows)), rows)


class _UnpackingDecoder(Decoder):
    def __init__(self, matrix: Matrix, tensors: QuantTensors[Array], kernel: FusedKernel) -> None:
        super().__init__(matrix.format, tensors, matrix.k)
        self._kernel = kernel

    def _stored(self, rows: slice) -> Array:
        bands = super()._stored(rows)  # The parts of a product are whole bands.
        return bands.space.array(self._kernel.unpack_rows(bands.tensor))
