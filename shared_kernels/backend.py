"""What every back end offers. A back end is bound to one device, and its caller allocates."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from shared_kernels.dlpack import View
from shared_kernels.epilogue import Gate
from shared_kernels.formats import Format, QuantTensors
from shared_kernels.mapping import Dispatch, ExpertLoad, MappedGemm

SCRATCH_FLOATS = 2048

# Which tensors a caller of `quantize` has filled in already.
Given = Literal["nothing", "outer", "scales"]


class Matrix(NamedTuple):
    """A quantized weight, and how the layer that holds it quantizes its input."""

    format: Format
    n: int
    k: int
    activations: Format | None = None
    gated: bool = False  # its halves are a Gate's, and only mapped products use it


class Gemm(Protocol):
    def __call__(self, x: int, tokens: int, x_stride: int, bias: int, y: int, stream: int) -> None:
        """y = x @ W^T + bias on addresses, for at least one token.

        y is dense. `bias` has y's dtype, and is 0 where there is none.
        """


class QuantizedGemm(Protocol):
    def __call__(
        self, x: int, tokens: int, x_stride: int, bias: int, y: int, stream: int, scales: int, stride: int
    ) -> None:
        """The same for codes at `x`. Block j of token t has its scale at `scales[t + j * stride]`.

        `stride` is a multiple of 16, and every column can be read that far. A scale for the whole
        of x is the first alone.
        """


@runtime_checkable
class ManyKernels(Protocol):
    """A product of any kind that has more kernels than doubling the tokens again and again would meet."""

    def variants(self, most_tokens: int) -> Iterable[Callable[[], object]]:
        """Each compiles one. Those for the same kernel are equal."""


class Quantizer(Protocol):
    def __call__(self, source: int, codes: int, scales: int, scratch: int, stream: int, /) -> None: ...


class Prepack(Protocol):
    """A private layout of one byte buffer, with its exact inverse."""

    def size(self, matrix: Matrix) -> int: ...

    def pack(self, matrix: Matrix, tensors: QuantTensors[View], out: View, stream: int) -> None: ...

    def unpack(self, matrix: Matrix, packed: View, out: QuantTensors[View], stream: int) -> None: ...


class Backend(Protocol):
    """Floats and scales may have any strides. Rows of codes are dense, at any distance."""

    x_alignment: int  # in bytes, of every row of x

    @property
    def prepack(self) -> Prepack | None:
        """None if the GEMMs read the plain layout."""

    def quantize(
        self,
        format: Format,
        source: View,
        out: QuantTensors[View],
        stream: int,
        given: Given = "nothing",
        eps: float = 0.0,
        scratch: int = 0,
    ) -> None:
        """Gives the bytes of `shared_kernels.cpu.quantize`, for a matrix that is not empty.

        `scratch` points at SCRATCH_FLOATS floats when a scale for the whole matrix must be found.
        """

    def quantizer(self, format: Format, source: View, out: QuantTensors[View], given: Given) -> Quantizer:
        """`quantize` for views like these at other addresses, which are as aligned."""

        def quantize(source_at: int, codes: int, scales: int, scratch: int, stream: int) -> None:
            assert out.scales
            tensors = out._replace(
                codes=out.codes._replace(pointer=codes), scales=out.scales._replace(pointer=scales)
            )
            self.quantize(format, source._replace(pointer=source_at), tensors, stream, given, 0.0, scratch)

        return quantize

    def dequantize(self, format: Format, tensors: QuantTensors[View], out: View, stream: int) -> None: ...

    def copy(self, source: View, out: View, stream: int) -> None:
        """Gathers a tensor with any strides into the matrix of its last axis, whose rows are dense."""

    def gemm(self, matrix: Matrix, weight: QuantTensors[View], dtype: str, out_dtype: str) -> Gemm:
        """Binds a weight to float activations. A prepacked weight is all in `codes`."""

    def quantized_gemm(
        self, matrix: Matrix, weight: QuantTensors[View], x_format: Format, out_dtype: str
    ) -> QuantizedGemm | None:
        """Binds a weight to quantized activations. On None, the caller decodes them and uses `gemm`."""


class MappingBackend(Backend, Protocol):
    @property
    def dispatch(self) -> Dispatch | None:
        """None if the framework's own ops must route, sort and combine."""

    def tile_width(self, matrix: Matrix, dtype: str, load: ExpertLoad) -> int:
        """The width of Tiles that suits x of this float dtype. It serves any matrix of the same formats."""

    def mapped_gemm(
        self,
        matrix: Matrix,
        experts: tuple[QuantTensors[View], QuantTensors[View]],
        x: str | Format,
        out_dtype: str,
        gate: Gate | None,
    ) -> MappedGemm | None:
        """Binds the first two experts to x of a dtype or a format. The others follow at the same distance.

        On None, which only a format gets, the caller decodes x and binds again.
        """
