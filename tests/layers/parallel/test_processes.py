"""Three real processes on gloo: all of them as the default group, and two as a group of their own."""

import os

import local_ranks
import pytest

from tests.checks import ROOT
from tests.processes import run_ranks

RANK = "tests.layers.parallel.rank"


def test_torch_ranks_match_one_process(torch_cpu):
    run_ranks(3, RANK, "torch")


def test_paddle_ranks_match_one_process_and_run_smollm2(paddle_cpu, monkeypatch, capfd):
    """Through the launcher that the manual shows."""
    demo = pytest.importorskip("demo")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "docs/examples")]))
    status = local_ranks.run(3, ["-m", RANK, "paddle", demo.download(demo.MODEL)], timeout=600)
    out, err = capfd.readouterr()
    assert status == 0 and out.count("passed") == 3 and "TP=3 logits" in out, out + err
