"""What every back end offers. A back end is bound to one device, and its caller allocates."""

from typing import Protocol

from shared_kernels.dlpack import View
from shared_kernels.formats import Format, Planes


class Gemm(Protocol):
    def __call__(self, x: int, tokens: int, x_stride: int, bias: int, y: int, stream: int) -> None:
        """y = x @ W^T + bias on addresses, for at least one token. `bias` is 0 where there is none."""


class Backend(Protocol):
    x_alignment: int  # in bytes, of every row of x

    def quantize(self, format: Format, source: View, out: Planes[View], stream: int) -> None: ...

    def dequantize(self, format: Format, planes: Planes[View], out: View, stream: int) -> None: ...

    def packed_bytes(self, format: Format, n: int, k: int) -> int | None:
        """Size of the prepack, or None if this back end multiplies straight from the plain layout."""

    def pack(self, format: Format, n: int, k: int, planes: Planes[View], out: View, stream: int) -> None: ...

    def unpack(self, format: Format, n: int, k: int, packed: View, out: Planes[View], stream: int) -> None: ...

    def gemm(self, format: Format, n: int, k: int, weight: View | Planes[View], dtype: str) -> Gemm:
        """Binds a weight, prepacked or plain, to activations of one dtype."""
