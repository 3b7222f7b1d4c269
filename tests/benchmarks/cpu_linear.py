"""`ql.Linear` on the CPU beside torch's float32 linear: `python -m tests.benchmarks.cpu_linear`."""

import argparse
import time

import torch

import qlayers.torch as ql
from qlayers._config.schemes import SCHEMES
from shared_kernels import cpu

ROUNDS = 5


def best_milliseconds(layer: torch.nn.Module, x: torch.Tensor, seconds: float = 0.06) -> float:
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        layer(x)
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=[4096, 4096], metavar=("N", "K"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--threads", type=int, default=cpu.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    cpu.set_num_threads(options.threads)
    torch.manual_seed(0)

    n, k = options.shape
    baseline = torch.nn.Linear(k, n, bias=False)
    layers = {"torch float32": baseline} | {f"`{s}`": ql.Linear.from_float(baseline, s) for s in SCHEMES}
    inputs = [torch.randn(m, k) for m in options.tokens]
    # The layers take turns, so that a busy spell on the machine does not fall on one of them alone.
    rounds = [[[best_milliseconds(f, x) for x in inputs] for f in layers.values()] for _ in range(ROUNDS)]
    best = torch.tensor(rounds).amin(0)

    print(f"{n}x{k}, {options.threads} threads. Best milliseconds, and (torch's time over the layer's).\n")
    print("| Layer | " + " | ".join(f"M={m}" for m in options.tokens) + " |")
    print("|---|" + "--:|" * len(inputs))
    for name, times in zip(layers, best, strict=True):
        cells = (f"{ms:.2f} ({ratio:.2f}x)" for ms, ratio in zip(times, best[0] / times, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
