"""Two real processes on gloo, against one."""

import os

import local_ranks

from tests.checks import ROOT


def test_two_ranks_match_one_process(host_kit, monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "docs/examples")]))
    status = local_ranks.run(2, ["-m", "tests.layers.mot.rank", host_kit.name], timeout=600)
    out, err = capfd.readouterr()
    assert status == 0 and out.count("passed") == 2, out + err
