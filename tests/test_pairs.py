from itertools import combinations, product

import pytest

from tests.pairs import covering_pairs


def cases_of(*sizes):
    return list(product(*(list(map(str, range(size))) for size in sizes)))


def pairs_in(cases):
    return {pair for case in cases for pair in combinations(enumerate(case), 2)}


@pytest.mark.parametrize("sizes", [(5,), (4, 7), (1, 4, 7)], ids=str)
def test_one_or_two_axes_keep_every_case(sizes):
    assert covering_pairs(cases_of(*sizes)) == set(cases_of(*sizes))


@pytest.mark.parametrize("sizes", [(34, 4, 3), (11, 7, 4), (4, 4, 3, 2)], ids=str)
def test_few_cases_have_every_pair(sizes):
    cases = cases_of(*sizes)
    chosen = covering_pairs(cases)
    assert pairs_in(chosen) == pairs_in(cases) and chosen <= set(cases)
    assert len(chosen) <= 1.3 * sizes[0] * sizes[1]


def test_values_that_are_alike_all_run_but_share_their_pairs():
    chosen = covering_pairs(list(product("abcd", "012345")), alike=[("b", "c", "d")])
    assert {letter for letter, _ in chosen} == set("abcd") and len(chosen) == 12
    assert len({(letter == "a", digit) for letter, digit in chosen}) == 12
