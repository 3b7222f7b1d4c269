"""One linear layer as the files hold it."""

from math import prod

import numpy as np

from qlayers._checkpoints.tensors import Tensors
from shared_kernels.formats import E4M3, E8M0, FLOAT_DTYPES, WHOLE, ceil_div

Block = tuple[int, int]  # rows and columns that share a scale
_MARKS = "qweight", "qzeros", "weight_packed", "quant_weight", "weight_scale", "weight_scale_inv"


class StoredLinear:
    """Hands out a layer's tensors, checked, and notes which were taken so that none is dropped."""

    def __init__(self, tensors: Tensors, path: str, n: int, k: int) -> None:
        self.tensors, self.path, self.n, self.k = tensors, path, n, k
        self.taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return f"{self.path}.{name}" in self.tensors

    def mark(self) -> str | None:
        """A tensor which shows that the layer is quantized, if it is."""
        if "weight" in self and self.dtype("weight") not in (*FLOAT_DTYPES, "float64"):
            return "weight"
        return next((name for name in _MARKS if name in self), None)

    def dtype(self, name: str) -> str:
        return self.tensors.entries[f"{self.path}.{name}"].dtype

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.tensors.entries[f"{self.path}.{name}"].shape if name in self else None

    def error(self, name: str, problem: str) -> ValueError:
        return self.tensors.error(f"{self.path}.{name}", problem)

    def blocks(self, block: Block) -> tuple[int, int]:
        rows, columns = block
        return (
            1 if rows == WHOLE else ceil_div(self.n, rows),
            1 if columns == WHOLE else ceil_div(self.k, columns),
        )

    def take(self, name: str, shape: tuple[int, ...], *dtypes: str) -> np.ndarray:
        # Writers differ on whether to keep an axis of length 1.
        squeezed = [tuple(size for size in shape if size != 1), *([(1,)] if prod(shape) == 1 else [])]
        self.tensors.check(key := f"{self.path}.{name}", dtypes, shape, *squeezed)
        self.taken.add(key)
        return self.tensors.read(key).reshape(shape)

    def scales(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOAT_DTYPES) -> np.ndarray:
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
        codes = self.take("weight", (self.n, self.k), E4M3.name)
        if (codes.view(np.uint8) & 0x7F).max() == 0x7F:
            raise self.error("weight", "holds NaN")
        return codes

    def check_shape(self) -> None:
        shape = self.take("weight_shape", (2,), "int64", "int32").tolist()
        if shape != [self.n, self.k]:
            raise self.error("weight_shape", f"says {shape}, but the layer is {[self.n, self.k]}")

    def check_group_order(self, name: str, group_size: int) -> None:
        in_order = 0 if group_size == WHOLE else np.arange(self.k) // group_size
        if (self.take(name, (self.k,), "int32", "int64") != in_order).any():
            raise self.error(name, "shuffles the groups: act-order is not supported")
