"""Puts a checkpoint's files in a folder, so that it holds a whole checkpoint at every moment."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from qlayers._checkpoints.files.folder import LISTING_BYTES, read_json
from qlayers._checkpoints.files.settings import with_record
from qlayers._checkpoints.files.tensors import INDEX, SINGLE_FILE, nbytes, write_header
from shared_kernels.formats import TensorSpec


def commit(
    folder: Path,
    config: dict[str, Any],
    specs: Mapping[str, TensorSpec],
    chunks: Iterable[tuple[str, np.ndarray]],
    companions: Sequence[Path] = (),
) -> None:
    """`chunks` bring each tensor's values, whole or in order. `companions` are copied in with the config."""
    config, metadata = with_record(config)
    folder.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(folder).free) < (size := nbytes(specs.values())):
        raise OSError(f"the checkpoint needs {size} bytes, and its disk has {free} free")
    with TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
        new_config, new_tensors = Path(staging, "config"), Path(staging, "tensors")
        new_config.write_text(json.dumps(config, indent=2) + "\n", "utf-8")
        copies = {file.name: shutil.copyfile(file, Path(staging, f"+{file.name}")) for file in companions}
        with new_tensors.open("wb") as stream:
            places = write_header(stream, specs, metadata)
            for name, chunk in chunks:
                stream.seek(places[name])
                places[name] += stream.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
        for file in (new_config, new_tensors, *copies.values()):
            _sync(file)
        try:
            # This one step switches checkpoints: the file describes itself, and outranks an index.
            os.replace(new_tensors, folder / SINGLE_FILE)
            _sync(folder)
        finally:
            if not new_tensors.exists():
                os.replace(new_config, folder / "config.json")
                for name, copy in copies.items():
                    os.replace(copy, folder / name)
    _sync(folder)
    _remove_shards(folder)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_shards(folder: Path) -> None:
    """Those of the checkpoint that was replaced, which some readers would prefer to the new file."""
    if not (index := folder / INDEX).is_file():
        return
    try:
        shards = set(read_json(index, LISTING_BYTES)["weight_map"].values()) - {SINGLE_FILE}
    except (ValueError, KeyError, AttributeError, TypeError):
        shards = set()  # A broken index cannot show which files were its own.
    for file in list(folder.glob("*.safetensors")):
        if file.name in shards:
            file.unlink()
    index.unlink()
