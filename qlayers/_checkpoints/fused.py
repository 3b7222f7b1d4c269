"""Where the files hold the parts of a fused or tensor-parallel layer, and a rank's windows of them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from qlayers._checkpoints.checkpoint import Checkpoint
from qlayers._checkpoints.files.tensors import Axis, Region
from qlayers._checkpoints.stored import FLOATS, PlainWeight, StoredLinear
from qlayers._config.config import weight_format
from qlayers._framework.protocol import Module
from qlayers._sharding.pending import PendingWeight
from qlayers._sharding.shard import Shard, Window

# By the last names in a fused layer's path, what stands there in the paths of its parts.
PackedModules = Mapping[str, Sequence[str]]
_PACKED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_gate_proj": ("gate_proj", "up_proj"),  # FastDeploy's name, though gate comes first there too
}


def _asked_for(model: Module, given: PackedModules | None) -> PackedModules:
    asked = {**(getattr(model, "packed_modules_mapping", None) or {}), **(given or {})}
    for key, names in asked.items():
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in (key, *names)):
            raise TypeError(f"packed_modules_mapping[{key!r}] must be a list of names, got {names!r}")
    return asked


def packed_modules(model: Module, given: PackedModules | None) -> PackedModules:
    return {**_PACKED, **_asked_for(model, given)}


class FusedNames:
    def __init__(self, model: Module, given: PackedModules | None, paths: Iterable[str]) -> None:
        self._asked, self._paths = _asked_for(model, given), set(paths)

    def candidates(self, path: str, ids: Sequence[Any]) -> list[list[str]]:
        """The ways to store a layer with these parts, best first: one path for all parts, or one for each."""
        own = [[path], [f"{path}.{id}" for id in ids]] if ids[1:] else [[path]]
        steps = path.split(".")
        for start in range(len(steps)):
            key = ".".join(steps[start:])
            if names := self._asked.get(key, _PACKED.get(key)):
                paths = [path.removesuffix(key) + name for name in names]
                if len(names) in (1, len(ids)) and not self._paths.intersection(paths) - {path}:
                    return [paths, *own]
                if key in self._asked:
                    raise ValueError(
                        f"packed_modules_mapping gives {list(names)} for {path}, which needs one name or "
                        f"{len(ids)}, none of them that of another layer"
                    )
        return own


def check_all_quantized(owner: str, parts: list[StoredLinear]) -> None:
    for part in parts:
        if not part.marker():
            mixed = f"is float, but {owner} fuses it with a quantized part"
            raise part.error("weight", mixed if "weight" in part else "is missing")


def in_one_scheme(owner: str, parts: list[StoredLinear], plains: list[PlainWeight]) -> list[PlainWeight]:
    if any(plain.tensors.zeros is not None for plain in plains):
        plains = [plain.with_zero_points() for plain in plains]
    for part, plain in zip(parts, plains, strict=True):
        if not plain.can_fuse_with(plains[0]):
            raise part.refusal(f"differs from {parts[0].path} in its scheme or g_idx, and {owner} fuses them")
    return plains


class StoredPiece(NamedTuple):
    part: int | None  # None stands for all of them, fused.
    stored: StoredLinear
    window: Window  # of the part, as the reader has widened it
    plain: PlainWeight


class StoredParts:
    def __init__(self, checkpoint: Checkpoint, shard: Shard, ways: list[list[str]]) -> None:
        """Each of the `ways` has a path for every part, or one for all. The first that is there counts."""
        self._checkpoint, self._shard, tensors = checkpoint, shard, checkpoint.tensors
        held = (way for way in ways if any(StoredLinear(tensors, path).is_there() for path in way))
        way, sizes = next(held, ways[0]), [part.size for part in shard.parts]
        if len(way) == 1:
            self._tops = list(accumulate(sizes[:-1], initial=0))
            way, sizes = way * len(sizes), [sum(sizes)] * len(sizes)
        else:
            self._tops = [0] * len(sizes)
        # For each part, the whole matrix that it lies in.
        self.wholes = [StoredLinear(tensors, path, n, shard.k) for path, n in zip(way, sizes, strict=True)]
        self.quantized = any(whole.marker() for whole in self.wholes)
        # Paddle's own files have float linears as [K, N]. The views of stacked experts are [N, K] already.
        entry = tensors.entries.get(f"{way[0]}.weight")
        self.transposed = checkpoint.transposed and not (entry and entry.stacked)

    def stored(self, index: int, window: Window) -> StoredLinear:
        """The window counts rows from the part's top."""
        whole, top, (rows, columns) = self.wholes[index], self._tops[index], window
        sides = Axis(whole.n, top + rows.start, top + rows.stop), Axis(whole.k, columns.start, columns.stop)
        return StoredLinear(whole.tensors, whole.path, *sides)

    def floats(self, index: int, window: Window) -> Region:
        """Of a float part, the way round that the files have it."""
        stored = self.stored(index, window)
        rows, columns = (stored.rows, stored.columns)[:: -1 if self.transposed else 1]
        return Region(
            stored.tensors, stored.check("weight", (rows.size, columns.size), *FLOATS), rows, columns
        )

    def bias(self, index: int) -> np.ndarray:
        """The rank's rows."""
        stored = self.stored(index, self._shard.window(index, None))
        return stored.take("bias", (stored.rows,), *FLOATS)

    def pieces(self, owner: str, stage: PendingWeight) -> list[StoredPiece]:
        """What the rank needs of quantized parts, in one scheme: the stage's, if that means the same."""
        check_all_quantized(owner, self.wholes)
        shard = self._shard
        pieces = [self._read(0, shard.window(0, None), stage)]
        height = max(weight_format(pieces[0].plain.config, "float32").block[0], 1)
        if any(top % height for top in self._tops):
            # Blocks of the fused matrix lie across its parts, so it goes in as one.
            rows = range(shard.parts[0].rows.start, self._tops[-1] + shard.parts[-1].rows.stop)
            return [self._read(0, Window(rows, shard.columns), stage)._replace(part=None)]

        pieces += [self._read(i, shard.window(i, None), stage) for i in range(1, len(shard.parts))]
        plains = in_one_scheme(owner, self.wholes, [piece.plain for piece in pieces])
        return [piece._replace(plain=plain) for piece, plain in zip(pieces, plains, strict=True)]

    def _read(self, index: int, window: Window, stage: PendingWeight) -> StoredPiece:
        plain = self._checkpoint.read(stored := self.stored(index, window))
        top, rows, columns = self._tops[index], stored.rows, stored.columns
        read = Window(range(rows.start - top, rows.stop - top), range(columns.start, columns.stop))
        return StoredPiece(index, stored, read, plain.named_as(stage.spec.config, stage.scale_dtype))
