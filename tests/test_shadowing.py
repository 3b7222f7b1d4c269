"""A user's file or folder with the name of one of our packages is named, and never run."""

import importlib
import re
import sys

import pytest

import qlayers

ENTRY_POINTS = {"shared_kernels": "qlayers", "torch_impl": "qlayers.torch", "paddle_impl": "qlayers.paddle"}


@pytest.fixture
def shadow(torch_cpu, paddle_cpu, monkeypatch, tmp_path):
    def write(package, file):
        (path := tmp_path / file.format(package)).parent.mkdir(exist_ok=True)
        path.write_text("raise SystemExit('it ran')")
        monkeypatch.syspath_prepend(tmp_path)
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            monkeypatch.delitem(sys.modules, name)
        return path

    return write


def import_again(name):
    spec = sys.modules[name].__spec__
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.parametrize("package", ENTRY_POINTS)
@pytest.mark.parametrize("file", ["{}.py", "{}/__init__.py"])
def test_the_error_names_the_file(shadow, package, file):
    path = shadow(package, file)
    with pytest.raises(ImportError, match=f"{re.escape(str(path))} shadows qlayers' own package {package}"):
        import_again(ENTRY_POINTS[package])


def test_the_other_frameworks_name_is_free(shadow):
    shadow("torch_impl", "{}.py")
    import_again(qlayers.paddle.__name__)
