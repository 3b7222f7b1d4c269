"""What `save_checkpoint` says about its files, in `config.json` and again beside the tensors.

Two files cannot be replaced in one step. So the tensors' header carries all that is needed to read
them, and shows whether the config was saved with them.
"""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

from qlayers._checkpoints.files.folder import read_config
from qlayers._checkpoints.files.settings import Settings, read_settings
from qlayers._checkpoints.files.tensors import Tensors

FORMAT_VERSION = 1
_RECORDED = "qlayers", "quantization_config"


def with_record(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The config to write, and the metadata for the tensors' header."""
    digest = hashlib.sha256(json.dumps(config).encode()).hexdigest()[:16]
    config = {**config, "qlayers": {"format_version": FORMAT_VERSION, "config_id": digest}}
    # "pt" tells transformers that float linears are [N, K].
    return config, {"format": "pt", "qlayers": json.dumps(_record(config))}


def settings_for(folder: Path, tensors: Tensors) -> tuple[Settings, str | None] | None:
    """As `read_settings`, but tensors that carry their own options are read by those."""
    path, config = folder / "config.json", read_config(folder)
    if "qlayers" in config:
        _check_version(Settings((str(path), config)))
    if (text := tensors.metadata().get("qlayers")) is None:
        return read_settings(folder)
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{tensors.listing}: its qlayers metadata is not valid JSON: {error}") from None
    recorded = Settings((str(tensors.listing), record))
    _check_version(recorded)
    if _record(record) != _record(config):
        warnings.warn(
            f"{path} is not the one saved with {tensors.listing.name}, as after an interrupted save. "
            "The tensors are read by the options in their own header; save again to mend the folder",
            stacklevel=5,
        )
    return (recorded.section("quantization_config"), None) if "quantization_config" in record else None


def _record(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in _RECORDED if key in config}


def _check_version(holder: Settings) -> None:
    section = holder.section("qlayers")
    version = section.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise section.unsupported("format_version", advice="a newer qlayers saved it, so upgrade to open it")
    section.choice("format_version", among=range(1, FORMAT_VERSION + 1))
