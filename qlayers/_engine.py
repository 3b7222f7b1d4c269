"""What a method does for one quantized matrix, on a framework's tensors."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from qlayers._framework import Device, Framework, Tensor, check_shape, check_tensor
from shared_kernels.backend import Matrix
from shared_kernels.formats import FLOAT_DTYPES, Format, Planes, TensorSpec

if TYPE_CHECKING:
    from qlayers._methods import Method


class Engine(ABC):
    """Serves one `[n, k]` matrix on one device. It holds no tensor, and is cheap to make.

    "Plain" planes are as `Format.planes` says; scales may have any strides. "Resident" ones are
    what a layer keeps: the plain ones, or a prepack alone as `codes`. Callers check their operands,
    except those of `linear`. No method changes its inputs or waits for the device.
    """

    def __init__(self, framework: Framework, device: Device, matrix: Matrix, method: "Method") -> None:
        self.framework, self.device, self.matrix, self.method = framework, device, matrix, method

    @abstractmethod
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

    @abstractmethod
    def dequantize(self, plain: Planes[Tensor], dtype: str, *, transposed: bool = False) -> Tensor:
        """A dense `[n, k]` tensor, or `[k, n]`. The planes may be empty and have any strides."""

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

    def _allocate(self, specs: Planes[TensorSpec]) -> Planes[Tensor]:
        return specs.map(lambda spec: self.framework.empty(spec.shape, spec.dtype, self.device))

    def _check_operands(self, x: Tensor, bias: Tensor | None) -> None:
        check_operands(self.framework, self.device, self.matrix.n, self.matrix.k, x, bias)

    def _check_resident(self, resident: Planes[Tensor], specs: Planes[TensorSpec]) -> None:
        for plane, spec in zip(resident.present(), specs.present(), strict=True):
            name = "a quantized tensor that was changed from outside its layer"
            check_tensor(self.framework, plane, name, [spec.dtype], self.device)
            check_shape(plane, name, spec.shape)


def check_operands(
    framework: Framework, device: Device, n: int, k: int, x: Tensor, bias: Tensor | None
) -> None:
    check_tensor(framework, x, "x", FLOAT_DTYPES, device)
    if list(x.shape[-1:]) != [k]:
        raise ValueError(f"x must have shape [..., {k}], got {list(x.shape)}")
    if bias is not None:
        check_tensor(framework, bias, "bias", [framework.dtype(x)], device)
        check_shape(bias, "bias", [n])
