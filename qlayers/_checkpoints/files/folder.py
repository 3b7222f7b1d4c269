"""Finds a checkpoint's folder, and reads its JSON files."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

CONFIG_BYTES = 8 << 20
LISTING_BYTES = 64 << 20  # for files with a line per tensor
_DEEPEST = 64  # levels of JSON; no real config has ten
_LONGEST = 1500  # characters of a message
# Repositories often hold their weights twice. sentence-transformers' subfolders, which count, are numbered.
_OTHER_COPIES = "[!0-9]*/*.safetensors", "consolidated*.safetensors", "*.fp16*.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_folder(source: str | os.PathLike[str], *also: str, subfolder: str = "", **hub: Any) -> Path:
    """`also` has patterns of further files to fetch from the Hub. `hub` has options, such as `revision`."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path / subfolder
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the checkpoint's folder")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f"there is no folder {path}")
    from huggingface_hub import snapshot_download  # It is slow to import.

    wanted, unwanted = (
        [posixpath.join(subfolder, pattern) for pattern in patterns]
        for patterns in (("*.json", "*.safetensors", *also), _OTHER_COPIES)
    )
    try:
        fetch = partial(snapshot_download, source, allow_patterns=wanted, **hub)
        folder = Path(fetch(ignore_patterns=unwanted), subfolder)
        is_whole = any(folder.glob("*.safetensors")) or (folder / "model_index.json").exists()
        return folder if is_whole else Path(fetch(), subfolder)
    except OSError as error:
        raise FileNotFoundError(f"there is no folder {source}, and the Hub gave none: {error}") from error


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(path, CONFIG_BYTES) if (path := folder / "config.json").is_file() else {}


def read_json(path: Path, limit: int) -> dict[str, Any]:
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"{path} is too large: {size} bytes, where at most {limit} are read")
    return parse_json(path.read_bytes(), str(path))


def parse_json(text: str | bytes, origin: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except RecursionError:
        raise ValueError(f"{origin} is not valid JSON: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{origin} must hold a JSON object, not {type(content).__name__}")
    level: list[Any] = [content]
    for _ in range(_DEEPEST):
        inner = (value for item in level for value in (item.values() if isinstance(item, dict) else item))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise ValueError(f"{origin} is nested more than {_DEEPEST} levels deep")
    return content


def brief(message: str) -> str:
    """Messages quote names and values from files, which can be of any length."""
    half = _LONGEST // 2
    return message if len(message) <= _LONGEST else f"{message[:half]} ... {message[-half:]}"


@contextmanager
def brief_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        if len(str(error)) > _LONGEST:
            raise (type(error) if isinstance(error, OSError) else ValueError)(brief(str(error))) from None
        raise


def config_sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A config, and those of the model's parts."""
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from config_sections(value)


def model_types(config: Mapping[str, Any]) -> set[str]:
    """A language model may be a part of another, and is then stored as it would be alone."""
    return {str(section["model_type"]) for section in config_sections(config) if "model_type" in section}
