"""What every back end offers. A back end is bound to one device, and its caller allocates."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import ceil
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from shared_kernels.dlpack import View
from shared_kernels.epilogue import Gate
from shared_kernels.formats import Format, QuantTensors, exact_dtype
from shared_kernels.mapping import Dispatch, ExpertLoad, MappedGemm

SCRATCH_FLOATS = 2048
FLOOR_ROWS = 256

# Which tensors a caller of `quantize` has filled in already.
Given = Literal["nothing", "outer", "scales"]


class Matrix(NamedTuple):
    """A quantized weight, and how the layer that holds it quantizes its input."""

    format: Format
    n: int
    k: int
    activations: Format | None = None
    gated: bool = False  # Its halves are a Gate's.
    invariant: bool = False  # A token's sums must have one order, whatever else is in the batch.
    gate: Gate | None = None  # the epilogue of a Gemm on a gated matrix

    @property
    def outputs(self) -> int:
        return self.n // 2 if self.gate else self.n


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


class Scratch(NamedTuple):
    """Bare memory for one call, so streams, threads and captured graphs never share any.

    It can be given back as soon as the call's kernels are launched.
    """

    take: Callable[[int, int], int]  # from a size and the current stream to an address
    give_back: Callable[[int], object]


@runtime_checkable
class NeedsScratch(Protocol):
    """A Gemm or a QuantizedGemm that must be told where to find some before it is called."""

    def borrow_from(self, scratch: Scratch) -> None: ...


@runtime_checkable
class ManyKernels(Protocol):
    """A product of any kind that has more kernels than doubling the tokens again and again would meet."""

    def variants(self, most_tokens: int) -> Iterable[Callable[[], object]]:
        """Each compiles one. Those for the same kernel are equal."""


# A Gemm or a QuantizedGemm with a first argument more: the addresses of the residual and the gain, and eps.
FusedGemm = Callable[..., None]


@runtime_checkable
class Fuses(Protocol):
    """A Gemm or a QuantizedGemm that can take in the steps around it."""

    def fused(self, tokens: int, norm: bool, residual: bool) -> FusedGemm | None:
        """None if no kernel does so for this many tokens. Residual and gain are dense, and aligned as x is.

        The norm is `round(x / sqrt(mean(x^2) + eps)) * gain`. The residual is added to the rounded product.
        """


class FusedTokens(NamedTuple):
    """Up to how many tokens `Fuses.fused` is worth asking, for callers that must decide ahead."""

    norm: int = 0
    residual: int = 0


class Floor(NamedTuple):
    """How a weight is decoded for the framework's matmul, and from how many tokens that beats a Gemm."""

    tokens: int
    # From the first row, a multiple of FLOOR_ROWS, a dense result in x's dtype, and the stream.
    decode: Callable[[int, View, int], None]


def floor_tokens(matrix: Matrix, flops_per_byte: float, efficiency: float) -> int:
    """Where a pass over the weight costs what a kernel loses, at `efficiency` times the matmul's rate."""
    bytes_moved = matrix.format.element.bits / 8 + 2
    return ceil(bytes_moved * flops_per_byte / 2 / (1 / efficiency - 1))


class Values(NamedTuple):
    """Room for what codes stand for, in a float matrix with dense rows."""

    view: View
    scaled: bool  # Otherwise it lacks the float32 scale, as `widened` says.


def decode(backend: "Backend", format: Format, x: QuantTensors[View], values: Values, stream: int) -> None:
    if not values.scaled:
        x = x._replace(outer=None) if format.outer_scale else x._replace(scales=None)
        format = replace(format, outer_scale=False, outer_by_row=False)
    backend.dequantize(format, x, values.view, stream)


class Quantizer(Protocol):
    def __call__(
        self, source: int, codes: int, scales: int, outer: int, values: int, scratch: int, stream: int, /
    ) -> None: ...


class Prepack(Protocol):
    """A private layout of one byte buffer, with its exact inverse."""

    def size(self, matrix: Matrix) -> int: ...

    def pack(self, matrix: Matrix, tensors: QuantTensors[View], out: View, stream: int) -> None: ...

    def unpack(self, matrix: Matrix, packed: View, out: QuantTensors[View], stream: int) -> None: ...


class Backend(Protocol):
    """Floats and scales may have any strides. Rows of codes are dense, at any distance."""

    x_alignment: int  # in bytes, of every row of x
    has_dense_gate: bool = False  # whether a Gemm takes a gated matrix, and applies its `gate`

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

    def quantizer(
        self,
        format: Format,
        source: View,
        out: QuantTensors[View],
        given: Given,
        values: Values | None = None,
    ) -> Quantizer:
        """`quantize` for views like these at other addresses, which are as aligned.

        It also fills any `values`, and may then leave unwritten the codes, and scales that the values hold.
        """

        def quantize(
            source_at: int, codes: int, scales: int, outer: int, values_at: int, scratch: int, stream: int
        ) -> None:
            placed = zip(out, (codes, scales, 0, outer), strict=True)
            tensors: QuantTensors[View] = QuantTensors._make(
                view and view._replace(pointer=at) for view, at in placed
            )
            self.quantize(format, source._replace(pointer=source_at), tensors, stream, given, 0.0, scratch)
            if values:
                decode(
                    self,
                    format,
                    tensors,
                    values._replace(view=values.view._replace(pointer=values_at)),
                    stream,
                )

        return quantize

    def dequantize(self, format: Format, tensors: QuantTensors[View], out: View, stream: int) -> None:
        """A back end whose `x_values` widens float32-scaled codes takes None for scales of 1."""

    def copy(self, source: View, out: View, stream: int) -> None:
        """Gathers a tensor with any strides into the matrix of its last axis, whose rows are dense."""

    def gemm(self, matrix: Matrix, weight: QuantTensors[View], dtype: str, out_dtype: str) -> Gemm:
        """Binds a weight to float activations. A prepacked weight is all in `codes`.

        If the matrix has `activations`, this serves up to `quantizing_tokens`, and quantizes them itself.
        It then takes the address of a static scale, or 0, after the stream.
        """

    def quantizing_tokens(self, matrix: Matrix, dtype: str) -> int:
        return 0

    def quantized_gemm(
        self, matrix: Matrix, weight: QuantTensors[View], x_format: Format, out_dtype: str
    ) -> QuantizedGemm | None:
        """Binds a weight to quantized activations. On None, the caller decodes them to `x_values`."""

    def plain_gemm(
        self, matrix: Matrix, weight: Callable[[], QuantTensors[View]], out_dtype: str
    ) -> QuantizedGemm | None:
        """The same for FP8 on both sides, with a weight that is not prepacked. On None, the caller packs it.

        `weight` gives plain codes whose rows are aligned as x's are, and dense float32 scales.
        """
        return None

    def x_values(self, matrix: Matrix, x_format: Format, out_dtype: str) -> str | Format:
        """What codes that no kernel takes are decoded to: a dtype, or their `widened` format."""
        return exact_dtype(x_format)

    def fused_tokens(self, matrix: Matrix, dtype: str) -> FusedTokens:
        return FusedTokens()

    def floor(self, matrix: Matrix, weight: QuantTensors[View], dtype: str) -> Floor | None:
        """None if its kernels are never much slower than the framework's matmul in this dtype."""
        return None


class MappingBackend(Backend, Protocol):
    @property
    def dispatch(self) -> Dispatch | None:
        """None if the framework's own ops must route, sort and combine."""

    def tile_width(self, matrix: Matrix, x: str | Format, out_dtype: str, load: ExpertLoad) -> int:
        """The width of Tiles that suits `mapped_gemm`. It serves any matrix of the same formats."""

    def mapped_gemm(
        self,
        matrix: Matrix,
        experts: tuple[QuantTensors[View], QuantTensors[View]],
        x: str | Format,
        out_dtype: str,
        gate: Gate | None,
    ) -> MappedGemm | None:
        """Binds the first two experts to x of a dtype or a format. The others follow at the same distance.

        On None, which only a format gets, the caller decodes x to `x_values` and binds again.
        """
