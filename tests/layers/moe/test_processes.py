"""Two real processes on gloo, tensor parallel and expert parallel, against one."""

from tests.processes import run_ranks


def test_two_ranks_match_one_process(host_kit):
    run_ranks(2, "tests.layers.moe.rank", host_kit.name)
