"""Three real processes on gloo: all of them as the default group, and two as a group of their own."""

import os

import local_ranks
import pytest

from tests.checks import ROOT


@pytest.fixture
def run_ranks(monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "docs/examples")]))

    def run(*arguments):
        status = local_ranks.run(3, ["-m", "tests.layers.parallel.rank", *arguments], timeout=600)
        out, err = capfd.readouterr()
        assert status == 0 and out.count("passed") == 3, out + err
        return out

    return run


def test_torch_ranks_match_one_process(torch_cpu, run_ranks):
    run_ranks("torch")


def test_paddle_ranks_match_one_process_and_run_smollm2(paddle_cpu, run_ranks):
    demo = pytest.importorskip("demo")
    assert "TP=3 logits" in run_ranks("paddle", demo.download(demo.MODEL))
