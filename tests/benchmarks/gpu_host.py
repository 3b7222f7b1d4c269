"""What the host spends: on each eager call, and on a new layer's first one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

import qlayers.torch as ql
from tests.benchmarks import gpu_shapes as shapes
from tests.benchmarks import peers, timing
from tests.benchmarks.gpu_results import OURS, cell, check, print_table

_ONE_SCALE = "tensor_wise_fp8"  # Its quantizer is the most work to launch.


def host(results, options):
    """Microseconds that Python spends on an eager call of a small layer."""
    weight = peers.random_weight(*shapes.HOST_SHAPE)
    contenders = [*peers.contenders_of(options.schemes), (OURS, _ONE_SCALE)]
    peers.compile_linears(contenders, [weight], shapes.HOST_TOKENS)
    for tokens in shapes.HOST_TOKENS:
        x, calls = peers.normal(tokens, weight.shape[1]), {}
        for contender in contenders:
            with results.attempt(*contender, section="host", tokens=tokens):
                layer = peers.make_linear(contender, weight)
                peers.check_linear(layer, contender[1], x, weight)
                calls[contender] = partial(layer, x)
        times = timing.host_microseconds(calls)
        results.record_times(times, section="host", tokens=tokens)
        rows, plain = {}, times[peers.CUBLAS]
        for scheme in *options.schemes, _ONE_SCALE:
            ours = times.get((OURS, scheme))
            cells = map(cell, (ours, times.get(("Humming", scheme)), plain))
            rows[f"`{scheme}`"] = [*cells, cell(ours and ours / plain, "**{:.2f}**")]
        columns = OURS, "Humming", "`torch.nn.Linear`", "qlayers over `torch.nn.Linear`"
        print_table(f"{tokens} tokens", columns, rows)


def startup(results, options):
    """Milliseconds for a new layer: in a process with an empty kernel cache, then in a second process."""
    rows, columns = {f"`{scheme}`": [] for scheme in options.schemes}, []
    with tempfile.TemporaryDirectory() as folder:
        # NVRTC has a cache of its own, which the second setting turns off.
        environment = {**os.environ, "QLAYERS_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        for cache in "empty", "filled":
            command = [sys.executable, "-m", __name__, *options.schemes]
            output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
            columns += [f"`from_float`, {cache} cache", f"First call, {cache} cache"]
            for scheme, milliseconds in json.loads(output.splitlines()[-1]).items():
                results.record(section="startup", scheme=scheme, cache=cache, milliseconds=milliseconds)
                rows[f"`{scheme}`"] += map(cell, milliseconds.values())
    print_table("Scheme", columns, rows)


def _first_use(scheme):
    weight = peers.random_weight(*shapes.STARTUP_SHAPE)
    x, linear = peers.normal(shapes.STARTUP_TOKENS, weight.shape[1]), peers.float_linear(weight)
    layer, making = _milliseconds(ql.Linear.from_float, linear, scheme)
    y, calling = _milliseconds(layer, x)
    check(y, linear(x), scheme)
    return {"from_float": making, "first_call": calling}


def _milliseconds(function, *arguments):
    timing.synchronize()
    began = time.perf_counter()
    result = function(*arguments)
    timing.synchronize()
    return result, (time.perf_counter() - began) * 1e3


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps({scheme: _first_use(scheme) for scheme in sys.argv[1:]}))
