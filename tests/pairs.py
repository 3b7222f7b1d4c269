"""Chooses few cases of a parametrized test, in which every two values still meet.

A fault nearly always needs one value, such as an edge shape, or two, such as a scheme and a back end.
A test with one or two axes therefore keeps every case.
"""

import zlib
from itertools import combinations


def covering_pairs(cases, alike=()):
    """A subset of `cases`, which are tuples of ids, that has every id and every pair of ids in them.

    In pairs, the ids of each group in `alike` stand for one another.
    """
    kinds = {name: group[0] for group in alike for name in group}

    def needs(case):
        return {*enumerate(case), *combinations(enumerate(kinds.get(name, name) for name in case), 2)}

    # Ties go the same way whatever the order of the axes, so that tests share compiled kernels.
    ordered = sorted(cases, key=lambda case: zlib.crc32(" ".join(sorted(case)).encode()))
    unmet = {case: needs(case) for case in ordered}
    chosen, met = set(), set()
    # The greedy choice. What a case would add only falls, so one pass serves for each amount.
    for amount in range(max(map(len, unmet.values())), 0, -1):
        for case, gain in unmet.items():
            gain -= met
            if len(gain) == amount:
                chosen.add(case)
                met |= gain
    return chosen
