"""What every back end offers. A back end is bound to one device, and its caller allocates."""

from typing import Protocol

from shared_kernels.dlpack import View
from shared_kernels.formats import Format, Planes


class Gemm(Protocol):
    def __call__(self, x: int, tokens: int, x_stride: int, bias: int, y: int, stream: int) -> None:
        """y = x @ W^T + bias on addresses, for at least one token. `bias` is 0 where there is none."""


class Prepack(Protocol):
    """A private layout of one byte buffer, with its exact inverse."""

    def size(self, format: Format, n: int, k: int) -> int: ...

    def pack(self, format: Format, n: int, k: int, planes: Planes[View], out: View, stream: int) -> None: ...

    def unpack(
        self, format: Format, n: int, k: int, packed: View, out: Planes[View], stream: int
    ) -> None: ...


class Backend(Protocol):
    x_alignment: int  # in bytes, of every row of x

    @property
    def prepack(self) -> Prepack | None:
        """None if the GEMM reads the plain layout."""

    def quantize(self, format: Format, source: View, out: Planes[View], stream: int) -> None: ...

    def dequantize(self, format: Format, planes: Planes[View], out: View, stream: int) -> None: ...

    def copy(self, source: View, out: View, stream: int) -> None:
        """Gathers a tensor with any strides into the matrix of its last axis."""

    def gemm(self, format: Format, n: int, k: int, weight: Planes[View], dtype: str) -> Gemm:
        """Binds a weight to activations of one dtype. A prepacked weight is all in `codes`."""
