"""The `framework` back end: the framework's own ops, on any device that it supports.

Weights stay in the plain layout, and are decoded a slice at a time for the framework's matmul.
"""

from functools import cached_property
from math import prod

from qlayers._engines.engine import Dispatcher, Engine, ExpertMatmul, ExpertRequest
from qlayers._engines.fallback.codecs import tables
from qlayers._engines.fallback.decoder import Decoder, as_arrays, decode, operand_dtype, row_slices
from qlayers._engines.fallback.dispatcher import FrameworkDispatcher
from qlayers._engines.fallback.experts import FrameworkExpertMatmul
from qlayers._engines.fallback.quantizer import Quantizer, round_trip
from qlayers._engines.floor import decoded_linear
from qlayers._framework.arrays import Array, Workspace, workspace
from qlayers._framework.protocol import Tensor
from shared_kernels.formats import Format, QuantTensors

# Up to this many, a pass over the weight costs more than float32 results, or float32 products, do.
FEW_TOKENS = 128


class FrameworkEngine(Engine):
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
        provided = {"scales": into if scales is None else scales, "outer": outer}
        with workspace(self.framework, source) as space:
            plain = self._allocate(format.tensor_specs(n, k))._replace(
                **{name: tensor for name, tensor in provided.items() if tensor is not None}
            )
            if not (n and k):
                for tensor in plain.present():
                    if tensor is not scales and tensor is not outer:
                        self.framework.clear(tensor)
                return plain

            values = space.array(source).T if transposed else space.array(source).reshape(n, k)
            given = as_arrays(space, QuantTensors(None, scales, None, outer))
            found = Quantizer(format, values, given.scales, given.outer, eps)
            for tensor, array in zip(plain[1:], (found.scales, found.zeros, found.outer), strict=True):
                if array and tensor is not scales and tensor is not outer:
                    space.ops.write(tensor, array.tensor)
            for rows, codes in found.codes():
                space.ops.write(plain.codes, codes.tensor, rows)
        return plain

    def _dequantize(self, plain: QuantTensors[Tensor], dtype: str, transposed: bool) -> Tensor:
        format, n, k = self.matrix[:3]
        out = self.framework.empty((k, n) if transposed else (n, k), dtype, self.device)
        if n and k:
            with workspace(self.framework, out) as space:
                decoder = Decoder(format, as_arrays(space, plain), k)
                for rows in row_slices(format, n, k):
                    values = decoder.values(rows, operand_dtype(self.device, dtype))
                    if transposed:
                        out[:, rows] = values.T.to(dtype).tensor
                    else:
                        out[rows] = values.as_dtype(dtype).tensor
        return out

    def resident(self, plain: QuantTensors[Tensor]) -> QuantTensors[Tensor]:
        tables(self.framework, self.device)  # Now, so that even the first call can be captured in a graph.
        if all(map(self.framework.ops.is_dense, plain.present())):
            return plain
        resident = self._allocate(self.resident_specs())
        self.overwrite(resident, plain)
        return resident

    def overwrite(self, resident: QuantTensors[Tensor], plain: QuantTensors[Tensor]) -> None:
        self.check_resident(resident)
        with workspace(self.framework, resident.codes) as space:
            for target, source in zip(resident.present(), as_arrays(space, plain).present(), strict=True):
                space.ops.write(target, source.tensor)

    def plain(self, resident: QuantTensors[Tensor]) -> QuantTensors[Tensor]:
        self.check_resident(resident)
        return resident

    def linear(
        self,
        resident: QuantTensors[Tensor],
        x: Tensor,
        bias: Tensor | None,
        input_scale: Tensor | None = None,
    ) -> Tensor:
        self._check_operands(x, bias)
        self.check_resident(resident)
        _, n, k, activations = self.matrix[:4]
        leading, dtype = tuple(x.shape[:-1]), self.framework.dtype(x)
        tokens = prod(leading)
        if not (tokens and n and k):
            return self._empty_product(leading, bias, dtype)
        with workspace(self.framework, x) as space:
            values = space.array(x).reshape(tokens, k)
            if activations:
                scale = None if input_scale is None else space.array(input_scale)
                values = round_trip(activations, values, scale)
            y = self._multiply(resident, values, bias, dtype)
            return self.framework.reshape(y, (*leading, n))

    def quantized_linear(
        self,
        resident: QuantTensors[Tensor],
        x_format: Format,
        x: QuantTensors[Tensor],
        bias: Tensor | None,
        dtype: str,
    ) -> Tensor:
        self.check_resident(resident)
        if 0 in x.codes.shape or not self.matrix.n:
            return self._empty_product((x.codes.shape[0],), bias, dtype)
        with workspace(self.framework, x.codes) as space:
            return self._multiply(resident, decode(x_format, as_arrays(space, x), self.matrix.k), bias, dtype)

    def product(self, request: ExpertRequest) -> ExpertMatmul:
        return FrameworkExpertMatmul(self, request)

    @cached_property
    def dispatcher(self) -> Dispatcher:
        return FrameworkDispatcher(self.framework)

    def _decoder(self, space: Workspace, resident: QuantTensors[Tensor]) -> Decoder:
        return Decoder(self.matrix.format, as_arrays(space, resident), self.matrix.k)

    def _multiply(self, resident: QuantTensors[Tensor], x: Array, bias: Tensor | None, dtype: str) -> Tensor:
        """x has `dtype`, or is float32 that quantizing left."""
        decoder, offsets = self._decoder(x.space, resident), None if bias is None else x.space.array(bias)
        if x.shape[0] <= FEW_TOKENS:
            sums = decoder.sums(x.as_dtype(operand_dtype(self.device, x.dtype)))
            return (sums + offsets.as_dtype("float32") if offsets else sums).as_dtype(dtype).tensor
        operand = operand_dtype(self.device, dtype)
        y = decoded_linear(
            self.framework,
            x.as_dtype(operand).tensor,
            self.matrix.n,
            lambda rows: decoder.values(rows, operand).tensor,
            offsets and offsets.as_dtype(operand).tensor,
            decoder.most_values(operand),
        )
        return x.space.array(y).as_dtype(dtype).tensor

    def _empty_product(self, leading: tuple[int, ...], bias: Tensor | None, dtype: str) -> Tensor:
        """For no tokens or outputs, or for no inputs, which sum to zero."""
        y = self.framework.empty((*leading, self.matrix.n), dtype, self.device)
        if 0 not in y.shape:
            with workspace(self.framework, y) as space:
                sums = space.zeros(y.shape, "float32")
                y[:] = (sums if bias is None else sums + space.array(bias).to("float32")).to(dtype).tensor
        return y
