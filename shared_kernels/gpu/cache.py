"""Compiled kernels on disk.

Entries appear by an atomic rename and start with their own checksum, so processes can share the
folder without locks and a damaged entry is simply compiled again.
"""

import hashlib
import os
import tempfile
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_building: dict[str, threading.Lock] = {}


def folder() -> Path:
    if chosen := os.environ.get("QLAYERS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qlayers")


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `key` must hold everything that the result depends on."""
    name = hashlib.sha256(key.encode()).hexdigest()
    with _building.setdefault(name, threading.Lock()):  # Threads that want the same entry build it once.
        return _read_or_build(name, build)


def _read_or_build(name: str, build: Callable[[], bytes]) -> bytes:
    path = folder() / name
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(name, entry[_CHECKSUM_BYTES:]):
            return entry[_CHECKSUM_BYTES:]
    binary = build()
    try:
        _write(path, _checksum(name, binary) + binary)
    except OSError as error:
        warnings.warn(
            f"cannot keep compiled kernels in {path.parent} ({error.strerror}), so every process will "
            "compile them again; set QLAYERS_CACHE_DIR to a writable folder",
            stacklevel=1,
        )
    return binary


def _checksum(name: str, binary: bytes) -> bytes:
    return hashlib.sha256(name.encode() + binary).digest()


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging, path.name)
        staged.write_bytes(entry)
        staged.replace(path)
