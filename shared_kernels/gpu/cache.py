"""Compiled GPU kernels on disk. Processes can share the folder, and a damaged entry is compiled again."""

import hashlib
import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

from shared_kernels import checked_files

_building: dict[str, threading.Lock] = {}
if hasattr(os, "register_at_fork"):  # A child would wait for builders that it has not inherited.
    os.register_at_fork(after_in_child=_building.clear)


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
    if (binary := checked_files.read(path)) is not None:
        return binary
    binary = build()
    try:
        checked_files.write(path, binary)
    except OSError as error:
        warnings.warn(
            f"cannot keep compiled kernels in {path.parent} ({error.strerror}), so every process will "
            "compile them again; set QLAYERS_CACHE_DIR to a writable folder",
            stacklevel=1,
        )
    return binary
