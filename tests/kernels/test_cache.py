import multiprocessing
import os

import pytest

from shared_kernels.gpu.cache import cached

BINARY = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QLAYERS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_builds_once_per_key():
    assert cached("a", lambda: b"first") == cached("a", lambda: pytest.fail("built again")) == b"first"
    assert cached("b", lambda: b"second") == b"second"


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:99] + b"?" + b[100:], lambda b: b * 2]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cached("key", lambda: BINARY)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert (
        cached("key", lambda: b"rebuilt") == cached("key", lambda: pytest.fail("not repaired")) == b"rebuilt"
    )


def test_an_unwritable_folder_only_warns(folder):
    folder.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="QLAYERS_CACHE_DIR"):
        assert cached("key", lambda: BINARY) == BINARY


def fill(_):
    return all(cached(str(key), lambda: BINARY) == BINARY for key in range(30))


def test_processes_share_the_folder(folder):
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        assert all(pool.map(fill, range(4)))
    assert len(os.listdir(folder)) == 30
