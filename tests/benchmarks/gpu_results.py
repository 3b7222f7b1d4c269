"""Checks contenders, times them, and writes the results down as they come."""

import json
import sys
import traceback
from collections import Counter
from contextlib import contextmanager

from tests.benchmarks import timing

OURS = "qlayers"
# Bounds on a row's relative error against the float product, with normal weights and inputs.
_TOLERANCES = {
    None: 0.015,
    "wint8": 0.02,
    "w8a8": 0.03,
    **dict.fromkeys(["wint4", "mxfp4", "nvfp4"], 0.2),
    **dict.fromkeys(["wfp8", "block_wise_fp8", "wfp8afp8", "tensor_wise_fp8", "mxfp8"], 0.06),
    "mxfp6": 0.08,
}


class Results:
    """A contender is a `(name, scheme)`. Points are added to the file `path`, if any, as JSON lines."""

    def __init__(self, path=None):
        self._path, self._reported = path, set()
        self.failures = Counter()  # by contender, since the last summary

    def record(self, **point):
        if self._path:
            with self._path.open("a") as file:
                print(json.dumps(point), file=file)

    @contextmanager
    def attempt(self, name, scheme=None, **labels):
        """Reports a failure and goes on, unless it has left the device unusable."""
        try:
            yield
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            self.record(**labels, contender=name, scheme=scheme, error=message)
            self.failures[name, scheme] += 1
            place = traceback.extract_tb(error.__traceback__)[-1]
            if name == OURS or (name, scheme, place.filename, place.lineno) not in self._reported:
                self._reported.add((name, scheme, place.filename, place.lineno))
                where = f"{place.filename}:{place.lineno}"
                print(
                    f"FAILED {name} {scheme} {labels} at {where}: {message:.400}", file=sys.stderr, flush=True
                )
            timing.synchronize()

    def summarize_failures(self):
        """A missing peer flatters the ratios, so a section says which it lacks. True if we failed too."""
        failures, self.failures, self._reported = self.failures, Counter(), set()
        if failures:
            counts = (f"`{name}` in {scheme or 'float'} ({n})" for (name, scheme), n in failures.items())
            print(f"Attempts that failed or were refused, and are in no ratio: {', '.join(counts)}.\n")
        return any(name == OURS for name, _ in failures)

    def race(self, contenders, rounds=9, **labels):
        """Microseconds for each contender that works. Its function checks it and returns its calls."""
        graphs = {}
        for contender, checked_calls in contenders.items():
            with self.attempt(*contender, **labels):
                graphs[contender] = timing.Graph(checked_calls())
        times = timing.gpu_microseconds(graphs, rounds)
        self.record_times(times, **labels)
        return times

    def record_times(self, times, **labels):
        for (name, scheme), microseconds in times.items():
            self.record(**labels, contender=name, scheme=scheme, microseconds=round(microseconds, 3))


def weights_of(scheme):
    """`wint4+fp8` is `wint4` with FP8 activations."""
    return scheme and scheme.partition("+")[0]


def check(result, expected, scheme, roundings=1):
    """Row by row, so that one lost token shows. `roundings` counts the products that add to the error."""
    if result.shape != expected.shape:
        raise AssertionError(f"the shape is {list(result.shape)}, not {list(expected.shape)}")
    expected = expected.float()
    worst = ((result.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    if not worst < _TOLERANCES[weights_of(scheme)] * roundings:
        raise AssertionError(f"a row has a relative error of {worst:.3f}")


def speedup(times, scheme, peers):
    """The time of the fastest of `peers` over ours, or None if either is missing."""
    best = min((times[peer] for peer in peers if peer in times), default=None)
    return best / times[OURS, scheme] if best and (OURS, scheme) in times else None


def cell(value, template="{:.1f}"):
    return "n/a" if value is None else template.format(value)


def print_table(corner, columns, rows):
    """`rows` maps each title to its cells."""
    header = [corner, *map(str, columns)]
    lines = [
        header,
        ["---", *["--:"] * (len(header) - 1)],
        *([title, *cells] for title, cells in rows.items()),
    ]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)


def print_times(corner, times, contenders, ratios):
    """`times` maps each column to a race's result, and `ratios` each title to our scheme and its peers."""
    rows = {
        title: [cell(race.get(contender)) for race in times.values()]
        for title, contender in contenders.items()
    }
    for title, (scheme, peers) in ratios.items():
        rows[title] = [cell(speedup(race, scheme, peers), "**{:.2f}**") for race in times.values()]
    print_table(corner, times, rows)
