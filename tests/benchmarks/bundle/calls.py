"""The peers' kernels as calls that a benchmark can time."""

import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch


def clones(tensors, copies):
    return [[tensor.clone() for tensor in tensors] for _ in range(copies)]  # clone() keeps dense strides


def _time(calls):
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(5):
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return sorted(times)[2]


def tuned_layers(label, run, states, options):
    """`run(state, option, *inputs)` for each state, with the option that is fastest at that token count.

    The first option is upstream's own choice. Another is taken only if it agrees with it.
    """
    best = {}

    def choose(inputs):
        first = options[0]
        expected, times = run(states[0], first, *inputs).float(), []
        for option in options:
            try:
                if (run(states[0], option, *inputs) - expected).norm() <= 0.02 * expected.norm():
                    some = states[: 4 if len(inputs[0]) > 256 else None]
                    times.append((_time([partial(run, state, option, *inputs) for state in some]), option))
            except Exception as error:
                print(f"{label}: skipped {option}: {str(error)[:200]}", file=sys.stderr)
        return min(times, key=lambda one: one[0])[1] if times else first

    def call(state, *inputs):
        key = tuple(len(one) for one in inputs)
        if key not in best:
            best[key] = choose(inputs)
        return run(state, best[key], *inputs)

    return [partial(call, state) for state in states]


class Gemm(NamedTuple):
    """A bare GEMM over experts. `places` are y's rows in the order of `ids.flatten()`."""

    run: Callable[[], object]
    y: torch.Tensor
    places: torch.Tensor | slice = slice(None)

    def __call__(self):
        self.run()

    def result(self):
        self.run()
        return self.y.flatten(0, -2)[self.places]
