"""The tensors of a folder's safetensors files, read and written one at a time."""

import itertools
import json
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from math import prod
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryFile
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy the names of the small floats.
import numpy as np
from safetensors import SafetensorError, safe_open

from qlayers._checkpoints.files.folder import LISTING_BYTES, read_config, read_json
from shared_kernels.formats import WHOLE, TensorSpec, ceil_div, round_up

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
# In the order that diffusers tries them. Variants lie beside them.
_DIFFUSERS = f"diffusion_pytorch_{INDEX}", f"diffusion_pytorch_{SINGLE_FILE}"
RECORD, SAVE_ID = "qlayers", "qlayers_save"  # keys of the metadata in our own files
_MOST_OPEN = 200  # Processes may open few files. Further shards are opened for each read.
_LEAST_SKIP = 128  # It is cheaper to read fewer bytes of a row than to seek past them.
_BAND = 1 << 18  # elements that are read at a time where a tensor may be huge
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
_DTYPE_CODES = {name: code for code, name in _DTYPES.items()}


class Entry(NamedTuple):
    """A stored tensor, or a view of one."""

    file: Path
    name: str  # as the file has it
    shape: tuple[int, ...]
    dtype: str
    start: int  # in bytes, from the start of the file
    nbytes: int
    stacked: bool = False  # The file has it in one tensor with others.
    transposed: bool = False  # The file has this matrix the other way round.
    rows: range | None = None  # It is these rows of a matrix that has `height` in all.
    height: int = 0
    view: Callable[["Axis", "Axis"], np.ndarray] | None = None  # makes a window of it from other tensors

    def layer(self, index: int) -> "Entry":
        """One of the tensors that are stacked along the first axis."""
        size = self.nbytes // self.shape[0]
        return self._replace(shape=self.shape[1:], start=self.start + index * size, nbytes=size, stacked=True)

    def transpose(self) -> "Entry":
        return self._replace(shape=self.shape[::-1], transposed=len(self.shape) == 2)

    def take_rows(self, rows: range) -> "Entry":
        size = self.nbytes // self.shape[0] * len(rows)
        return self._replace(shape=(len(rows), *self.shape[1:]), nbytes=size, rows=rows, height=self.shape[0])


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

    def bands(self, width: int) -> Iterator[tuple[slice, "Axis"]]:
        """The stretch in pieces, for rows of this width, each with its place in the stretch."""
        for top in range(0, self.length if width else 0, step := max(_BAND // (width or 1), 1)):
            band = Axis(self.size, self.start + top, min(self.start + top + step, self.stop))
            yield slice(top, top + band.length), band

    def widened(self, multiple: int) -> "Axis":
        return Axis(
            self.size, self.start - self.start % multiple, min(round_up(self.stop, multiple), self.size)
        )


_ONE = Axis.whole(1)


class _OpenFile:
    """A file as it was when it was opened, even if another takes its name while a model loads."""

    def __init__(self, path: Path, stream: Any, keep_open: bool = True) -> None:
        self._path, self._stream, self._stamp = path, stream, self._stamp_of(stream)
        close = weakref.finalize(self, stream.close)
        if not keep_open:
            close()

    def read(self, runs: Iterable[tuple[int, np.ndarray]]) -> None:
        """Fills each array of bytes from its offset."""
        with (
            self._path.open("rb", buffering=0) if self._stream.closed else nullcontext(self._stream) as stream
        ):
            whole = True
            for offset, run in runs:
                stream.seek(offset)
                while run.size and (count := stream.readinto(run.data)):
                    run = run[count:]
                whole &= not run.size
            if not whole or self._stamp_of(stream) != self._stamp:
                raise ValueError(f"{self._path} was changed or cut short while it was read")

    @staticmethod
    def _stamp_of(stream: Any) -> tuple[int, int, int]:
        status = os.fstat(stream.fileno())
        return status.st_ino, status.st_size, status.st_mtime_ns


class Tensors:
    """Making one checks that every file is there and whole, and that all come from one save."""

    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder)
        self.listing = _find_listing(folder, self.config)
        self.metadata: dict[str, str] = {}  # of the first file
        self.used: set[str] = set()  # those that have passed `check`, so that none is dropped unnoticed
        self._files: dict[Path, _OpenFile] = {}
        self.entries = self._open_shards() if self.listing.suffix == ".json" else self._open(self.listing)
        self._drop_spare_axes()

    def _drop_spare_axes(self) -> None:
        """Our own format gives 8-bit codes a third one, which is there only to stop other loaders."""
        for name, entry in self.entries.items():
            if entry.shape[2:] == (1,) and f"{name}_shape" in self:
                self.entries[name] = entry._replace(shape=entry.shape[:2])

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def spill(self, arrays: Iterable[tuple[str, np.ndarray]]) -> dict[str, Entry]:
        """Entries for tensors that were made from stored ones. A temporary file keeps them out of memory."""
        stream, entries = TemporaryFile(), {}  # noqa: SIM115
        file = self.listing / f"converted-{len(self._files)}"
        for name, array in arrays:
            entries[name] = Entry(file, name, array.shape, array.dtype.name, stream.tell(), array.nbytes)
            stream.write(octets(array))
        stream.flush()
        self._files[file] = _OpenFile(file, stream)
        return entries

    def move(self, old: str, new: str) -> None:
        """Gives a module's own tensors another path."""
        for name in [name for name in self.entries if name.rpartition(".")[0] == old]:
            self.entries[new + name.removeprefix(old)] = self.entries.pop(name)

    def error(self, name: str, problem: str) -> ValueError:
        file, name = self.entries[name][:2] if name in self else (self.listing, name)
        return ValueError(f"{file}: {name} {problem}")

    def check(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> None:
        if name not in self:
            raise self.error(name, "is missing")
        entry = self.entries[name]
        if entry.dtype not in dtypes:
            raise self.error(name, f"must have dtype {' or '.join(dtypes)}, got {entry.dtype}")
        if entry.shape not in shapes:
            raise self.error(name, f"must have shape {list(shapes[0])}, got {list(entry.shape)}")
        self.used.add(name)

    def whole(self, name: str) -> "Region":
        count, *rest = self.entries[name].shape or (1,)
        return Region(self, name, Axis.whole(count), Axis.whole(prod(rest)))

    def read(self, name: str) -> np.ndarray:
        return self.whole(name).read().reshape(self.entries[name].shape)

    def read_part(self, name: str, rows: Axis, columns: Axis = _ONE) -> np.ndarray:
        """A window of the tensor, seen as a matrix with these sides. The rest of the file is not read."""
        return self.window(self.entries[name], rows, columns)

    def window(self, entry: Entry, rows: Axis, columns: Axis) -> np.ndarray:
        assert rows.size * columns.size == prod(entry.shape)
        if entry.view:
            return entry.view(rows, columns)
        step = 1
        if entry.rows:
            wanted, step = entry.rows[rows.start : rows.stop], entry.rows.step
            rows = Axis(entry.height, wanted.start, wanted[-1] + 1)
        window = self._read(entry, columns, rows).T if entry.transposed else self._read(entry, rows, columns)
        return window[::step]

    def _read(self, entry: Entry, rows: Axis, columns: Axis) -> np.ndarray:
        # safetensors checks the files, but cannot hand FP8 to NumPy.
        file, _, _, dtype, start, *_ = entry
        size = np.dtype(dtype).itemsize
        pitch = columns.size * size
        start += rows.start * pitch
        whole_rows = (columns.size - columns.length) * size < _LEAST_SKIP
        part = np.empty((rows.length, pitch if whole_rows else columns.length * size), np.uint8)
        offsets = itertools.count(start + (0 if whole_rows else columns.start * size), pitch)
        self._files[file].read(zip(offsets, [part.reshape(-1)] if whole_rows else part, strict=False))
        values = part.view(dtype)
        return np.ascontiguousarray(values[:, columns.start : columns.stop]) if whole_rows else values

    def _open_shards(self) -> dict[str, Entry]:
        index = self.listing
        weight_map = read_json(index, LISTING_BYTES).get("weight_map")
        if not isinstance(weight_map, dict):
            raise ValueError(f'{index} has no "weight_map"')
        shards = defaultdict(list)
        for name, shard in weight_map.items():
            shards[str(shard)].append(name)

        entries: dict[str, Entry] = {}
        for shard, names in shards.items():
            # Paths are judged by their text, as the Hub's cache is all links. Windows knows both slashes.
            if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
                raise ValueError(f"{index} puts {names[0]} in {shard}, which is outside its folder")
            if not (file := index.parent / shard).is_file():
                raise FileNotFoundError(f"{file} is missing; {index.name} says that it holds {names[0]}")
            held = self._open(file)
            if absent := [name for name in names if name not in held]:
                raise ValueError(f"{file}: {absent[0]} is missing, though {index.name} puts it there")
            entries.update(
                {name: entry for name, entry in held.items() if weight_map.get(name, shard) == shard}
            )
        return entries

    def _open(self, file: Path) -> dict[str, Entry]:
        with ExitStack() as unless_whole:
            stream = unless_whole.enter_context(file.open("rb", buffering=0))
            try:
                with safe_open(file, "numpy"):
                    entries, metadata = _read_header(file, stream)
            except SafetensorError as error:
                cause = _first_cut(file, stream) or error
                raise ValueError(f"{file} is not a whole safetensors file: {cause}") from None
            if self._files and any(metadata.get(key) != self.metadata.get(key) for key in (RECORD, SAVE_ID)):
                raise ValueError(f"{file} and {next(iter(self._files)).name} come from different saves")
            unless_whole.pop_all()
        self.metadata = self.metadata or metadata
        self._files[file] = _OpenFile(file, stream, keep_open=len(self._files) < _MOST_OPEN)
        return entries


class Region(NamedTuple):
    """A window of a stored tensor, seen as a matrix."""

    tensors: Tensors
    name: str
    rows: Axis
    columns: Axis

    def read(self) -> np.ndarray:
        return self.tensors.read_part(self.name, self.rows, self.columns)

    def bands(self) -> Iterator[tuple[slice, np.ndarray]]:
        """A few rows at a time, with their place in the window, since an embedding can dwarf any linear."""
        for place, band in self.rows.bands(self.columns.length):
            yield place, self.tensors.read_part(self.name, band, self.columns)


def write_header(
    stream: BinaryIO, specs: Mapping[str, TensorSpec], metadata: dict[str, str]
) -> dict[str, int]:
    """Returns where in the file each tensor starts. The safetensors library can only write all at once."""
    entries: dict[str, Any] = {}
    end = 0
    # Wider types come first, which keeps every tensor aligned though the format allows no gaps.
    for name, spec in sorted(specs.items(), key=lambda pair: (-np.dtype(pair[1].dtype).itemsize, pair[0])):
        start, end = end, end + nbytes([spec])
        entries[name] = {"dtype": _DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    base = stream.write(len(header).to_bytes(8, "little") + header)
    return {name: base + entry["data_offsets"][0] for name, entry in entries.items()}


def spec_of(name: str, tensor: Entry | np.ndarray) -> TensorSpec:
    if str(tensor.dtype) not in _DTYPE_CODES:
        raise ValueError(f"{name} has dtype {tensor.dtype}, which cannot be copied to a safetensors file")
    return TensorSpec(tensor.shape, str(tensor.dtype))


def octets(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def nbytes(specs: Iterable[TensorSpec]) -> int:
    return sum(prod(shape) * np.dtype(dtype).itemsize for shape, dtype in specs)


def _find_listing(folder: Path, config: dict[str, Any]) -> Path:
    """The index of a sharded checkpoint, or the one file of a whole one."""
    # diffusers leaves our files beside its own, and we leave its. The config shows who saved last.
    theirs = _DIFFUSERS if "_class_name" in config and "qlayers" not in config else ()
    for pattern in (*theirs, SINGLE_FILE, INDEX, *_DIFFUSERS, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise ValueError(f"{folder} has no {INDEX} to choose among {names}")
        if found:
            return found[0]
    raise FileNotFoundError(f"{folder} has no safetensors file; pickles (.bin, .pdparams) are never loaded")


def _read_header(file: Path, stream: Any) -> tuple[dict[str, Entry], dict[str, str]]:
    stream.seek(0)
    length = int.from_bytes(stream.read(8), "little")
    header = json.loads(stream.read(min(length, LISTING_BYTES)))
    entries, metadata = {}, header.pop("__metadata__", None) or {}
    for name, fields in header.items():
        (start, end), dtype = fields["data_offsets"], _DTYPES.get(fields["dtype"], fields["dtype"])
        entries[name] = Entry(file, name, tuple(fields["shape"]), dtype, 8 + length + start, end - start)
    return entries, metadata


def _first_cut(file: Path, stream: Any) -> str | None:
    """Names the tensor that a truncated file ends in, if its header is still there to tell."""
    size = file.stat().st_size
    try:
        _, name = min(
            (entry.start, name)
            for name, entry in _read_header(file, stream)[0].items()
            if entry.start + entry.nbytes > size
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return f"it is truncated in {name}"
