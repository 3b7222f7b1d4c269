"""Times calls on any device, by the clock, with the device idle before and after."""

import statistics
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from time import perf_counter

Call = Callable[[], object]
_ROUND_SECONDS = 0.02  # Beside this, the few microseconds of one wait for the device do not show.
_ROUNDS = 7


def microseconds(calls: Sequence[Call], synchronize: Call) -> float:
    """The median time of one call, taking `calls` in turn. Each runs once beforehand, to compile."""
    turns = cycle(calls)

    def seconds(count: int) -> float:
        synchronize()
        start = perf_counter()
        for call in islice(turns, count):
            call()
        synchronize()
        return perf_counter() - start

    seconds(len(calls))
    count = 1
    while seconds(count) < _ROUND_SECONDS:
        count *= 2
    return statistics.median(seconds(count) for _ in range(_ROUNDS)) / count * 1e6
