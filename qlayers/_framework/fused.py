"""The frameworks' own fused weight-only products: which there are, and what is asked of one."""

from math import inf
from typing import NamedTuple, Protocol

from qlayers._framework.ops import Tensor
from shared_kernels.formats import FLOAT_DTYPES, INT4, INT8, WHOLE, Element, Format

BAND = 64  # No layout moves a code out of its band of this many rows.
_HALVES = ("bfloat16", "float16")


class FusedOp(NamedTuple):
    """One op on some platforms. Each takes symmetric integer codes, and x in the dtype of the scales."""

    framework: str
    name: str
    platforms: tuple[str, ...]
    element: Element
    groups: tuple[int, ...]
    dtypes: tuple[str, ...]
    k_multiple: int
    most_tokens: float = inf  # Beyond this, decoding the weight for the framework's matmul is faster.
    is_slow: bool = False  # That is so for any number of tokens, so it serves only when it is asked for.

    def takes(self, format: Format) -> bool:
        grouped = format.block[0] == 1 and format.block[1] in self.groups
        return (
            format.element == self.element
            and grouped
            and format.scale_dtype in self.dtypes
            and not format.zero_point
        )


FUSED_OPS = (
    FusedOp("paddle", "weight_only_linear", ("xpu",), INT8, (WHOLE,), _HALVES, 16),
    FusedOp("paddle", "weight_only_linear", ("gpu",), INT8, (WHOLE, 64, 128), _HALVES, 64),
    FusedOp("paddle", "weight_only_linear", ("gpu",), INT4, (WHOLE, 64, 128), _HALVES, 64),
    FusedOp(
        "torch", "_weight_int4pack_mm", ("gpu", "rocm", "dcu"), INT4, (32, 64, 128), ("bfloat16",), 32, 64
    ),
    FusedOp("torch", "_weight_int4pack_mm", ("mps",), INT4, (32, 64, 128), FLOAT_DTYPES, 32, 128),
    FusedOp("torch", "_weight_int4pack_mm_for_cpu", ("cpu",), INT4, (32, 64, 128), FLOAT_DTYPES, 32, 128),
    FusedOp("torch", "_weight_int8pack_mm", ("cpu", "mps"), INT8, (WHOLE,), FLOAT_DTYPES, 32, 128),
    FusedOp("torch", "_weight_int8pack_mm", ("gpu",), INT8, (WHOLE,), FLOAT_DTYPES, 32, 2, is_slow=True),
)


class FusedKernel(Protocol):
    """An op bound to one matrix and device. Packing is exact, and keeps the shape and dtype of the codes.

    All tensors are dense, and nothing waits for the device.
    """

    @property
    def scale_spec(self) -> tuple[tuple[int, ...], str]:
        """The shape and dtype of the packed scales."""

    @property
    def columns(self) -> Tensor | None:
        """The order in which `unpack_rows` leaves the columns, unless it is their own."""

    def pack_codes(self, codes: Tensor) -> Tensor:
        """Like `unpack_codes`, for any whole bands of rows."""

    def unpack_codes(self, codes: Tensor) -> Tensor: ...

    def unpack_rows(self, codes: Tensor) -> Tensor:
        """A cheaper `unpack_codes` for products, which may leave the columns of each group out of order."""

    def pack_scales(self, scales: Tensor) -> Tensor: ...

    def unpack_scales(self, scales: Tensor) -> Tensor: ...

    def __call__(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        """x @ W^T, for a matrix x."""
