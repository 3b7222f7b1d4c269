"""Where the files hold a layer's experts: each apart, as linears, or stacked in one tensor."""

from typing import NamedTuple, Protocol

import numpy as np

from qlayers._checkpoints.files.folder import read_config
from qlayers._checkpoints.files.tensors import Axis, Tensors
from qlayers._checkpoints.formats.checkpoint import Checkpoint
from qlayers._checkpoints.formats.origins import Origins, Piece
from qlayers._checkpoints.formats.plain import Plain
from qlayers._checkpoints.formats.stored import FLOATS, StoredLinear
from qlayers._config.config import get_config, weight_format
from qlayers._models.experts import WEIGHTS
from qlayers._sharding.shard import Shard, Window
from shared_kernels.formats import QuantTensors, ceil_div

# The names of an expert's matrices: of w13's parts or of all of it, and of w2.
GATE_UP = ["gate_proj", "up_proj"], ["w1", "w3"], ["gate_up_proj"], ["up_gate_proj"]
DOWN = ["down_proj"], ["w2"]
# What Mixtral's files call the block that transformers calls `mlp`.
MIXTRAL_BLOCK = "block_sparse_moe"
_MX_BLOCK, _E8M0_NAN = 32, 255


class Read(NamedTuple):
    name: str  # of the tensor in the files
    values: np.ndarray


class ExpertOrigins(Protocol):
    """Of w13 or w2. `index` is that of a part of the shard. What is read is added to `taken`."""

    taken: set[str]

    def is_quantized(self, expert: int) -> bool: ...

    def pieces(self, expert: int) -> list[Piece]: ...

    def floats(self, expert: int, index: int, window: Window) -> Read:
        """`[N, K]`."""

    def bias(self, expert: int, index: int) -> np.ndarray:
        """The rank's rows."""


def is_stacked(tensors: Tensors, path: str) -> bool:
    return any(f"{path}.{name}{end}" in tensors for name in WEIGHTS for end in ("", "_blocks"))


class Apart:
    def __init__(self, checkpoint: Checkpoint, path: str, shard: Shard) -> None:
        self._checkpoint, self._path, self._shard = checkpoint, path, shard
        self.taken: set[str] = set()

    def is_quantized(self, expert: int) -> bool:
        return any(whole.mark() for whole in self._origins(expert).wholes)

    def pieces(self, expert: int) -> list[Piece]:
        pieces = self._origins(expert).pieces(self._path)
        for _, stored, _, plain in pieces:
            if plain.g_idx is not None:
                raise stored.error(str(stored.mark()), "has act-order (g_idx), which experts cannot have")
            self.taken |= stored.taken
        return pieces

    def floats(self, expert: int, index: int, window: Window) -> Read:
        stored = self._origins(expert).stored(index, window)
        if stored.mark():
            raise stored.error(str(stored.mark()), f"is quantized, but other experts of {self._path} are not")
        transposed = self._checkpoint.transposed
        values = stored.take("weight", (stored.rows, stored.columns)[:: -1 if transposed else 1], *FLOATS)
        self.taken |= stored.taken
        return Read(f"{stored.path}.weight", values.T if transposed else values)

    def bias(self, expert: int, index: int) -> np.ndarray:
        stored = self._origins(expert).stored(index, self._shard.window(index, None))
        self.taken.add(f"{stored.path}.bias")
        return stored.take("bias", (stored.rows,), *FLOATS)

    def _origins(self, expert: int) -> Origins:
        ways = GATE_UP if len(self._shard.parts) > 1 else DOWN
        paths = [[f"{self._path}.{expert}.{name}" for name in way] for way in ways]
        return Origins(self._checkpoint, self._shard, paths)


class Stacked:
    """Floats are `[E, N, K]` or `[E, K, N]`, and MXFP4 is `[E, N, K / 32, 16]`."""

    def __init__(self, tensors: Tensors, path: str, shard: Shard, count: int, like_gpt_oss: bool) -> None:
        self._tensors, self._path, self._shard, self._count = tensors, path, shard, count
        self.taken: set[str] = set()
        gated, size = len(shard.parts) > 1, shard.parts[0].size
        self._name, self._n = WEIGHTS[not gated], size * len(shard.parts)
        self._packed = f"{path}.{self._name}_blocks" in tensors
        # One of the two matrices may be square, but never both.
        hidden, inner = (shard.k, size) if gated else (size, shard.k)
        shapes = [getattr(tensors.entries.get(f"{path}.{name}"), "shape", None) for name in WEIGHTS]
        self._transposed = shapes == [(count, hidden, 2 * inner), (count, inner, hidden)]
        guess = "gpt_oss" if like_gpt_oss and self._transposed else None
        self._interleaved = gated and (
            self._packed or read_config(tensors.listing.parent).get("model_type", guess) == "gpt_oss"
        )

    def is_quantized(self, expert: int) -> bool:
        return self._packed

    def pieces(self, expert: int) -> list[Piece]:
        config, pieces = get_config("mxfp4"), []
        blocks = self._count, self._n, ceil_div(self._shard.k, _MX_BLOCK)
        for index in range(len(self._shard.parts)):
            rows, columns = window = self._shard.window(index, weight_format(config, "float32"))
            span = Axis(blocks[2], columns.start // _MX_BLOCK, ceil_div(columns.stop, _MX_BLOCK))
            name = self._checked("_blocks", ("uint8",), *blocks, _MX_BLOCK // 2)
            codes = self._read(name, expert, index, rows, span.per(2, _MX_BLOCK))[
                :, : ceil_div(len(columns), 2)
            ]
            name = self._checked("_scales", ("uint8",), *blocks)
            scales = self._read(name, expert, index, rows, span)
            if (scales == _E8M0_NAN).any():
                raise self._tensors.error(name, "holds NaN")
            stored = StoredLinear(self._tensors, f"{self._path}.{self._name}", self._n, self._shard.k)
            pieces.append(Piece(index, stored, window, Plain(config, QuantTensors(codes, scales))))
        return pieces

    def floats(self, expert: int, index: int, window: Window) -> Read:
        k, (rows, columns) = self._shard.k, window
        if not self._transposed:
            name = self._checked("", FLOATS, self._count, self._n, k)
            return Read(name, self._read(name, expert, index, rows, Axis(k, columns.start, columns.stop)))
        name, top = self._checked("", FLOATS, self._count, k, self._n), expert * k
        inputs = Axis(self._count * k, top + columns.start, top + columns.stop)
        outputs, own = self._rows(index, rows)
        return Read(name, self._tensors.read_part(name, inputs, outputs).T[own])

    def bias(self, expert: int, index: int) -> np.ndarray:
        name = self._checked("_bias", FLOATS, self._count, self._n)
        return self._read(name, expert, index, self._shard.parts[index].rows, Axis.whole(1))[:, 0]

    def _checked(self, end: str, dtypes: tuple[str, ...], *shape: int) -> str:
        self._tensors.check(name := f"{self._path}.{self._name}{end}", dtypes, shape)
        self.taken.add(name)
        return name

    def _rows(self, index: int, rows: range) -> tuple[Axis, slice]:
        """The stretch of an expert's rows in which these rows of a part lie, and which of them they are."""
        if self._interleaved:
            return Axis(self._n, 2 * rows.start, 2 * rows.stop), slice(index, None, 2)
        top = index * self._shard.parts[0].size
        return Axis(self._n, top + rows.start, top + rows.stop), slice(None)

    def _read(self, name: str, expert: int, index: int, rows: range, columns: Axis) -> np.ndarray:
        (n, start, stop), own = self._rows(index, rows)
        stretch = Axis(self._count * n, expert * n + start, expert * n + stop)
        return self._tensors.read_part(name, stretch, columns)[own]
