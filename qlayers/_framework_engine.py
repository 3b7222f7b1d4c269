"""The `framework` back end: the framework's own ops, on any device that it supports.

Weights stay in the plain layout, and are decoded to float32 a slice at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

from qlayers._engine import Engine
from qlayers._framework import Tensor
from qlayers._framework_arrays import Array, Workspace, concat
from qlayers._framework_decoder import Decoder, row_slices
from qlayers._framework_quantizer import Quantizer
from shared_kernels.formats import E4M3, Format, Planes


class FrameworkEngine(Engine):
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
        provided = {"scales": into if scales is None else scales, "outer": outer}
        with self._workspace(source) as space:
            plain = self._allocate(format.planes(n, k))._replace(
                **{name: plane for name, plane in provided.items() if plane is not None}
            )
            if not (n and k):
                for plane in plain.present():
                    if plane is not scales and plane is not outer:
                        self.framework.clear(plane)
                return plain

            values = space.array(source).T if transposed else space.array(source).reshape(n, k)
            given = _arrays(space, Planes(None, scales, None, outer))
            found = Quantizer(format, values, given.scales, given.outer, eps)
            for plane, array in zip(plain[1:], (found.scales, found.zeros, found.outer), strict=True):
                if array and plane is not scales and plane is not outer:
                    space.ops.write(plane, array.tensor)
            stream = self.framework.reinterpret(plain.codes, "uint8")
            for rows, codes in found.codes():
                stream[rows] = codes.tensor
        return plain

    def dequantize(self, plain: Planes[Tensor], dtype: str, *, transposed: bool = False) -> Tensor:
        format, n, k = self.matrix[:3]
        out = self.framework.empty((k, n) if transposed else (n, k), dtype, self.device)
        if n and k:
            with self._workspace(out) as space:
                decoder = Decoder(format, _arrays(space, plain), k)
                for rows in row_slices(format, n, k):
                    if transposed:
                        out[:, rows] = decoder[rows].T.to(dtype).tensor
                    else:
                        out[rows] = decoder[rows].to(dtype).tensor
        return out

    def resident(self, plain: Planes[Tensor]) -> Planes[Tensor]:
        if all(map(self.framework.ops.is_dense, plain.present())):
            return plain
        resident = self._allocate(self.matrix.format.planes(self.matrix.n, self.matrix.k))
        self.overwrite(resident, plain)
        return resident

    def overwrite(self, resident: Planes[Tensor], plain: Planes[Tensor]) -> None:
        self._check(resident)
        with self._workspace(resident.codes) as space:
            for target, source in zip(resident.present(), _arrays(space, plain).present(), strict=True):
                space.ops.write(target, source.tensor)

    def plain(self, resident: Planes[Tensor]) -> Planes[Tensor]:
        self._check(resident)
        return resident

    def linear(
        self, resident: Planes[Tensor], x: Tensor, bias: Tensor | None, input_scale: Tensor | None = None
    ) -> Tensor:
        self._check_operands(x, bias)
        self._check(resident)
        _, n, k, activations = self.matrix[:4]
        leading, dtype = tuple(x.shape[:-1]), self.framework.dtype(x)
        tokens = prod(leading)
        if not (tokens and k):
            return self._empty_product(leading, bias, dtype)
        with self._workspace(x) as space:
            values = space.array(x).to("float32").reshape(tokens, k)
            if activations:
                scale = None if input_scale is None else space.array(input_scale)
                values = _decode(activations, _quantize(activations, values, scale), k)
            y = self._multiply(resident, values, bias, dtype)
            return self.framework.reshape(y, (*leading, n))

    def quantized_linear(
        self, resident: Planes[Tensor], x_format: Format, x: Planes[Tensor], bias: Tensor | None, dtype: str
    ) -> Tensor:
        self._check(resident)
        if 0 in x.codes.shape:
            return self._empty_product((x.codes.shape[0],), bias, dtype)
        with self._workspace(x.codes) as space:
            return self._multiply(resident, _decode(x_format, _arrays(space, x), self.matrix.k), bias, dtype)

    def _multiply(self, resident: Planes[Tensor], x: Array, bias: Tensor | None, dtype: str) -> Tensor:
        (format, n, k), tokens = self.matrix[:3], x.shape[0]
        decoder = Decoder(format, _arrays(x.space, resident), k)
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
            with self._workspace(y) as space:
                sums = space.zeros(y.shape, "float32")
                y[:] = (sums if bias is None else sums + space.array(bias).to("float32")).to(dtype).tensor
        return y

    def _check(self, resident: Planes[Tensor]) -> None:
        self._check_resident(resident, self.matrix.format.planes(self.matrix.n, self.matrix.k))

    @contextmanager
    def _workspace(self, like: Tensor) -> Iterator[Workspace]:
        with self.framework.ops.scope(like):
            yield Workspace(self.framework, like)


def _arrays(space: Workspace, planes: Planes[Tensor]) -> Planes[Array]:
    """FP8 becomes uint8, since a device may be unable even to slice it."""
    return planes.map(space.array).map(lambda a: a.view("uint8") if a.dtype == E4M3.storage else a)


def _quantize(format: Format, x: Array, scale: Array | None) -> Planes[Array]:
    if format.outer_scale:
        found = Quantizer(format, x, None, scale)
    else:
        found = Quantizer(format, x, scale and scale.reshape(1, 1))
    codes = concat([codes for _, codes in found.codes()], 0)
    signed = format.element.storage == "int8"
    return Planes(codes.view("int8") if signed else codes, found.scales, found.zeros, found.outer)


def _decode(format: Format, x: Planes[Array], k: int) -> Array:
    return Decoder(format, x, k)[slice(0, x.codes.shape[0])]
