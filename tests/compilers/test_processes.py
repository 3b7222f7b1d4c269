"""Collectives inside graphs, between two real processes on gloo."""

import pytest

from tests.processes import run_ranks


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_ranks_compile_whole(name):
    pytest.importorskip(name)
    run_ranks(2, "tests.compilers.rank", name)
