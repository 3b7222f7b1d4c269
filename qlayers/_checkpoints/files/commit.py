"""Puts a checkpoint's files in a folder, so that it holds a whole checkpoint at every moment."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import numpy as np

from qlayers._checkpoints.files.folder import LISTING_BYTES, read_config, read_json
from qlayers._checkpoints.files.settings import declared_settings, with_record
from qlayers._checkpoints.files.tensors import (
    INDEX,
    RECORD,
    SAVE_ID,
    SINGLE_FILE,
    Tensors,
    nbytes,
    octets,
    write_header,
)
from shared_kernels.formats import FLOAT_DTYPES, TensorSpec


def output_folder(target: str | os.PathLike[str]) -> Path:
    """It is resolved first, as `absent/..` names a folder that exists only once `absent` is made."""
    folder = Path(target).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; give the checkpoint's folder")
    return folder


def holds_float_model(folder: Path) -> bool:
    """Whether a save would replace weights that are all floats, or that nothing says are quantized."""
    if not any((folder / name).exists() for name in (SINGLE_FILE, INDEX)):
        return False
    with suppress(ValueError, OSError):
        tensors = Tensors(folder)
        if record := tensors.metadata.get(RECORD):
            return "quantization_config" not in json.loads(record)
        if all(entry.dtype in FLOAT_DTYPES for entry in tensors.entries.values()):
            return True
    with suppress(ValueError):
        return declared_settings(folder, read_config(folder)) is None
    return True


def write_checkpoint(
    folder: Path,
    config: dict[str, Any],
    specs: Mapping[str, TensorSpec],
    chunks: Iterable[tuple[str, np.ndarray]],
    shard_bytes: int | None = None,
) -> None:
    """Into a folder from `staged`. `chunks` bring each tensor's values, whole or in order."""
    if (free := shutil.disk_usage(folder).free) < (size := nbytes(specs.values())):
        raise OSError(f"the checkpoint needs {size} bytes, and its disk has {free} free")
    config, metadata = with_record(config)
    _write_json(folder / "config.json", config)
    shards = _divide(specs, shard_bytes or size)
    homes = {name: file for file, held in shards.items() for name in held}
    if len(shards) > 1:
        metadata |= save_id()
        _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": homes})
    places: dict[str, int] = {}
    for file, held in shards.items():
        with (folder / file).open("wb") as stream:
            places |= write_header(stream, held, metadata)
    for name, chunk in chunks:
        with (folder / homes[name]).open("r+b") as stream:
            stream.seek(places[name])
            places[name] += stream.write(octets(chunk))


def save_id() -> dict[str, str]:
    """Metadata that tells the shards of one save from those of any other."""
    return {SAVE_ID: uuid4().hex}


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write a checkpoint in. Once it is whole, it replaces the one in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
        yield Path(staging)
        if any(Path(staging, name).exists() for name in (SINGLE_FILE, INDEX)):
            _publish(Path(staging), folder)


def _publish(staging: Path, folder: Path) -> None:
    files = [file.relative_to(staging) for file in staging.rglob("*") if file.is_file()]
    for file in files:
        _sync(staging / file)
    old, new = _shards(folder), _shards(staging)
    # A shard whose name is taken waits under another, since the old checkpoint may need that file.
    aliases = {name: f"{staging.name[1:]}-{name}" if (folder / name).exists() else name for name in new}
    index = read_json(staging / INDEX, LISTING_BYTES) if new else {}
    if new:
        weight_map = {name: aliases[shard] for name, shard in index["weight_map"].items()}
        _write_json(staging / INDEX, index | {"weight_map": weight_map})
        _sync(staging / INDEX)
    listing = INDEX if new else SINGLE_FILE
    others = sorted(file for file in files if str(file) not in (listing, *new))
    try:
        for name, alias in aliases.items():
            os.replace(staging / name, folder / alias)
        # This one step switches checkpoints, as the tensors describe themselves.
        os.replace(staging / listing, folder / listing)
        _sync(folder)
    finally:
        if (staging / listing).exists():
            for alias in aliases.values():
                (folder / alias).unlink(missing_ok=True)
        else:
            try:
                _finish(staging, folder, others, bool(new))
            except KeyboardInterrupt:
                _finish(staging, folder, others, bool(new))
                raise
    for name in old - {SINGLE_FILE, *aliases.values()}:
        (folder / name).unlink(missing_ok=True)
    if not new:
        (folder / INDEX).unlink(missing_ok=True)
    elif waiting := {name: alias for name, alias in aliases.items() if alias != name}:
        with suppress(OSError):  # Where files cannot have two names, the shards keep their aliases.
            for name, alias in waiting.items():
                os.link(folder / alias, staging / name)
                os.replace(staging / name, folder / name)
            _write_json(staging / INDEX, index)
            _sync(staging / INDEX)
            os.replace(staging / INDEX, folder / INDEX)
            _sync(folder)
            for alias in waiting.values():
                (folder / alias).unlink()


def _finish(staging: Path, folder: Path, others: list[Path], sharded: bool) -> None:
    """Moves in the files that belong with the new tensors. It can be run again from the start."""
    if sharded:  # An old single file outranks the new index, so removing it is the switch.
        (folder / SINGLE_FILE).unlink(missing_ok=True)
    for file in sorted(others, key=lambda file: str(file) != "config.json"):
        if (staging / file).exists():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            os.replace(staging / file, folder / file)
    _sync(folder)


def _divide(specs: Mapping[str, TensorSpec], limit: int) -> dict[str, dict[str, TensorSpec]]:
    """By file, its tensors. Those of one layer stay together, as some readers expect."""
    layers: dict[str, dict[str, TensorSpec]] = {}
    for name, spec in sorted(specs.items()):
        layers.setdefault(name.rpartition(".")[0], {})[name] = spec
    shards: list[dict[str, TensorSpec]] = [{}]
    filled = 0
    for layer in layers.values():
        size = nbytes(layer.values())
        if shards[-1] and filled + size > limit:
            shards.append({})
            filled = 0
        shards[-1] |= layer
        filled += size
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": shard for i, shard in enumerate(shards, 1)}


def _shards(folder: Path) -> set[str]:
    """The files of the folder that its index lists. A broken index cannot show which were its own."""
    with suppress(OSError, ValueError, KeyError, AttributeError, TypeError):
        listed = set(read_json(folder / INDEX, LISTING_BYTES)["weight_map"].values())
        return listed & {file.name for file in folder.glob("*.safetensors")}
    return set()


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
