"""Three real processes on gloo: all of them as the default group, and two as a group of their own."""

import local_ranks
import pytest

from tests.processes import run_ranks

RANK = "tests.layers.parallel.rank"


def test_torch_ranks_match_one_process(torch_cpu):
    run_ranks(3, RANK, "torch")


def test_paddle_ranks_match_one_process_and_run_smollm2(paddle_cpu):
    demo = pytest.importorskip("demo")
    assert "TP=3 logits" in run_ranks(3, RANK, "paddle", demo.download(demo.MODEL))


def test_the_launcher_starts_each_rank_and_stops_all_when_one_fails(capfd):
    assert local_ranks.run(3, ["-c", "import os; os.write(1, os.environ['RANK'].encode())"], timeout=600) == 0
    assert sorted(capfd.readouterr().out) == ["0", "1", "2"]
    stuck = "import os, threading; exit(7) if os.environ['RANK'] == '1' else threading.Event().wait()"
    assert local_ranks.run(2, ["-c", stuck], timeout=600) == 7
