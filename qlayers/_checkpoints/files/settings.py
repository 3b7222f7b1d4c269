"""A checkpoint's quantization options, wherever they are kept and however they are spelled."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from qlayers._checkpoints.files.folder import CONFIG_BYTES, LISTING_BYTES, read_json

_REQUIRED: Any = object()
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

    def choice(self, *spellings: str, among: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = _folded(self.get(*spellings, default=default))
        for choice in among:
            if value == choice:
                return choice
        self.get(*spellings)  # raises if it is missing
        raise self.unsupported(*spellings, advice=f"it must be {' or '.join(map(json.dumps, among))}")

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, among=(True, False), default=default)

    def size(self, *spellings: str) -> int:
        """A positive count, or -1 for a whole axis."""
        value = _folded(self.get(*spellings))
        if type(value) is not int or (value < 1 and value != -1):
            raise self.unsupported(*spellings, advice="it must be a positive integer or -1")
        return value

    def block(self, key: str) -> tuple[int, int]:
        match _folded(self.get(key)):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.unsupported(key, advice="it must be two positive integers")

    def section(self, key: str) -> "Settings":
        return Settings((f"{self.origin}: {key}", self.get(key)))

    def forbid(self, *keys: str) -> None:
        for key in keys:
            if _folded(self.get(key, default=None)):
                raise self.unsupported(key, advice="it must be empty")

    def unsupported(self, *spellings: str, advice: str) -> ValueError:
        key = next((key for key in spellings if key.lower() in self._values), spellings[0])
        value = json.dumps(self.get(key, default=None))
        return ValueError(f"{self.origin}: {key} {value:.200} is not supported; {advice}")


def read_settings(folder: Path) -> tuple[Settings, str | None] | None:
    """The options, and the method that their file's name implies. None for a float checkpoint."""
    sections, implied = [], None
    if (path := folder / "config.json").is_file():
        config = Settings((str(path), read_json(path, CONFIG_BYTES)))
        holders = (
            [config, config.section("text_config")] if config.get("text_config", default={}) else [config]
        )
        found = (holder.get("quantization_config", "compression_config", default=None) for holder in holders)
        if section := next(filter(None, found), None):
            sections.append((str(path), section))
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
