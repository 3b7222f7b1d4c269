"""A checkpoint's quantization options, wherever they are kept and however they are spelled.

Two files cannot be replaced in one step. So in our own saves the tensors' header records all that is
needed to read them, and shows whether `config.json` was saved with them.
"""

import hashlib
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from qlayers._checkpoints.files.folder import CONFIG_BYTES, LISTING_BYTES, parse_json, read_json
from qlayers._checkpoints.files.tensors import RECORD, Tensors
from qlayers._config.schemes import ELEMENTS

FORMAT_VERSION = 2
_RECORDED = "qlayers", "quantization_config"
_REQUIRED: Any = object()
_LARGEST = 1 << 31  # of any size
_WORDS = {"true": True, "false": False}
# Files of options, each with the method that it implies where no `quant_method` is given.
_SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quant_model_description.json": "ascend",
}


class Settings:
    """Keys and choices are matched in any letter case. A null is the same as no value."""

    def __init__(self, *sections: tuple[str, Any]) -> None:
        """Each section is a JSON object, after the words that tell a user where it is."""
        self.origin = " and ".join(origin for origin, _ in sections)
        self._values: dict[str, list[Any]] = defaultdict(list)
        for origin, section in sections:
            if not isinstance(section, Mapping):
                raise ValueError(f"{origin} must be a JSON object, got {section!r}")
            for key, value in section.items():
                if value is not None:
                    self._values[key.lower()].append(value)

    def get(self, *spellings: str, default: Any = _REQUIRED) -> Any:
        values = [value for key in spellings for value in self._values.get(key.lower(), ())]
        if any(_folded(value) != _folded(values[0]) for value in values[1:]):
            raise ValueError(f"{self.origin}: {' or '.join(spellings)} has conflicting values {values}")
        if not values and default is _REQUIRED:
            raise ValueError(f"{self.origin}: {spellings[0]} is missing")
        return values[0] if values else default

    def has(self, *spellings: str) -> bool:
        """Whether the option is there, and is neither false nor empty."""
        return bool(_folded(self.get(*spellings, default=None)))

    def strings(self, key: str, default: Any = _REQUIRED) -> list[str]:
        values = self.get(key, default=default)
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise self.unsupported(key, advice="it must be a list of strings")
        return values

    def choice(self, *spellings: str, among: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = _folded(self.get(*spellings, default=default))
        for choice in among:
            if value == choice:
                return choice
        self.get(*spellings)  # This raises if it is missing.
        raise self.unsupported(*spellings, advice=f"it must be {' or '.join(map(json.dumps, among))}")

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, among=(True, False), default=default)

    def size(self, *spellings: str) -> int:
        """A positive count, or -1 for a whole axis."""
        value = _folded(self.get(*spellings))
        if type(value) is not int or not (0 < value < _LARGEST or value == -1):
            raise self.unsupported(*spellings, advice="it must be a positive 32-bit integer or -1")
        return value

    def block(self, key: str) -> tuple[int, int]:
        value = self.get(key)
        match _folded(value.split("x") if isinstance(value, str) else value):
            case [int(rows), int(columns)] if 0 < rows < _LARGEST and 0 < columns < _LARGEST:
                return rows, columns
        raise self.unsupported(key, advice="it must be two positive 32-bit integers")

    def section(self, key: str) -> "Settings":
        return Settings((f"{self.origin}: {key}", self.get(key)))

    def sections(self, key: str) -> dict[str, "Settings"]:
        """The objects within an object, if there is one."""
        names = self.get(key, default={}) or {}
        if not isinstance(names, Mapping):
            raise self.unsupported(key, advice="it must be a JSON object")
        parts = {name: {} if part is True else part or {} for name, part in names.items()}
        return {name: Settings((f"{self.origin}: {key}: {name}", part)) for name, part in parts.items()}

    def forbid(self, *keys: str) -> None:
        for key in keys:
            if self.has(key):
                raise self.unsupported(key, advice="it must be empty")

    def unsupported(self, *spellings: str, advice: str) -> ValueError:
        key = next((key for key in spellings if key.lower() in self._values), spellings[0])
        value = json.dumps(self.get(key, default=None))
        return ValueError(f"{self.origin}: {key} {value:.200} is not supported; {advice}")


def declared_settings(folder: Path, content: dict[str, Any]) -> tuple[Settings, str | None] | None:
    """Those of `config.json`, which has this content, and of the files beside it."""
    config = Settings((str(folder / "config.json"), content))
    sections, implied = [], None
    holders = [config, config.section("text_config")] if config.has("text_config") else [config]
    found = (holder.get("quantization_config", "compression_config", default=None) for holder in holders)
    if section := next(filter(None, found), None):
        sections.append((config.origin, section))
    for name, method in _SIDE_FILES.items():
        if (path := folder / name).is_file():
            content = read_json(path, LISTING_BYTES if method == "ascend" else CONFIG_BYTES)
            sections.append((str(path), Settings((str(path), content)).get("quantization", default=content)))
            implied = implied or method
    return (Settings(*sections), implied) if sections else None


def _folded(value: Any) -> Any:
    """One spelling for each value: "4" and 4.0 are 4, and "False" is false."""
    if isinstance(value, list):
        return [_folded(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    return int(text) if re.fullmatch(r"-?\d{1,9}", text) else _WORDS.get(text, text)


def with_record(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The config to write, and the metadata for the tensors' header."""
    digest = hashlib.sha256(json.dumps(config).encode()).hexdigest()[:16]
    config = {**config, "qlayers": {"format_version": _oldest_version(config), "config_id": digest}}
    # "pt" tells transformers that float linears are [N, K].
    return config, {"format": "pt", RECORD: json.dumps(_record(config))}


def _oldest_version(config: dict[str, Any]) -> int:
    """Version 2 changed only 8-bit codes in our own format, so earlier releases can open other files."""
    schemes = config.get("quantization_config", {}).get("schemes", ())
    return 2 if any(ELEMENTS[scheme["element"]].bits == 8 for scheme in schemes) else 1


def read_settings(tensors: Tensors) -> tuple[Settings, str | None] | None:
    """The options, and the method that their file's name implies. A float checkpoint has none."""
    path, config = tensors.listing.with_name("config.json"), tensors.config
    if "qlayers" in config:
        _check_version(Settings((str(path), config)))
    if (text := tensors.metadata.get(RECORD)) is None:
        return declared_settings(path.parent, config)
    record = parse_json(text, f"{tensors.listing}: its qlayers metadata")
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
