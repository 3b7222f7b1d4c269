"""Runs a back end's kernels on a framework's tensors: it allocates, and they compute."""

from functools import lru_cache
from math import prod

from qlayers._framework import Device, Framework, Tensor, check_shape, check_tensor
from qlayers._methods import method_on
from shared_kernels.backend import Gemm
from shared_kernels.dlpack import ITEM_BYTES, View, merged_axes, pointer
from shared_kernels.formats import FLOAT_DTYPES, Format, Planes, TensorSpec, round_up


class Engine:
    """Serves one `[n, k]` matrix on one device.

    "Resident" planes are what stays in memory: the plain ones, or the prepack alone as `codes`.
    """

    def __init__(self, framework: Framework, device: Device, format: Format, n: int, k: int) -> None:
        self.framework, self.device, self.format, self.n, self.k = framework, device, format, n, k
        self.method, self._backend = method_on(device)
        self._prepack = self._backend.prepack
        self._on_gpu = device.platform != "cpu"
        self._gemms: dict[tuple[object, ...], Gemm] = {}
        self._addresses: list[int] = []

    def quantize(self, weight: Tensor) -> Planes[Tensor]:
        plain = self._allocate(self.format.planes(self.n, self.k))
        self._backend.quantize(self.format, self._rows_first(weight), self._views(plain), self._stream())
        return plain

    def dequantize(self, plain: Planes[Tensor], dtype: str) -> Tensor:
        shape = (self.k, self.n) if self.framework.transposed else (self.n, self.k)
        weight = self.framework.empty(shape, dtype, self.device)
        self._backend.dequantize(self.format, self._views(plain), self._rows_first(weight), self._stream())
        return weight

    def resident(self, plain: Planes[Tensor]) -> Planes[Tensor]:
        if not self._prepack:
            return plain
        resident = self._allocate(self._resident_specs())
        self.overwrite(resident, plain)
        return resident

    def overwrite(self, resident: Planes[Tensor], plain: Planes[Tensor]) -> None:
        """In place, so that captured graphs see the new weights."""
        sources, targets = self._views(plain), self._checked_views(resident)
        if self._prepack:
            self._prepack.pack(self.format, self.n, self.k, sources, targets.codes, self._stream())
        else:
            for source, target in zip(sources.present(), targets.present(), strict=True):
                self._backend.copy(source, target, self._stream())

    def plain(self, resident: Planes[Tensor]) -> Planes[Tensor]:
        packed = self._checked_views(resident).codes
        if not self._prepack:
            return resident.map(lambda tensor: tensor.detach())
        plain = self._allocate(self.format.planes(self.n, self.k))
        self._prepack.unpack(self.format, self.n, self.k, packed, self._views(plain), self._stream())
        return plain

    def linear(self, resident: Planes[Tensor], x: Tensor, bias: Tensor | None) -> Tensor:
        framework, device = self.framework, self.device
        try:
            view = framework.view(x)
        except Exception:
            check_operands(framework, device, self.n, self.k, x, bias)
            raise
        # A framework may move a tensor's memory, as torch does to share it between processes.
        addresses = [pointer(plane) for plane in resident if plane is not None]
        if addresses != self._addresses:
            self._gemms, self._addresses = {}, addresses

        # Operands are checked in full once for each kind that comes.
        bias_view = None if bias is None else self._bias_view(x, bias)
        kind = view.device, view.dtype, view.shape[-1:], bias_view and bias_view[1:]
        gemm = self._gemms.get(kind)
        if gemm is None:
            check_operands(framework, device, self.n, self.k, x, bias)
            weight = self._checked_views(resident)
            gemm = self._gemms[kind] = self._backend.gemm(self.format, self.n, self.k, weight, view.dtype)

        y = framework.empty((*view.shape[:-1], self.n), view.dtype, device)
        alignment = self._backend.x_alignment
        tokens, stride = _rows(view.shape, view.strides, view.dtype, alignment)
        if not tokens:
            return y
        stream = framework.stream(device) if self._on_gpu else 0
        if not stride or view.pointer % alignment:
            x, view = self._gather(view, stream)
            stride = view.strides[0]
        if bias_view and bias_view.strides != (1,):
            bias, bias_view = self._gather(bias_view, stream)
        gemm(view.pointer, tokens, stride, bias_view.pointer if bias_view else 0, pointer(y), stream)
        return y

    def _bias_view(self, x: Tensor, bias: Tensor) -> View:
        try:
            return self.framework.view(bias)
        except Exception:
            check_operands(self.framework, self.device, self.n, self.k, x, bias)
            raise

    def _gather(self, source: View, stream: int) -> tuple[Tensor, View]:
        """A copy with dense, aligned rows."""
        rows, columns = prod(source.shape[:-1]), source.shape[-1]
        copy = self.framework.empty((rows, round_up(columns, 16)), source.dtype, self.device)
        view = self.framework.view(copy)._replace(shape=(rows, columns), strides=(round_up(columns, 16), 1))
        self._backend.copy(source, view, stream)
        return copy, view

    def _resident_specs(self) -> Planes[TensorSpec]:
        if self._prepack:
            return Planes(TensorSpec((self._prepack.size(self.format, self.n, self.k),), "uint8"))
        return self.format.planes(self.n, self.k)

    def _checked_views(self, resident: Planes[Tensor]) -> Planes[View]:
        for plane, spec in zip(resident.present(), self._resident_specs().present(), strict=True):
            name = "a quantized tensor that was changed from outside its layer"
            check_tensor(self.framework, plane, name, [spec.dtype], self.device)
            check_shape(plane, name, spec.shape)
        return self._views(resident)

    def _allocate(self, specs: Planes[TensorSpec]) -> Planes[Tensor]:
        return specs.map(lambda spec: self.framework.empty(spec.shape, spec.dtype, self.device))

    def _views(self, planes: Planes[Tensor]) -> Planes[View]:
        return planes.map(self.framework.view)

    def _rows_first(self, weight: Tensor) -> View:
        view = self.framework.view(weight)
        return view.T if self.framework.transposed else view

    def _stream(self) -> int:
        return self.framework.stream(self.device) if self._on_gpu else 0


def check_operands(
    framework: Framework, device: Device, n: int, k: int, x: Tensor, bias: Tensor | None
) -> None:
    check_tensor(framework, x, "x", FLOAT_DTYPES, device)
    if list(x.shape[-1:]) != [k]:
        raise ValueError(f"x must have shape [..., {k}], got {list(x.shape)}")
    if bias is not None:
        check_tensor(framework, bias, "bias", [framework.dtype(x)], device)
        check_shape(bias, "bias", [n])


@lru_cache(maxsize=4096)
def _rows(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str, alignment: int) -> tuple[int, int]:
    """How many tokens x has, and their stride; 0 where a kernel cannot read them as they lie."""
    leading = merged_axes(shape[:-1], strides[:-1])
    stride = leading[0][1] if leading else round_up(shape[-1], 16)
    readable = len(leading) <= 1 and strides[-1] == 1 and stride >= shape[-1]
    return prod(shape[:-1]), stride if readable and stride * ITEM_BYTES[dtype] % alignment == 0 else 0
