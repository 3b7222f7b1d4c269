"""The tensors of a folder's safetensors files, read one at a time."""

import json
from collections import defaultdict
from math import prod
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy the names of the small floats.
import numpy as np
from safetensors import SafetensorError, safe_open

from qlayers._checkpoints.files.folder import LISTING_BYTES, read_json
from shared_kernels.formats import WHOLE, ceil_div, round_up

_LEAST_SKIP = 128  # bytes of each row; to read fewer is cheaper than to seek past them
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}


class Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str
    start: int  # in bytes, from the start of the file
    end: int


class Axis(NamedTuple):
    """A side of a tensor, and the stretch of it that is wanted."""

    size: int
    start: int
    stop: int

    @classmethod
    def whole(cls, size: int) -> "Axis":
        return cls(size, 0, size)

    @property
    def length(self) -> int:
        return self.stop - self.start

    def per(self, count: int, each: int = 1) -> "Axis":
        """The side of a tensor that has `each` entries for every `count` of this one."""
        if count == WHOLE or (each == 1 and count >= self.size):
            return Axis.whole(1)
        assert self.start * each % count == 0, "the stretch starts inside an entry"
        return Axis._make(ceil_div(place * each, count) for place in self)

    def widened(self, multiple: int) -> "Axis":
        return Axis(
            self.size, self.start - self.start % multiple, min(round_up(self.stop, multiple), self.size)
        )


_ONE = Axis.whole(1)


class Tensors:
    """Making one checks that every file is there and whole."""

    def __init__(self, folder: Path) -> None:
        self.listing = _find_listing(folder)
        sharded = self.listing.suffix == ".json"
        self.entries = _read_shards(self.listing) if sharded else _read_header(self.listing)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def metadata(self) -> dict[str, str]:
        """That of a checkpoint in one file."""
        if self.listing.suffix == ".json":
            return {}
        with safe_open(self.listing, "numpy") as file:
            return file.metadata() or {}

    def error(self, name: str, problem: str) -> ValueError:
        file = self.entries[name].file if name in self else self.listing
        return ValueError(f"{file}: {name} {problem}")

    def check(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> None:
        if name not in self:
            raise self.error(name, "is missing")
        entry = self.entries[name]
        if entry.dtype not in dtypes:
            raise self.error(name, f"must have dtype {' or '.join(dtypes)}, got {entry.dtype}")
        if entry.shape not in shapes:
            raise self.error(name, f"must have shape {list(shapes[0])}, got {list(entry.shape)}")

    def read(self, name: str) -> np.ndarray:
        # safetensors checks the files, but cannot hand FP8 to NumPy.
        file, shape, dtype, start, _ = self.entries[name]
        return np.fromfile(file, dtype, prod(shape), offset=start).reshape(shape)

    def read_part(self, name: str, rows: Axis, columns: Axis = _ONE) -> np.ndarray:
        """A window of the tensor, seen as a matrix with these sides. The rest of the file is not read."""
        file, shape, dtype, start, _ = self.entries[name]
        assert rows.size * columns.size == prod(shape)
        size = np.dtype(dtype).itemsize
        pitch = columns.size * size
        start += rows.start * pitch
        if (columns.size - columns.length) * size < _LEAST_SKIP:
            band = np.fromfile(file, dtype, rows.length * columns.size, offset=start)
            return np.ascontiguousarray(band.reshape(-1, columns.size)[:, columns.start : columns.stop])
        part = np.empty((rows.length, columns.length * size), np.uint8)
        with file.open("rb", buffering=0) as stream:
            for index, row in enumerate(part):
                stream.seek(start + index * pitch + columns.start * size)
                if stream.readinto(row.data) != len(row):
                    raise self.error(name, "was cut short while it was read")
        return part.view(dtype)


def _find_listing(folder: Path) -> Path:
    """The index of a sharded checkpoint, or the one file of a whole one."""
    patterns = (
        "model.safetensors",
        "model.safetensors.index.json",
        "*.safetensors.index.json",
        "*.safetensors",
    )
    for pattern in patterns:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise ValueError(f"{folder} has no model.safetensors.index.json to choose among {names}")
        if found:
            return found[0]
    raise FileNotFoundError(f"{folder} has no safetensors file; pickles (.bin, .pdparams) are never loaded")


def _read_shards(index: Path) -> dict[str, Entry]:
    weight_map = read_json(index, LISTING_BYTES).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f'{index} has no "weight_map"')
    shards = defaultdict(list)
    for name, shard in weight_map.items():
        shards[str(shard)].append(name)

    entries: dict[str, Entry] = {}
    for shard, names in shards.items():
        # By its text, as the Hub's cache is all links. Windows' rules know both kinds of slash.
        if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
            raise ValueError(f"{index} puts {names[0]} in {shard}, which is outside its folder")
        if not (file := index.parent / shard).is_file():
            raise FileNotFoundError(f"{file} is missing; {index.name} says that it holds {names[0]}")
        held = _read_header(file)
        if absent := [name for name in names if name not in held]:
            raise ValueError(f"{file}: {absent[0]} is missing, though {index.name} puts it there")
        entries.update({name: entry for name, entry in held.items() if weight_map.get(name, shard) == shard})
    return entries


def _read_header(file: Path) -> dict[str, Entry]:
    try:
        with safe_open(file, "numpy"):
            return _entries(file)
    except SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file: {_first_cut(file) or error}") from None


def _entries(file: Path) -> dict[str, Entry]:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(length, LISTING_BYTES)))
    return {
        name: Entry(
            file,
            tuple(entry["shape"]),
            _DTYPES.get(entry["dtype"], entry["dtype"]),
            *(8 + length + offset for offset in entry["data_offsets"]),
        )
        for name, entry in header.items()
        if name != "__metadata__"
    }


def _first_cut(file: Path) -> str | None:
    """Names the tensor that a truncated file ends in, if its header is still there to tell."""
    size = file.stat().st_size
    try:
        _, name = min((entry.start, name) for name, entry in _entries(file).items() if entry.end > size)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return f"it is truncated in {name}"
