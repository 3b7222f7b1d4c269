"""Every public name is in the manual and has a docstring, whose example runs in both frameworks."""

import doctest
import inspect
import re
from unittest import mock

import pytest

import qlayers
from qlayers._config import config, platforms
from tests.checks import ROOT

PACKAGES = ("qlayers.", "torch_impl.", "paddle_impl.")


@pytest.fixture(params=["torch_cpu", "paddle_cpu"])
def twin(request):
    return request.getfixturevalue(request.param)


def public_names(ql):
    """Each public class and function, under the name that the manual gives it."""
    found = {f"qlayers.{name}": getattr(qlayers, name) for name in qlayers.__all__}
    found |= {f"ql.{name}": getattr(ql, name) for name in dir(ql) if not name.startswith("_")}
    if hasattr(ql, "QLayersConfig"):  # which is imported on first use
        found["ql.QLayersConfig"] = ql.QLayersConfig
    functional = found.pop("ql.functional")
    names = [name for name in dir(functional) if not name.startswith("_")]
    return found | {f"ql.functional.{name}": getattr(functional, name) for name in names}


def docstrings(ql):
    """Each text once: of functions, and of classes and their members, but none that a framework wrote."""
    names = {}
    for name, item in public_names(ql).items():
        names.setdefault(inspect.getdoc(item), name)
        for base in getattr(item, "__mro__", ()):
            for attribute, member in vars(base).items() if base.__module__.startswith(PACKAGES) else ():
                if inspect.isroutine(member) or isinstance(member, property):
                    names.setdefault(member.__doc__, f"{name}.{attribute}")
    return {name: text for text, name in names.items() if text}


def test_examples_run(twin, tmp_path, monkeypatch):
    report = []
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for name, text in docstrings(twin.ql).items():
        given = {"ql": twin.ql, "nn": twin.nn, "randn": lambda *shape: twin.lib.randn(list(shape))}
        with mock.patch.dict(config._registered), mock.patch.dict(platforms._TABLE):
            runner.run(doctest.DocTestParser().get_doctest(text, given, name, None, None), out=report.append)
    assert not runner.failures, "".join(report)


def test_the_manual_lists_exactly_the_public_names(torch_cpu, paddle_cpu):
    listed = set(re.findall(r"`((?:ql|qlayers)\.[\w.]+)`", (ROOT / "docs/api.md").read_text()))
    assert listed - {"qlayers.torch", "qlayers.paddle"} == {
        *public_names(torch_cpu.ql),
        *public_names(paddle_cpu.ql),
    }


def test_each_docstring_has_its_arguments_and_an_example(twin):
    lacking = {}
    for name, item in public_names(twin.ql).items():
        text = inspect.getdoc(item) or ""
        parameters = [] if inspect.isabstract(item) else inspect.signature(item).parameters.values()
        arguments = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD and p.name[0] != "_"]
        described = re.findall(
            r"\w+", " ".join(re.findall(r"^    ([\w, *]+):", text.partition("Args:")[2], re.M))
        )
        lacking[name] = [argument for argument in arguments if argument not in described]
        lacking[name] += ["an example"] * (">>> " not in text)
    assert not {name: what for name, what in lacking.items() if what}
