"""How GPU figures are timed: replays of a CUDA graph over enough copies of a weight to keep L2 cold."""

import statistics
import time

import torch


def copies(weight_bytes):
    return max(4, min(32, int(260e6 // weight_bytes) + 1))


def gpu_microseconds(calls):
    """Median GPU time of one call, from replays of a graph that holds all of `calls`."""
    for call in calls:
        call()
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    for _ in range(9):
        start, end = torch.cuda.Event(True), torch.cuda.Event(True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times)


def host_microseconds(call, repeats=300):
    """Time that Python spends issuing one eager call."""
    rounds = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        rounds.append((time.perf_counter() - start) / repeats * 1e6)
    return statistics.median(rounds)
