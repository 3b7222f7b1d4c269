"""Two real processes on gloo, tensor parallel and expert parallel, against one."""

import local_ranks

from tests.checks import ROOT


def test_two_ranks_match_one_process(host_kit, monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    status = local_ranks.run(2, ["-m", "tests.layers.moe.rank", host_kit.name], timeout=600)
    out, err = capfd.readouterr()
    assert status == 0 and out.count("passed") == 2, out + err
