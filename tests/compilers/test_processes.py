"""Collectives inside graphs, between two real processes on gloo."""

import local_ranks
import pytest

from tests.checks import ROOT


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_ranks_compile_whole(name, monkeypatch, capfd):
    pytest.importorskip(name)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    status = local_ranks.run(2, ["-m", "tests.compilers.rank", name], timeout=600)
    out, err = capfd.readouterr()
    assert status == 0 and out.count("passed") == 2, out + err
