"""Puts a checkpoint's files in a folder, so that it holds a whole checkpoint at every moment."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from qlayers._checkpoints.files.folder import LISTING_BYTES, read_json
from qlayers._checkpoints.files.record import with_record

_TENSORS = "model.safetensors"


def commit(folder: Path, config: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    commit_written(folder, config, lambda file, metadata: save_file(dense, file, metadata))


def commit_written(
    folder: Path,
    config: dict[str, Any],
    write: Callable[[Path, dict[str, str]], None],
    companions: Sequence[Path] = (),
) -> None:
    """`write` makes the tensors' file, with that metadata. `companions` are copied in with the config."""
    config, metadata = with_record(config)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
        new_config, new_tensors = Path(staging, "config"), Path(staging, "tensors")
        new_config.write_text(json.dumps(config, indent=2) + "\n", "utf-8")
        copies = {file.name: shutil.copyfile(file, Path(staging, f"+{file.name}")) for file in companions}
        write(new_tensors, metadata)
        shutil.copymode(new_config, new_tensors)  # safetensors may make its file private
        for file in (new_config, new_tensors, *copies.values()):
            _sync(file)
        try:
            # This one step switches checkpoints: the file describes itself, and outranks an index.
            os.replace(new_tensors, folder / _TENSORS)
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
    if not (index := folder / f"{_TENSORS}.index.json").is_file():
        return
    try:
        shards = set(read_json(index, LISTING_BYTES)["weight_map"].values()) - {_TENSORS}
    except (ValueError, KeyError, AttributeError, TypeError):
        shards = set()  # A broken index cannot show which files were its own.
    for file in list(folder.glob("*.safetensors")):
        if file.name in shards:
            file.unlink()
    index.unlink()
