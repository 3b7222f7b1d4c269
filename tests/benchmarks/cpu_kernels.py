"""Best times of the CPU kernels beside torch's float32 linear: `python -m tests.benchmarks.cpu_kernels`."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from shared_kernels import cpu
from shared_kernels.formats import E2M1, E3M2, E4M3, E8M0, INT4, INT8, WHOLE, Format
from tests.reference import random_planes

FORMATS = {
    "int4 g32 zeros": Format(INT4, (1, 32), "bfloat16", zero_point=True),
    "int4 g64": Format(INT4, (1, 64), "bfloat16"),
    "int4 g128": Format(INT4, (1, 128), "bfloat16"),
    "int4 channel": Format(INT4, (1, WHOLE), "bfloat16"),
    "int8 channel": Format(INT8, (1, WHOLE), "float32"),
    "fp8 128x128": Format(E4M3, (128, 128), "float32"),
    "mxfp6": Format(E3M2, (1, 32), E8M0),
    "mxfp4": Format(E2M1, (1, 32), E8M0),
    "nvfp4": Format(E2M1, (1, 16), E4M3.name, outer_scale=True),
}


def best_milliseconds(call: Callable[[], object], seconds: float = 0.3) -> float:
    call()
    times: list[float] = []
    while len(times) < 4 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * min(times)


def report(name: str, calls: list[Callable[[], object]]) -> None:
    print(f"{name:16}" + "".join(f"{best_milliseconds(call):12.3f}" for call in calls), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=[4096, 4096], metavar=("N", "K"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 4, 16, 64, 256])
    parser.add_argument("--threads", type=int, default=cpu.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    cpu.set_num_threads(options.threads)

    (n, k), rng = options.shape, np.random.default_rng(0)
    weight = rng.standard_normal((n, k), np.float32)
    inputs = [rng.standard_normal((m, k), np.float32) for m in options.tokens]
    headings = [*(f"M={m}" for m in options.tokens), "quantize", "from [K,N]", "dequantize"]
    print(f"{'milliseconds':16}" + "".join(f"{heading:>12}" for heading in headings))
    linear = partial(torch.nn.functional.linear, weight=torch.from_numpy(weight))
    report("torch float32", [partial(linear, torch.from_numpy(x)) for x in inputs])
    for name, format in FORMATS.items():
        planes = random_planes(format, n, k, rng)
        calls: list[Callable[[], object]] = [
            *(partial(cpu.gemm, format, planes, x, None, np.empty((len(x), n), np.float32)) for x in inputs),
            partial(cpu.quantize, format, weight, planes),
            partial(cpu.quantize, format, np.asfortranarray(weight), planes),
            partial(cpu.dequantize, format, planes, np.empty_like(weight)),
        ]
        report(name, calls)


if __name__ == "__main__":
    main()
