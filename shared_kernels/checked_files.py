"""Files for caches. They appear by an atomic rename and start with their own checksum, so processes
can share a folder without locks, and a damaged file counts as a missing one.
"""

import hashlib
import tempfile
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(path, content) else None


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging, path.name)
        staged.write_bytes(_checksum(path, content) + content)
        staged.replace(path)


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
