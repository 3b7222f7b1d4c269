"""A plain linear whose outputs are those of several stored ones, in an order that its model chose."""

from functools import partial
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from qlayers._checkpoints.checkpoint import Checkpoint
from qlayers._checkpoints.files.tensors import Axis, Tensors
from qlayers._checkpoints.fused import check_all_quantized, in_one_scheme
from qlayers._checkpoints.stored import FLOATS, PlainWeight, StoredLinear
from qlayers._config.config import weight_format
from qlayers._weight.spec import ScaleLayout
from shared_kernels.formats import WHOLE, QuantTensors

# Ends the path of a layer that is stored in its own order, which other readers would take for end to end.
INTERLEAVED = "_interleaved"


class Joined(NamedTuple):
    """The layer has the first of each part's `groups`, then the second of each, and so on."""

    parts: dict[str, int]  # their paths in the files, and their outputs
    k: int
    groups: int = 1

    def rows(self) -> list[np.ndarray]:
        """For each part, where its rows are in the layer."""
        sizes = np.array(list(self.parts.values()))
        by_group = np.arange(sizes.sum()).reshape(self.groups, -1)
        return [rows.ravel() for rows in np.split(by_group, sizes.cumsum()[:-1] // self.groups, 1)]

    def order(self) -> np.ndarray:
        """For each row of the layer, where it is among the parts' rows, laid end to end."""
        return np.concatenate(self.rows()).argsort()

    def ways(self, path: str) -> list[dict[str, Any]]:
        """To store the layer, best first: the rows under each path. Blocks of scales may lie across parts."""
        whole = path + INTERLEAVED * (self.groups > 1)
        return [dict(zip(self.parts, self.rows(), strict=True)), {whole: slice(None)}]

    def split_floats(self, path: str, arrays: dict[str, np.ndarray]) -> None:
        for own in ("weight", "bias"):
            if (whole := arrays.pop(f"{path}.{own}", None)) is not None:
                arrays |= {f"{part}.{own}": whole[rows] for part, rows in self.ways(path)[0].items()}


def join(checkpoint: Checkpoint, path: str, joined: Joined) -> None:
    """Lets the checkpoint read as if it had the layer at `path`. The files may hold the parts end to end."""
    tensors, order = checkpoint.tensors, joined.order()
    if StoredLinear(tensors, path + INTERLEAVED).is_there():
        tensors.move(path + INTERLEAVED, path)
        return
    parts = [StoredLinear(tensors, part, n, joined.k) for part, n in joined.parts.items()]
    if not any(part.is_there() for part in parts):
        parts = [StoredLinear(tensors, path, len(order), joined.k)]
        if joined.groups == 1 or not parts[0].is_there():
            return
    checkpoint.parts.update(part.path for part in parts)
    if any("bias" in part for part in parts):
        _join_floats(tensors, f"{path}.bias", parts, order, ())
    if not any(part.marker() for part in parts):
        _join_floats(tensors, f"{path}.weight", parts, order, (joined.k,))
        return
    checkpoint.views[path] = partial(_read_joined, checkpoint, path, parts, order)
    if parts[0].path != path:  # By this entry the layer counts as quantized, and its errors name a file.
        first = next(part for part in parts if part.marker())
        tensors.entries[mark := f"{path}.{first.marker()}"] = tensors.entries[
            f"{first.path}.{first.marker()}"
        ]
        tensors.used.add(mark)


def _join_floats(
    tensors: Tensors, name: str, parts: list[StoredLinear], order: np.ndarray, width: tuple[int, ...]
) -> None:
    names = [part.check(name.rpartition(".")[2], (part.n, *width), *FLOATS) for part in parts]
    entries = [tensors.entries.pop(own) for own in names]
    dtype = entries[0].dtype if len({entry.dtype for entry in entries}) == 1 else "float64"

    def read(rows: Axis, columns: Axis) -> np.ndarray:
        wanted, window = order[rows.start : rows.stop], np.empty((rows.length, columns.length), dtype)
        for part, entry in zip(parts, entries, strict=True):
            if (own := wanted[inside := (wanted >= 0) & (wanted < part.n)]).size:
                window[inside] = tensors.window(entry, Axis(part.n, own[0], own[-1] + 1), columns)[
                    own - own[0]
                ]
            wanted = wanted - part.n
        return window

    tensors.used.discard(name)
    tensors.entries[name] = entries[0]._replace(shape=(len(order), *width), dtype=dtype, view=read)


def _read_joined(
    checkpoint: Checkpoint, path: str, parts: list[StoredLinear], order: np.ndarray
) -> PlainWeight:
    """Scales that the parts do not share are kept for fewer rows each, so that no value changes."""
    check_all_quantized(path, parts)
    plains = in_one_scheme(path, parts, [checkpoint.read_stored(part) for part in parts])
    format = weight_format(plains[0].config, "float32")

    def by_row(field: str, height: int) -> Any:
        arrays = [getattr(plain.tensors, field) for plain in plains]
        if arrays[0] is None:
            return None
        dtype = arrays[0].dtype if len({array.dtype for array in arrays}) == 1 else np.float32
        places = (np.arange(part.n) // (part.n if height == WHOLE else height) for part in parts)
        return np.concatenate([array[at].astype(dtype) for array, at in zip(arrays, places, strict=True)])[
            order
        ]

    (height, width), outer = format.block, by_row("outer", WHOLE)
    scales, outer_by_row = by_row("scales", height), outer is not None and np.ptp(outer) > 0
    finer = _rows_alike(scales, height)
    tensors = QuantTensors(
        by_row("codes", 1),
        np.ascontiguousarray(scales[:1] if finer == WHOLE else scales[::finer]),
        by_row("zeros", 1),
        outer if outer is None or outer_by_row else outer[:1],
    )
    layout = ScaleLayout((finer, width), bool(outer_by_row), 0, parts[0].k)
    # The parts share their input, and the largest static scale clips none of them.
    widest = max(plains, key=lambda plain: plain.config.input_scale or 0)
    return widest._replace(tensors=tensors, scale_layout=layout if finer != height or outer_by_row else None)


def _rows_alike(scales: np.ndarray, height: int) -> int:
    """The height of the tallest blocks, up to this one, in which every row has the same scales."""
    if height == 1:
        return 1
    edges = np.flatnonzero(np.diff(scales, axis=0).any(1)) + 1
    if height == WHOLE:
        return 1 if edges.size else WHOLE
    finer = gcd(height, *edges)
    return 1 if finer % 2 else finer
