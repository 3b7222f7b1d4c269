"""Where the files hold the parts of a tensor-parallel layer, and a rank's windows of them."""

from itertools import accumulate
from typing import NamedTuple

from qlayers._checkpoints.files.tensors import Axis
from qlayers._checkpoints.formats.checkpoint import Checkpoint
from qlayers._checkpoints.formats.plain import Plain
from qlayers._checkpoints.formats.stored import StoredLinear
from qlayers._config.config import weight_format
from qlayers._sharding.pending import PendingWeight
from qlayers._sharding.shard import Shard, Window


class Piece(NamedTuple):
    part: int | None  # None: all of them, fused
    stored: StoredLinear
    window: Window  # of the part, as the reader has widened it
    plain: Plain

    def for_stage(self, stage: PendingWeight) -> "Piece":
        return self._replace(plain=self.plain.named_as(stage.spec.config, stage.scale_dtype))


class Origins:
    def __init__(self, checkpoint: Checkpoint, shard: Shard, ways: list[list[str]]) -> None:
        """Each of the `ways` has a path for every part, or one for all. The first that is there counts."""
        self._checkpoint, self._shard, tensors = checkpoint, shard, checkpoint.tensors
        held = (way for way in ways if any(StoredLinear(tensors, path, 0, 0).is_there() for path in way))
        way, sizes = next(held, ways[0]), [part.size for part in shard.parts]
        if len(way) == 1:
            self._tops = list(accumulate(sizes[:-1], initial=0))
            way, sizes = way * len(sizes), [sum(sizes)] * len(sizes)
        else:
            self._tops = [0] * len(sizes)
        # For each part, the whole matrix that it lies in.
        self.wholes = [StoredLinear(tensors, path, n, shard.k) for path, n in zip(way, sizes, strict=True)]

    def stored(self, index: int, window: Window) -> StoredLinear:
        """The window counts rows from the part's top."""
        whole, top, (rows, columns) = self.wholes[index], self._tops[index], window
        sides = Axis(whole.n, top + rows.start, top + rows.stop), Axis(whole.k, columns.start, columns.stop)
        return StoredLinear(whole.tensors, whole.path, *sides)

    def pieces(self, owner: str) -> list[Piece]:
        """What the rank needs of quantized parts, in one scheme."""
        for whole in self.wholes:
            if not whole.mark():
                mixed = f"is float, but {owner} fuses it with a quantized part"
                raise whole.error("weight", mixed if "weight" in whole else "is missing")
        shard = self._shard
        pieces = [self._read(0, shard.window(0, None))]
        height = max(weight_format(pieces[0].plain.config, "float32").block[0], 1)
        if any(top % height for top in self._tops):
            # Blocks of the fused matrix lie across its parts, so it goes in as one.
            rows = range(shard.parts[0].rows.start, self._tops[-1] + shard.parts[-1].rows.stop)
            return [self._read(0, Window(rows, shard.columns))._replace(part=None)]

        pieces += [self._read(index, shard.window(index, None)) for index in range(1, len(shard.parts))]
        if any(piece.plain.tensors.zeros is not None for piece in pieces):
            pieces = [piece._replace(plain=piece.plain.with_zero_points()) for piece in pieces]
        for _, stored, _, plain in pieces:
            if not plain.can_fuse_with(pieces[0].plain):
                problem = f"differs from {self.wholes[0].path} in its scheme or g_idx, and {owner} fuses them"
                raise stored.error(str(stored.mark()), problem)
        return pieces

    def _read(self, index: int, window: Window) -> Piece:
        plain = self._checkpoint.read(stored := self.stored(index, window))
        top, rows, columns = self._tops[index], stored.rows, stored.columns
        read = Window(range(rows.start - top, rows.stop - top), range(columns.start, columns.stop))
        return Piece(index, stored, read, plain)
