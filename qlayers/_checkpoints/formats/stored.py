"""One linear layer as the files hold it."""

from math import lcm, prod

import numpy as np

from qlayers._checkpoints.files.tensors import Axis, Tensors
from shared_kernels.formats import E4M3, E8M0, FLOAT_DTYPES, WHOLE

Block = tuple[int, int]  # rows and columns that share a scale
Shape = tuple[int | Axis, ...]
FLOATS = (*FLOAT_DTYPES, "float64")
_MARKS = "qweight", "qzeros", "weight_packed", "quant_weight", "weight_scale", "weight_scale_inv"
_PACKED = 8, 64  # no format packs more rows or columns than these together


class StoredLinear:
    """Hands out a layer's tensors, checked, and notes which were taken so that none is dropped.

    Only the window of `rows` and `columns` is read, and `n` and `k` are its sides.
    """

    def __init__(self, tensors: Tensors, path: str, n: int | Axis, k: int | Axis) -> None:
        self.tensors, self.path, self.rows, self.columns = tensors, path, _axis(n), _axis(k)
        self.taken: set[str] = set()
        self.g_idx: np.ndarray | None = None  # the group of every column, where they are out of order

    @property
    def n(self) -> int:
        return self.rows.length

    @property
    def k(self) -> int:
        return self.columns.length

    def __contains__(self, name: str) -> bool:
        return f"{self.path}.{name}" in self.tensors

    def mark(self) -> str | None:
        """A tensor which shows that the layer is quantized, if it is."""
        if "weight" in self and self.dtype("weight") not in FLOATS:
            return "weight"
        return next((name for name in _MARKS if name in self), None)

    def is_there(self) -> bool:
        return "weight" in self or self.mark() is not None

    def dtype(self, name: str) -> str:
        return self.tensors.entries[f"{self.path}.{name}"].dtype

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.tensors.entries[f"{self.path}.{name}"].shape if name in self else None

    def error(self, name: str, problem: str) -> ValueError:
        return self.tensors.error(f"{self.path}.{name}", problem)

    def widen(self, block: Block = (1, 1)) -> None:
        """Grows the window until it cuts no packed word and no such block. A reader begins with this."""
        self.rows, self.columns = (
            axis.widened(lcm(packed, max(side, 1)))
            for axis, side, packed in zip((self.rows, self.columns), block, _PACKED, strict=True)
        )

    def grid(self, block: Block) -> tuple[Axis, Axis]:
        """The sides of a tensor with an entry for each block. Shuffled columns may need any group."""
        columns = self.columns if self.g_idx is None else Axis.whole(self.columns.size)
        return self.rows.per(block[0]), columns.per(block[1])

    def blocks(self, block: Block) -> tuple[int, int]:
        rows, columns = self.grid(block)
        return rows.length, columns.length

    def check(self, name: str, sizes: tuple[int, ...], *dtypes: str) -> str:
        """Returns the tensor's full name."""
        # Writers differ on whether to keep an axis of length 1.
        squeezed = [tuple(size for size in sizes if size != 1), *([(1,)] if prod(sizes) == 1 else [])]
        self.tensors.check(key := f"{self.path}.{name}", dtypes, sizes, *squeezed)
        self.taken.add(key)
        return key

    def take(self, name: str, shape: Shape, *dtypes: str) -> np.ndarray:
        axes = [_axis(side) for side in shape]
        key = self.check(name, tuple(axis.size for axis in axes), *dtypes)
        return self.tensors.read_part(key, *axes).reshape([axis.length for axis in axes])

    def scales(self, name: str, shape: Shape, dtypes: tuple[str, ...] = FLOAT_DTYPES) -> np.ndarray:
        """E8M0 scales come back as that type, even where they were saved as bytes."""
        scales = self.take(name, shape, *dtypes, *(["uint8"] if E8M0 in dtypes else []))
        scales = scales.view(E8M0) if scales.dtype == np.uint8 else scales
        if not np.isfinite(scales.astype(np.float32)).all():
            raise self.error(name, "holds NaN or inf")
        return scales

    def scalar(self, name: str) -> np.ndarray:
        """A scale for a whole tensor, as float32 of shape [1]."""
        scale = self.scales(name, (1,)).astype(np.float32)
        if not 2.0**-126 <= scale[0] <= 2.0**126:
            raise self.error(name, f"must be a positive, normal number, got {scale[0]}")
        return scale

    def fp8_codes(self) -> np.ndarray:
        codes = self.take("weight", (self.rows, self.columns), E4M3.name)
        if codes.view(np.int8).max() == 0x7F or codes.view(np.uint8).max() == 0xFF:
            raise self.error("weight", "holds NaN")
        return codes

    def check_shape(self) -> None:
        shape, sides = (
            self.take("weight_shape", (2,), "int64", "int32").tolist(),
            [self.rows.size, self.columns.size],
        )
        if shape != sides:
            raise self.error("weight_shape", f"says {shape}, but the layer is {sides}")

    def read_group_order(self, name: str, group_size: int) -> None:
        """Sets `g_idx`, if the columns are shuffled."""
        k = self.columns.size
        g_idx, in_order = (
            self.take(name, (k,), "int32", "int64"),
            np.arange(k) // (k if group_size == WHOLE else group_size),
        )
        if (np.sort(g_idx) != in_order).any():
            raise self.error(name, f"must be an order of the {k} columns in groups of {group_size}")
        self.g_idx = g_idx.astype(np.int32) if (g_idx != in_order).any() else None


def _axis(side: int | Axis) -> Axis:
    return side if isinstance(side, Axis) else Axis.whole(side)
