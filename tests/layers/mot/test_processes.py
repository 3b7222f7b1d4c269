"""Two real processes on gloo, against one."""

from tests.processes import run_ranks


def test_two_ranks_match_one_process(host_kit):
    run_ranks(2, "tests.layers.mot.rank", host_kit.name)
