"""What a method does for one quantized matrix, on a framework's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from qlayers._framework import Device, Framework, Tensor, check_shape, check_tensor
from qlayers._mapping.dispatcher import Dispatcher
from qlayers._mapping.framework_dispatcher import FrameworkDispatcher
from qlayers._mapping.product import Product, Request
from shared_kernels.backend import Matrix
from shared_kernels.formats import FLOAT_DTYPES, WIDE_ELEMENTS, Format, Planes, TensorSpec

if TYPE_CHECKING:
    from qlayers._methods import Method


class Engine(ABC):
    """Serves one `[n, k]` matrix on one device. It holds no tensor, and is cheap to make.

    "Plain" planes are as `Format.planes` says; scales may have any strides. "Resident" ones are
    what a layer keeps: the plain ones, or a prepack alone as `codes`. Callers check their operands,
    except those of `linear`. No method changes its inputs or waits for the device.

    A matrix of an `unquantized_format` is served like any other: quantizing it is a cast.
    """

    def __init__(self, framework: Framework, device: Device, matrix: Matrix, method: "Method") -> None:
        self.framework, self.device, self.matrix, self.method = framework, device, matrix, method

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
        """Plain planes of `source`: `[..., k]` with n rows in all, or `[k, n]` if `transposed`.

        It may be empty and have any strides. `scales` and `outer` are used if given, else found.
        Scales that are found go `into` that tensor, if there is one.
        """
        format, n, k = self.matrix[:3]
        if format.element.name not in WIDE_ELEMENTS:
            return self._quantize(source, transposed, scales, outer, eps, into)
        framework, ops = self.framework, self.framework.ops
        with ops.scope(source):
            values = framework.reshape(
                ops.cast(source.T if transposed else source, format.element.name), (n, k)
            )
            return Planes(framework.reinterpret(values, "uint8"), ops.full((1, 1), 1, "float32", source))

    def dequantize(self, plain: Planes[Tensor], dtype: str, *, transposed: bool = False) -> Tensor:
        """A dense `[n, k]` tensor, or `[k, n]`. The planes may be empty and have any strides."""
        element = self.matrix.format.element
        if element.name not in WIDE_ELEMENTS:
            return self._dequantize(plain, dtype, transposed)
        ops = self.framework.ops
        with ops.scope(plain.codes):
            values = self.framework.reinterpret(ops.cast(plain.codes, "uint8"), element.name)
            return ops.cast(values.T if transposed else values, dtype)

    @abstractmethod
    def resident(self, plain: Planes[Tensor]) -> Planes[Tensor]:
        """It may share memory with `plain`, which may have any strides."""

    @abstractmethod
    def overwrite(self, resident: Planes[Tensor], plain: Planes[Tensor]) -> None:
        """In place, so that captured graphs see the new weights."""

    @abstractmethod
    def plain(self, resident: Planes[Tensor]) -> Planes[Tensor]:
        """It may be `resident` itself."""

    @abstractmethod
    def linear(
        self, resident: Planes[Tensor], x: Tensor, bias: Tensor | None, input_scale: Tensor | None = None
    ) -> Tensor:
        """x @ W^T + bias in x's dtype, x being quantized first if the matrix has `activations`.

        `input_scale` is a static float32 scale of shape [1] for that: the outer one, if there is one.
        """

    @abstractmethod
    def quantized_linear(
        self, resident: Planes[Tensor], x_format: Format, x: Planes[Tensor], bias: Tensor | None, dtype: str
    ) -> Tensor:
        """The same in `dtype`, for the plain planes of a `[tokens, k]` matrix."""

    def stack(self, count: int) -> Planes[Tensor]:
        """Unwritten resident planes of `count` such matrices, on a leading axis. See `expert`."""
        return self._allocate(self._stacked_specs((count,)))

    def expert(self, stack: Planes[Tensor], index: int) -> Planes[Tensor]:
        """One matrix of a stack as resident planes that share its memory, to `overwrite` or read back."""
        if not 0 <= index < stack.codes.shape[0]:
            raise IndexError(f"expert must be from 0 to {stack.codes.shape[0] - 1}, got {index}")
        return stack.map(lambda plane: plane[index])

    @abstractmethod
    def product(self, request: Request) -> Product:
        """Checks and binds a mapped product for one call, and launches nothing."""

    @cached_property
    def dispatcher(self) -> Dispatcher:
        return FrameworkDispatcher(self.framework)

    def variants(self, most_tokens: int) -> list[Callable[[], object]]:
        """Each compiles a kernel that calls like those so far could take, with other numbers of tokens."""
        return []

    def resident_specs(self) -> Planes[TensorSpec]:
        return self.matrix.format.planes(self.matrix.n, self.matrix.k)

    def check_resident(self, resident: Planes[Tensor], leading: tuple[int, ...] = ()) -> None:
        for plane, spec in zip(resident.present(), self._stacked_specs(leading).present(), strict=True):
            name = "a quantized tensor that was changed from outside its layer"
            check_tensor(self.framework, plane, name, [spec.dtype], self.device)
            check_shape(plane, name, spec.shape)

    @abstractmethod
    def _quantize(
        self,
        source: Tensor,
        transposed: bool,
        scales: Tensor | None,
        outer: Tensor | None,
        eps: float,
        into: Tensor | None,
    ) -> Planes[Tensor]: ...

    @abstractmethod
    def _dequantize(self, plain: Planes[Tensor], dtype: str, transposed: bool) -> Tensor: ...

    def _stacked_specs(self, leading: tuple[int, ...]) -> Planes[TensorSpec]:
        return self.resident_specs().map(lambda spec: spec._replace(shape=leading + spec.shape))

    def _allocate(self, specs: Planes[TensorSpec]) -> Planes[Tensor]:
        return specs.map(lambda spec: self.framework.empty(spec.shape, spec.dtype, self.device))

    def _check_operands(self, x: Tensor, bias: Tensor | None) -> None:
        check_operands(self.framework, self.device, self.matrix.n, self.matrix.k, x, bias)


def check_operands(
    framework: Framework, device: Device, n: int, k: int, x: Tensor, bias: Tensor | None
) -> None:
    check_tensor(framework, x, "x", FLOAT_DTYPES, device)
    if list(x.shape[-1:]) != [k]:
        raise ValueError(f"x must have shape [..., {k}], got {list(x.shape)}")
    if bias is not None:
        check_tensor(framework, bias, "bias", [framework.dtype(x)], device)
        check_shape(bias, "bias", [n])


def check_alike(first: Engine, second: Engine, names: str) -> None:
    if first.device != second.device or first.method.name != second.method.name:
        where = " and ".join(f"{engine.method.name} on {engine.device}" for engine in (first, second))
        raise ValueError(f"{names} must have one method and device, got {where}")
