"""The `framework` back end: the framework's own ops, on any device that it supports.

Weights stay in the plain layout, and are decoded to float32 a slice at a time.
"""

from math import prod

from qlayers._engine import Engine
from qlayers._framework import Tensor
from qlayers._framework_arrays import Array, workspace
from qlayers._framework_decoder import Decoder, as_arrays, decode, row_slices
from qlayers._framework_quantizer import Quantizer, round_trip
from qlayers._mapping.framework_product import FrameworkProduct
from qlayers._mapping.product import Product, Request
from shared_kernels.formats import Format, Planes


class FrameworkEngine(Engine):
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
        provided = {"scales": into if scales is None else scales, "outer": outer}
        with workspace(self.framework, source) as space:
            plain = self._allocate(format.planes(n, k))._replace(
                **{name: plane for name, plane in provided.items() if plane is not None}
            )
            if not (n and k):
                for plane in plain.present():
                    if plane is not scales and plane is not outer:
                        self.framework.clear(plane)
                return plain

            values = space.array(source).T if transposed else space.array(source).reshape(n, k)
            given = as_arrays(space, Planes(None, scales, None, outer))
            found = Quantizer(format, values, given.scales, given.outer, eps)
            for plane, array in zip(plain[1:], (found.scales, found.zeros, found.outer), strict=True):
                if array and plane is not scales and plane is not outer:
                    space.ops.write(plane, array.tensor)
            stream = self.framework.reinterpret(plain.codes, "uint8")
            for rows, codes in found.codes():
                stream[rows] = codes.tensor
        return plain

    def _dequantize(self, plain: Planes[Tensor], dtype: str, transposed: bool) -> Tensor:
        format, n, k = self.matrix[:3]
        out = self.framework.empty((k, n) if transposed else (n, k), dtype, self.device)
        if n and k:
            with workspace(self.framework, out) as space:
                decoder = Decoder(format, as_arrays(space, plain), k)
                for rows in row_slices(format, n, k):
                    if transposed:
                        out[:, rows] = decoder[rows].T.to(dtype).tensor
                    else:
                        out[rows] = decoder[rows].to(dtype).tensor
        return out

    def resident(self, plain: Planes[Tensor]) -> Planes[Tensor]:
        if all(map(self.framework.ops.is_dense, plain.present())):
            return plain
        resident = self._allocate(self.resident_specs())
        self.overwrite(resident, plain)
        return resident

    def overwrite(self, resident: Planes[Tensor], plain: Planes[Tensor]) -> None:
        self.check_resident(resident)
        with workspace(self.framework, resident.codes) as space:
            for target, source in zip(resident.present(), as_arrays(space, plain).present(), strict=True):
                space.ops.write(target, source.tensor)

    def plain(self, resident: Planes[Tensor]) -> Planes[Tensor]:
        self.check_resident(resident)
        return resident

    def linear(
        self, resident: Planes[Tensor], x: Tensor, bias: Tensor | None, input_scale: Tensor | None = None
    ) -> Tensor:
        self._check_operands(x, bias)
        self.check_resident(resident)
        _, n, k, activations = self.matrix[:4]
        leading, dtype = tuple(x.shape[:-1]), self.framework.dtype(x)
        tokens = prod(leading)
        if not (tokens and k):
            return self._empty_product(leading, bias, dtype)
        with workspace(self.framework, x) as space:
            values = space.array(x).to("float32").reshape(tokens, k)
            if activations:
                scale = None if input_scale is None else space.array(input_scale)
                values = round_trip(activations, values, scale)
            y = self._multiply(resident, values, bias, dtype)
            return self.framework.reshape(y, (*leading, n))

    def quantized_linear(
        self, resident: Planes[Tensor], x_format: Format, x: Planes[Tensor], bias: Tensor | None, dtype: str
    ) -> Tensor:
        self.check_resident(resident)
        if 0 in x.codes.shape:
            return self._empty_product((x.codes.shape[0],), bias, dtype)
        with workspace(self.framework, x.codes) as space:
            return self._multiply(resident, decode(x_format, as_arrays(space, x), self.matrix.k), bias, dtype)

    def product(self, request: Request) -> Product:
        return FrameworkProduct(self, request)

    def _multiply(self, resident: Planes[Tensor], x: Array, bias: Tensor | None, dtype: str) -> Tensor:
        (format, n, k), tokens = self.matrix[:3], x.shape[0]
        decoder = Decoder(format, as_arrays(x.space, resident), k)
        y = self.framework.empty((tokens, n), dtype, self.device)
        # With many tokens, a slice's sums outgrow its weights.
        for rows in row_slices(format, n, max(k, tokens)):
            sums = x @ decoder[rows]
            if bias is not None:
                sums += x.space.array(bias)[rows].to("float32")
            y[:, rows] = sums.to(dtype).tensor
        return y

    def _empty_product(self, leading: tuple[int, ...], bias: Tensor | None, dtype: str) -> Tensor:
        """For no tokens, or for no inputs, which sum to zero."""
        y = self.framework.empty((*leading, self.matrix.n), dtype, self.device)
        if 0 not in y.shape:
            with workspace(self.framework, y) as space:
                sums = space.zeros(y.shape, "float32")
                y[:] = (sums if bias is None else sums + space.array(bias).to("float32")).to(dtype).tensor
        return y
