"""How GPU figures are timed: replays of CUDA graphs, with the contenders taking turns.

Whichever ran first would otherwise have the cooler card, and so the faster clock.
"""

import gc
import random
import time
from functools import cache
from statistics import median

import torch

DEVICE = "cuda"


def start():
    """Graphs cannot be captured on the default stream, so everything runs on another."""
    torch.cuda.set_stream(torch.cuda.Stream())
    return torch.cuda.get_device_name()


def synchronize():
    torch.cuda.synchronize()


def copies(weight_bytes):
    """How many copies of a weight to rotate through, so that L2 stays cold."""
    return max(4, min(32, int(260e6 // weight_bytes) + 1))


class Graph:
    """All of `calls`, which must have run once before, in one CUDA graph."""

    # It keeps a memory pool alive for the rest to share: a pool each costs more time than the replays.
    _first = None

    def __init__(self, calls):
        self.calls, self._graph = calls, torch.cuda.CUDAGraph()  # the calls own what the graph reads
        self._graph.capture_begin(pool=Graph._first and Graph._first.pool())
        try:
            # Waiting for the device, or collecting an old graph, would spoil this capture and all later ones.
            torch.cuda.set_sync_debug_mode("error")
            gc.disable()
            for call in calls:
                call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            self._graph.capture_end()
            gc.enable()
        Graph._first = Graph._first or self._graph

    def timed_replay(self):
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()  # hides the launch of the next
        before.record()
        self._graph.replay()
        after.record()
        return before, after


def gpu_microseconds(graphs, rounds=9):
    """The median GPU time of one call, for each graph of a dict."""
    events = {name: [] for name in graphs}
    for name in _turns(graphs, rounds):
        events[name].append(graphs[name].timed_replay())
    synchronize()
    return {
        name: median(before.elapsed_time(after) for before, after in pairs) * 1e3 / len(graphs[name].calls)
        for name, pairs in events.items()
    }


def host_microseconds(calls, rounds=80, repeats=100):
    """The time that Python spends issuing one eager call, for each call of a dict.

    It is the best round's: other work on the host only adds time, and can do so for most of the rounds.
    """
    times = {name: [] for name in calls}
    for name in _turns(calls, rounds):
        call = calls[name]
        synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        times[name].append((time.perf_counter() - began) / repeats * 1e6)
    return {name: min(each) for name, each in times.items()}


@cache
def bytes_per_microsecond(size=1 << 30):
    """The memory's bandwidth: the better of reading a large tensor and of copying it."""
    source, target = torch.ones(2, size // 4, device=DEVICE)
    passes = {1: source.sum, 2: lambda: target.copy_(source)}
    for call in passes.values():
        call()
    times = gpu_microseconds({count: Graph([call] * 4) for count, call in passes.items()})
    return max(count * size / microseconds for count, microseconds in times.items())


def _turns(names, rounds):
    for seed in range(rounds):
        yield from random.Random(seed).sample(list(names), len(names))
